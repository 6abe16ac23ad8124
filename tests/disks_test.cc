// Disks that are added, retired, unmounted and lost.
#include <atomic>
#include <cerrno>
#include <functional>
#include <iostream>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/checks.h"
#include "tests/support/rig.h"
#include "tests/support/test_server.h"

namespace ckptd::test {
namespace {

using absl::StatusCode;
using testing::ElementsAre;
using testing::IsEmpty;
using Paths = std::vector<std::string>;

// A save spreads these over two disks. Later steps keep the first, and leave a hole beside it.
Blobs BlobsOf(int64_t step) {
  return {{"a frozen", RandomBytes(300 * kKiB, 0)},
          {"b small", RandomBytes(100, step)},
          {"c large", RandomBytes(264 * kKiB, step)}};
}

absl::Status SaveStep(Rig& rig, int64_t step, int64_t keep_last = 0) {
  v1::BeginSaveRequest request = Rig::SaveRequest("run", step);
  request.set_keep_last(keep_last);
  return rig.Save(request, BlobsOf(step));
}

absl::Status CheckWhole(Rig& rig, int64_t step) {
  ASSIGN_OR_RETURN(const Blobs blobs, rig.Load("run", step));
  return blobs == BlobsOf(step) ? absl::OkStatus() : absl::DataLossError("it has other bytes");
}

// Such as "1 2 pinned".
std::string Listed(Rig& rig) {
  std::vector<std::string> words;
  for (const v1::Checkpoint& one : Must(rig.List()))
    words.push_back(absl::StrCat(one.summary().step(), one.pinned() ? " pinned" : ""));
  return absl::StrJoin(words, " ");
}

// Such as "/a* /b away", with a star for the manifests.
std::string Layout(Rig& rig) {
  std::vector<std::string> words;
  for (const v1::InspectReply::Disk& disk : rig.storage().Describe()) {
    words.push_back(absl::StrCat(
        disk.directory(), disk.manifests() ? "*" : "", disk.retiring() ? " retiring" : "",
        disk.health() == v1::InspectReply::Disk::AWAY ? " away" : "",
        disk.health() == v1::InspectReply::Disk::FAILING ? " failing" : ""));
  }
  return absl::StrJoin(words, " ");
}

void DoChores(Rig& rig) {
  for (int round = 0; round < 2; ++round) rig.Pass(2 * Rig::kLease);
}

class Disks : public testing::Test {
 protected:
  Disks() {
    for (const int step : {1, 2}) EXPECT_OK(SaveStep(*rig_, step));
    EXPECT_OK(rig_->catalog().Pin("run", 2, true));
  }

  absl::Status Restart(const Paths& paths = kFakeDirectories) {
    rig_.reset();
    ASSIGN_OR_RETURN(rig_, Rig::Start(disk_, paths));
    return absl::OkStatus();
  }
  server::Storage& storage() { return rig_->storage(); }

  FakeDisk disk_{{"/a", "/b", "/c", "/d"}};
  std::unique_ptr<Rig> rig_ = Must(Rig::Start(disk_));
};

TEST_F(Disks, OneThatIsAddedTakesPacksAndIsFoundWithTheOldFlagsToo) {
  EXPECT_FAILS(Restart({"/a", "/b", "/c"}), StatusCode::kInvalidArgument, "disks URL --add /c");
  ASSERT_OK(Restart());
  EXPECT_FAILS(storage().Add("c"), StatusCode::kInvalidArgument, "a full path");
  EXPECT_FAILS(storage().Add("/a/packs"), StatusCode::kInvalidArgument, "is inside");
  EXPECT_FAILS(storage().Add("/none"), StatusCode::kInvalidArgument, "No such file");
  ASSERT_OK(disk_.Create("/d/thesis", FakeDisk::Mode::kBuffered));
  EXPECT_FAILS(storage().Add("/d"), StatusCode::kInvalidArgument, "thesis");
  for (int again = 0; again < 2; ++again) ASSERT_OK(storage().Add("/c/"));
  ASSERT_OK(rig_->Save(Rig::SaveRequest("other", 1), BlobsOf(1)));
  EXPECT_THAT(disk_.Paths(".pack"), testing::Contains(testing::StartsWith("/c/")));
  for (const Paths& flags : {Paths{"/a", "/b"}, {"/c", "/b", "/a"}, {"/c"}}) {
    ASSERT_OK(Restart(flags));
    EXPECT_EQ(Layout(*rig_), "/a* /b* /c");
    EXPECT_EQ(Must(rig_->Load("other", 1)), BlobsOf(1));
  }
}

TEST_F(Disks, ARetiredOneIsEmptyAndAReaderAndASaveGoOnMeanwhile) {
  ASSERT_OK(storage().Add("/c"));
  const v1::FindReply reader = Must(rig_->Find("run", 1));
  const v1::BeginSaveReply begun = Must(rig_->Begin(Rig::SaveRequest("other", 1)));
  const v1::DeclareReply declared = Must(rig_->Declare(begun.lease(), BlobsOf(7)));
  for (const auto& need : declared.needed()) ASSERT_OK(rig_->Put(begun.lease(), BlobsOf(7), need));
  ASSERT_OK(storage().Retire("/a"));
  rig_->Pass(absl::ZeroDuration());
  EXPECT_EQ(Layout(*rig_), "/a retiring /b* /c*");
  ASSERT_OK(rig_->Seal("other", begun).get());
  rig_->End(begun.lease());
  rig_->Pass(absl::ZeroDuration());
  EXPECT_EQ(Layout(*rig_), "/b* /c*");
  EXPECT_EQ(Must(rig_->Read(reader.lease())), BlobsOf(1));
  rig_->End(reader.lease());
  EXPECT_THAT(disk_.Under("/a"), ElementsAre("/a/ckptd.json", "/a/manifests", "/a/packs"));
  for (const Paths& flags : {Paths{"/a"}, {"/a", "/b"}, {"/b", "/c"}}) {
    ASSERT_OK(Restart(flags));
    EXPECT_EQ(Must(rig_->Load("other", 1)), BlobsOf(7));
    EXPECT_OK(CheckWhole(*rig_, 2));
  }
  EXPECT_OK(rig_->CheckNoLeak());
}

TEST_F(Disks, RetiringStallsOnABadCopyAndCanBeCalledOff) {
  ASSERT_OK(storage().Retire("/a"));
  EXPECT_FAILS(storage().Retire("/b"), StatusCode::kAlreadyExists, "no other disk");
  EXPECT_FAILS(storage().Forget("/a"), StatusCode::kAlreadyExists, "use --retire");
  disk_.SetHook([](const std::string& change, const std::string& path) {
    return change == "write" && path.ends_with(".partial") ? FakeDisk::Skipped() : absl::OkStatus();
  });
  DoChores(*rig_);
  EXPECT_THAT(storage().Describe()[0].stalled(), testing::HasSubstr("does not read back"));
  ASSERT_OK(storage().Add("/a"));
  DoChores(*rig_);
  EXPECT_EQ(Layout(*rig_), "/a* /b*");
  EXPECT_OK(CheckWhole(*rig_, 1));
  EXPECT_OK(rig_->CheckNoLeak());
}

TEST_F(Disks, ASuspectMarkMovesWithItsPack) {
  for (const std::string& pack : disk_.Paths(".pack")) disk_.FlipBit(pack, 0);
  for (const int step : {1, 2}) EXPECT_FAILS(CheckWhole(*rig_, step), StatusCode::kDataLoss, "");
  ASSERT_OK(storage().Add("/c"));
  const size_t marks = disk_.Paths(".suspect").size();
  for (const char* path : {"/a", "/b"}) ASSERT_OK(storage().Retire(path));
  DoChores(*rig_);
  EXPECT_THAT(disk_.Paths(".suspect"),
              testing::AllOf(testing::SizeIs(marks), testing::Each(testing::StartsWith("/c/"))));
}

TEST_F(Disks, OneThatIsUnmountedIsNeverTakenForLost) {
  int64_t step = 2;
  for (const std::string path : {"/a", "/b"}) {
    for (const bool restart : {false, true}) {
      ASSERT_OK(rig_->Save(Rig::SaveRequest("old", 1), BlobsOf(1)));
      disk_.SetState(path, FakeDisk::State::kUnmounted);
      ASSERT_OK(restart ? Restart() : absl::OkStatus());
      DoChores(*rig_);
      EXPECT_THAT(Layout(*rig_), testing::HasSubstr(path + " away"));
      EXPECT_FAILS(CheckWhole(*rig_, 1), StatusCode::kUnavailable, path + " is away");
      EXPECT_FAILS(storage().Retire(path), StatusCode::kAlreadyExists, "mount it");
      ASSERT_OK(SaveStep(*rig_, ++step));
      EXPECT_OK(CheckWhole(*rig_, step));
      ASSERT_OK(rig_->Remove("old", 1));
      ASSERT_OK(restart ? Restart() : absl::OkStatus());
      DoChores(*rig_);
      disk_.SetState(path, FakeDisk::State::kSound);
      DoChores(*rig_);
      EXPECT_EQ(Layout(*rig_), "/a* /b*");
      for (const v1::Checkpoint& one : Must(rig_->List())) {
        EXPECT_FALSE(one.suspect());
        EXPECT_OK(CheckWhole(*rig_, one.summary().step()));
      }
      EXPECT_OK(rig_->CheckNoLeak());
    }
  }
  EXPECT_EQ(Listed(*rig_), "1 2 pinned 3 4 5 6");
}

TEST_F(Disks, ADeadOneIsForgottenAndWhatItHadIsNamed) {
  ASSERT_OK(storage().Add("/c"));
  EXPECT_FAILS(storage().Forget("/a"), StatusCode::kAlreadyExists, "works");
  EXPECT_FAILS(storage().Forget("/d"), StatusCode::kInvalidArgument, "which are /a, /b, /c");
  disk_.SetState("/a", FakeDisk::State::kDead);
  ASSERT_OK(SaveStep(*rig_, 3));  // Before any chore has noticed.
  DoChores(*rig_);
  EXPECT_EQ(Layout(*rig_), "/a away /b* /c*");
  ASSERT_OK(storage().Forget("/a"));
  rig_->catalog().NoteDiskLost();
  for (const Paths& flags : {Paths{"/a", "/b"}, {"/b", "/c"}}) {
    const std::vector<v1::Checkpoint> listed = Must(rig_->List());
    EXPECT_TRUE(listed[0].damaged() && !listed[2].suspect());
    EXPECT_FAILS(CheckWhole(*rig_, 1), StatusCode::kDataLoss, "no data directory has");
    EXPECT_OK(CheckWhole(*rig_, 3));
    ASSERT_OK(Restart(flags));
    EXPECT_EQ(Listed(*rig_), "1 2 pinned 3");
  }
  disk_.SetState("/a", FakeDisk::State::kSound);  // It was only its cable.
  ASSERT_OK(storage().Add("/a"));
  for (const int step : {1, 2, 3}) EXPECT_OK(CheckWhole(*rig_, step));
}

TEST_F(Disks, OneThatHasBecomeReadOnlyIsReadAndRetiredButNotWritten) {
  disk_.SetState("/b", FakeDisk::State::kReadOnly);
  ASSERT_OK(rig_->Save(Rig::SaveRequest("other", 1), BlobsOf(3)));
  DoChores(*rig_);
  EXPECT_EQ(Layout(*rig_), "/a* /b failing");
  EXPECT_OK(CheckWhole(*rig_, 1));
  ASSERT_OK(storage().Retire("/b"));
  DoChores(*rig_);
  ASSERT_OK(Restart());
  EXPECT_EQ(Layout(*rig_), "/a*");
  for (const int step : {1, 2}) EXPECT_OK(CheckWhole(*rig_, step));
}

TEST_F(Disks, OneThatFailsAtTheStartIsAway) {
  rig_.reset();
  disk_.SetHook([](const std::string& /*change*/, const std::string& path) {
    return path.starts_with("/a") ? ErrnoError(EIO, path) : absl::OkStatus();
  });
  ASSERT_OK(Restart());
  EXPECT_EQ(Layout(*rig_), "/a away /b*");
  disk_.SetHook({});
  DoChores(*rig_);
  for (const int step : {1, 2}) EXPECT_OK(CheckWhole(*rig_, step));
}

TEST_F(Disks, OneThatComesBackKeepsItsRightCopyOfAManifest) {
  disk_.SetState("/b", FakeDisk::State::kUnmounted);
  DoChores(*rig_);
  for (const std::string& path : disk_.Paths(".manifest")) {
    if (path.starts_with("/a/")) disk_.FlipBit(path, -40);
  }
  disk_.SetState("/b", FakeDisk::State::kSound);
  DoChores(*rig_);
  for (const int step : {1, 2}) EXPECT_OK(CheckWhole(*rig_, step));
}

TEST_F(Disks, OneThatTheOthersHaveNoRoomForIsNotForgotten) {
  disk_.SetCapacity(16 * kMiB);
  ASSERT_OK(storage().Retire("/a"));
  rig_->Pass(absl::ZeroDuration());
  EXPECT_THAT(storage().Describe()[0].stalled(), testing::HasSubstr("no space left"));
  EXPECT_FAILS(storage().Forget("/a"), StatusCode::kAlreadyExists, "works");
}

TEST_F(Disks, TwoThatHaveEachGoneOnAloneAreNotJoined) {
  for (const std::string away : {"/a", "/b"}) {
    rig_.reset();
    disk_.SetState(away, FakeDisk::State::kUnmounted);
    ASSERT_OK(Restart());
    ASSERT_OK(SaveStep(*rig_, 3));
    disk_.SetState(away, FakeDisk::State::kSound);
  }
  DoChores(*rig_);
  EXPECT_THAT(storage().Describe()[1].trouble(), testing::HasSubstr("have each served the store"));
  const std::string before = disk_.Fingerprint();
  EXPECT_FAILS(Restart(), StatusCode::kInvalidArgument, "have each served the store");
  EXPECT_EQ(disk_.Fingerprint(), before);
}

TEST_F(Disks, ADamagedOrMissingManifestIsReadFromItsOtherCopyAndMended) {
  const Paths copies = disk_.Paths(".manifest");
  ASSERT_EQ(copies.size(), 4);
  for (const int64_t offset : {-40, 20}) {
    disk_.FlipBit(copies[0], offset);
    ASSERT_OK(Restart());
    EXPECT_OK(CheckWhole(*rig_, 1));
    rig_->catalog().NoteScrubbed(Must(rig_->List())[0].summary(), true);
    EXPECT_EQ(disk_.Contents(copies[0]), disk_.Contents(copies[2]));
  }
  for (const size_t lost : {0, 3}) ASSERT_OK(disk_.Remove(copies[lost]));
  ASSERT_OK(Restart());
  EXPECT_EQ(disk_.Paths(".manifest"), copies);
}

TEST_F(Disks, ASaveThatIsOpenWhileTheManifestsMoveIsInTheNewCopy) {
  const v1::BeginSaveReply begun = Must(rig_->Begin(Rig::SaveRequest("other", 1)));
  const v1::DeclareReply declared = Must(rig_->Declare(begun.lease(), BlobsOf(7)));
  for (const auto& need : declared.needed()) ASSERT_OK(rig_->Put(begun.lease(), BlobsOf(7), need));
  for (const char* path : {"/c", "/d"}) ASSERT_OK(storage().Add(path));
  for (const char* path : {"/a", "/b"}) {
    ASSERT_OK(storage().Retire(path));
    rig_->Pass(absl::ZeroDuration());
  }
  EXPECT_EQ(Layout(*rig_), "/a retiring /b retiring /c* /d*");
  ASSERT_OK(rig_->Seal("other", begun).get());
  ASSERT_OK(Restart());
  EXPECT_EQ(Must(rig_->Load("other", 1)), BlobsOf(7));
}

// Does each step on a store of two disks, and cuts the power, or kills ckptd, at every change.
class DiskCuts {
 public:
  struct Step {
    const char* name;
    std::function<absl::Status(Rig&, FakeDisk&)> run;
    const char* layout;  // After it, and the chores.
  };

  // Of the changes that are not synced, none reach the disk, all, or some at random, in `most`
  // ways. Syncs of paths that end with `without` are taken out.
  explicit DiskCuts(uint64_t most, std::string without = "")
      : most_(most), without_(std::move(without)) {}

  absl::Status Run(const std::vector<Step>& steps) {
    FakeDisk disk({"/a", "/b", "/c"});
    ASSIGN_OR_RETURN(const std::unique_ptr<Rig> rig, Rig::Start(disk));
    for (const int step : {1, 2, 3}) RETURN_IF_ERROR(SaveStep(*rig, step, 2));
    RETURN_IF_ERROR(rig->catalog().Pin("run", 3, true));
    DoChores(*rig);
    for (const Step& step : steps) {
      disk.SetHook([&](const std::string& change, const std::string& path) {
        where_ = absl::StrCat(step.name, ", before ", change, " ", path);
        ++changes_;
        CheckCuts(disk);
        CheckKill(disk);
        const bool skipped =
            change.starts_with("sync") && !without_.empty() && path.ends_with(without_);
        return skipped ? FakeDisk::Skipped() : absl::OkStatus();
      });
      RETURN_IF_ERROR(step.run(*rig, disk));
      DoChores(*rig);
      where_ = absl::StrCat("after ", step.name);
      CheckCuts(disk, step.layout);
      RETURN_IF_ERROR(violation_);
      disk.SetHook({});
    }
    std::cout << "counted: " << changes_ << " changes, " << seen_.size() << " recoveries\n";
    return absl::OkStatus();
  }

 private:
  static absl::Status CheckStart(FakeDisk& disk, const Paths& flags, const char* layout) {
    const absl::StatusOr<std::unique_ptr<Rig>> rig = Rig::Start(disk, flags);
    // The new flags may come too early.
    if (absl::StrContains(rig.status().message(), "disks URL --add /c") &&
        (layout == nullptr || !absl::StrContains(layout, "/c"))) {
      return absl::OkStatus();
    }
    RETURN_IF_ERROR(rig.status());
    if (layout != nullptr && Layout(**rig) != layout)
      return Error(StatusCode::kDataLoss, "its disks are ", Layout(**rig));
    DoChores(**rig);
    if (Listed(**rig) != "2 3 pinned")
      return Error(StatusCode::kDataLoss, "it has ", Listed(**rig));
    for (const int step : {2, 3}) RETURN_IF_ERROR(CheckWhole(**rig, step));
    if (absl::StrContains(Layout(**rig), "retiring"))
      return absl::DataLossError("it never retires");
    if (!disk.Paths(".aside").empty()) return absl::DataLossError("a pack is set aside");
    return absl::OkStatus();
  }

  void CheckCuts(const FakeDisk& disk, const char* layout = nullptr) {
    for (uint64_t cut = 0; cut < std::min(disk.power_cuts(), most_) && violation_.ok(); ++cut) {
      const uint64_t some = cut < 2 ? -cut : Hash(absl::StrCat(cut, where_.size())).low;
      const std::unique_ptr<FakeDisk> left =
          disk.AfterPowerCut(disk.power_cuts() > most_ ? some : cut);
      if (!seen_.insert(left->Fingerprint()).second && layout == nullptr) continue;
      for (const Paths& flags : {Paths{"/a", "/b"}, {"/a", "/b", "/c"}}) {
        if (const absl::Status status = CheckStart(*left->AfterKill(), flags, layout); !status.ok())
          violation_.Update(Error(StatusCode::kDataLoss, "in ", where_, ": ", status.message()));
      }
    }
  }

  // What a killed ckptd has not synced is still there for the next, until the power goes.
  void CheckKill(const FakeDisk& disk) {
    const std::unique_ptr<FakeDisk> left = disk.AfterKill();
    if (!violation_.ok() || !seen_.insert(left->Fingerprint()).second) return;
    violation_.Update(Annotate(Rig::Start(*left).status(), where_));
    CheckCuts(*left);
  }

  const uint64_t most_;
  const std::string without_;
  std::string where_;
  absl::Status violation_;
  std::set<std::string> seen_;
  int changes_ = 0;
};

const DiskCuts::Step kAdd = {"add", [](Rig& rig, FakeDisk&) { return rig.storage().Add("/c"); },
                             "/a* /b* /c"};
const DiskCuts::Step kRetire = {
    "retire", [](Rig& rig, FakeDisk&) { return rig.storage().Retire("/a"); }, "/b* /c*"};

const std::vector<DiskCuts::Step> kRetireAddAndForget = {{"retire", kRetire.run, "/b*"},
                                                         {"add", kAdd.run, "/b* /c*"},
                                                         {"forget",
                                                          [](Rig& rig, FakeDisk& disk) {
                                                            disk.SetState("/c",
                                                                          FakeDisk::State::kDead);
                                                            return rig.storage().Forget("/c");
                                                          },
                                                          "/b*"}};

TEST(PowerCut, WhileDisksAreRetiredAddedAndForgottenLosesNothing) {
  EXPECT_OK(DiskCuts(2).Run(kRetireAddAndForget));
}

TEST(LongPowerCut, WhileDisksComeAndGoLosesNothing) {
  EXPECT_OK(DiskCuts(32).Run({kAdd, kRetire}));
  EXPECT_OK(DiskCuts(32).Run(kRetireAddAndForget));
}

TEST(LongPowerCut, FindsEachSyncOfAMoveNeeded) {
  for (const char* without : {".partial", "packs", ".new", "/c"})
    EXPECT_FAILS(DiskCuts(32, without).Run({kAdd, kRetire}), StatusCode::kDataLoss, "") << without;
}

// Either copy of the manifests is enough, whenever the power goes.
TEST(PowerCut, TogetherWithADiskLeavesEveryCheckpointListed) {
  FakeDisk disk(kFakeDirectories);
  const std::unique_ptr<Rig> rig = Must(Rig::Start(disk));
  std::set<std::string> allowed;
  std::set<std::string> seen;
  const auto check = [&] {
    for (const uint64_t luck : {uint64_t{0}, UINT64_MAX}) {
      for (const std::string& dead : kFakeDirectories) {
        const std::unique_ptr<FakeDisk> left = disk.AfterPowerCut(luck);
        left->SetState(dead, FakeDisk::State::kDead);
        const std::unique_ptr<Rig> after = Must(Rig::Start(*left));
        DoChores(*after);
        EXPECT_THAT(allowed, testing::Contains(Listed(*after)));
        left->SetState(dead, FakeDisk::State::kSound);
        DoChores(*after);
        for (const v1::Checkpoint& one : Must(after->List()))
          EXPECT_OK(CheckWhole(*after, one.summary().step()));
      }
    }
  };
  disk.SetHook([&](const std::string& /*change*/, const std::string& /*path*/) {
    check();
    return absl::OkStatus();
  });
  const std::vector<std::pair<std::function<absl::Status()>, std::string>> script = {
      {[&] { return SaveStep(*rig, 1); }, "1"},
      {[&] { return SaveStep(*rig, 2); }, "1 2"},
      {[&] { return rig->catalog().Pin("run", 2, true); }, "1 2 pinned"},
      {[&] { return rig->Remove("run", 1); }, "2 pinned"}};
  allowed = {""};
  for (const auto& [run, after] : script) {
    allowed.insert(after);
    ASSERT_OK(run());
    allowed = {after};
    check();
  }
  disk.SetHook({});
}

TEST(RunningJob, SavesOnWhenADiskDiesAtAnyStepOfItsSave) {
  for (const auto& [change, suffix] :
       std::vector<std::pair<std::string, std::string>>{{"create", ".tmp"},
                                                        {"create", ".pack"},
                                                        {"write", ".pack"},
                                                        {"sync", ".pack"},
                                                        {"write", ".tmp"}}) {
    SCOPED_TRACE(change + suffix);
    FakeDisk disk(kFakeDirectories);
    TestServer server(disk);
    ckpt::Run run = server.Open({.keep_last = 3});
    ASSERT_OK(SaveBytes(run, 1, RandomBytes(9 * kMiB, 1)));
    disk.SetHook([&](const std::string& now, const std::string& path) {
      if (now == change && path.ends_with(suffix) && path.starts_with("/a/"))
        disk.SetState("/a", FakeDisk::State::kDead);
      return absl::OkStatus();
    });
    ASSERT_OK(SaveBytes(run, 2, RandomBytes(9 * kMiB, 2)));
    const std::string last = RandomBytes(9 * kMiB, 2);
    ASSERT_OK(SaveBytes(run, 3, last));
    EXPECT_TRUE(Must(RestoreBytes(run.Find())) == last);
    ckpt::Run hasty = server.Open({.timeout = std::chrono::milliseconds(500)});
    EXPECT_FAILS(RestoreBytes(hasty.Find(1)), ckpt::Code::kUnavailable, "the disk /a is");
    EXPECT_FALSE(Must(run.List())[0].damaged);
    server.Stop();
  }
}

}  // namespace
}  // namespace ckptd::test
