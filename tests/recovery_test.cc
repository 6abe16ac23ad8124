// What a start-up deletes, sets aside and holds back, and what one run's troubles do to another.
#include <atomic>
#include <future>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/notification.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/checks.h"
#include "tests/support/rig.h"

namespace ckptd::test {
namespace {

using testing::IsEmpty;
using testing::SizeIs;

class Recovery : public testing::Test {
 protected:
  // Steps of a run share the pack of its first.
  static Blobs BlobsOf(int64_t step) {
    return {{"a frozen", RandomBytes(600 * kKiB, 0)}, {"b trained", RandomBytes(300 * kKiB, step)}};
  }

  absl::Status Save(const std::string& run, int64_t step, int64_t keep_last = 0) {
    v1::BeginSaveRequest request = Rig::SaveRequest(run, step);
    request.set_keep_last(keep_last);
    return rig_->Save(request, BlobsOf(step));
  }
  bool IsWhole(const std::string& run, int64_t step) {
    return rig_->Load(run, step).value_or(Blobs()) == BlobsOf(step);
  }
  std::string ManifestOf(const std::string& run, int64_t step) {
    for (const v1::Checkpoint& one : Must(rig_->List())) {
      if (one.summary().run() == run && one.summary().step() == step) {
        return "/a/manifests/" + server::ManifestName(one.summary());
      }
    }
    throw std::runtime_error("no such checkpoint");
  }
  void Restart() {
    rig_.reset();
    rig_ = Must(Rig::Start(disk_, {"/a"}));
    rig_->Pass(2 * Rig::kLease);
  }

  FakeDisk disk_{{"/a"}};
  std::unique_ptr<Rig> rig_ = Must(Rig::Start(disk_, {"/a"}));
};

TEST_F(Recovery, AStartWhileManifestsAreAwayLosesNoByteAndNoPin) {
  for (const int step : {1, 2}) ASSERT_OK(Save("run", step));
  ASSERT_OK(rig_->catalog().Pin("run", 1, true));
  const std::string first = ManifestOf("run", 1);
  const std::string second = ManifestOf("run", 2);
  for (const std::vector<std::string>& away : {std::vector{first}, {second}, {first, second}}) {
    for (const std::string& path : away) ASSERT_OK(disk_.Rename(path, path + ".away"));
    Restart();
    EXPECT_EQ(IsWhole("run", 2), away.back() == first);
    Restart();
    EXPECT_EQ(disk_.Paths(".aside").empty(), away.back() == first);
    for (const std::string& path : away) ASSERT_OK(disk_.Rename(path + ".away", path));
    Restart();
    EXPECT_TRUE(IsWhole("run", 1) && IsWhole("run", 2));
    EXPECT_TRUE(Must(rig_->List())[0].pinned());
    EXPECT_OK(rig_->CheckNoLeak());
  }
}

TEST_F(Recovery, AManifestThatComesBackToATakenStepIsSetAside) {
  ASSERT_OK(Save("run", 1));
  const std::string old = ManifestOf("run", 1);
  ASSERT_OK(disk_.Rename(old, old + ".away"));
  Restart();
  ASSERT_OK(Save("run", 1));
  const size_t packs = disk_.Paths(".pack").size() + disk_.Paths(".aside").size();
  ASSERT_OK(disk_.Rename(old + ".away", old));
  Restart();
  EXPECT_TRUE(IsWhole("run", 1));
  EXPECT_THAT(disk_.Paths(".manifest.aside"), SizeIs(1));
  EXPECT_EQ(disk_.Paths(".pack").size() + disk_.Paths(".aside").size(), packs + 1);
}

TEST_F(Recovery, ADamagedManifestHoldsOnlyWhatItMightUse) {
  for (const char* run : {"hurt", "other"}) {
    for (const int step : {1, 2}) ASSERT_OK(Save(run, step));
  }
  const std::string path = ManifestOf("hurt", 2);
  disk_.FlipBit(path, -40);
  Restart();
  for (const int step : {3, 4}) ASSERT_OK(Save("other", step, 1));
  EXPECT_THAT(Must(rig_->List()), SizeIs(3));
  ASSERT_OK(rig_->Remove("other", std::nullopt));
  ASSERT_OK(rig_->Remove("hurt", 1));
  disk_.FlipBit(path, -40);
  Restart();
  EXPECT_TRUE(IsWhole("hurt", 2));
  EXPECT_THAT(disk_.Paths(".aside"), IsEmpty());
}

TEST_F(Recovery, ATombstoneFreesNothingThatADamagedManifestMayHaveInherited) {
  for (const int step : {1, 2}) ASSERT_OK(Save("run", step));
  const std::string second = ManifestOf("run", 2);
  ASSERT_OK(disk_.Rename(ManifestOf("run", 1),
                         "/a/manifests/" + server::TombstoneName(Must(rig_->List())[0].summary())));
  for (int flips = 0; flips < 2; ++flips) {
    disk_.FlipBit(second, -40);
    Restart();
  }
  EXPECT_TRUE(IsWhole("run", 2));
}

TEST_F(Recovery, ADamagedManifestIsRemovedByItsIdAlone) {
  ASSERT_OK(Save("run", 1));
  disk_.FlipBit(ManifestOf("run", 1), -40);
  Restart();
  v1::RemoveRequest request;
  request.set_id(Must(rig_->List())[0].summary().id());
  EXPECT_EQ(Must(rig_->catalog().Remove(request, "a test")), 1);
  EXPECT_OK(rig_->CheckNoLeak());
  EXPECT_FAILS(rig_->catalog().Remove(request, "a test"), absl::StatusCode::kNotFound,
               "has no checkpoint");
}

TEST_F(Recovery, ASlowSyncInOneRunKeepsNoCallOfAnotherWaiting) {
  for (const char* run : {"slow", "quick"}) ASSERT_OK(Save(run, 1));
  absl::Notification syncing;
  absl::Notification go_on;
  std::atomic<bool> renamed = false;
  disk_.SetHook([&](const std::string& change, const std::string& /*path*/) {
    if (change == "rename") renamed = true;
    if (change == "syncdir" && renamed && !syncing.HasBeenNotified()) {
      syncing.Notify();
      EXPECT_TRUE(go_on.WaitForNotificationWithTimeout(absl::Minutes(1)));
    }
    return absl::OkStatus();
  });
  auto slow = std::async(std::launch::async, [&] { return rig_->Remove("slow", 1); });
  syncing.WaitForNotification();
  EXPECT_OK(Save("quick", 2, 1));
  EXPECT_OK(rig_->catalog().Pin("quick", 2, true));
  EXPECT_TRUE(IsWhole("quick", 2));
  EXPECT_FAILS(rig_->Find("slow", 1), absl::StatusCode::kUnavailable, "is being removed");
  go_on.Notify();
  EXPECT_OK(slow.get());
  disk_.SetHook({});
}

TEST_F(Recovery, ASlowDeletionInOneRunKeepsNoCallOfAnotherWaiting) {
  for (const char* run : {"slow", "quick"}) ASSERT_OK(Save(run, 1));
  absl::Notification deleting;
  absl::Notification go_on;
  disk_.SetHook([&](const std::string& change, const std::string& path) {
    if (change == "remove" && path.ends_with(".pack") && !deleting.HasBeenNotified()) {
      deleting.Notify();
      EXPECT_TRUE(go_on.WaitForNotificationWithTimeout(absl::Minutes(1)));
    }
    return absl::OkStatus();
  });
  auto slow = std::async(std::launch::async, [&] { return rig_->Remove("slow", 1); });
  deleting.WaitForNotification();
  EXPECT_OK(Save("quick", 2));
  EXPECT_OK(rig_->Remove("quick", 1));
  go_on.Notify();
  EXPECT_OK(slow.get());
  disk_.SetHook({});
  EXPECT_OK(rig_->CheckNoLeak());
}

TEST_F(Recovery, EndingASaveLeavesItsMemoryToAChore) {
  const v1::BeginSaveReply begun = Must(rig_->Begin(Rig::SaveRequest("run", 1)));
  Blobs many;
  for (int at = 0; at < 1000; ++at) many[std::to_string(at)] = "x";
  ASSERT_OK(rig_->Declare(begun.lease(), many));
  rig_->End(begun.lease());
  EXPECT_GT(rig_->memory().used(), 500 * many.size());
  rig_->Pass(absl::ZeroDuration());
  EXPECT_EQ(rig_->memory().used(), 0);
}

}  // namespace
}  // namespace ckptd::test
