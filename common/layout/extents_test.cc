#include "common/layout/extents.h"

#include <algorithm>
#include <cstdint>
#include <random>
#include <vector>

#include "common/limits.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace ckptd {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

constexpr uint64_t kB = kBlockBytes;

v1::Shard TwoExtents() {
  v1::Shard shard;
  shard.set_first_block(100);
  AppendExtent(shard, 7, {64, 64 + kB});
  AppendExtent(shard, 7, {64 + kB, 64 + 3 * kB});
  AppendExtent(shard, 2, {0, kB + 10});
  return shard;
}

TEST(ExtentsTest, BytesThatFollowEachOtherInAPackAreOneExtent) {
  EXPECT_THAT(ReadsOf(TwoExtents()),
              ElementsAre(PackRead{7, {64, 64 + 3 * kB}, {0, 3 * kB}, 100},
                          PackRead{2, {0, kB + 10}, {3 * kB, 4 * kB + 10}, 103}));
}

TEST(ExtentsTest, ARangeIsWidenedToBlocksAndCutBetweenExtents) {
  EXPECT_THAT(ReadsOf(TwoExtents(), {3 * kB - 1, 3 * kB + 1}),
              ElementsAre(PackRead{7, {64 + 2 * kB, 64 + 3 * kB}, {2 * kB, 3 * kB}, 102},
                          PackRead{2, {0, kB}, {3 * kB, 4 * kB}, 103}));
}

TEST(ExtentsTest, BytesThatTheShardLacksGiveNoRead) {
  EXPECT_THAT(ReadsOf(TwoExtents(), {4 * kB + 10, 9 * kB}), IsEmpty());
  EXPECT_THAT(ReadsOf(TwoExtents(), {5, 5}), IsEmpty());
  EXPECT_THAT(ReadsOf(TwoExtents(), {UINT64_MAX - 1, 3}), IsEmpty());
}

TEST(ExtentsTest, APrefixIsWholeBlocksOrTheWholeRead) {
  const PackRead read = ReadsOf(TwoExtents())[1];
  EXPECT_EQ(read.Prefix(kB + 10), read);
  EXPECT_EQ(read.Prefix(kB + 9).stored, (Range{0, kB}));
  EXPECT_EQ(read.Prefix(kB - 1).bytes.length(), 0);
}

TEST(ExtentsTest, EncodedBlocksLieWhereTheirSizesPutThem) {
  v1::Shard shard;
  shard.set_dtype("U8");
  shard.add_size(3 * kB + 500);
  AppendExtent(shard, 1, {0, kB});
  AppendExtent(shard, 1, {kB, 2 * kB + 516}, BlockSizes{16, kB, 500}, 2 * kB + 500);
  ASSERT_TRUE(CheckExtents(shard).ok());
  const PackRead read = ReadsOf(shard)[1];
  EXPECT_EQ(read, (PackRead{1, {kB, 2 * kB + 516}, {kB, 3 * kB + 500}, 1, {16, kB, 500}}));
  EXPECT_EQ(read.Covering({2 * kB + 1, 2 * kB + 2}),
            (PackRead{1, {kB + 16, 2 * kB + 16}, {2 * kB, 3 * kB}, 2, {kB}}));
  EXPECT_EQ(read.Prefix(kB + 15).bytes, (Range{kB, 2 * kB}));
  EXPECT_EQ(read.Prefix(15).bytes.length(), 0);
  for (const uint32_t wrong : {0, 499, 512}) {
    shard.mutable_extents(1)->set_block_sizes(2, wrong);
    EXPECT_FALSE(CheckExtents(shard).ok()) << wrong;
  }
}

TEST(ExtentsTest, ReadsGiveEachWantedBlockOnceFromWhereItWasStored) {
  std::mt19937_64 random(1);
  for (int round = 0; round < 500; ++round) {
    v1::Shard shard;
    std::vector<std::pair<uint32_t, uint64_t>> places;  // Of each block.
    for (uint64_t left = 1 + random() % 5; left > 0; --left) {
      const uint32_t pack = random() % 3;
      const uint64_t offset = random() % 4 * kB;
      const uint64_t blocks = 1 + random() % 6;
      AppendExtent(shard, pack, {offset, offset + blocks * kB});
      for (uint64_t block = 0; block < blocks; ++block)
        places.emplace_back(pack, offset + block * kB);
    }
    const uint64_t begin = random() % (places.size() * kB);
    const Range wanted = {begin, begin + 1 + random() % (places.size() * kB - begin)};
    const uint64_t most = kB + random() % (4 * kB);
    uint64_t block = wanted.begin / kB;
    for (const PackRead& read : ReadsOf(shard, wanted, most)) {
      ASSERT_EQ(read.first_block, block);
      ASSERT_EQ(read.bytes.begin, block * kB);
      ASSERT_LE(read.bytes.length(), most);
      for (uint64_t at = read.stored.begin; at < read.stored.end; at += kB) {
        ASSERT_EQ(places[block++], std::pair(read.pack, at));
      }
    }
    ASSERT_EQ(block, BlockCount(wanted.end));
  }
}

}  // namespace

}  // namespace ckptd
