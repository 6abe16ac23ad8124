#include "client/plan/put_planner.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "common/layout/slot_layout.h"
#include "common/limits.h"
#include "common/net/link_messages.h"

namespace ckptd::client {

PutSource PutSource::Blocks(uint64_t first, uint64_t count) const {
  const uint64_t skipped = first * kBlockBytes;
  return {
      shard,
      number,
      memory,
      {span.region, span.offset + skipped, std::min(count * kBlockBytes, span.length - skipped)},
      digests.subspan(first, count)};
}

absl::Status PutPlanner::Add(const PutSource& source, std::span<const BlockForm> forms) {
  const bool encoded =
      std::ranges::any_of(forms, [](BlockForm form) { return form.kind != BlockKind::kRaw; });
  Open& open = encoded ? encoded_ : raw_;
  const uint64_t blocks = BlockCount(source.span.length);
  const auto size_of = [&](uint64_t block) -> uint64_t {
    return encoded ? forms[block].size
                   : std::min(kBlockBytes, source.span.length - block * kBlockBytes);
  };
  for (uint64_t first = 0; first < blocks;) {
    const uint64_t most = std::min(blocks - first, kMaxBlocksPerSlot - open.batch.forms.size());
    uint64_t count = 0;
    for (uint64_t room = kSlotBytes - open.used; count < most && size_of(first + count) <= room;)
      room -= size_of(first + count++);
    if (count == 0 || !HasRoomFor(open.batch, source.memory)) {
      RETURN_IF_ERROR(Flush(open));
      continue;
    }
    const PutSource part = source.Blocks(first, count);
    v1::Piece piece;
    piece.set_shard(part.number);
    piece.set_offset(part.span.offset);
    piece.set_length(part.span.length);
    for (uint64_t block = first; encoded && block < first + count; ++block)
      piece.add_block_sizes(open.batch.forms.emplace_back(forms[block]).size);
    open.used = NextPieceOffset(open.used + LinkBytes(piece));
    Append(open.batch, std::move(piece), *part.shard, part.memory, part.span);
    absl::StrAppend(open.batch.request.mutable_digests(), AsBytes(part.digests));
    first += count;
  }
  return absl::OkStatus();
}

absl::Status PutPlanner::Flush(Open& open) {
  open.used = 0;
  return EmitAs(v1::Request::PUT, open.batch, emit_);
}

absl::Status PutPlanner::Flush() {
  RETURN_IF_ERROR(Flush(encoded_));
  return Flush(raw_);
}

}  // namespace ckptd::client
