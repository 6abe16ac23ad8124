// GPU memory that can be given up, and later be put back at the same addresses.
//
// A suspend:
//  1. waits for the GPU, and saves the regions in place;
//  2. once that is durable, pins it;
//  3. hashes the regions again, since a write after the save would be lost;
//  4. closes its connection, and only then unmaps them.
// Until step 4 a failure leaves the memory as it was. A resume that fails unmaps what it has
// mapped, and leaves the pin.
#ifndef CKPTD_CLIENT_PROCESS_ARENA_H_
#define CKPTD_CLIENT_PROCESS_ARENA_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/base/thread_annotations.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "client/memory/device.h"
#include "client/process/suspend_store.h"

namespace ckptd::client {

// Thread-safe. Its calls take turns.
class Arena {
 public:
  static absl::StatusOr<std::shared_ptr<Arena>> Create(int ordinal);
  Arena(const Arena&) = delete;
  Arena& operator=(const Arena&) = delete;
  ~Arena();

  int ordinal() const { return ordinal_; }
  bool suspended() const;

  // With `discard`, the region is not saved, and is zeroes after a resume.
  absl::StatusOr<std::byte*> Allocate(uint64_t bytes, bool discard);
  // Waits for the GPU first.
  absl::Status Free(std::byte* data);

  absl::StatusOr<Report> Suspend(absl::string_view url, const SuspendOptions& options);
  absl::StatusOr<Report> Resume(SuspendOptions options);

 private:
  struct Allocation {
    std::span<std::byte> range;
    uint64_t bytes;  // That were asked for.
    bool discard;
    bool mapped = true;
  };
  struct Suspension {
    Url url;
    std::string id;
    CredentialFiles credentials;
  };

  Arena(int ordinal, std::string uuid, std::unique_ptr<Device> device)
      : ordinal_(ordinal), uuid_(std::move(uuid)), device_(std::move(device)) {}

  State Kept() const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Report> SaveContents(const Url& url, const SuspendOptions& options)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<Report> Refill(const SuspendOptions& options)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status UnmapAll() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::Status Release(const Allocation& allocation) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const int ordinal_;
  const std::string uuid_;
  const std::unique_ptr<Device> device_;
  mutable absl::Mutex mutex_;
  std::map<std::byte*, Allocation> allocations_ ABSL_GUARDED_BY(mutex_);
  std::optional<Suspension> suspension_ ABSL_GUARDED_BY(mutex_);
  // The id of the last checkpoint, once resumed. It is only a base for the next, which removes it.
  std::string spent_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PROCESS_ARENA_H_
