#include "server/archive/archive_plan.h"

#include <string>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace ckptd::server {
namespace {

using testing::ElementsAre;
using testing::IsEmpty;

std::vector<int64_t> StepsIn(const ArchivePlan::Summaries& summaries) {
  std::vector<int64_t> steps;
  steps.reserve(summaries.size());
  for (const v1::Summary& one : summaries) steps.push_back(one.step());
  return steps;
}

std::vector<int64_t> StepsIn(const ArchivePlan::Entries& entries) {
  ArchivePlan::Summaries summaries;
  for (const v1::Root* entry : entries) summaries.push_back(entry->summary());
  return StepsIn(summaries);
}

class ArchivePlanning : public testing::Test {
 protected:
  // With a pack of its own.
  v1::Root Make(int64_t step, const std::string& run = "run") {
    v1::Root root;
    root.mutable_summary()->set_run(run);
    root.mutable_summary()->set_step(step);
    root.mutable_summary()->set_id(Id::Random().Bytes());
    root.mutable_summary()->set_created_unix_ms(++now_);
    root.set_archived_by("this store");
    root.add_packs()->set_id(Id::Random().Bytes());
    return root;
  }

  Record& List(const v1::Root& root, int64_t keep_last = 0) {
    return snapshot_.runs[RunKey(root.summary().run())][root.summary().step()] = {
               .summary = root.summary(), .keep_last = keep_last};
  }

  v1::Root& Store(const v1::Root& root) {
    index_.files[ArchivedManifestPath(root.summary())] = 1;
    for (const v1::PackRef& pack : root.packs()) index_.files[ArchivedPackPath(pack.id())] = 0;
    return index_.entries[root.summary().id()] = root;
  }

  void Remove(const v1::Root& root) { snapshot_.removed[root.summary().id()] = root.summary(); }
  ArchivePlan Plan(bool began_empty = true) { return PlanArchive(snapshot_, index_, began_empty); }

  int64_t now_ = 0;
  ArchiveRecords::Snapshot snapshot_{.stores = {"this store"}};
  ArchiveIndex index_;
};

TEST_F(ArchivePlanning, TheLatestAndThoseThatWillBeKeptGoFirstAndExpiredOnesNever) {
  for (const int step : {9, 10, 11, 12, 13, 14}) {
    v1::Root root = Make(step);
    root.mutable_summary()->mutable_keep()->set_every(10);
    List(root, 3).pinned = step == 9;
  }
  const ArchivePlan plan = Plan();
  EXPECT_THAT(StepsIn(plan.latest), ElementsAre(14));
  EXPECT_THAT(StepsIn(plan.kept), ElementsAre(10, 9));
  EXPECT_THAT(StepsIn(plan.others), ElementsAre(13, 12));
}

TEST_F(ArchivePlanning, TheRunThatHasWaitedLongestGoesFirst) {
  for (const char* run : {"b", "c", "a"}) List(Store(Make(1, run))).archived = true;
  for (const auto& [run, step] : {std::pair("a", 2), {"b", 3}, {"c", 4}}) List(Make(step, run));
  EXPECT_THAT(StepsIn(Plan().latest), ElementsAre(3, 4, 2));
}

TEST_F(ArchivePlanning, WhatTheStoreDoesNotKnowIsAdoptedAndNeverDeleted) {
  for (const int step : {1, 2}) Store(Make(step)).set_archived_by("a store that was wiped");
  const ArchivePlan plan = Plan();
  EXPECT_THAT(StepsIn(plan.to_adopt), ElementsAre(2, 1));
  EXPECT_THAT(plan.to_withdraw, IsEmpty());
}

TEST_F(ArchivePlanning, TheNewestRemovedOneStaysUntilOneAsRecentIsThere) {
  for (const int step : {1, 2}) Remove(Store(Make(step)));
  const v1::Root third = Make(3);
  List(third);
  EXPECT_THAT(StepsIn(Plan().to_withdraw), ElementsAre(1));
  Store(third);
  EXPECT_THAT(StepsIn(Plan().to_withdraw), ElementsAre(2, 1));
  EXPECT_THAT(StepsIn(Plan().to_mark), ElementsAre(3));
}

TEST_F(ArchivePlanning, StepsThatARewindHasRemovedGoAtOnce) {
  List(Make(1));
  for (const int step : {2, 3}) Remove(Store(Make(step)));
  Remove(Make(4));
  EXPECT_THAT(StepsIn(Plan().to_withdraw), ElementsAre(3, 2));
  EXPECT_THAT(StepsIn(Plan().to_forget), ElementsAre(4));
}

TEST_F(ArchivePlanning, OfTwoOfAStepTheOlderWasOverwritten) {
  const std::string older = Store(Make(1)).summary().id();
  const std::string newer = Store(Make(1)).summary().id();
  const ArchivePlan plan = Plan();
  ASSERT_EQ(plan.to_adopt.size() + plan.to_withdraw.size(), 2);
  EXPECT_EQ(plan.to_adopt.at(0)->summary().id(), newer);
  EXPECT_EQ(plan.to_withdraw.at(0)->summary().id(), older);
}

TEST_F(ArchivePlanning, DifferentRunsOfOneNameAreLeftAlone) {
  Store(Make(5)).set_archived_by("another store");
  List(Make(9), 1).archived = true;  // In another archive.
  const ArchivePlan plan = Plan(false);
  EXPECT_THAT(plan.conflicts, ElementsAre("run"));
  EXPECT_THAT(plan.to_adopt, IsEmpty());
  EXPECT_THAT(plan.latest, IsEmpty());
  EXPECT_THAT(StepsIn(plan.to_unmark), ElementsAre(9));
  EXPECT_THAT(StepsIn(Plan(true).to_adopt), ElementsAre(5));  // The job outlived the store.
  List(Make(4));
  EXPECT_THAT(Plan(true).conflicts, ElementsAre("run"));
}

TEST_F(ArchivePlanning, RunsThatHavePartedAreLeftAlone) {
  List(Make(1));
  const v1::Root common = Store(Make(2));
  List(common).archived = true;
  Store(Make(3)).set_archived_by("another store");
  EXPECT_THAT(StepsIn(Plan().to_adopt), ElementsAre(3));
  List(Make(3));
  EXPECT_THAT(Plan().conflicts, ElementsAre("run"));

  snapshot_.runs.clear();
  Remove(common);
  EXPECT_THAT(Plan().to_withdraw, IsEmpty());
  EXPECT_THAT(StepsIn(Plan().to_forget), ElementsAre(2));
}

TEST_F(ArchivePlanning, OneThatLacksFilesIsDamagedAndReplacesNoOther) {
  Record& first = List(Store(Make(1)));
  first.archived = first.only_archived = true;
  const std::string whole = Store(Make(2)).summary().id();
  index_.incomplete = {first.summary.id(), Store(Make(2)).summary().id()};
  const ArchivePlan plan = Plan();
  EXPECT_THAT(StepsIn(plan.incomplete), ElementsAre(1));
  EXPECT_THAT(plan.to_withdraw, IsEmpty());
  ASSERT_EQ(plan.to_adopt.size(), 1);
  EXPECT_EQ(plan.to_adopt[0]->summary().id(), whole);
}

TEST_F(ArchivePlanning, OneThatHasLostAFileThereIsSentAgainAndADamagedOneHereMakesWay) {
  const v1::Root first = Store(Make(1));
  List(first).archived = true;
  index_.files.erase(ArchivedPackPath(first.packs(0).id()));
  Record& second = List(Store(Make(2)));
  second.archived = second.damaged = true;
  const ArchivePlan plan = Plan();
  EXPECT_THAT(StepsIn(plan.to_unmark), ElementsAre(1));
  EXPECT_THAT(StepsIn(plan.latest), ElementsAre(1));
  EXPECT_THAT(StepsIn(plan.to_evict), ElementsAre(2));
}

TEST_F(ArchivePlanning, ASharedPackGoesOnceAndLeavesWithItsLastUser) {
  v1::Root first = Make(1);
  first.mutable_packs(0)->set_used_bytes(8);
  v1::Root second = Make(2);
  *second.add_packs() = first.packs(0);
  second.mutable_packs(1)->set_used_bytes(4);
  Store(first);
  EXPECT_THAT(PacksFor(second, index_).packs, ElementsAre(0));

  index_ = {};
  Store(second);
  EXPECT_THAT(PacksFor(first, index_).if_wrong, ElementsAre(0));  // Half of it was never checked.
  const v1::Root& going = index_.pending[first.summary().id()] = first;
  const std::string shared = ArchivedPackPath(first.packs(0).id());
  EXPECT_THAT(GarbageOf({&going}, index_), testing::Not(testing::Contains(shared)));
  index_.entries.clear();
  EXPECT_THAT(GarbageOf({&going}, index_), testing::Contains(shared));
  EXPECT_THAT(StepsIn(Plan().to_clean), ElementsAre(1));
  index_.unreadable.insert(ArchivedEntryPath(second.summary()));
  EXPECT_THAT(Plan().to_clean, IsEmpty());
}

}  // namespace

}  // namespace ckptd::server
