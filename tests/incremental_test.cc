// Saves that refer to the latest checkpoint's bytes, and readers that share reads of them.

#include <sys/stat.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <vector>

#include "client/plan/changed_blocks.h"
#include "common/limits.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/floats.h"
#include "tests/support/test_server.h"

namespace ckptd::test {
namespace {

using Tensors = std::vector<std::string>;

// Tensors of 1 MiB, each from its seed.
Tensors Made(const std::vector<uint64_t>& seeds) {
  Tensors tensors;
  tensors.reserve(seeds.size());
  for (const uint64_t seed : seeds) tensors.push_back(RandomBytes(kMiB, seed));
  return tensors;
}

ckpt::State StateOver(Tensors& tensors) {
  ckpt::State state;
  for (size_t i = 0; i < tensors.size(); ++i)
    state.AddBlob(std::to_string(i), tensors[i].data(), tensors[i].size());
  return state;
}

// Returns how many MiB it sent.
uint64_t SaveSeeds(ckpt::Run& run, int64_t step, const std::vector<uint64_t>& seeds) {
  Tensors tensors = Made(seeds);
  return Must(SaveState(run, step, StateOver(tensors))).bytes_sent / kMiB;
}

testing::AssertionResult Holds(ckpt::Run& run, int64_t step, const std::vector<uint64_t>& seeds) {
  Tensors tensors(seeds.size(), std::string(kMiB, '\0'));
  const ckpt::Result<ckpt::Report> restored = Must(run.Find(step)).Restore(StateOver(tensors));
  return restored.ok() ? testing::AssertionResult(tensors == Made(seeds)) : IsOk(restored);
}

class Incremental : public testing::Test {
 protected:
  FakeDisk disk_{kFakeDirectories};
  TestServer server_{disk_};
  ckpt::Run run_ = server_.Open();
};

TEST_F(Incremental, SendsOnlyWhatTheLatestLacksUnlessAskedNotTo) {
  EXPECT_EQ(SaveSeeds(run_, 0, {1, 2, 3}), 3);
  EXPECT_EQ(SaveSeeds(run_, 1, {3, 2, 4}), 1);
  server_.Restart();
  run_ = server_.Open();
  EXPECT_EQ(SaveSeeds(run_, 2, {3, 2, 4}), 0);
  EXPECT_TRUE(Holds(run_, 2, {3, 2, 4}));
  ckpt::Run full = server_.Open({.incremental = false});
  EXPECT_EQ(SaveSeeds(full, 3, {3, 2, 4}), 3);
  ckpt::Run other = server_.Open({}, "other");
  EXPECT_EQ(SaveSeeds(other, 0, {3, 2, 4}), 3);
}

TEST_F(Incremental, SendsOnlyTheBlocksThatHaveChanged) {
  for (const char* compression : {"on", "off"}) {
    ckpt::Run run = server_.Open({.keep_last = 2, .compression = compression}, compression);
    std::string bytes = BytesOfKind(BlockKind::kBf16, 9 * kMiB + 100, 1);
    ASSERT_OK(SaveBytes(run, 0, bytes));
    for (int64_t step = 1; step < 4; ++step) {
      const std::string before = bytes;
      for (const uint64_t at : {step * kMiB - 1, step * kMiB, 8 * kMiB + 5, 9 * kMiB + 99})
        ++bytes[at];
      EXPECT_EQ(Must(SaveBytes(run, step, bytes)).bytes_sent, 3 * kBlockBytes + 100);
      EXPECT_TRUE(Must(RestoreBytes(run.Find(step - 1))) == before);
      EXPECT_TRUE(Must(RestoreBytes(run.Find(step))) == bytes);
    }
    EXPECT_OK(Must(run.Find()).Verify());
  }
}

TEST_F(Incremental, TheBlocksOfAPackThatFailedACheckAreSentAgain) {
  std::string bytes = RandomBytes(kMiB, 1);
  ASSERT_OK(SaveBytes(run_, 0, bytes));
  disk_.FlipBit(disk_.Paths(".pack")[0], 5);
  EXPECT_FAILS(Must(run_.Find()).Verify(), ckpt::Code::kCorrupt, "damaged");
  ++bytes.back();
  EXPECT_EQ(Must(SaveBytes(run_, 1, bytes)).bytes_sent, kMiB);
}

TEST_F(Incremental, BlocksThatTwoShardsShareCountOnceTowardsAPacksUse) {
  Tensors tensors = Made({1, 1});
  ASSERT_OK(SaveState(run_, 0, StateOver(tensors)));
  for (size_t at = 0; at < 2; ++at)
    tensors[at].replace(0, 10 * kBlockBytes, RandomBytes(10 * kBlockBytes, 5 + at));
  EXPECT_EQ(Must(SaveState(run_, 1, StateOver(tensors))).bytes_sent, 20 * kBlockBytes);
  // The first pack is under half in use.
  EXPECT_EQ(Must(SaveState(run_, 2, StateOver(tensors))).bytes_sent, 12 * kBlockBytes);
}

TEST(ChangedBlocks, AreJoinedRatherThanCutAShardIntoTooManyPieces) {
  const std::vector<Digest> before(100'000, {1, 1});
  std::vector<Digest> now = before;
  for (size_t at = 0; at < 9000; at += 2) now[at] = {2, 2};
  now[50'000] = {2, 2};
  EXPECT_EQ(client::BlocksToSend(now, AsBytes(before)), (Ranges{{0, 8999}, {50'000, 50'001}}));
}

TEST_F(Incremental, ItsBaseMayBeRemovedBeforeTheCommit) {
  SaveSeeds(run_, 0, {1, 2});
  Tensors tensors = Made({1, 3});
  ckpt::Save save = Must(run_.StartSave(1, StateOver(tensors), {.hold = true}));
  ASSERT_OK(save.WaitCaptured());
  ASSERT_OK(server_.Open().Remove(0));
  save.Commit();
  EXPECT_EQ(Must(save.WaitDurable()).bytes_sent, kMiB);
  EXPECT_TRUE(Holds(run_, 1, {1, 3}));
}

TEST_F(Incremental, WhatFailedACheckIsNeverReferredToAgain) {
  SaveSeeds(run_, 0, {1, 2});
  disk_.FlipBit(disk_.Paths(".pack")[0], 5);
  Tensors tensors = Made({1, 2});
  ckpt::Save open = Must(run_.StartSave(1, StateOver(tensors), {.hold = true}));
  ASSERT_OK(open.WaitCaptured());
  EXPECT_FAILS(Must(run_.Find()).Verify(), ckpt::Code::kCorrupt, "damaged");
  open.Commit();
  EXPECT_FAILS(open.WaitDurable(), ckpt::Code::kAborted, "has just failed a check; save again");

  const std::unique_ptr<FakeDisk> later = disk_.AfterPowerCut();
  const TestServer restarted(*later);
  ckpt::Run run = restarted.Open({.keep_last = 1});
  EXPECT_EQ(SaveSeeds(run, 1, {1, 2}), 2);
  EXPECT_TRUE(Holds(run, 1, {1, 2}));
  ASSERT_OK(run.Remove(0));
  EXPECT_TRUE(Eventually([&] { return later->Paths(".suspect").empty(); }));
}

TEST_F(Incremental, AMissingPackOrADamagedDigestIsSentAgain) {
  SaveSeeds(run_, 0, {1});
  ASSERT_OK(disk_.Remove(disk_.Paths(".pack")[0]));
  EXPECT_EQ(SaveSeeds(run_, 1, {1}), 1);
  ASSERT_OK(run_.Remove(0));
  disk_.FlipBitOfManifest(disk_.Paths(".manifest")[0], 200);
  EXPECT_EQ(SaveSeeds(run_, 2, {1}), 1);
  EXPECT_TRUE(Holds(run_, 2, {1}));
}

TEST(IncrementalAge, OldBytesAreSentAgain) {
  const TestServer server("tcp", {.reference_age = absl::ZeroDuration()});
  ckpt::Run run = server.Open();
  for (const int step : {0, 1}) EXPECT_EQ(SaveSeeds(run, step, {1}), 1);
}

TEST_F(Incremental, APackThatIsUnderHalfInUseIsLeftBehind) {
  ckpt::Run run = server_.Open({.keep_last = 1});
  SaveSeeds(run, 0, {1, 2, 3, 4});
  const std::string first = disk_.Paths(".pack")[0];
  EXPECT_EQ(SaveSeeds(run, 1, {1, 5, 6, 7}), 3);
  EXPECT_EQ(SaveSeeds(run, 2, {1, 5, 6, 7}), 1);
  EXPECT_EQ(SaveSeeds(run, 3, {1, 5, 6, 7}), 0);
  EXPECT_TRUE(Eventually([&] { return std::ranges::count(disk_.Paths(".pack"), first) == 0; }));
}

TEST_F(Incremental, GapsTooSmallToFreeStillCountAsOutOfUse) {
  constexpr size_t kSmall = 16 * kKiB;
  Tensors tensors(30);
  const auto save = [&](int64_t step, size_t keep_every) {
    for (size_t i = 0; i < tensors.size(); ++i) {
      if (step == 0 || i % keep_every != 0) tensors[i] = RandomBytes(kSmall, 100 * step + i);
    }
    return Must(SaveState(run_, step, StateOver(tensors))).bytes_sent / kSmall;
  };
  EXPECT_EQ(save(0, 1), 30);
  EXPECT_EQ(save(1, 3), 20);
  EXPECT_EQ(save(2, 1), 10);
}

TEST(IncrementalSpace, RemovingAnyCheckpointFreesWhatOnlyItHeld) {
  TestServer server;
  ckpt::Run run = server.Open();
  std::mt19937 random(1);
  std::vector<uint64_t> seeds = {0, 1, 2, 3, 4, 5, 6, 7};
  std::map<int64_t, std::vector<uint64_t>> saved;
  for (int64_t step = 0; step < 6; ++step) {
    seeds[4 * (step % 2) + random() % 2] = 100 + step;
    ASSERT_EQ(SaveSeeds(run, step, saved[step] = seeds), step == 0 ? 8 : 1);
  }
  for (const int64_t step : {2, 0, 5, 3, 1, 4}) {
    ASSERT_OK(run.Remove(step));
    saved.erase(step);
    std::set<uint64_t> needed;
    for (const auto& [other, held] : saved) {
      EXPECT_TRUE(Holds(run, other, held));
      needed.insert(held.begin(), held.end());
    }
    uint64_t used = 0;
    for (const auto& pack : server.Packs()) {
      struct stat facts{};
      ASSERT_EQ(stat(pack.c_str(), &facts), 0);
      used += facts.st_blocks * 512;
    }
    EXPECT_EQ(used / kMiB, needed.size()) << "after step " << step;
    server.Restart();
    run = server.Open();
  }
}

class Readers : public testing::Test {
 protected:
  static constexpr uint64_t kSize = 48 * kMiB;

  // Returns how many times over the disks were read, by readers that are all open at once.
  double Read(uint64_t cache_bytes, int readers, bool each_its_own_part) {
    const TestServer server(disk_, {.cache_bytes = cache_bytes});
    ckpt::Run run = server.Open();
    const std::string bytes = RandomBytes(kSize, 1);
    EXPECT_OK(SaveBytes(run, 0, bytes));
    std::vector<ckpt::Checkpoint> found;
    while (std::ssize(found) < readers) found.push_back(Must(run.Find()));
    for (int reader = 0; reader < readers; ++reader) {
      std::string part(each_its_own_part ? kSize / readers : kSize, '\0');
      const int64_t offset = each_its_own_part ? reader * std::ssize(part) : 0;
      ckpt::State state;
      state.Add("w", {.data = part.data(),
                      .dtype = ckpt::DType::kU8,
                      .shape = {std::ssize(part)},
                      .global_shape = {kSize},
                      .offset = {offset}});
      EXPECT_OK(found[reader].Restore(state));
      EXPECT_TRUE(part == bytes.substr(offset, part.size()));
    }
    const double times = static_cast<double>(disk_.bytes_read()) / kSize;
    EXPECT_OK(found[0].Verify());
    EXPECT_EQ(disk_.bytes_read(), (times + 1) * kSize) << "a check is of the disk";
    return times;
  }

  FakeDisk disk_{kFakeDirectories};
};

// They take turns here, which is the worst case: the first has finished before a second is seen.
TEST_F(Readers, OfTheSameBytesShareReads) { EXPECT_EQ(Read(kGiB, 5, false), 2); }

TEST_F(Readers, KeepTheCacheWithinItsSize) {
  Read(32 * kMiB, 2, false);
  EXPECT_GT(disk_.bytes_cached(), 0);
  EXPECT_LE(disk_.bytes_cached(), 32 * kMiB);
}

TEST_F(Readers, OfDifferentBytesUseNoCache) {
  EXPECT_EQ(Read(kGiB, 4, true), 1);
  EXPECT_EQ(disk_.bytes_cached(), 0);
}

}  // namespace
}  // namespace ckptd::test
