#include "server/store/packs/pack_writer.h"

#include <algorithm>

#include "absl/time/clock.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::server {
namespace {

constexpr uint64_t kMaxPackBytes = kGiB;

}  // namespace

PackWriter::PackWriter(PackStore& packs, std::function<Id()> new_id)
    : packs_(packs), new_id_(std::move(new_id)) {
  TakeNewVolumes();
}

void PackWriter::TakeNewVolumes() {
  for (const VolumeRef& volume : packs_.volumes().Writable()) {
    if (std::ranges::count(volumes_, volume) == 0)
      volumes_.insert(volumes_.end(), volume->files_at_once, volume);
  }
  current_.resize(volumes_.size());
}

bool PackWriter::MayGoElsewhere(const absl::Status& failure, const VolumeRef& volume) const {
  return absl::IsResourceExhausted(failure) ||
         (!failure.ok() && !packs_.volumes().IsWritable(volume));
}

absl::Status PackWriter::Reserve(uint64_t bytes) {
  if (bytes > packs_.volumes().TotalFreeBytes().value_or(0) / 2) packs_.Collect();
  RETURN_IF_ERROR(packs_.WithDiskRoom([&] {
    ASSIGN_OR_RETURN(const uint64_t free, packs_.volumes().TotalFreeBytes());
    if (bytes <= free) return absl::OkStatus();
    return Error(Code::kResourceExhausted,
                 "no space left on the server's disks: ", FormatBytes(bytes),
                 " is to be reserved, and ", FormatBytes(free), " is free");
  }));
  const uint64_t share = std::min(RoundUp(bytes / current_.size() + 1, kSlotBytes), kMaxPackBytes);
  size_t full = 0;  // In a row.
  for (uint64_t room = 0, stream = 0; room < bytes; ++stream) {
    const VolumeRef& volume = volumes_[stream % current_.size()];
    absl::StatusOr<PackStore::NewPack> pack;
    const auto create = [&] {
      pack = packs_.Create(NewId(), volume, kSlotBytes, share);
      failed_ = failed_ || !pack.ok();
      return pack.status();
    };
    (full + 1 < current_.size() ? create() : packs_.WithDiskRoom(create)).IgnoreError();
    if (MayGoElsewhere(pack.status(), volume) && ++full < current_.size()) continue;
    RETURN_IF_ERROR(pack.status());
    full = 0;
    allocated_ += pack->capacity;
    room += RoundDown(pack->capacity, kSlotBytes);
    reserved_.push_back({.pack = *std::move(pack), .volume = volume});
  }
  return absl::OkStatus();
}

absl::StatusOr<PackLocation> PackWriter::Allocate(uint64_t bytes, uint64_t expected) {
  absl::StatusOr<PackLocation> location;
  RETURN_IF_ERROR(
      packs_.WithDiskRoom([&] { return (location = AllocateAnywhere(bytes, expected)).status(); }));
  return location;
}

absl::StatusOr<PackLocation> PackWriter::AllocateAnywhere(uint64_t bytes, uint64_t expected) {
  absl::StatusOr<PackLocation> location;
  for (size_t tried = 0; tried < current_.size(); ++tried) {
    const size_t stream = turn_++ % current_.size();
    location = AllocateIn(stream, bytes, expected);
    failed_ = failed_ || !location.ok();
    if (!MayGoElsewhere(location.status(), volumes_[stream])) return location;
  }
  TakeNewVolumes();  // For the next try.
  return location;
}

absl::StatusOr<PackLocation> PackWriter::AllocateIn(size_t stream, uint64_t bytes,
                                                    uint64_t expected) {
  std::optional<uint32_t>& current = current_[stream];
  const bool fits = current && open_[*current].pack.capacity - open_[*current].used >= bytes &&
                    packs_.volumes().IsWritable(open_[*current].volume);
  std::erase_if(reserved_, [&](const Open& one) {
    const bool lost = !packs_.volumes().TroubleOf(one.volume->directory).empty();
    failed_ = failed_ || lost;
    return lost;
  });
  if (!fits && !reserved_.empty()) {
    current = open_.size();
    open_.push_back(std::move(reserved_.back()));
    reserved_.pop_back();
  } else if (!fits) {
    const VolumeRef& volume = volumes_[stream];
    // This pack's share, with room for padding.
    const uint64_t share = expected / current_.size();
    const uint64_t wanted = RoundUp(share + share / 64 + bytes, kDiskAlignment);
    ASSIGN_OR_RETURN(PackStore::NewPack pack,
                     packs_.Create(NewId(), volume, bytes, std::min(wanted, kMaxPackBytes)));
    allocated_ += pack.capacity;
    current = open_.size();
    open_.push_back({.pack = std::move(pack), .volume = volume});
  }
  Open& open = open_[*current];
  open.used += bytes;
  return LocationIn(*current, open.used - bytes);
}

PackLocation PackWriter::LocationIn(uint32_t pack, uint64_t offset) const {
  const PackStore::NewPack& made = open_[pack].pack;
  return {pack, offset, made.file, made.hold->id, made.capacity};
}

absl::StatusOr<PackLocation> PackWriter::Follow(const Id& id, uint64_t capacity, uint64_t offset,
                                                uint64_t bytes) {
  const size_t pack =
      std::ranges::find(open_, id, [](const Open& one) { return one.pack.hold->id; }) -
      open_.begin();
  if (capacity > kMaxPackBytes || (capacity | offset) % kDiskAlignment != 0 || offset > capacity ||
      bytes > capacity - offset || (pack < open_.size() && open_[pack].pack.capacity != capacity)) {
    return absl::InvalidArgumentError("a put's spot does not lie within its pack");
  }
  const auto create = [&] {
    absl::Status status;
    TakeNewVolumes();
    for (size_t tried = 0; tried < current_.size(); ++tried) {
      const VolumeRef& volume = volumes_[turn_++ % current_.size()];
      absl::StatusOr<PackStore::NewPack> made = packs_.Create(id, volume, capacity, capacity);
      status = made.status();
      if (made.ok()) open_.push_back({.pack = *std::move(made), .volume = volume});
      if (!status.ok()) packs_.Collect({id});  // Its id is needed again.
      if (!MayGoElsewhere(status, volume)) break;
    }
    return status;
  };
  if (pack == open_.size()) RETURN_IF_ERROR(packs_.WithDiskRoom(create));
  open_[pack].used = std::max(open_[pack].used, offset + bytes);
  return LocationIn(pack, offset);
}

absl::StatusOr<std::vector<v1::PackRef>> PackWriter::Finish() {
  std::vector<v1::PackRef> written;
  std::vector<VolumeRef> used;
  for (const Open& open : open_) {
    absl::Status synced =
        open.used < open.pack.capacity ? open.pack.file->Truncate(open.used) : absl::OkStatus();
    if (synced.ok()) synced = open.pack.file->Sync();
    RETURN_IF_ERROR(packs_.volumes().Explain(*open.volume, synced));
    if (const std::string trouble = packs_.volumes().TroubleOf(open.volume->directory);
        !trouble.empty())
      return absl::UnavailableError(trouble);
    if (!packs_.volumes().Has(open.volume))
      return Error(Code::kUnavailable, open.volume->directory, " has left the store");
    if (std::ranges::count(used, open.volume) == 0) used.push_back(open.volume);
    v1::PackRef& ref = written.emplace_back();
    ref.set_id(open.pack.hold->id.Bytes());
    ref.set_length(open.used);
    ref.set_written_unix_ms(absl::ToUnixMillis(absl::Now()));
  }
  for (const VolumeRef& volume : used)
    RETURN_IF_ERROR(packs_.volumes().Explain(*volume, packs_.volumes().Sync(*volume)));
  return written;
}

}  // namespace ckptd::server
