// Carries plans out on plain strings, by the rules that the server applies.

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <random>
#include <span>
#include <utility>
#include <vector>

#include "client/plan/capture_plan.h"
#include "client/plan/coverage.h"
#include "client/plan/get_planner.h"
#include "client/plan/put_planner.h"
#include "client/plan/restore_plan.h"
#include "common/digest.h"
#include "common/layout/box.h"
#include "common/layout/slot_layout.h"
#include "common/limits.h"
#include "common/net/link_messages.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/checks.h"

namespace ckptd::client {
namespace {

int64_t Below(std::mt19937_64& random, uint64_t limit) {
  return static_cast<int64_t>(random() % limit);
}

Box RandomBox(std::mt19937_64& random, const Shape& shape) {
  Box box = Box::Whole(shape);
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (random() % 3 == 0) continue;
    box.offset[axis] = Below(random, shape[axis]);
    box.size[axis] = 1 + Below(random, shape[axis] - box.offset[axis]);
  }
  return box;
}

TEST(PatternTest, AgreesWithIndexArithmetic) {
  std::mt19937_64 random(1);
  for (int round = 0; round < 3000; ++round) {
    Shape shape(random() % 5);
    Shape strides;
    for (int64_t& length : shape) length = 1 + Below(random, 4);
    if (round % 2 == 0) {
      for (size_t i = 0; i < shape.size(); ++i) strides.push_back(Below(random, 9) - 2);
    }
    const Box box = RandomBox(random, shape);
    const Pattern pattern = Pattern::Of(box, shape, strides, 16);
    ASSERT_EQ(pattern.bytes(), 2 * box.Elements());
    for (uint64_t element = 0; element < box.Elements(); ++element) {
      int64_t expected = 0;
      int64_t dense = 1;
      auto rest = static_cast<int64_t>(element);
      for (size_t axis = shape.size(); axis-- > 0; dense *= shape[axis]) {
        expected +=
            (box.offset[axis] + rest % box.size[axis]) * (strides.empty() ? dense : strides[axis]);
        rest /= box.size[axis];
      }
      ASSERT_EQ(pattern.OffsetOf(2 * element + 1), 2 * expected + 1) << round;
    }
  }
}

TEST(PatternTest, CutsRowsOfSubByteElements) {
  const Pattern pattern = Pattern::Of({{1, 4}, {2, 4}}, {3, 12}, {}, 6);
  EXPECT_EQ(pattern.run, 3);
  EXPECT_EQ(pattern.OffsetOf(0), 12);
  EXPECT_EQ(pattern.OffsetOf(3), 21);
  EXPECT_TRUE(Pattern::Of(Box::Whole({2, 3}), {2, 3}, {}, 4).dense());
}

TEST(PutPlannerTest, EveryBlockGoesOnceIntoASlotThatHoldsIt) {
  std::mt19937_64 random(2);
  const v1::Shard shard;
  const std::vector<Digest> digests(200);
  std::deque<Region> regions;
  std::vector<uint64_t> sent;
  uint64_t slots = 0;
  PutPlanner planner([&](const Batch& batch) {
    uint64_t used = 0;
    for (const v1::Piece& piece : batch.request.pieces()) {
      EXPECT_EQ(piece.offset(), sent[piece.shard()]);
      EXPECT_EQ(piece.offset() % kBlockBytes, 0);
      sent[piece.shard()] += piece.length();
      used = NextPieceOffset(used) + piece.length();
    }
    EXPECT_LE(used, kSlotBytes);
    EXPECT_LE(batch.spans.size(), kMaxPiecesPerSlot);
    EXPECT_LE(batch.request.ByteSizeLong(), kMaxLinkMessageBytes);
    ++slots;
    return absl::OkStatus();
  });
  uint64_t total = 0;
  for (uint64_t i = 0; i < 3000; ++i) {
    regions.push_back({nullptr, {.run = 1 + random() % (i < 1000 ? 12 * kMiB : 300)}});
    total += regions.back().pattern.run;
    sent.push_back(0);
    ASSERT_OK(planner.Add({&shard, i, nullptr, Span::Whole(regions.back()), digests}));
  }
  ASSERT_OK(planner.Flush());
  for (size_t i = 0; i < sent.size(); ++i) ASSERT_EQ(sent[i], regions[i].pattern.run);
  EXPECT_LT(slots, total / kSlotBytes * 102 / 100 + 5);
}

TEST(GetPlannerTest, AsksForExactlyTheBoxInPiecesThatFit) {
  std::mt19937_64 random(3);
  for (int round = 0; round < 300; ++round) {
    const Shape shape = {1 + Below(random, 6), 1 + Below(random, round % 2 == 0 ? 40 : 2000),
                         1 + Below(random, round % 2 == 0 ? 400000 : 3000)};
    v1::Shard stored;
    std::vector<uint64_t> starts = {0};
    for (uint64_t left = Box::Whole(shape).Elements(); left > 0;) {
      v1::Extent& extent = *stored.add_extents();
      extent.set_pack(random() % 2);
      extent.set_offset(64 * (random() % kGiB));
      extent.set_length(std::min(left, kBlockBytes * (1 + random() % 150)));
      left -= extent.length();
      starts.push_back(starts.back() + extent.length());
    }
    const Pattern from = Pattern::Of(RandomBox(random, shape), shape, {}, 8);
    uint64_t position = 0;
    GetPlanner planner(v1::Request::GET, [&](const Batch& batch) {
      ReadLayout layout;
      for (const v1::Piece& piece : batch.request.pieces()) {
        const uint64_t last =
            piece.offset() + uint64_t{piece.repeats()} * piece.stride() + piece.length() - 1;
        EXPECT_EQ(piece.offset(), from.OffsetOf(position));
        position += PieceBytes(piece);
        EXPECT_EQ(last, from.OffsetOf(position - 1));
        const auto index = std::ranges::upper_bound(starts, piece.offset()) - starts.begin() - 1;
        EXPECT_LT(last, starts[index + 1]);
        EXPECT_TRUE(layout.Reserve(piece.repeats() > 0 ? PieceBytes(piece) : 0));
        EXPECT_TRUE(layout.Add(ReadsOf(stored, {piece.offset(), last + 1})[0]));
      }
      return absl::OkStatus();
    });
    ASSERT_OK(planner.Add(stored, 0, from, nullptr, {nullptr, 0, from.bytes()}));
    ASSERT_OK(planner.Flush());
    ASSERT_EQ(position, from.bytes()) << round;
  }
}

// Blocks of any size from the smallest on, so that either the slot or the count of blocks is the
// limit.
TEST(GetPlannerTest, EqualShardsFitTheSlotEachOnItsOwn) {
  for (const uint32_t size : {uint32_t{kBlockBytes}, 48'000U}) {
    v1::Shard stored;
    AppendExtent(stored, 0, {0, uint64_t{16} * size}, BlockSizes(size < kBlockBytes ? 16 : 0, size),
                 kMiB);
    const Region to{nullptr, {.run = kMiB}};
    uint64_t asked = 0;
    GetPlanner planner(v1::Request::GET, [&](const Batch& batch) {
      EXPECT_LE(OffsetsInPut(batch.request).back(), kSlotBytes);
      asked += batch.bytes;
      return absl::OkStatus();
    });
    for (int copy = 0; copy < 40; ++copy)
      ASSERT_OK(planner.Add(stored, copy, to.pattern, nullptr, Span::Whole(to)));
    ASSERT_OK(planner.Flush());
    EXPECT_EQ(asked, 40 * kMiB);
  }
}

TEST(GetPlannerTest, TakesWholeEncodedBlocksAsTheyAreAndHasTheServerCutTheRest) {
  std::mt19937_64 random(5);
  for (int round = 0; round < 200; ++round) {
    const Shape shape = {1 + Below(random, 300), round % 2 == 0 ? 600'000 : 5000};
    const uint64_t largest = round % 3 == 0 ? 1 : kBlockBytes / 16;
    v1::Shard stored;
    for (uint64_t left = RoundUp(Box::Whole(shape).Elements(), kBlockBytes), at = 0; left > 0;) {
      BlockSizes sizes(std::min(left / kBlockBytes, 1 + random() % (largest == 1 ? 576 : 64)));
      const uint64_t start = at;
      for (uint32_t& size : sizes) at += size = 16 * (1 + random() % largest);
      AppendExtent(stored, 0, {start, at}, sizes, sizes.size() * kBlockBytes);
      left -= sizes.size() * kBlockBytes;
    }
    Box box = RandomBox(random, shape);
    if (round % 4 < 2) box = {{box.offset[0], 0}, {box.size[0], shape[1]}};
    const Pattern from = Pattern::Of(box, shape, {}, 8);
    const Region to{nullptr, {.run = from.bytes()}};
    Coverage coverage;
    uint64_t asked = 0;
    uint64_t cut = 0;
    GetPlanner planner(v1::Request::GET, [&](const Batch& batch) {
      ReadLayout layout;
      auto span = batch.spans.begin();
      for (const v1::Piece& piece : batch.request.pieces()) {
        EXPECT_EQ(piece.offset(), from.OffsetOf(span++->offset));
        const uint64_t end =
            piece.offset() + uint64_t{piece.repeats()} * piece.stride() + piece.length();
        const PackReads reads = ReadsOf(stored, {piece.offset(), end});
        EXPECT_EQ(reads.size(), 1);
        EXPECT_EQ(batch.needs_codec(),
                  std::ranges::equal(piece.block_sizes(), reads[0].block_sizes));
        EXPECT_TRUE(layout.Reserve(batch.needs_codec() ? 0 : PieceBytes(piece)));
        EXPECT_TRUE(layout.Add(reads[0]));
      }
      EXPECT_LE(CountBlocks(batch.spans), kMaxBlocksPerSlot);
      EXPECT_LE(batch.request.ByteSizeLong(), kMaxLinkMessageBytes);
      coverage.Add(batch.spans);
      asked += batch.bytes;
      cut += batch.needs_codec() ? 0 : batch.bytes;
      return absl::OkStatus();
    });
    ASSERT_OK(planner.Add(stored, 0, from, nullptr, Span::Whole(to)));
    ASSERT_OK(planner.Flush());
    ASSERT_EQ(asked, from.bytes()) << round;
    ASSERT_TRUE(coverage.Missing(&to, asked).empty());
    if (from.dense()) {
      ASSERT_LT(cut, 2 * kBlockBytes);
    }
  }
}

// Each try cuts its batches by other stripes, and only some of them land.
TEST(GetPlannerTest, TriesThatAreCutDifferentlyAskForEveryByteThatHasNotLanded) {
  std::mt19937_64 random(4);
  for (int round = 0; round < 40; ++round) {
    const Shape shape = {1 + Below(random, 300), 1 + Below(random, 60000)};
    v1::Shard stored;
    for (uint64_t left = Box::Whole(shape).Elements(); left > 0;) {
      v1::Extent& extent = *stored.add_extents();
      extent.set_pack(random() % 4);
      extent.set_offset(64 * (random() % kGiB));
      extent.set_length(std::min(left, kBlockBytes * (1 + random() % 20)));
      left -= extent.length();
    }
    const Pattern from = Pattern::Of(RandomBox(random, shape), shape, {}, 8);
    const Region to;
    Coverage coverage;
    std::string times_landed(from.bytes(), 0);
    for (const uint32_t stripes : {4, 1, 3, 2}) {
      const auto land = [&](const Batch& batch) {
        if (stripes != 2 && random() % 2 == 0) return absl::OkStatus();
        auto piece = batch.request.pieces().begin();
        for (const Span& span : batch.spans) {
          EXPECT_EQ(piece++->offset(), from.OffsetOf(span.offset));
          for (char& times : std::span(times_landed).subspan(span.offset, span.length)) ++times;
        }
        coverage.Add(batch.spans);
        return absl::OkStatus();
      };
      GetPlanner planner(v1::Request::GET, land, {0, 1 % stripes, 2 % stripes, 3 % stripes});
      for (const Span& span : coverage.Missing(&to, from.bytes())) {
        ASSERT_OK(planner.Add(stored, 0, from, nullptr, span));
      }
      ASSERT_OK(planner.Flush());
    }
    ASSERT_EQ(times_landed.find_first_not_of('\1'), std::string::npos) << round;
    ASSERT_TRUE(coverage.Missing(&to, from.bytes()).empty());
  }
}

TEST(CoverageTest, JoinsSpansInAnyOrderAndTellsWhatIsLeft) {
  const Region region;
  const Region other;
  Coverage coverage;
  const auto missing = [&](const Region& of) {
    std::vector<std::pair<uint64_t, uint64_t>> spans;
    for (const Span& span : coverage.Missing(&of, 100))
      spans.emplace_back(span.offset, span.length);
    return spans;
  };
  using testing::ElementsAre;
  using testing::Pair;
  coverage.Add({{{&region, 50, 10}, {&region, 10, 10}, {&region, 20, 5}}});
  EXPECT_THAT(missing(region), ElementsAre(Pair(0, 10), Pair(25, 25), Pair(60, 40)));
  coverage.Add({{{&region, 5, 94}}});
  EXPECT_THAT(missing(region), ElementsAre(Pair(0, 5), Pair(99, 1)));
  EXPECT_THAT(missing(other), ElementsAre(Pair(0, 100)));
}

TEST(CapturePlanTest, ByDefaultTheHostIsUsedOnlyWhereThatEndsTheWait) {
  using enum CopyTarget;
  using testing::ElementsAre;
  const std::vector<Candidate> state = {{kGiB, 0}, {kMiB, 0}, {64, 0, true}, {10, std::nullopt}};
  EXPECT_THAT(PlanCapture(state, {{2 * kGiB}}), ElementsAre(kGpu, kGpu, kGpu, kHost));
  EXPECT_THAT(PlanCapture(state, {{kGiB + 64}}), ElementsAre(kGpu, kHost, kGpu, kHost));
  EXPECT_THAT(PlanCapture(state, {{kGiB + 64}, {}, true}),
              ElementsAre(kGpu, kInPlace, kGpu, kInPlace));
  EXPECT_THAT(PlanCapture(state, {{kGiB}}), ElementsAre(kInPlace, kGpu, kGpu, kInPlace));
  EXPECT_THAT(PlanCapture(state, {{0}, 2 * kMiB}), ElementsAre(kInPlace, kHost, kHost, kHost));
  EXPECT_THAT(PlanCapture(state, {{0}, 0}), ElementsAre(kInPlace, kInPlace, kHost, kInPlace));
  EXPECT_THAT(PlanCapture({&state[3], 1}, {}), ElementsAre(kInPlace));
}

v1::Shard EmptyTensor(const char* name, const char* dtype, std::optional<int32_t> rank = {}) {
  v1::Shard shard;
  shard.set_name(name);
  shard.set_dtype(dtype);
  shard.add_shape(0);
  shard.add_offset(0);
  shard.add_size(0);
  if (rank) shard.set_rank(*rank);
  return shard;
}

absl::Status ReadInto(ManifestIndex& index, const std::vector<v1::Shard>& shards) {
  v1::ReadManifestRequest request;
  request.set_entries_only(true);
  return index.Read(request, [&](const v1::ReadManifestRequest&, v1::ReadManifestReply& reply) {
    for (const v1::Shard& shard : shards) {
      *reply.add_shards() = shard;
      reply.add_numbers(0);
    }
    return absl::OkStatus();
  });
}

TEST(ManifestIndexTest, RefusesShardsOfOneNameThatDisagreeOrStandApart) {
  const auto reads = [](const std::vector<v1::Shard>& shards) {
    ManifestIndex index;
    return ReadInto(index, shards).ok();
  };
  const v1::Shard shard = EmptyTensor("a", "I32");
  v1::Shard matrix = shard;
  matrix.add_shape(0);
  EXPECT_TRUE(reads({shard, shard, EmptyTensor("b", "I32", 0), EmptyTensor("b", "I64", 1)}));
  EXPECT_FALSE(reads({shard, EmptyTensor("a", "I64")}));
  EXPECT_FALSE(reads({shard, matrix}));
  EXPECT_FALSE(reads({shard, EmptyTensor("b", "I32"), shard}));
  EXPECT_FALSE(reads({shard, EmptyTensor("a", "I32", 0)}));
  EXPECT_FALSE(reads({EmptyTensor("a", "I32", 1), EmptyTensor("a", "I32", 0)}));
}

TEST(PlanRestoreTest, FindsTheShardsOfEachOfManyViewsInAnyOrder) {
  constexpr int64_t kShards = 3000;
  const auto part = [](int64_t offset, int64_t size) {
    v1::Shard shard;
    shard.set_name("a");
    shard.set_dtype("U8");
    shard.add_shape(2 * kShards);
    shard.add_offset(offset);
    shard.add_size(size);
    return shard;
  };
  std::vector<std::byte> bytes(2 * kShards);
  State state;
  std::vector<v1::Shard> shards;
  for (int64_t at = 0; at < 2 * kShards; at += 2) {
    v1::Shard& shard = shards.emplace_back(part(at, 2));
    shard.set_digest(std::string(sizeof(Digest), 'x'));
    shard.add_extents()->set_length(2);
    if (at > 0)
      state.push_back(
          {.shard = std::make_shared<v1::Shard>(part(at - 1, 2)), .data = &bytes[at - 1]});
  }
  for (int round = 0; round < 2; ++round, std::ranges::reverse(shards)) {
    ManifestIndex index;
    ASSERT_OK(ReadInto(index, shards));
    MemoryMap memories;
    EXPECT_EQ(test::Must(PlanRestore(state, index, {}, memories)).reads.size(), 2 * state.size());
  }
}

TEST(PlanRestoreTest, RefusesAShardOfAnotherTypeThanItsView) {
  ManifestIndex index;
  ASSERT_OK(ReadInto(index, {EmptyTensor("a", "I64")}));
  MemoryMap memories;
  const State state = {{.shard = std::make_shared<v1::Shard>(EmptyTensor("a", "I32"))}};
  EXPECT_FAILS(PlanRestore(state, index, {}, memories), absl::StatusCode::kDataLoss, "two types");
}

}  // namespace
}  // namespace ckptd::client
