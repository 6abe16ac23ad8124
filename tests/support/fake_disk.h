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
#include "server/store/disk/disk.h"

namespace ckptd::test {

class FakeDisk final : public server::Disk {
 public:
  // Runs before each change: "create", "write", "allocate", "truncate", "sync", "rename", "remove",
  // "punch", "mkdir" or "syncdir". A failure takes the change's place.
  using Hook = std::function<absl::Status(const std::string& change, const std::string& path)>;

  enum class State { kSound, kReadOnly, kDead, kUnmounted };

  explicit FakeDisk(const std::vector<std::string>& directories);

  void SetHook(Hook hook);
  // Runs before each read of a pack. Set it while nothing reads.
  void SetReadHook(std::function<void()> hook) { read_hook_ = std::move(hook); }
  // Of the disk under one of its top directories. Its copies have that too.
  void SetState(const std::string& directory, State state);
  void SetCapacity(uint64_t bytes);
  // Makes its files pass for those of tmpfs.
  void SetInMemory() { in_memory_ = true; }
  // What a hook may return. The change is reported as done, and is not.
  static absl::Status Skipped() { return absl::CancelledError("skipped"); }
  // The change fails and happens all the same; of a write, the first half.
  static absl::Status Partly(absl::Status failure);

  // What a power cut would leave now. Bytes that were not synced are lost. Each bit of `luck` has
  // one more thing reach the disk: half of each file that was never synced, and then each change of
  // a name.
  std::unique_ptr<FakeDisk> AfterPowerCut(uint64_t luck = 0) const;
  // How many values of `luck` there are.
  uint64_t power_cuts() const;
  // What the end of the process would leave: everything, and synced no more than it is.
  std::unique_ptr<FakeDisk> AfterKill() const;
  // Disks that have the same would behave the same.
  std::string Fingerprint() const;
  std::string Contents(const std::string& path) const;
  // The paths that end with `suffix`.
  std::vector<std::string> Paths(const std::string& suffix) const;
  std::vector<std::string> Under(const std::string& directory) const;
  // In each copy of the manifest.
  void FlipBitOfManifest(const std::string& path, int64_t offset);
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
    // Copies of the disk share these, until one writes.
    std::shared_ptr<std::string> bytes = std::make_shared<std::string>();
    std::shared_ptr<std::string> synced;  // Null if it never was.
    bool sync_failed = false;             // Then a later one succeeds, and stores nothing.
    std::set<uint64_t> cached;            // Pages.
  };
  using Names = std::map<std::string, std::shared_ptr<Node>>;  // Null for a directory.
  // Either path may be empty.
  struct NameChange {
    std::string from;
    std::string to;
    std::shared_ptr<Node> node;

    void ApplyTo(Names& names) const;
  };

  // `apply` is called with the lock held, and is told whether the change is to fail.
  absl::Status Change(const std::string& change, const std::string& path,
                      const std::function<absl::Status(bool failing)>& apply);
  absl::Status ChangeName(NameChange change);
  absl::Status CheckUsable(const std::string& path, bool to_write) const;
  absl::Status CheckExists(const std::string& path) const;

  std::atomic<bool> in_memory_ = false;
  mutable std::mutex mutex_;
  Hook hook_;
  std::function<void()> read_hook_;
  uint64_t capacity_ = UINT64_MAX;
  uint64_t bytes_read_ = 0;
  Names names_;
  Names synced_names_;
  std::vector<NameChange> unsynced_;
  std::map<std::string, State> states_;
  std::set<std::string> locked_;
};

inline const std::vector<std::string> kFakeDirectories = {"/a", "/b"};

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_SUPPORT_FAKE_DISK_H_
