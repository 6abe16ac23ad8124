#include "client/transport/pack_files.h"

#include <algorithm>

#include "common/limits.h"
#include "common/status.h"

namespace ckptd::client {

absl::Status PackFiles::Admits(std::span<const Span> spans) const {
  if (spans.size() > kMaxDirectPieces)
    return absl::UnavailableError("swarms of small tensors have to be packed");
  if (!std::ranges::all_of(spans, &Span::contiguous))
    return absl::UnavailableError("strided views have to be packed");
  const absl::MutexLock lock(&mutex_);
  return given_up_;
}

absl::StatusOr<std::shared_ptr<DeviceFile>> PackFiles::Open(Memory& memory, uint32_t pack, Fd fd) {
  // Packs are gone through in order, so a full cache is simply emptied.
  constexpr size_t kMaxOpen = 128;
  const std::pair key(&memory, pack);
  const absl::MutexLock lock(&mutex_);
  if (!open_.contains(key)) {
    ASSIGN_OR_RETURN(std::unique_ptr<DeviceFile> file, memory.OpenFile(std::move(fd)));
    if (natively_ && !file->why_staged().empty())
      given_up_ = absl::UnavailableError(file->why_staged());
    if (open_.size() == kMaxOpen) open_.clear();
    open_[key] = std::move(file);
  }
  return open_[key];
}

absl::StatusOr<std::string> PackFiles::Move(Memory& memory, bool write, std::span<const Span> spans,
                                            const v1::Reply& reply, std::vector<Fd> descriptors) {
  if (std::cmp_not_equal(reply.places_size(), spans.size()) ||
      std::cmp_not_equal(reply.packs_size(), descriptors.size())) {
    return absl::UnavailableError(
        "the server's places do not fit the request, or this process has too many open files");
  }
  std::map<uint32_t, std::shared_ptr<DeviceFile>> files;
  auto descriptor = descriptors.begin();
  for (const uint32_t pack : reply.packs()) {
    ASSIGN_OR_RETURN(files[pack], Open(memory, pack, std::move(*descriptor++)));
  }
  std::string why_staged;
  auto span = spans.begin();
  for (const v1::FileLocation& place : reply.places()) {
    const std::shared_ptr<DeviceFile>& file = files[place.pack()];
    if (file == nullptr)
      return absl::InternalError("the server names a pack that it did not grant");
    absl::Status moved = file->Move(write, place.offset(), span++->bytes());
    if (absl::IsResourceExhausted(moved)) return moved;
    if (!moved.ok()) return absl::UnavailableError(moved.message());  // Another transport may do.
    if (why_staged.empty()) why_staged = file->why_staged();
  }
  return why_staged;
}

}  // namespace ckptd::client
