#include "common/codec/codec.h"

#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tests/support/checks.h"
#include "tests/support/floats.h"

namespace ckptd {
namespace {

std::span<const std::byte> BytesOf(const std::string& text) {
  return std::as_bytes(std::span(text));
}

std::vector<const GroupCoder*> Coders() { return {&PortableCoder(), &FastestCoder()}; }

// The buffers have just the right size, so that ASan sees a byte too many.
std::vector<std::byte> Encoded(const std::string& block, BlockForm form, const GroupCoder& coder) {
  std::vector<std::byte> stored(form.size, std::byte{0xEE});
  EncodeBlock(BytesOf(block), form, stored.data(), coder);
  return stored;
}

std::optional<std::string> Decoded(std::span<const std::byte> stored, size_t length,
                                   const GroupCoder& coder) {
  std::vector<std::byte> block(length);
  if (!DecodeBlock(stored, block, coder)) return std::nullopt;
  return std::string(reinterpret_cast<char*>(block.data()), length);
}

TEST(CodecTest, EachKindOfContentTakesItsForm) {
  const auto measure = [](const std::string& block) { return MeasureBlock(BytesOf(block)); };
  for (const auto& [kind, most] : {std::pair(BlockKind::kBf16, 0.71),
                                   {BlockKind::kF32, 0.855},
                                   {BlockKind::kWidenedBf16, 0.355},
                                   {BlockKind::kZeroes, 0.0003},
                                   {BlockKind::kRaw, 1.0}}) {
    const BlockForm form = measure(test::BytesOfKind(kind, kBlockBytes, 1));
    EXPECT_EQ(form.kind, kind);
    EXPECT_LE(form.size, most * kBlockBytes);
  }
  std::string nearly_zero(1000, '\0');
  nearly_zero.back() = 1;
  EXPECT_EQ(measure(nearly_zero).kind, BlockKind::kWidenedBf16);
  nearly_zero[400] = 1;
  EXPECT_EQ(measure(nearly_zero).kind, BlockKind::kBf16);
  EXPECT_EQ(measure(std::string(kShortestEncoded - 1, '\0')).kind, BlockKind::kRaw);
}

TEST(CodecTest, EveryCoderGivesTheSameBytesAndGetsTheBlockBack) {
  const std::string mixed = test::MixedBytes(40 * kBlockBytes, 2);
  int encoded = 0;
  for (size_t round = 0; round < 600; ++round) {
    const size_t length = round < 400 ? 200 + round : kBlockBytes - round % 3 * 67;
    const std::string block = mixed.substr(round * 4000 + (round % 16 == 0 ? 1 : 0), length);
    const BlockForm form = MeasureBlock(BytesOf(block));
    ASSERT_TRUE(IsStoredSize(form.size, length));
    encoded += form.kind == BlockKind::kRaw ? 0 : 1;
    const std::vector<std::byte> stored = Encoded(block, form, PortableCoder());
    for (const GroupCoder* coder : Coders()) {
      ASSERT_TRUE(Encoded(block, form, *coder) == stored) << round;
      ASSERT_TRUE(Decoded(stored, length, *coder) == block) << round;
    }
    ASSERT_EQ(HashStoredBlock(stored, length), Hash(block));
  }
  EXPECT_GT(encoded, 300);
}

TEST(CodecTest, EveryValueSurvivesAtEveryBase) {
  for (uint32_t base = 0; base <= kMaxBase; ++base) {
    std::vector<uint16_t> values(4096);
    for (size_t at = 0; at < values.size(); ++at)
      values[at] = at % 15 == 0 ? at / 15 << 7 | (at * 77 & 0x807F) : (base + at % 7) << 7;
    const std::string block(reinterpret_cast<char*>(values.data()), 2 * values.size());
    const BlockForm form = MeasureBlock(BytesOf(block));
    ASSERT_EQ(form.base, base);
    for (const GroupCoder* coder : Coders())
      ASSERT_TRUE(Decoded(Encoded(block, form, *coder), block.size(), *coder) == block) << base;
  }
}

TEST(CodecTest, NoStoredBitCanChangeUnnoticed) {
  for (const BlockKind kind : test::kBlockKinds) {
    const std::string block = test::BytesOfKind(kind, 700, 3);
    std::vector<std::byte> stored = Encoded(block, MeasureBlock(BytesOf(block)), FastestCoder());
    for (size_t bit = 0; bit < 8 * stored.size(); ++bit) {
      stored[bit / 8] ^= std::byte{1} << bit % 8;
      for (const GroupCoder* coder : Coders())
        ASSERT_TRUE(Decoded(stored, block.size(), *coder) != block) << bit;
      stored[bit / 8] ^= std::byte{1} << bit % 8;
    }
  }
}

TEST(CodecTest, ABlockThatChangesAfterItIsMeasuredStaysWithinItsSize) {
  const std::string noise = test::RandomBytes(kBlockBytes, 4);
  for (const BlockKind kind : {BlockKind::kBf16, BlockKind::kF32, BlockKind::kWidenedBf16}) {
    const BlockForm form = MeasureBlock(BytesOf(test::BytesOfKind(kind, kBlockBytes, 5)));
    for (const GroupCoder* coder : Coders())
      EXPECT_EQ(Decoded(Encoded(noise, form, *coder), kBlockBytes, *coder), std::nullopt);
  }
}

}  // namespace
}  // namespace ckptd
