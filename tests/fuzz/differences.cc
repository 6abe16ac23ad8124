// Differences: any bytes as a stored segment, and any bytes as the changes to make one from.

#include "common/codec/differences.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "tests/fuzz/targets.h"

namespace ckptd::test {
namespace {

// Its buffers have just the right size, so that ASan sees a byte too many.
void PatchWith(std::span<const std::byte> given, std::vector<std::byte>& bytes) {
  const std::vector<std::byte> stored(given.begin(), given.end());
  ForEachChange(stored, bytes.size(), [&](uint64_t position, std::byte bits) {
    Require(position < bytes.size(), "a change lies within its segment");
    bytes[position] ^= bits;
  });
}

// Each three bytes are a gap and two bytes to flip.
void EncodeAndPatch(std::span<const std::byte> changes, size_t length) {
  std::vector<std::byte> before(length, std::byte{0x5A});
  std::vector<std::byte> now = before;
  for (size_t at = 0, next = 0; next + 3 <= changes.size(); next += 3, at += 2) {
    at += static_cast<size_t>(changes[next]) * static_cast<size_t>(changes[next]);
    now[at % length] ^= changes[next + 1];
    now[(at + 1) % length] ^= changes[next + 2];
  }
  SegmentPair pair{now.data(), before.data(), length};
  std::vector<RecordEntry> entries(BlockCount(length));
  CountChanges(pair, entries.data());
  std::vector<std::byte> stored(PlaceRecords(entries, length));
  Require(stored.size() <= length + entries.size() * sizeof(RecordEntry) + kSegmentAlignment + 2,
          "no record is larger than its block");
  std::memcpy(stored.data(), entries.data(), entries.size() * sizeof(RecordEntry));
  pair.stored = stored.data();
  EncodeSegment(pair);
  PatchWith(stored, before);
  Require(before == now, "a difference leads to the new version");
}

}  // namespace

// Two bytes give the segment's length, less one, and a third how many blocks to add to that.
void FuzzDifferences(absl::string_view input) {
  if (input.size() < 3) return;
  const auto number = [&](size_t at) -> size_t { return static_cast<uint8_t>(input[at]); };
  const size_t length = 1 + number(0) + 256 * number(1) + number(2) % 3 * kBlockBytes;
  const auto rest = std::as_bytes(std::span(input.data(), input.size())).subspan(3);
  EncodeAndPatch(rest, length);
  std::vector<std::byte> bytes(length);
  if (rest.size() >= BlockCount(length) * sizeof(RecordEntry)) PatchWith(rest, bytes);
}

}  // namespace ckptd::test
