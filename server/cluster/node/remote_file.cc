#include "server/cluster/node/remote_file.h"

#include <algorithm>
#include <cstdint>
#include <map>
#include <span>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "common/limits.h"
#include "common/status.h"
#include "server/store/disk/read_only_file.h"

namespace ckptd::server {
namespace {

class RemoteFile final : public ReadOnlyFile {
 public:
  RemoteFile(Peers& peers, std::string node, cluster::ReadRequest which)
      : peers_(peers), node_(std::move(node)), which_(std::move(which)) {}

  absl::Status Read(uint64_t offset, std::span<std::byte> bytes) override {
    const bool small = bytes.size() < kCachedPageBytes;
    while (!bytes.empty()) {
      const uint64_t start = small ? RoundDown(offset, kCachedPageBytes) : offset;
      ASSIGN_OR_RETURN(const Reply reply, small ? Page(start) : Ask(start, bytes.size()));
      if (reply->bytes().size() <= offset - start) {
        return absl::DataLossError("a copy on another node is cut short");
      }
      const size_t copied =
          reply->bytes().copy(reinterpret_cast<char*>(bytes.data()), bytes.size(), offset - start);
      offset += copied;
      bytes = bytes.subspan(copied);
    }
    return absl::OkStatus();
  }

  absl::StatusOr<uint64_t> Size() override {
    ASSIGN_OR_RETURN(const Reply reply, Page(0));
    return reply->file_bytes();
  }

 private:
  using Reply = std::shared_ptr<const cluster::ReadReply>;

  // One has the digests of 256 MiB, so a restore seldom waits for the other node.
  static constexpr uint64_t kCachedPageBytes = 64 * kKiB;
  static constexpr size_t kCachedPages = 512;

  absl::StatusOr<Reply> Ask(uint64_t offset, uint64_t length) {
    cluster::ReadRequest request = which_;
    request.set_offset(offset);
    request.set_length(std::min(length, kSlotBytes));
    auto reply = std::make_shared<cluster::ReadReply>();
    RETURN_IF_ERROR(peers_.Call(node_, request, *reply));
    return reply;
  }

  absl::StatusOr<Reply> Page(uint64_t offset) {
    {
      const absl::MutexLock lock(&mutex_);
      if (const auto found = pages_.find(offset); found != pages_.end()) return found->second;
    }
    ASSIGN_OR_RETURN(const Reply reply, Ask(offset, kCachedPageBytes));
    const absl::MutexLock lock(&mutex_);
    if (pages_.size() == kCachedPages) pages_.clear();
    return pages_[offset] = reply;
  }

  Peers& peers_;
  const std::string node_;
  const cluster::ReadRequest which_;
  absl::Mutex mutex_;
  std::map<uint64_t, Reply> pages_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace

std::shared_ptr<File> OpenRemoteFile(Peers& peers, std::string node, cluster::ReadRequest which) {
  return std::make_shared<RemoteFile>(peers, std::move(node), std::move(which));
}

}  // namespace ckptd::server
