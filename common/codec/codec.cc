#include "common/codec/codec.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <numeric>
#include <optional>

#include "common/codec/group.h"
#include "common/limits.h"

namespace ckptd {
namespace {

bool AllZero(std::span<const std::byte> bytes) {
  return std::ranges::all_of(bytes, [](std::byte one) { return one == std::byte{0}; });
}

Quad SampledExponents(const std::byte* block, uint32_t body, uint32_t place) {
  Quad words;
  std::memcpy(words.data(), block + SamplePlace(place, body), sizeof(words));
  std::ranges::transform(words, words.begin(), UpperExponent);
  return words;
}

// A look at an eighth of the sample, so that noise costs next to nothing. Of its 24 pairs of
// neighbours, about 22 are close in floats, and 1 in noise.
bool MayHoldFloats(const std::byte* block, uint32_t body) {
  int close = 0;
  for (uint32_t place = 0; place < kSamplePlaces; place += 8) {
    const Quad exponents = SampledExponents(block, body, place);
    for (size_t at = 1; at < exponents.size(); ++at)
      close += exponents[at] - exponents[at - 1] + kEscapeCode - 1 < 2 * kEscapeCode - 1 ? 1 : 0;
  }
  return close >= 5;
}

// The lowest that gives a code to the most of the sample. Nothing if that is too little.
std::optional<uint32_t> ChooseBase(const std::byte* block, uint32_t body) {
  std::array<uint16_t, 256> counts{};
  for (uint32_t place = 0; place < kSamplePlaces; ++place) {
    for (const uint32_t exponent : SampledExponents(block, body, place)) ++counts[exponent];
  }
  uint32_t coded = std::accumulate(counts.begin(), counts.begin() + kEscapeCode, 0U);
  uint32_t best = 0;  // The count, and below it the complement of the base.
  for (uint32_t base = 0; base <= kMaxBase; ++base) {
    best = std::max(best, coded << 8 | (255 - base));
    coded += counts[base + kEscapeCode] - counts[base];
  }
  return best >> 8 < kLeastCodedSamples ? std::nullopt : std::optional(255 - (best & 0xFF));
}

BlockCensus TakeCensus(std::span<const std::byte> block, uint32_t body, uint32_t base) {
  using Halves = uint16_t __attribute__((vector_size(16)));
  const auto from_base = static_cast<uint16_t>(0x8000 - (base << 7));
  const auto from_escape = static_cast<uint16_t>(from_base - (kEscapeCode << 7));
  Halves coded{};
  Halves any{};
  for (uint32_t at = 0; at < body; at += sizeof(Halves)) {
    Halves halves;
    std::memcpy(&halves, &block[at], sizeof(halves));
    any |= halves;
    halves &= 0x7F80;
    coded += ((halves + from_base) ^ (halves + from_escape)) >> 15;
  }
  BlockCensus census{0, 0, true, AllZero(block.subspan(body))};
  for (int lower = 0; lower < 8; lower += 2) {
    census.coded_lowers += coded[lower];
    census.coded_uppers += coded[lower + 1];
    census.lowers_zero = census.lowers_zero && any[lower] == 0;
    census.all_zero = census.all_zero && (any[lower] | any[lower + 1]) == 0;
  }
  return census;
}

}  // namespace

BlockForm MeasureBlock(std::span<const std::byte> block) {
  const auto length = static_cast<uint32_t>(block.size());
  const auto body = static_cast<uint32_t>(RoundDown(length, kBodyAlignment));
  if (length < kShortestEncoded || !MayHoldFloats(block.data(), body)) return {length};
  const std::optional<uint32_t> base = ChooseBase(block.data(), body);
  return base ? SmallestForm(length, *base, TakeCensus(block, body, *base)) : BlockForm{length};
}

void EncodeBlock(std::span<const std::byte> block, BlockForm form, std::byte* stored,
                 const GroupCoder& coder) {
  if (form.kind == BlockKind::kRaw) {
    std::memcpy(stored, block.data(), block.size());
    return;
  }
  std::memset(stored, 0, kBlockHeaderBytes);
  if (form.kind == BlockKind::kZeroes) return;
  stored[0] = static_cast<std::byte>(form.kind);
  stored[1] = static_cast<std::byte>(form.base);
  const BlockSections sections(form.kind, block.size());
  std::array<uint8_t, kEscapeBufferBytes> escapes;
  const uint32_t room = form.size - sections.escapes;
  const uint32_t count = std::min(
      room, coder.encode(form.kind, form.base, sections, block.data(), stored, escapes.data()));
  std::ranges::copy(block.subspan(sections.body), stored + sections.tail);
  std::memcpy(stored + sections.escapes, escapes.data(), count);
  std::memset(stored + sections.escapes + count, 0, room - count);
}

bool DecodeBlock(std::span<const std::byte> stored, std::span<std::byte> block,
                 const GroupCoder& coder) {
  if (stored.size() == block.size()) {
    std::memcpy(block.data(), stored.data(), block.size());
    return true;
  }
  const auto kind = static_cast<BlockKind>(stored[0]);
  const auto base = static_cast<uint32_t>(stored[1]);
  if (kind == BlockKind::kZeroes) {
    std::memset(block.data(), 0, block.size());
    return stored.size() == kBlockHeaderBytes && AllZero(stored);
  }
  if (!HasGroups(kind) || base > kMaxBase || !AllZero(stored.first(kBlockHeaderBytes).subspan(2)))
    return false;
  const BlockSections sections(kind, block.size());
  if (stored.size() < sections.escapes ||
      stored.size() > sections.SizeWith(sections.groups * kGroupElements)) {
    return false;
  }
  // From a copy, so that the loop need not watch for their end.
  const std::span<const std::byte> rest = stored.subspan(sections.escapes);
  std::array<uint8_t, kEscapeBufferBytes> escapes;
  std::memcpy(escapes.data(), rest.data(), rest.size());
  const uint32_t count =
      coder.decode(kind, base, sections, stored.data(), escapes.data(), block.data());
  std::ranges::copy(stored.first(sections.escapes).subspan(sections.tail),
                    block.begin() + sections.body);
  return sections.SizeWith(count) == stored.size() && AllZero(rest.subspan(count));
}

Digest HashStoredBlock(std::span<const std::byte> stored, uint32_t length) {
  if (stored.size() == length) return Hash(stored.data(), length);
  alignas(64) std::array<std::byte, kBlockBytes> block;
  return DecodeBlock(stored, std::span(block).first(length)) ? Hash(block.data(), length)
                                                             : kNoDigest;
}

void HashStoredBlocks(std::span<const std::byte> stored, std::span<const uint32_t> sizes,
                      uint64_t length, std::vector<Digest>& digests) {
  if (sizes.empty()) return HashBlocks(stored, digests);
  for (const uint32_t size : sizes) {
    digests.push_back(HashStoredBlock(stored.first(size), std::min(length, kBlockBytes)));
    stored = stored.subspan(size);
    length -= std::min(length, kBlockBytes);
  }
}

bool AreStoredSizes(std::span<const uint32_t> sizes, uint64_t length) {
  if (sizes.size() > kMaxBlocksPerSlot || sizes.size() != BlockCount(length)) return false;
  uint64_t total = 0;
  for (const uint32_t size : sizes) {
    if (!IsStoredSize(size, std::min(length, kBlockBytes))) return false;
    length -= std::min(length, kBlockBytes);
    total += size;
  }
  return total <= kSlotBytes;
}

}  // namespace ckptd
