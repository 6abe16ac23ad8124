// A Disk in memory, which loses what was not synced and fails on request.
#ifndef CKPTD_TESTS_SUPPORT_FAKE_DISK_H_
#define CKPTD_TESTS_SUPPORT_FAKE_DISK_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "server/store/disk.h"

namespace ckptd::test {

class FakeDisk final : public server::Disk {
 public:
  // Runs before each change: "create", "write", "allocate", "truncate", "sync", "rename", "remove",
  // "punch", "mkdir" or "syncdir". A failure takes the change's place.
  using Hook = std::function<absl::Status(const std::string& change, const std::string& path)>;

  explicit FakeDisk(const std::vector<std::string>& directories);

  void SetHook(Hook hook);
  void SetCapacity(uint64_t bytes);
  // Makes its files pass for those of tmpfs.
  void SetInMemory() { in_memory_ = true; }
  // What a power cut would leave now. Bytes that were not synced are always lost; names that were
  // not may have reached the disk or not.
  std::unique_ptr<FakeDisk> AfterPowerCut(bool names_survive) const;
  // The paths that end with `suffix`.
  std::vector<std::string> Paths(const std::string& suffix) const;
  void FlipBit(const std::string& path, int64_t offset);  // A negative one is from the end.
  // From packs, other than through a page cache, which keeps all that is not evicted.
  uint64_t bytes_read() const;
  uint64_t bytes_cached() const;

  absl::StatusOr<std::shared_ptr<server::File>> Create(const std::string& path, Mode mode) override;
  absl::StatusOr<std::shared_ptr<server::File>> Open(const std::string& path, Mode mode) override;
  absl::Status Rename(const std::string& from, const std::string& to) override;
  absl::Status Remove(const std::string& path) override;
  absl::Status MakeDirectory(const std::string& path) override;
  absl::Status Punch(const std::string& path, uint64_t offset, uint64_t length) override;
  void Evict(const std::string& path, uint64_t offset, uint64_t length) override;
  size_t FilesAtOnce(const std::string& /*directory*/) override { return 1; }
  absl::StatusOr<std::vector<std::string>> List(const std::string& directory) override;
  absl::Status SyncDirectory(const std::string& directory) override;
  absl::StatusOr<uint64_t> FreeBytes(const std::string& directory) override;
  absl::StatusOr<std::unique_ptr<Lock>> LockDirectory(const std::string& directory) override;
  absl::StatusOr<std::unique_ptr<server::IoQueue>> NewQueue() override;

 private:
  class FakeFile;
  struct Node {
    std::string bytes;
    std::string synced;
    std::set<uint64_t> cached;  // Pages.
  };
  using Names = std::map<std::string, std::shared_ptr<Node>>;  // Null for a directory.

  absl::Status Before(const std::string& change, const std::string& path);
  absl::Status CheckExists(const std::string& path) const;

  std::atomic<bool> in_memory_ = false;
  mutable std::mutex mutex_;
  Hook hook_;
  uint64_t capacity_ = UINT64_MAX;
  uint64_t bytes_read_ = 0;
  Names names_;
  Names synced_names_;
  std::set<std::string> locked_;
};

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_SUPPORT_FAKE_DISK_H_
