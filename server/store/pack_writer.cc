#include "server/store/pack_writer.h"

#include <algorithm>
#include <set>

#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::server {
namespace {

constexpr uint64_t kMaxPackBytes = kGiB;

}  // namespace

absl::Status PackWriter::Reserve(uint64_t bytes) {
  packs_.Collect();
  ASSIGN_OR_RETURN(const uint64_t free, packs_.TotalFreeBytes());
  if (bytes > free) {
    return Error(Code::kResourceExhausted,
                 "no space left on the server's disks: ", FormatBytes(bytes),
                 " is to be reserved, and ", FormatBytes(free), " is free");
  }
  const uint64_t share = std::min(RoundUp(bytes / current_.size() + 1, kSlotBytes), kMaxPackBytes);
  size_t full = 0;  // In a row.
  for (uint64_t room = 0, stream = 0; room < bytes; ++stream) {
    const size_t directory = packs_.spread()[stream % current_.size()];
    absl::StatusOr<Packs::NewPack> pack = packs_.Create(directory, kSlotBytes, share);
    if (absl::IsResourceExhausted(pack.status()) && ++full < current_.size()) continue;
    RETURN_IF_ERROR(pack.status());
    full = 0;
    allocated_ += pack->capacity;
    room += RoundDown(pack->capacity, kSlotBytes);
    reserved_.push_back({.pack = *std::move(pack), .directory = directory});
  }
  return absl::OkStatus();
}

absl::StatusOr<PackWriter::Place> PackWriter::Allocate(uint64_t bytes, uint64_t expected) {
  absl::StatusOr<Place> place;
  RETURN_IF_ERROR(
      packs_.WithRoom([&] { return (place = AllocateAnywhere(bytes, expected)).status(); }));
  return place;
}

absl::StatusOr<PackWriter::Place> PackWriter::AllocateAnywhere(uint64_t bytes, uint64_t expected) {
  absl::StatusOr<Place> place;
  for (size_t tried = 0; tried < current_.size(); ++tried) {
    place = AllocateIn(turn_++ % current_.size(), bytes, expected);
    if (!absl::IsResourceExhausted(place.status())) break;
  }
  return place;
}

absl::StatusOr<PackWriter::Place> PackWriter::AllocateIn(size_t stream, uint64_t bytes,
                                                         uint64_t expected) {
  std::optional<uint32_t>& current = current_[stream];
  const bool fits = current && open_[*current].pack.capacity - open_[*current].used >= bytes;
  if (!fits && !reserved_.empty()) {
    current = open_.size();
    open_.push_back(std::move(reserved_.back()));
    reserved_.pop_back();
  } else if (!fits) {
    const size_t directory = packs_.spread()[stream];
    // This pack's share, with room for padding.
    const uint64_t share = expected / current_.size();
    const uint64_t wanted = RoundUp(share + share / 64 + bytes, kDiskAlignment);
    ASSIGN_OR_RETURN(Packs::NewPack pack,
                     packs_.Create(directory, bytes, std::min(wanted, kMaxPackBytes)));
    allocated_ += pack.capacity;
    current = open_.size();
    open_.push_back({.pack = std::move(pack), .directory = directory});
  }
  Open& open = open_[*current];
  open.used += bytes;
  return Place{.pack = *current, .offset = open.used - bytes, .file = open.pack.file};
}

absl::StatusOr<std::vector<PackWriter::Written>> PackWriter::Finish() {
  std::vector<Written> written;
  std::set<size_t> directories;
  for (const Open& open : open_) {
    if (open.used < open.pack.capacity) RETURN_IF_ERROR(open.pack.file->Truncate(open.used));
    RETURN_IF_ERROR(open.pack.file->Sync());
    directories.insert(open.directory);
    written.push_back({open.pack.hold, open.used});
  }
  for (const size_t directory : directories) RETURN_IF_ERROR(packs_.SyncDirectory(directory));
  return written;
}

}  // namespace ckptd::server
