#include "client/run/comparison.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <utility>

#include "client/plan/batch.h"
#include "common/codec/differences.h"
#include "common/layout/chains.h"
#include "common/layout/shard.h"
#include "common/status.h"

namespace ckptd::client {

absl::StatusOr<std::vector<Comparison::Segment>> Comparison::FindChanged(
    DifferenceCoder& coder, std::span<const EarlierBytes> pieces) {
  std::vector<Span> spans;
  for (const EarlierBytes& piece : pieces) spans.push_back(Span::Whole(piece.region));
  ASSIGN_OR_RETURN(const std::vector<Digest> digests, coder.Hash(spans));
  std::vector<Segment> changed;
  for (std::span<const Digest> left = digests; const EarlierBytes& piece : pieces) {
    DifferenceDraft& draft = *piece.draft;
    for (uint64_t at = 0; at < piece.region.pattern.run; at += kSegmentBytes) {
      const uint64_t length = std::min(kSegmentBytes, piece.region.pattern.run - at);
      const uint64_t offset = piece.offset + at;
      const std::span<const Digest> before = left.first(BlockCount(length));
      left = left.subspan(before.size());
      draft.before.insert(draft.before.end(), before.begin(), before.end());
      draft.segment_sizes.push_back(0);
      if (!std::ranges::equal(before, draft.digests.subspan(offset / kBlockBytes, before.size())))
        changed.push_back({&piece, offset, {draft.now + offset, piece.region.At(at), length}});
    }
  }
  return changed;
}

uint64_t Comparison::Size(std::vector<Segment>& segments, std::span<RecordEntry> entries) {
  for (Segment& segment : segments) {
    segment.entries = entries.first(BlockCount(segment.pair.length));
    entries = entries.subspan(segment.entries.size());
    segment.size() = PlaceRecords(segment.entries, segment.pair.length);
    segment.piece->draft->size += segment.size();
  }
  uint64_t total = 0;
  for (auto at = segments.begin(); at != segments.end();) {
    DifferenceDraft& draft = *at->piece->draft;
    uint64_t own = 0;
    for (; at != segments.end() && at->piece->draft == &draft; ++at) own += at->size();
    draft.given_up = draft.given_up || own > budget_ - total ||
                     draft.size > ShardBytes(*draft.shard) / kShardToDifferences;
    if (!draft.given_up) total += own;
  }
  std::erase_if(segments, [](const Segment& one) { return one.piece->draft->given_up; });
  budget_ -= total;
  return total;
}

absl::Status Comparison::EncodeAndApply(DifferenceCoder& coder, std::span<const Segment> segments,
                                        std::byte* room) {
  std::vector<SegmentPair> pairs;
  std::vector<Patch> patches;
  std::deque<Pattern> places;
  std::vector<Span> spans;
  for (const Segment& segment : segments) {
    const EarlierBytes& piece = *segment.piece;
    const std::span<std::byte> stored(std::exchange(room, room + segment.size()), segment.size());
    std::ranges::fill(stored.last(kSegmentAlignment), std::byte{0});
    std::memcpy(stored.data(), segment.entries.data(), segment.entries.size_bytes());
    pairs.emplace_back(segment.pair).stored = stored.data();
    places.push_back({static_cast<int64_t>(piece.offset), piece.region.pattern.run});
    patches.push_back({stored, segment.offset, segment.pair.length, &places.back(), &piece.region});
    spans.push_back({&piece.region, segment.offset - piece.offset, segment.pair.length});

    std::vector<std::span<std::byte>>& all = piece.draft->stored;
    if (all.empty() || std::to_address(all.back().end()) != stored.data())
      all.push_back(stored.first(0));
    all.back() = {all.back().data(), all.back().size() + stored.size()};
  }
  RETURN_IF_ERROR(coder.Encode(pairs));
  RETURN_IF_ERROR(coder.Apply(patches));
  ASSIGN_OR_RETURN(const std::vector<Digest> digests, coder.Hash(spans));
  for (std::span<const Digest> left = digests; const Segment& segment : segments) {
    const DifferenceDraft& draft = *segment.piece->draft;
    const auto wanted = draft.digests.subspan(segment.offset / kBlockBytes, segment.entries.size());
    if (!std::ranges::equal(left.first(wanted.size()), wanted))
      return ChangedBeforeCapture(*draft.shard);
    left = left.subspan(wanted.size());
  }
  return absl::OkStatus();
}

absl::Status Comparison::Compare(Memory& memory, std::span<const EarlierBytes> pieces) {
  DifferenceCoder& coder = memory.differences();
  ASSIGN_OR_RETURN(std::vector<Segment> segments, FindChanged(coder, pieces));
  std::vector<SegmentPair> pairs;
  pairs.reserve(segments.size());
  for (const Segment& segment : segments) pairs.push_back(segment.pair);
  ASSIGN_OR_RETURN(std::vector<RecordEntry> entries, coder.Count(pairs));
  const uint64_t bytes = Size(segments, entries);
  if (bytes == 0) return absl::OkStatus();
  const auto room = coder.BorrowRoom(bytes);
  if (room.ok()) return EncodeAndApply(coder, segments, rooms_.emplace_back(*room).get());
  for (const Segment& segment : segments) segment.piece->draft->given_up = true;
  return absl::OkStatus();
}

}  // namespace ckptd::client
