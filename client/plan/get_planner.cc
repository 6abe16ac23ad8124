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
  const PackReads extents = ReadsOf(stored);
  const PackRead* extent = extents.begin();
  for (uint64_t position = to.offset, end = to.offset + to.length; position < end;) {
    const auto offset = static_cast<uint64_t>(from.OffsetOf(position));
    while (extent != extents.end() && offset >= extent->bytes.end) ++extent;
    if (extent == extents.end()) {
      return Error(Code::kDataLoss, "the manifest lacks extents of ", NameOf(stored));
    }
    std::optional<v1::Piece> piece;
    const uint32_t stripe = extent->pack < pack_stripes_.size() ? pack_stripes_[extent->pack] : 0;
    Open& open = open_[stripe];
    if (HasRoomFor(open.batch, memory)) {
      piece = Take(open.layout, from, position, end - position, *extent);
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
                                          const PackRead& extent) {
  const auto offset = static_cast<uint64_t>(from.OffsetOf(position));
  const PackRead rest = extent.Covering({offset, extent.bytes.end});
  const uint64_t room = layout.Room(rest.pack, rest.stored.begin);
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
    layout.Reserve(PieceBytes(piece));
  } else {
    const uint64_t fits = rest.Prefix(room).bytes.end;
    if (fits <= offset) return std::nullopt;
    end = std::min({fits, offset + from.run - position % from.run, offset + most});
    piece.set_length(end - offset);
  }
  layout.Add(rest.pack, rest.Covering({offset, end}).stored);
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
