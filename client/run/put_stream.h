// A transfer of puts, which is timed for the handle's Pace.
#ifndef CKPTD_CLIENT_RUN_PUT_STREAM_H_
#define CKPTD_CLIENT_RUN_PUT_STREAM_H_

#include <cstdint>
#include <memory>
#include <optional>

#include "absl/status/status.h"
#include "absl/time/time.h"
#include "client/control/pace.h"
#include "client/plan/batch.h"
#include "client/transfer/transfer.h"

namespace ckptd::client {

// For one thread.
class PutStream {
 public:
  PutStream(std::unique_ptr<Transfer> transfer, Pace& pace);
  PutStream(const PutStream&) = delete;
  PutStream& operator=(const PutStream&) = delete;

  Transfer& transfer() { return *transfer_; }
  absl::Status Push(Batch batch);
  uint64_t bytes_in_flight() const { return pushed_ - done_; }
  // Bytes a second: of this stream once that can be told, and until then the handle's, if any.
  // It cannot be told before the stream has run for `patience`.
  std::optional<double> rate(absl::Duration patience = absl::ZeroDuration()) const;

 private:
  void Done(const Batch& batch);

  const std::unique_ptr<Transfer> transfer_;
  Pace& pace_;
  const double remembered_ = pace_.bytes_stored;
  absl::Time first_push_ = absl::InfiniteFuture();
  absl::Time first_done_ = absl::InfiniteFuture();
  uint64_t pushed_ = 0;
  uint64_t done_ = 0;
  uint64_t done_on_links_ = 0;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_PUT_STREAM_H_
