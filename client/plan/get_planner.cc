#include "client/plan/get_planner.h"

#include <algorithm>
#include <utility>

#include "common/layout/shard.h"
#include "common/limits.h"
#include "common/net/link_messages.h"

namespace ckptd::client {
namespace {

// How many whole runs from `position` on can be one piece, within `reach` bytes of the shard and
// `room` bytes of the slot. Runs that are far apart are not joined, or the gaps would be read too.
uint64_t RunsToJoin(const Pattern& from, uint64_t position, uint64_t reach, uint64_t room) {
  // The blocks around the runs, and the alignment of the disk read.
  constexpr uint64_t kSlack = 2 * kBlockBytes + kDiskAlignment;
  if (from.dense() || position % from.run != 0 || reach < from.run || room < kSlack) return 0;
  const Pattern::Axis& axis = from.axes[0];
  const auto stride = static_cast<uint64_t>(axis.stride);
  if (stride - from.run > 2 * kBlockBytes || from.run > 4 * kBlockBytes) return 0;
  return std::min({axis.count - position / from.run % axis.count, (reach - from.run) / stride + 1,
                   (room - kSlack) / (stride + from.run)});
}

}  // namespace

absl::Status GetPlanner::Add(const v1::Shard& stored, uint64_t number, const Pattern& from,
                             Memory* memory, const Span& to) {
  auto extent = stored.extents().begin();
  uint64_t start = 0;
  for (uint64_t position = to.offset, end = to.offset + to.length; position < end;) {
    const auto offset = static_cast<uint64_t>(from.OffsetOf(position));
    for (; extent != stored.extents().end() && offset >= start + extent->length(); ++extent) {
      start += extent->length();
    }
    if (extent == stored.extents().end()) {
      return Error(Code::kDataLoss, "the manifest lacks extents of ", NameOf(stored));
    }
    std::optional<v1::Piece> piece;
    const uint32_t stripe =
        extent->pack() < pack_stripes_.size() ? pack_stripes_[extent->pack()] : 0;
    Open& open = open_[stripe];
    if (HasRoomFor(open.batch, memory)) {
      piece = Take(open.layout, from, position, end - position, *extent, start);
    }
    if (!piece) {
      RETURN_IF_ERROR(Flush(stripe, open));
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
                                          uint64_t position, uint64_t most,
                                          const v1::Extent& extent, uint64_t start) {
  const uint64_t within = from.OffsetOf(position) - start;
  const uint64_t begin = RoundDown(within, kBlockBytes);
  const uint64_t room = layout.Room(extent.pack(), extent.offset() + begin);
  v1::Piece piece;
  piece.set_offset(start + within);
  uint64_t end = 0;
  const uint64_t runs =
      std::min(RunsToJoin(from, position, extent.length() - within, room), most / from.run);
  if (runs > 1) {
    piece.set_length(from.run);
    piece.set_repeats(runs - 1);
    piece.set_stride(from.axes[0].stride);
    end = within + (runs - 1) * piece.stride() + from.run;
    layout.Reserve(PieceBytes(piece));
  } else {
    const uint64_t fits =
        extent.length() - begin <= room ? extent.length() : begin + RoundDown(room, kBlockBytes);
    if (fits <= within) return std::nullopt;
    end = std::min({fits, within + from.run - position % from.run, within + most});
    piece.set_length(end - within);
  }
  layout.Add(extent.pack(), extent.offset() + begin,
             extent.offset() + std::min(RoundUp(end, kBlockBytes), extent.length()));
  return piece;
}

absl::Status GetPlanner::Flush(uint32_t stripe, Open& open) {
  open.layout = {};
  open.batch.stripe = stripe;
  return EmitAs(kind_, open.batch, emit_);
}

absl::Status GetPlanner::Flush() {
  for (auto& [stripe, open] : open_) RETURN_IF_ERROR(Flush(stripe, open));
  return absl::OkStatus();
}

}  // namespace ckptd::client
