// Passing the bytes of a checkpoint in one store to a save in another, through a fixed amount of
// host memory. The source's digests go along, so the destination checks the bytes against them.
#ifndef CKPTD_CLIENT_RUN_RELAY_H_
#define CKPTD_CLIENT_RUN_RELAY_H_

#include <functional>

#include "absl/status/status.h"
#include "client/control/context.h"
#include "client/plan/manifest_index.h"
#include "client/run/checkpoint.h"
#include "client/run/save_source.h"

namespace ckptd::client {

class Relay final : public SaveSource {
 public:
  // `shards` are all of the source's. All three must outlive the relay.
  Relay(Checkpoint& source, const ManifestIndex& shards, Context& destination)
      : source_(source), shards_(shards), destination_(destination) {}

  // Only what the destination lacks is read.
  absl::Status Send(Session& session, const Progress& progress,
                    const std::function<void()>& captured, Report& report) override;
  // Whether that is why the last Send failed.
  bool source_failed() const { return source_failed_; }

 private:
  Checkpoint& source_;
  const ManifestIndex& shards_;
  Context& destination_;
  bool source_failed_ = false;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_RELAY_H_
