#include "client/plan/get_planner.h"

#include <algorithm>
#include <utility>

#include "common/layout/shard.h"
#include "common/limits.h"
#include "common/net/link_messages.h"

namespace ckptd::client {
namespace {

// Longer runs are asked for one by one.
constexpr uint64_t kLongestJoinedRun = 4 * kBlockBytes;

// How many whole runs from `position` on can be one piece, within `reach` bytes of the shard and
// `room` bytes of the slot. Runs that are far apart are not joined, or the gaps would be read too.
uint64_t RunsToJoin(const Pattern& from, uint64_t position, uint64_t reach, uint64_t room) {
  // The blocks around the runs, and the alignment of the disk read.
  constexpr uint64_t kSlack = 2 * kBlockBytes + kDiskAlignment;
  if (from.dense() || position % from.run != 0 || reach < from.run || room < kSlack) return 0;
  const Pattern::Axis& axis = from.axes[0];
  const auto stride = static_cast<uint64_t>(axis.stride);
  if (stride - from.run > 2 * kBlockBytes || from.run > kLongestJoinedRun) return 0;
  return std::min({axis.count - position / from.run % axis.count, (reach - from.run) / stride + 1,
                   (room - kSlack) / (stride + from.run)});
}

// Those of the extent that lie within the run at `position`, and within `most` bytes. It may be
// empty.
Range WholeBlocksOfRun(const Pattern& from, uint64_t position, uint64_t most,
                       const PackRead& extent) {
  if (!from.dense() && from.run <= kLongestJoinedRun) return {};
  const auto offset = static_cast<uint64_t>(from.OffsetOf(position));
  const uint64_t reach = offset + std::min(most, from.run - position % from.run);
  const uint64_t begin = RoundUp(offset, kBlockBytes);
  const uint64_t end = reach >= extent.bytes.end ? extent.bytes.end : RoundDown(reach, kBlockBytes);
  return {begin, std::max(begin, end)};
}

}  // namespace

absl::Status GetPlanner::Add(const v1::Shard& stored, uint64_t number, const Pattern& from,
                             Memory* memory, const Span& to) {
  const PackReads extents = ReadsOf(stored);
  const PackRead* extent = extents.begin();
  for (uint64_t position = to.offset, end = to.offset + to.length; position < end;) {
    const auto offset = static_cast<uint64_t>(from.OffsetOf(position));
    while (extent != extents.end() && offset >= extent->bytes.end) ++extent;
    if (extent == extents.end()) {
      return Error(Code::kDataLoss, "the manifest lacks extents of ", NameOf(stored));
    }
    uint64_t most = end - position;
    bool encoded = false;
    if (extent->encoded() && kind_ == v1::Request::GET && to.region->pattern.dense()) {
      if (const Range whole = WholeBlocksOfRun(from, position, most, *extent); whole.length() > 0) {
        encoded = whole.begin == offset;
        most = (encoded ? whole.end : whole.begin) - offset;
      }
    }
    std::optional<v1::Piece> piece;
    const Key key(extent->pack < pack_stripes_.size() ? pack_stripes_[extent->pack] : 0, encoded);
    Open& open = open_[key];
    if (HasRoomFor(open.batch, memory))
      piece = Take(open.layout, from, position, most, *extent, encoded);
    if (piece && kind_ == v1::Request::GET) {
      open.end_to_end = NextPieceOffset(open.end_to_end + LinkBytes(*piece));
      open.blocks += BlockCount(PieceBytes(*piece));
    }
    if (!piece || open.end_to_end > kSlotBytes || open.blocks > kMaxBlocksPerSlot) {
      RETURN_IF_ERROR(Flush(key, open));
      continue;
    }
    piece->set_shard(number);
    const uint64_t length = PieceBytes(*piece);
    Append(open.batch, *std::move(piece), stored, memory, {to.region, position, length});
    position += length;
  }
  return absl::OkStatus();
}

std::optional<v1::Piece> GetPlanner::Take(ReadLayout& layout, const Pattern& from,
                                          uint64_t position, uint64_t most, const PackRead& extent,
                                          bool encoded) const {
  const auto offset = static_cast<uint64_t>(from.OffsetOf(position));
  const PackRead rest = extent.Covering({offset, extent.bytes.end});
  uint64_t room = layout.Room(rest.pack, rest.stored.begin);
  bool gathered = extent.encoded() && !encoded && kind_ == v1::Request::GET;
  v1::Piece piece;
  piece.set_offset(offset);
  uint64_t end = 0;
  const uint64_t runs =
      std::min(RunsToJoin(from, position, rest.bytes.end - offset, room), most / from.run);
  if (runs > 1) {
    piece.set_length(from.run);
    piece.set_repeats(runs - 1);
    piece.set_stride(from.axes[0].stride);
    end = offset + (runs - 1) * piece.stride() + from.run;
    gathered = true;
  } else {
    if (gathered) {  // The piece and its blocks each get half.
      room = room / 2 - std::min(room / 2, kDiskAlignment);
      most = std::min(most, room);
    }
    end = std::min(
        {rest.Prefix(room).bytes.end, offset + from.run - position % from.run, offset + most});
    if (end <= offset) return std::nullopt;
    piece.set_length(end - offset);
  }
  const PackRead source = rest.Covering({offset, end});
  if (!layout.Reserve(gathered ? PieceBytes(piece) : 0) || !layout.Add(source)) return std::nullopt;
  if (encoded)
    piece.mutable_block_sizes()->Add(source.block_sizes.begin(), source.block_sizes.end());
  return piece;
}

absl::Status GetPlanner::Flush(Key key, Open& open) {
  open.layout = {};
  open.end_to_end = open.blocks = 0;
  open.batch.stripe = key.first;
  open.batch.request.set_unchecked(kind_ == v1::Request::GET);
  return EmitAs(kind_, open.batch, emit_);
}

absl::Status GetPlanner::Flush() {
  for (auto& [key, open] : open_) RETURN_IF_ERROR(Flush(key, open));
  return absl::OkStatus();
}

}  // namespace ckptd::client
