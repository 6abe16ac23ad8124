// What every Catalog must do, as a client sees it.
#include <cstdint>
#include <future>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "common/id.h"
#include "common/limits.h"
#include "tests/conformance/suites.h"

namespace ckptd::test {
namespace {

using ckpt::Code;
using testing::ElementsAre;

ckpt::State PairOf(std::string& frozen, std::string& trained) {
  ckpt::State state;
  state.AddBlob("frozen", &frozen);
  state.AddBlob("trained", &trained);
  return state;
}

TEST_P(CatalogSuite, FindsWhatWasCommittedAndNothingElseAlsoAfterARestart) {
  ckpt::Run run = Open();
  EXPECT_FAILS(run.Find(), Code::kNotFound, "has no checkpoints");
  const std::string large = RandomBytes(21 * kMiB + 3, 1);
  const ckpt::Id id = Must(SaveBytes(run, 3, large)).id;
  ASSERT_OK(SaveBytes(run, 7, ""));
  ASSERT_OK(SaveBytes(run, ckpt::kNext, "next"));
  ASSERT_OK(run.Pin(7));
  for (int restarts = 0; restarts < 2; ++restarts) {
    EXPECT_THAT(Steps(run), ElementsAre(3, 7, 8));
    EXPECT_TRUE(Must(run.List())[1].pinned);
    EXPECT_TRUE(Must(RestoreBytes(run.Find(id))) == large);
    EXPECT_OK(Must(run.Find(3)).Verify());
    EXPECT_EQ(Must(RestoreBytes(run.Find(7))), "");
    EXPECT_EQ(Must(RestoreBytes(run.Find())), "next");
    EXPECT_FAILS(run.Find(4), Code::kNotFound, "its latest step is 8");
    EXPECT_FAILS(run.Find(ckpt::NewAttempt()), Code::kNotFound, "has no checkpoint");
    if (restarts == 0) RestartAll();
  }
}

TEST_P(CatalogSuite, StepsOnlyRiseAndOnlyTheLatestIsOverwritten) {
  ckpt::Run run = Open();
  ASSERT_OK(SaveBytes(run, 1, "one"));
  ASSERT_OK(SaveBytes(run, 2, "two"));
  EXPECT_FAILS(SaveBytes(run, 2, "again"), Code::kConflict, "exists");
  EXPECT_FAILS(SaveBytes(run, 1, "again", {.overwrite = true}), Code::kConflict,
               "below its latest");
  ASSERT_OK(SaveBytes(run, 2, "newer", {.overwrite = true}));
  ASSERT_OK(run.Pin(2));
  EXPECT_FAILS(SaveBytes(run, 2, "newest", {.overwrite = true}), Code::kConflict, "pinned");
  EXPECT_THAT(Steps(run), ElementsAre(1, 2));
  EXPECT_EQ(Must(RestoreBytes(run.Find())), "newer");
}

TEST_P(CatalogSuite, OfTwoSavesOfAStepOneWins) {
  ckpt::Run slow = Open({}, "run", 0);
  ckpt::Run fast = Open({}, "run", 1);
  std::string bytes = "slow";
  ckpt::Save held = Must(slow.StartSave(1, StateOf(bytes), {.hold = true}));
  EXPECT_FAILS(fast.Find(), Code::kNotFound, "");
  ASSERT_OK(SaveBytes(fast, 1, "fast"));
  held.Commit();
  EXPECT_FAILS(held.WaitDurable(), Code::kConflict, "exists");
  EXPECT_EQ(Must(RestoreBytes(slow.Find())), "fast");
}

TEST_P(CatalogSuite, OfTwoJobsOnOneRunTheSecondIsRefusedAndRemovesNothing) {
  ckpt::Run first = Open({.keep_last = 1}, "run", 0);
  ckpt::Run second = Open({.keep_last = 1}, "run", 1);
  for (ckpt::Run* job : {&first, &second}) EXPECT_FAILS(job->Find(), Code::kNotFound, "");
  std::string bytes = "second";
  ckpt::Save under_way = Must(second.StartSave(100, StateOf(bytes), {.hold = true}));
  ASSERT_OK(SaveBytes(first, 10, "first"));
  under_way.Commit();
  EXPECT_FAILS(under_way.WaitDurable(), Code::kConflict, "is step 10, saved by");
  EXPECT_FAILS(SaveBytes(second, 200, "second"), Code::kConflict, "has not resumed from it");
  EXPECT_FAILS(SaveBytes(second, 10, "second"), Code::kConflict, "has not resumed from it");
  EXPECT_THAT(Steps(first), ElementsAre(10));

  EXPECT_EQ(Must(RestoreBytes(second.Find())), "first");
  ASSERT_OK(SaveBytes(second, 20, "second"));
  EXPECT_FAILS(SaveBytes(first, 30, "first"), Code::kConflict, "last resumed or saved");
  EXPECT_FAILS(SaveBytes(first, 20, "first", {.overwrite = true}), Code::kConflict, "is step 20");
}

TEST_P(CatalogSuite, AJobSavesOnlyOnTopOfWhatItResumedOrSaved) {
  for (const int step : {1, 2}) {
    ckpt::Run single = Open();
    ASSERT_OK(SaveBytes(single, step, "x"));
  }
  ckpt::Run job = Open({.must_resume = true});
  std::string bytes = "x";
  EXPECT_FAILS(SaveBytes(job, 3, "y"), Code::kConflict, "has not resumed");
  ASSERT_OK(Must(job.Find()).Restore(StateOf(bytes), {.peek = true}));
  ASSERT_OK(RestoreBytes(job.Find(1)));
  EXPECT_FAILS(SaveBytes(job, 3, "y"), Code::kConflict, "is step 2");
  ASSERT_OK(RestoreBytes(job.Find()));
  ASSERT_OK(SaveBytes(job, 3, "y"));
  ASSERT_OK(RestoreBytes(job.Find(2)));
  EXPECT_FAILS(SaveBytes(job, 4, "y"), Code::kConflict, "is step 3");
  job = Open();
  ASSERT_OK(RestoreBytes(job.Find()));
  ASSERT_OK(RestoreBytes(job.Find(1)));  // To evaluate it.
  ASSERT_OK(SaveBytes(job, 4, "y"));
  ASSERT_OK(job.Remove(4));
  EXPECT_OK(SaveBytes(job, 5, "y"));
}

TEST_P(CatalogSuite, EveryRankHearsThatTheJobDidNotResume) {
  ckpt::Run other = Open();
  ASSERT_OK(SaveBytes(other, 1, "x"));
  for (const int first : {0, 1}) {
    const ckpt::Id attempt = ckpt::NewAttempt();
    const auto open = [&](int rank) {
      return Open({.rank = rank, .world_size = 2, .attempt = attempt, .must_resume = true});
    };
    ckpt::Run early = open(first);
    ckpt::Run late = open(1 - first);
    std::string bytes = "y";
    ckpt::Result<ckpt::Save> save = early.StartSave(2, StateOf(bytes));
    EXPECT_FAILS(SaveBytes(late, 2, bytes), Code::kConflict, "has not resumed");
    EXPECT_FAILS(save.ok() ? save->WaitDurable() : save.status(), Code::kConflict, "not resumed");
  }
}

TEST_P(CatalogSuite, ADamagedCheckpointNamesASoundOneAndBlocksNoSave) {
  ckpt::Run run = Open();
  for (const int step : {10, 20, 30, 40})
    ASSERT_OK(SaveBytes(run, step, absl::StrCat("of ", step)));
  Rot("of 30");
  Rot("of 40");
  EXPECT_FAILS(Must(run.Find(30)).Verify(), Code::kCorrupt, "step 30 is damaged");
  EXPECT_FAILS(RestoreBytes(run.Find()), Code::kCorrupt, "the newest sound step is 20");
  RestartAll();
  ckpt::Run job = Open({.must_resume = true});
  EXPECT_TRUE(Must(job.List())[3].damaged);
  EXPECT_FAILS(SaveBytes(job, 30, "new"), Code::kConflict, "is step 20");
  ASSERT_OK(RestoreBytes(job.Find(20)));
  ASSERT_OK(SaveBytes(job, 30, "new"));
  EXPECT_THAT(Steps(job), ElementsAre(10, 20, 30));
  EXPECT_EQ(Must(RestoreBytes(job.Find())), "new");
}

TEST_P(CatalogSuite, AJobThatNeverResumedDeletesNoDamagedCheckpoint) {
  ckpt::Run run = Open();
  for (const int step : {10, 20}) ASSERT_OK(SaveBytes(run, step, absl::StrCat("of ", step)));
  Rot("of ");
  for (const int step : {10, 20})
    EXPECT_FAILS(Must(run.Find(step)).Verify(), Code::kCorrupt, "is damaged");
  const uint64_t before = PackBytes();
  ckpt::Run blind = Open({.keep_last = 1, .must_resume = true});
  for (const int step : {10, 11}) ASSERT_OK(SaveBytes(blind, step, "x"));
  EXPECT_THAT(Steps(blind), ElementsAre(11));
  ASSERT_OK(blind.RemoveAll());
  EXPECT_TRUE(Eventually([&] { return PackBytes() == before; }));
  EXPECT_FAILS(blind.Find(), Code::kNotFound, "");
}

TEST_P(CatalogSuite, ADamagedCheckpointDoesNotCountForRetention) {
  ckpt::Run run = Open({.keep_last = 2});
  for (const int step : {1, 2}) ASSERT_OK(SaveBytes(run, step, absl::StrCat("of ", step)));
  Rot("of 2");
  EXPECT_FAILS(Must(run.Find()).Verify(), Code::kCorrupt, "the newest sound step is 1");
  ASSERT_OK(SaveBytes(run, 3, "of 3"));
  EXPECT_THAT(Steps(run), ElementsAre(1, 2, 3));
  ASSERT_OK(SaveBytes(run, 4, "of 4"));
  EXPECT_TRUE(Eventually([&] { return Steps(run) == std::vector<int64_t>{3, 4}; }));
}

TEST_P(CatalogSuite, RanksThatNameDifferentServersCommitTogether) {
  const ckpt::Id attempt = ckpt::NewAttempt();
  const std::string whole = RandomBytes(18 * kMiB, 2);
  const int64_t third = 6 * kMiB;
  std::vector<std::future<ckpt::Status>> ranks;
  ranks.reserve(3);
  for (int rank = 0; rank < 3; ++rank) {
    ranks.push_back(std::async(std::launch::async, [&, rank] {
      ckpt::Run run = Open({.rank = rank, .world_size = 3, .attempt = attempt}, "run", rank);
      std::string part = whole.substr(rank * third, third);
      ckpt::State state;
      state.Add("w", {.data = part.data(),
                      .dtype = ckpt::DType::kU8,
                      .shape = {third},
                      .global_shape = {3 * third},
                      .offset = {rank * third}});
      return SaveState(run, 5, state).status();
    }));
  }
  for (std::future<ckpt::Status>& rank : ranks) EXPECT_OK(rank.get());
  EXPECT_TRUE(Must(RestoreBytes(Open().Find(5))) == whole);
}

TEST_P(CatalogSuite, RetentionSparesPinsAndWaitsForReaders) {
  ckpt::Run run = Open({.keep_last = 1});
  ASSERT_OK(SaveBytes(run, 1, "pinned"));
  ASSERT_OK(run.Pin(1));
  ASSERT_OK(SaveBytes(run, 2, "read"));
  std::optional<ckpt::Checkpoint> reading = Must(Open({}, "run", 1).Find(2));
  ASSERT_OK(SaveBytes(run, 3, "dropped"));
  ASSERT_OK(SaveBytes(run, 4, "latest"));
  EXPECT_THAT(Steps(run), ElementsAre(1, 2, 4));
  reading.reset();
  EXPECT_TRUE(Eventually([&] { return Steps(run) == std::vector<int64_t>{1, 4}; }));
}

TEST_P(CatalogSuite, RemovalIsAllOrNothingAndFreesTheSpaceOnceReadersAreDone) {
  ckpt::Run run = Open();
  const std::string bytes = RandomBytes(9 * kMiB, 3);
  ASSERT_OK(SaveBytes(run, 1, bytes));
  ASSERT_OK(SaveBytes(run, 2, "two"));
  ASSERT_OK(run.Pin(2));
  EXPECT_FAILS(run.Remove(2), Code::kConflict, "pinned");
  EXPECT_FAILS(run.RemoveAll(), Code::kConflict, "pinned");
  EXPECT_FAILS(run.Remove(3), Code::kNotFound, "no step 3");
  EXPECT_FAILS(run.Pin(3), Code::kNotFound, "no step 3");
  ASSERT_OK(run.Unpin(2));
  {
    const ckpt::Result<ckpt::Checkpoint> reading = Open({}, "run", 1).Find(1);
    EXPECT_EQ(Must(run.RemoveAll()), 2);
    EXPECT_FAILS(run.Find(1), Code::kNotFound, "has no checkpoints");
    EXPECT_TRUE(Eventually([&] { return PackBytes() <= copies() * bytes.size(); }));
    EXPECT_TRUE(Must(RestoreBytes(reading)) == bytes);
  }
  EXPECT_TRUE(Eventually([&] { return Files() == 0; }));
}

TEST_P(CatalogSuite, ASaveThatIsGivenUpLeavesNothing) {
  ckpt::Run run = Open();
  std::string bytes = RandomBytes(9 * kMiB, 4);
  ckpt::Save save = Must(run.StartSave(1, StateOf(bytes), {.hold = true}));
  EXPECT_TRUE(Eventually([&] { return PackBytes() >= bytes.size(); }));
  save.Cancel();
  EXPECT_FAILS(save.WaitDurable(), Code::kCancelled, "");
  EXPECT_TRUE(Eventually([&] { return Files() == 0; }));
  EXPECT_FAILS(run.Find(), Code::kNotFound, "");
}

TEST_P(CatalogSuite, ASaveInheritsFromABaseThatIsRemovedUnderIt) {
  ckpt::Run run = Open();
  std::string frozen = RandomBytes(24 * kMiB, 5);
  std::string trained = RandomBytes(4 * kMiB, 6);
  ASSERT_OK(SaveState(run, 1, PairOf(frozen, trained)));
  const uint64_t before = PackBytes();
  trained = RandomBytes(4 * kMiB, 7);
  ckpt::Save save = Must(run.StartSave(2, PairOf(frozen, trained), {.hold = true}));
  EXPECT_TRUE(Eventually([&] { return PackBytes() > before; }));
  ASSERT_OK(Open({}, "run", 1).Remove(1));
  save.Commit();
  EXPECT_LE(Must(save.WaitDurable()).bytes_sent, trained.size());
  // What only the base used is freed, even from within a pack.
  EXPECT_TRUE(Eventually([&] { return PackBytes() < copies() * 29 * kMiB; }));
  std::string frozen_back;
  std::string trained_back;
  ASSERT_OK(Must(run.Find()).Restore(PairOf(frozen_back, trained_back)));
  EXPECT_TRUE(frozen_back == frozen && trained_back == trained);
}

TEST_P(CatalogSuite, AQuotaCountsAllRunsUnderItOnceWhicheverServerIsAsked) {
  ckpt::Run first = Open({}, "small/a", 0);
  ckpt::Run second = Open({}, "small/b", 1);
  ASSERT_OK(SaveBytes(first, 1, RandomBytes(6 * kMiB, 8)));
  EXPECT_FAILS(SaveBytes(second, 1, RandomBytes(6 * kMiB, 9)), Code::kNoSpace,
               "the quota of \"small\" is 10 MiB");
  ASSERT_OK(SaveBytes(second, 1, RandomBytes(3 * kMiB, 9)));
  ASSERT_OK(first.Remove(1));
  EXPECT_OK(SaveBytes(second, 2, RandomBytes(6 * kMiB, 10)));
}

TEST_P(CatalogSuite, ListsTheRunsUnderAPrefixInOrder) {
  for (const char* name : {"team/b", "team", "teams", "team/a/x"}) {
    ckpt::Run run = Open({}, name);
    ASSERT_OK(SaveBytes(run, 0, name));
  }
  std::vector<std::string> runs;
  for (const ckpt::CheckpointInfo& info : Must(ckpt::List(server(1).Url("team"))))
    runs.push_back(info.run);
  EXPECT_THAT(runs, ElementsAre("team", "team/a/x", "team/b"));
}

}  // namespace
}  // namespace ckptd::test
