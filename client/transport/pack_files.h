// The gds path: a GPU reads and writes the packs whose descriptors the server has granted.
#ifndef CKPTD_CLIENT_TRANSPORT_PACK_FILES_H_
#define CKPTD_CLIENT_TRANSPORT_PACK_FILES_H_

#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "ckptd/link.pb.h"
#include "client/memory/memory.h"

namespace ckptd::client {

// For one operation. Thread-safe.
class PackFiles {
 public:
  // With `natively`, it is given up once a file turns out to go through host memory.
  explicit PackFiles(bool natively) : natively_(natively) {}

  // Whether a request for these spans is to be direct, or why not.
  absl::Status Admits(std::span<const Span> spans) const;
  // Between the spans and the reply's places. Returns why that went through host memory, if it did.
  absl::StatusOr<std::string> Move(Memory& memory, bool write, std::span<const Span> spans,
                                   const v1::Reply& reply, std::vector<Fd> descriptors);

 private:
  absl::StatusOr<std::shared_ptr<DeviceFile>> Open(Memory& memory, uint32_t pack, Fd fd);

  const bool natively_;
  mutable absl::Mutex mutex_;
  absl::Status given_up_ ABSL_GUARDED_BY(mutex_);
  std::map<std::pair<Memory*, uint32_t>, std::shared_ptr<DeviceFile>> open_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_TRANSPORT_PACK_FILES_H_
