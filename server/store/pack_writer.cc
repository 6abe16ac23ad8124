#include "server/store/pack_writer.h"

#include <algorithm>
#include <set>

#include "common/limits.h"

namespace ckptd::server {
namespace {

constexpr uint64_t kMaxPackBytes = kGiB;

}  // namespace

absl::StatusOr<PackWriter::Place> PackWriter::Allocate(uint64_t bytes, uint64_t expected) {
  absl::StatusOr<Place> place = AllocateAnywhere(bytes, expected);
  if (!absl::IsResourceExhausted(place.status())) return place;
  packs_.Collect();  // Deletions may be owed.
  return AllocateAnywhere(bytes, expected);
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
  if (!current || open_[*current].pack.capacity - open_[*current].used < bytes) {
    const size_t directory = packs_.spread()[stream];
    // This pack's share, with room for padding.
    const uint64_t share = expected / current_.size();
    const uint64_t wanted = RoundUp(share + share / 64 + bytes, kDiskAlignment);
    ASSIGN_OR_RETURN(Packs::NewPack pack,
                     packs_.Create(directory, bytes, std::min(wanted, kMaxPackBytes)));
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
