#include "tests/support/fake_disk.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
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
#include "server/store/disk/thread_queue.h"

#include "absl/strings/cord.h"
#include "common/digest.h"

namespace ckptd::test {
namespace {

std::string Parent(const std::string& path) { return path.substr(0, path.rfind('/')); }

std::string& Unshared(std::shared_ptr<std::string>& bytes) {
  if (bytes.use_count() > 1) bytes = std::make_shared<std::string>(*bytes);
  return *bytes;
}

}  // namespace

class FakeDisk::FakeFile final : public server::File {
 public:
  FakeFile(FakeDisk& disk, std::string path, std::shared_ptr<Node> node, Mode mode)
      : disk_(disk), path_(std::move(path)), node_(std::move(node)), mode_(mode) {}

  absl::Status Read(uint64_t offset, std::span<std::byte> bytes) override {
    RETURN_IF_ERROR(CheckAligned(offset, bytes));
    if (path_.ends_with(".pack") && disk_.read_hook_) disk_.read_hook_();
    const std::lock_guard lock(disk_.mutex_);
    RETURN_IF_ERROR(disk_.CheckUsable(path_, false));
    if (offset + bytes.size() > node_->bytes->size())
      return absl::DataLossError(path_ + " is shorter");
    for (uint64_t at = offset; path_.ends_with(".pack") && at < offset + bytes.size();
         at += kDiskAlignment) {
      if (mode_ == Mode::kDirect || node_->cached.insert(at).second)
        disk_.bytes_read_ += kDiskAlignment;
    }
    node_->bytes->copy(reinterpret_cast<char*>(bytes.data()), bytes.size(), offset);
    return absl::OkStatus();
  }

  absl::Status Write(uint64_t offset, std::span<const std::byte> bytes) override {
    RETURN_IF_ERROR(CheckAligned(offset, bytes));
    return Change("write", [&](std::string& file, bool failing) {
      const size_t length = bytes.size() / (failing ? 2 : 1);
      file.resize(std::max(file.size(), offset + length));
      file.replace(offset, length, reinterpret_cast<const char*>(bytes.data()), length);
    });
  }
  absl::Status Allocate(uint64_t length) override {
    return Change("allocate", [&](std::string& file, bool /*failing*/) {
      file.resize(std::max(file.size(), length));
    });
  }
  absl::Status Truncate(uint64_t length) override {
    return Change("truncate", [&](std::string& file, bool /*failing*/) { file.resize(length); });
  }
  absl::Status Sync() override {
    absl::Status status = disk_.Change("sync", path_, [&](bool /*failing*/) {
      if (!node_->sync_failed) node_->synced = node_->bytes;
      return absl::OkStatus();
    });
    const std::lock_guard lock(disk_.mutex_);
    node_->sync_failed = node_->sync_failed || !status.ok();
    return status;
  }
  absl::StatusOr<uint64_t> Size() override {
    const std::lock_guard lock(disk_.mutex_);
    return node_->bytes->size();
  }

  int fd() const override { return -1; }
  bool in_memory() const override { return disk_.in_memory_; }

 private:
  absl::Status CheckAligned(uint64_t offset, std::span<const std::byte> bytes) const {
    const uint64_t all = offset | bytes.size() | reinterpret_cast<uintptr_t>(bytes.data());
    const bool direct = mode_ == Mode::kDirect && !in_memory();
    return direct && all % kDiskAlignment != 0 ? ErrnoError(EINVAL, path_) : absl::OkStatus();
  }

  absl::Status Change(const std::string& change,
                      const std::function<void(std::string&, bool)>& apply) {
    return disk_.Change(change, path_, [&](bool failing) {
      apply(Unshared(node_->bytes), failing);
      return absl::OkStatus();
    });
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

void FakeDisk::SetState(const std::string& directory, State state) {
  const std::lock_guard lock(mutex_);
  states_[directory] = state;
}

absl::Status FakeDisk::CheckUsable(const std::string& path, bool to_write) const {
  const auto found = states_.find(path.substr(0, path.find('/', 1)));
  const State state = found == states_.end() ? State::kSound : found->second;
  if (state == State::kDead) return ErrnoError(EIO, path);
  if (state == State::kReadOnly && to_write) return ErrnoError(EROFS, path);
  if (state == State::kUnmounted && path != found->first)
    return absl::UnavailableError(path + ": is its disk mounted?");
  return absl::OkStatus();
}

void FakeDisk::SetCapacity(uint64_t bytes) {
  const std::lock_guard lock(mutex_);
  capacity_ = bytes;
}

absl::Status FakeDisk::Partly(absl::Status failure) {
  failure.SetPayload("partly", absl::Cord("yes"));
  return failure;
}

void FakeDisk::NameChange::ApplyTo(Names& names) const {
  names.erase(from);
  if (!to.empty()) names[to] = node;
}

uint64_t FakeDisk::power_cuts() const {
  const std::lock_guard lock(mutex_);
  return uint64_t{2} << std::min<size_t>(unsynced_.size(), 62);
}

std::unique_ptr<FakeDisk> FakeDisk::AfterPowerCut(uint64_t luck) const {
  const std::lock_guard lock(mutex_);
  Names names = synced_names_;
  for (size_t at = 0; at < unsynced_.size(); ++at) {
    if ((luck >> (at % 63 + 1)) % 2 == 1) unsynced_[at].ApplyTo(names);
  }
  auto after = std::make_unique<FakeDisk>(std::vector<std::string>());
  for (const auto& [path, node] : names) {
    if (!Parent(path).empty() && !after->names_.contains(Parent(path))) continue;
    if (node != nullptr && node->synced == nullptr && luck % 2 == 0) continue;
    after->names_[path] = node ? std::make_shared<Node>() : nullptr;
    if (node == nullptr) continue;
    Node& left = *after->names_[path];
    left.bytes = node->synced
                     ? node->synced
                     : std::make_shared<std::string>(*node->bytes, 0, node->bytes->size() / 2);
    left.synced = left.bytes;
  }
  after->synced_names_ = after->names_;
  after->states_ = states_;
  return after;
}

std::unique_ptr<FakeDisk> FakeDisk::AfterKill() const {
  auto after = std::make_unique<FakeDisk>(std::vector<std::string>());
  const std::lock_guard lock(mutex_);
  after->names_ = names_;
  after->synced_names_ = synced_names_;
  after->unsynced_ = unsynced_;
  after->states_ = states_;
  std::map<std::shared_ptr<Node>, std::shared_ptr<Node>> copies;
  const auto copy = [&](std::shared_ptr<Node>& node) {
    if (node != nullptr) node = copies.emplace(node, std::make_shared<Node>(*node)).first->second;
  };
  for (Names* names : {&after->names_, &after->synced_names_}) {
    for (auto& [path, node] : *names) copy(node);
  }
  for (NameChange& change : after->unsynced_) copy(change.node);
  return after;
}

std::string FakeDisk::Fingerprint() const {
  const std::lock_guard lock(mutex_);
  std::string all;
  for (const auto& [path, node] : names_) {
    absl::StrAppend(&all, path, ":", node ? AsBytes(Hash(*node->bytes)) : "",
                    node && node->synced == node->bytes ? "" : "unsynced");
  }
  for (const NameChange& change : unsynced_) absl::StrAppend(&all, change.from, ">", change.to);
  return AsBytes(Hash(all));
}

std::string FakeDisk::Contents(const std::string& path) const {
  const std::lock_guard lock(mutex_);
  return *names_.at(path)->bytes;
}

std::vector<std::string> FakeDisk::Paths(const std::string& suffix) const {
  const std::lock_guard lock(mutex_);
  std::vector<std::string> paths;
  for (const auto& [path, node] : names_) {
    if (path.ends_with(suffix)) paths.push_back(path);
  }
  return paths;
}

std::vector<std::string> FakeDisk::Under(const std::string& directory) const {
  std::vector<std::string> paths = Paths("");
  std::erase_if(paths, [&](const std::string& path) { return !path.starts_with(directory + "/"); });
  return paths;
}

void FakeDisk::FlipBitOfManifest(const std::string& path, int64_t offset) {
  for (const std::string& copy : Paths(path.substr(path.rfind('/')))) FlipBit(copy, offset);
}

void FakeDisk::FlipBit(const std::string& path, int64_t offset) {
  const std::lock_guard lock(mutex_);
  Node& node = *names_.at(path);
  Unshared(node.bytes).at(offset < 0 ? node.bytes->size() + offset : offset) ^= 1;
  node.synced = node.bytes;
}

absl::Status FakeDisk::Change(const std::string& change, const std::string& path,
                              const std::function<absl::Status(bool failing)>& apply) {
  std::unique_lock lock(mutex_);
  const Hook hook = hook_;
  lock.unlock();
  absl::Status status = hook ? hook(change, path) : absl::OkStatus();
  if (status == Skipped()) return absl::OkStatus();
  lock.lock();
  RETURN_IF_ERROR(CheckUsable(path, change != "syncdir"));
  if (status.ok() || status.GetPayload("partly")) status.Update(apply(!status.ok()));
  return status;
}

absl::Status FakeDisk::ChangeName(NameChange change) {
  change.ApplyTo(names_);
  unsynced_.push_back(std::move(change));
  return absl::OkStatus();
}

absl::Status FakeDisk::CheckExists(const std::string& path) const {
  RETURN_IF_ERROR(CheckUsable(path, false));
  return names_.contains(path) ? absl::OkStatus() : ErrnoError(ENOENT, path);
}

absl::StatusOr<std::shared_ptr<server::File>> FakeDisk::Create(const std::string& path, Mode mode) {
  const auto node = std::make_shared<Node>();
  RETURN_IF_ERROR(Change("create", path, [&](bool /*failing*/) {
    RETURN_IF_ERROR(CheckExists(Parent(path)));
    return names_.contains(path) ? ErrnoError(EEXIST, path) : ChangeName({"", path, node});
  }));
  return std::make_shared<FakeFile>(*this, path, node, mode);
}

absl::StatusOr<std::shared_ptr<server::File>> FakeDisk::Open(const std::string& path, Mode mode) {
  const std::lock_guard lock(mutex_);
  RETURN_IF_ERROR(CheckExists(path));
  return std::make_shared<FakeFile>(*this, path, names_[path], mode);
}

absl::Status FakeDisk::Rename(const std::string& from, const std::string& to) {
  return Change("rename", from, [&](bool /*failing*/) {
    RETURN_IF_ERROR(CheckExists(from));
    return ChangeName({from, to, names_[from]});
  });
}

absl::Status FakeDisk::Remove(const std::string& path) {
  return Change("remove", path, [&](bool /*failing*/) {
    return names_.contains(path) ? ChangeName({path}) : absl::OkStatus();
  });
}

absl::Status FakeDisk::MakeDirectory(const std::string& path) {
  return Change("mkdir", path, [&](bool /*failing*/) {
    return names_.contains(path) ? absl::OkStatus() : ChangeName({"", path});
  });
}

// It reaches the disk at once, which is the worst case.
absl::Status FakeDisk::Punch(const std::string& path, uint64_t offset, uint64_t length) {
  return Change("punch", path, [&](bool /*failing*/) {
    RETURN_IF_ERROR(CheckExists(path));
    for (std::shared_ptr<std::string>* bytes : {&names_[path]->bytes, &names_[path]->synced}) {
      if (*bytes == nullptr || offset >= (*bytes)->size()) continue;
      std::string& file = Unshared(*bytes);
      std::memset(&file[offset], 0, std::min(length, file.size() - offset));
    }
    return absl::OkStatus();
  });
}

void FakeDisk::Evict(const std::string& path, uint64_t offset, uint64_t length) {
  const std::lock_guard lock(mutex_);
  if (!names_.contains(path)) return;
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
    if (Parent(path) == directory && CheckUsable(path, false).ok())
      names.push_back(path.substr(directory.size() + 1));
  }
  return names;
}

absl::Status FakeDisk::SyncDirectory(const std::string& directory) {
  return Change("syncdir", directory, [&](bool /*failing*/) {
    const auto inside = [&](const NameChange& change) {
      return Parent(std::max(change.from, change.to)) == directory;
    };
    for (const NameChange& change : unsynced_) {
      if (inside(change)) change.ApplyTo(synced_names_);
    }
    std::erase_if(unsynced_, inside);
    return absl::OkStatus();
  });
}

absl::StatusOr<uint64_t> FakeDisk::FreeBytes(const std::string& /*directory*/) {
  const std::lock_guard lock(mutex_);
  uint64_t used = 0;
  for (const auto& [path, node] : names_) used += node ? node->bytes->size() : 0;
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
