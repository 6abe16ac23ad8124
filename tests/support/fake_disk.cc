#include "tests/support/fake_disk.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "common/limits.h"
#include "common/status.h"
#include "server/store/thread_queue.h"

namespace ckptd::test {
namespace {

std::string Parent(const std::string& path) { return path.substr(0, path.rfind('/')); }

}  // namespace

class FakeDisk::FakeFile final : public server::File {
 public:
  FakeFile(FakeDisk& disk, std::string path, std::shared_ptr<Node> node, Mode mode)
      : disk_(disk), path_(std::move(path)), node_(std::move(node)), mode_(mode) {}

  absl::Status Read(uint64_t offset, std::span<std::byte> bytes) override {
    RETURN_IF_ERROR(CheckAligned(offset, bytes));
    const std::lock_guard lock(disk_.mutex_);
    if (offset + bytes.size() > node_->bytes.size())
      return absl::DataLossError(path_ + " is shorter");
    for (uint64_t at = offset; path_.ends_with(".pack") && at < offset + bytes.size();
         at += kDiskAlignment) {
      if (mode_ == Mode::kDirect || node_->cached.insert(at).second)
        disk_.bytes_read_ += kDiskAlignment;
    }
    node_->bytes.copy(reinterpret_cast<char*>(bytes.data()), bytes.size(), offset);
    return absl::OkStatus();
  }

  absl::Status Write(uint64_t offset, std::span<const std::byte> bytes) override {
    RETURN_IF_ERROR(CheckAligned(offset, bytes));
    return Change("write", [&](Node& node) {
      node.bytes.resize(std::max(node.bytes.size(), offset + bytes.size()));
      node.bytes.replace(offset, bytes.size(), reinterpret_cast<const char*>(bytes.data()),
                         bytes.size());
    });
  }

  absl::Status Allocate(uint64_t length) override {
    return Change("allocate",
                  [&](Node& node) { node.bytes.resize(std::max(node.bytes.size(), length)); });
  }
  absl::Status Truncate(uint64_t length) override {
    return Change("truncate", [&](Node& node) { node.bytes.resize(length); });
  }
  absl::Status Sync() override {
    return Change("sync", [](Node& node) { node.synced = node.bytes; });
  }

  absl::StatusOr<uint64_t> Size() override {
    const std::lock_guard lock(disk_.mutex_);
    return node_->bytes.size();
  }

  int fd() const override { return -1; }
  bool in_memory() const override { return disk_.in_memory_; }

 private:
  absl::Status CheckAligned(uint64_t offset, std::span<const std::byte> bytes) const {
    const uint64_t all = offset | bytes.size() | reinterpret_cast<uintptr_t>(bytes.data());
    return mode_ == Mode::kDirect && all % kDiskAlignment != 0 ? ErrnoError(EINVAL, path_)
                                                               : absl::OkStatus();
  }

  absl::Status Change(const std::string& change, const std::function<void(Node&)>& apply) {
    RETURN_IF_ERROR(disk_.Before(change, path_));
    const std::lock_guard lock(disk_.mutex_);
    apply(*node_);
    return absl::OkStatus();
  }

  FakeDisk& disk_;
  const std::string path_;
  const std::shared_ptr<Node> node_;
  const Mode mode_;
};

FakeDisk::FakeDisk(const std::vector<std::string>& directories) {
  for (const std::string& directory : directories) names_[directory] = nullptr;
  synced_names_ = names_;
}

void FakeDisk::SetHook(Hook hook) {
  const std::lock_guard lock(mutex_);
  hook_ = std::move(hook);
}

void FakeDisk::SetCapacity(uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  capacity_ = bytes;
}

std::unique_ptr<FakeDisk> FakeDisk::AfterPowerCut(bool names_survive) const {
  const std::lock_guard lock(mutex_);
  auto after = std::make_unique<FakeDisk>(std::vector<std::string>());
  for (const auto& [path, node] : names_survive ? names_ : synced_names_) {
    if (!Parent(path).empty() && !after->names_.contains(Parent(path))) continue;
    after->names_[path] = node ? std::make_shared<Node>(Node{node->synced, node->synced}) : nullptr;
  }
  after->synced_names_ = after->names_;
  return after;
}

std::vector<std::string> FakeDisk::Paths(const std::string& suffix) const {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> paths;
  for (const auto& [path, node] : names_) {
    if (path.ends_with(suffix)) paths.push_back(path);
  }
  return paths;
}

void FakeDisk::FlipBit(const std::string& path, int64_t offset) {
  const std::lock_guard lock(mutex_);
  Node& node = *names_.at(path);
  node.bytes.at(offset < 0 ? node.bytes.size() + offset : offset) ^= 1;
  node.synced = node.bytes;
}

absl::Status FakeDisk::Before(const std::string& change, const std::string& path) {
  Hook hook;
  {
    const std::lock_guard lock(mutex_);
    hook = hook_;
  }
  return hook ? hook(change, path) : absl::OkStatus();
}

absl::Status FakeDisk::CheckExists(const std::string& path) const {
  return names_.contains(path) ? absl::OkStatus() : ErrnoError(ENOENT, path);
}

absl::StatusOr<std::shared_ptr<server::File>> FakeDisk::Create(const std::string& path, Mode mode) {
  RETURN_IF_ERROR(Before("create", path));
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckExists(Parent(path)));
  if (!names_.try_emplace(path, std::make_shared<Node>()).second) return ErrnoError(EEXIST, path);
  return std::make_shared<FakeFile>(*this, path, names_[path], mode);
}

absl::StatusOr<std::shared_ptr<server::File>> FakeDisk::Open(const std::string& path, Mode mode) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckExists(path));
  return std::make_shared<FakeFile>(*this, path, names_[path], mode);
}

absl::Status FakeDisk::Rename(const std::string& from, const std::string& to) {
  RETURN_IF_ERROR(Before("rename", from));
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckExists(from));
  names_[to] = names_.extract(from).mapped();
  return absl::OkStatus();
}

absl::Status FakeDisk::Remove(const std::string& path) {
  RETURN_IF_ERROR(Before("remove", path));
  const std::lock_guard lock(mutex_);
  names_.erase(path);
  return absl::OkStatus();
}

absl::Status FakeDisk::MakeDirectory(const std::string& path) {
  RETURN_IF_ERROR(Before("mkdir", path));
  const std::lock_guard lock(mutex_);
  names_.try_emplace(path);
  return absl::OkStatus();
}

// It reaches the disk at once, which is the worst case.
absl::Status FakeDisk::Punch(const std::string& path, uint64_t offset, uint64_t length) {
  RETURN_IF_ERROR(Before("punch", path));
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckExists(path));
  for (std::string* bytes : {&names_[path]->bytes, &names_[path]->synced}) {
    bytes->replace(offset, length, length, '\0');
  }
  return absl::OkStatus();
}

void FakeDisk::Evict(const std::string& path, uint64_t offset, uint64_t length) {
  const std::lock_guard lock(mutex_);
  std::set<uint64_t>& cached = names_.at(path)->cached;
  cached.erase(cached.lower_bound(offset), cached.lower_bound(offset + length));
}

uint64_t FakeDisk::bytes_read() const {
  const std::lock_guard lock(mutex_);
  return bytes_read_;
}

uint64_t FakeDisk::bytes_cached() const {
  const std::lock_guard lock(mutex_);
  uint64_t pages = 0;
  for (const auto& [path, node] : names_) pages += node ? node->cached.size() : 0;
  return pages * kDiskAlignment;
}

absl::StatusOr<std::vector<std::string>> FakeDisk::List(const std::string& directory) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckExists(directory));
  std::vector<std::string> names;
  for (const auto& [path, node] : names_) {
    if (Parent(path) == directory) names.push_back(path.substr(directory.size() + 1));
  }
  return names;
}

absl::Status FakeDisk::SyncDirectory(const std::string& directory) {
  RETURN_IF_ERROR(Before("syncdir", directory));
  const std::lock_guard lock(mutex_);
  const auto inside = [&](const auto& name) { return Parent(name.first) == directory; };
  std::erase_if(synced_names_, inside);
  std::ranges::copy_if(names_, std::inserter(synced_names_, synced_names_.end()), inside);
  return absl::OkStatus();
}

absl::StatusOr<uint64_t> FakeDisk::FreeBytes(const std::string& /*directory*/) {
  const std::lock_guard lock(mutex_);
  uint64_t used = 0;
  for (const auto& [path, node] : names_) used += node ? node->bytes.size() : 0;
  return capacity_ - std::min(capacity_, used);
}

absl::StatusOr<std::unique_ptr<server::Disk::Lock>> FakeDisk::LockDirectory(
    const std::string& directory) {
  struct Held final : Lock {
    std::shared_ptr<void> release;
  };
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckExists(directory));
  if (!locked_.insert(directory).second) return absl::InternalError(directory + " is in use");
  auto held = std::make_unique<Held>();
  held->release.reset(this, [directory](FakeDisk* disk) {
    const std::lock_guard again(disk->mutex_);
    disk->locked_.erase(directory);
  });
  return held;
}

absl::StatusOr<std::unique_ptr<server::IoQueue>> FakeDisk::NewQueue() {
  return server::NewThreadQueue();
}

}  // namespace ckptd::test
