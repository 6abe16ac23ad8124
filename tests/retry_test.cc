// Saves and restores while the server restarts or drains, and while leases lapse.
#include <array>
#include <atomic>
#include <chrono>
#include <future>
#include <string>

#include "absl/time/clock.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/rig.h"
#include "tests/support/test_server.h"

namespace ckptd::test {
namespace {

using ckpt::Code;
using testing::HasSubstr;

const ckpt::SaveOptions kCopied{.host_budget = kGiB, .hold = true};
const ckpt::SaveOptions kInPlace{.gpu_budget = 0, .host_budget = 0, .hold = true};

__attribute__((no_sanitize("thread"))) void FlipInARace(char& byte) { byte ^= 1; }

class Restart : public testing::Test {
 protected:
  // A save that is held, once its bytes have begun to arrive.
  ckpt::Save Start(ckpt::Run& run, const ckpt::SaveOptions& options, int64_t step = 1) {
    const size_t packs = disk_.Paths(".pack").size();
    ckpt::Save save = Must(run.StartSave(step, StateOf(bytes_), options));
    EXPECT_TRUE(Eventually([&] { return disk_.Paths(".pack").size() > packs; }));
    return save;
  }

  ckpt::Result<ckpt::Report> Finish(ckpt::Save& save) {
    save.Commit();
    return save.WaitDurable();
  }

  FakeDisk disk_{kFakeDirectories};
  TestServer server_{disk_, {.lanes = 1}};
  ckpt::Run run_ = server_.Open();
  std::string bytes_ = RandomBytes(kMiB, 1);
  const std::string saved_ = bytes_;
};

TEST_F(Restart, ARestoreGoesOnWhereItWas) {
  const std::string large = RandomBytes(12 * kSlotBytes, 2);
  ASSERT_OK(SaveBytes(run_, 0, large));
  Gate disk;
  std::atomic<int> reads = 0;
  disk_.SetReadHook([&] {
    if (++reads > 6) disk.progress()(0, 0);
  });
  std::string restored(large.size(), '\0');
  auto restore =
      std::async(std::launch::async, [&] { return Must(run_.Find()).Restore(StateOf(restored)); });
  ASSERT_TRUE(Eventually([&] { return reads >= 10; }));
  auto stop = std::async(std::launch::async, [&] { server_.Stop(); });
  stop.wait_for(std::chrono::seconds(2));  // All but the lane that waits for the disk.
  disk.Open();
  stop.get();
  server_.Restart();
  const ckpt::Report report = Must(restore.get());
  EXPECT_TRUE(restored == large);
  EXPECT_EQ(report.bytes_sent, large.size());
  EXPECT_THAT(report.fallback, HasSubstr("tried again after"));
  EXPECT_LT(disk_.bytes_read(), large.size() + 6 * kSlotBytes);
}

TEST_F(Restart, ASaveStartsOverFromItsCopies) {
  ckpt::Save save = Start(run_, kCopied, ckpt::kNext);
  ASSERT_OK(save.WaitCaptured());
  bytes_.assign(bytes_.size(), 'x');
  server_.Restart();
  const ckpt::Report report = Must(Finish(save));
  EXPECT_THAT(report.fallback, HasSubstr("tried again after"));
  EXPECT_EQ(report.id, save.id());
  EXPECT_TRUE(Must(RestoreBytes(run_.Find(report.id))) == saved_);
}

TEST_F(Restart, ASaveInPlaceStartsOverOnlyUntilItIsKnownToBeCaptured) {
  ckpt::Save intact = Start(run_, kInPlace);
  server_.Restart();
  ASSERT_OK(Finish(intact));
  EXPECT_TRUE(Must(RestoreBytes(run_.Find())) == saved_);

  bytes_[0] ^= 1;
  ckpt::Save given_back = Start(run_, kInPlace, 2);
  ASSERT_OK(given_back.WaitCaptured());
  server_.Restart();
  EXPECT_FAILS(Finish(given_back), Code::kUnavailable, "it cannot start over");
  EXPECT_THAT(Steps(run_), testing::ElementsAre(1));
}

TEST_F(Restart, ASaveThatStartsOverIsNeverTorn) {
  ckpt::Save save = Start(run_, kInPlace);
  server_.Stop();
  FlipInARace(bytes_.back());
  server_.Restart();
  EXPECT_FAILS(Finish(save), Code::kAborted, "changed before it was captured");
}

TEST_F(Restart, ASaveIsCapturedWhileTheServerIsAwayAndWaitsOnlyForTheTimeout) {
  ckpt::Run hasty = server_.Open({.timeout = std::chrono::seconds(1)}, "other");
  server_.Stop();
  ckpt::Save save = Must(run_.StartSave(1, StateOf(bytes_), kCopied));
  ASSERT_OK(save.WaitCaptured());
  EXPECT_FAILS(SaveBytes(hasty, 1, "x"), Code::kUnavailable, "Connection refused");
  server_.Restart();
  EXPECT_OK(Finish(save));
}

TEST_F(Restart, AllRanksStartOverOrAllFail) {
  const ckpt::Id attempt = ckpt::NewAttempt();
  std::array runs = {server_.Open({.rank = 0, .world_size = 2, .attempt = attempt}),
                     server_.Open({.rank = 1, .world_size = 2, .attempt = attempt})};
  for (const int step : {1, 2}) {
    bytes_[0] ^= 1;
    ckpt::Save first = Must(runs[0].StartSave(step, StateOf(bytes_), kCopied));
    ckpt::Save second = Start(runs[1], step == 1 ? kCopied : kInPlace, step);
    ASSERT_OK(second.WaitCaptured());
    server_.Restart();
    first.Commit();
    EXPECT_EQ(Finish(second).ok(), step == 1);
    EXPECT_FAILS(first.WaitDurable(), step == 1 ? Code::kOk : Code::kAborted,
                 step == 1 ? "" : "rank 1 gave up");
  }
  EXPECT_THAT(Steps(run_), testing::ElementsAre(1));
}

TEST_F(Restart, ASaveOverwritesOnlyWhatItFirstSaw) {
  ASSERT_OK(SaveBytes(run_, 1, "first"));
  ckpt::SaveOptions overwrite = kCopied;
  overwrite.overwrite = true;
  ckpt::Save save = Start(run_, overwrite);
  ckpt::Run other = server_.Open();
  ASSERT_OK(SaveBytes(other, 1, "second", {.overwrite = true}));
  server_.Restart();
  EXPECT_FAILS(Finish(save), Code::kConflict, "by someone else meanwhile");
  EXPECT_EQ(Must(RestoreBytes(other.Find())), "second");
}

TEST_F(Restart, ADrainFinishesOpenSavesAndPutsOffNewOnes) {
  const ckpt::Id attempt = ckpt::NewAttempt();
  std::array runs = {server_.Open({.rank = 0, .world_size = 2, .attempt = attempt}),
                     server_.Open({.rank = 1, .world_size = 2, .attempt = attempt})};
  ckpt::Save open = Must(runs[0].StartSave(1, StateOf(bytes_)));
  EXPECT_FALSE(server_.Drain());
  ckpt::Run other = server_.Open({}, "other");
  ckpt::Save put_off = Must(other.StartSave(1, StateOf(bytes_)));
  EXPECT_OK(SaveBytes(runs[1], 1, bytes_));
  EXPECT_OK(open.WaitDurable());
  EXPECT_TRUE(Eventually([&] { return server_.Drain(); }));
  server_.Restart();
  EXPECT_THAT(Must(put_off.WaitDurable()).fallback, HasSubstr("shutting down"));
}

TEST_F(Restart, ADrainWaitsForAllRanksOfARestoreAndNotForAnIdleReader) {
  const ckpt::Id id = Must(SaveBytes(run_, 1, bytes_)).id;
  const ckpt::Result<ckpt::Checkpoint> first = run_.Find();
  EXPECT_FALSE(server_.Drain());
  EXPECT_FAILS(server_.Open({.timeout = std::chrono::seconds(1)}).Find(), Code::kUnavailable,
               "shutting down");
  EXPECT_TRUE(Must(RestoreBytes(run_.Find(id))) == saved_);
  server_.Advance(absl::Seconds(6));
  EXPECT_TRUE(Eventually([&] { return server_.Drain(); }));
  EXPECT_TRUE(Must(RestoreBytes(first)) == saved_);
  EXPECT_FALSE(server_.Drain());
}

TEST_F(Restart, AnIdleReaderTakesItsHoldAgain) {
  ckpt::Run run = server_.Open({.keep_last = 1});
  ASSERT_OK(SaveBytes(run, 1, bytes_));
  const ckpt::Result<ckpt::Checkpoint> idle = run.Find();
  server_.Restart();
  ASSERT_OK(SaveBytes(run, 2, "newer"));
  // Slowly enough for it to come back within the grace, and to keep its lease.
  for (int half = 0; half < 10; ++half) {
    absl::SleepFor(absl::Milliseconds(500));
    server_.Advance(absl::Seconds(2));
  }
  EXPECT_TRUE(Must(RestoreBytes(idle)) == saved_);
}

TEST_F(Restart, AListAndAPinWaitForIt) {
  ASSERT_OK(SaveBytes(run_, 1, bytes_));
  server_.Stop();
  auto listed = std::async(std::launch::async, [&] { return run_.List(); });
  auto pinned = std::async(std::launch::async, [&] { return run_.Pin(1); });
  EXPECT_EQ(pinned.wait_for(std::chrono::milliseconds(300)), std::future_status::timeout);
  server_.Restart();
  EXPECT_OK(listed.get());
  EXPECT_OK(pinned.get());
}

class Lease : public testing::Test {
 protected:
  v1::BeginSaveReply Send(const v1::BeginSaveRequest& request) {
    const v1::BeginSaveReply begun = Must(rig_->Begin(request));
    EXPECT_OK(rig_->Declare(begun.lease(), {}));
    return begun;
  }

  static std::array<v1::BeginSaveRequest, 2> TwoRanks() {
    v1::BeginSaveRequest first = Rig::SaveRequest("run", 1);
    first.set_world_size(2);
    v1::BeginSaveRequest second = first;
    second.set_rank(1);
    return {first, second};
  }

  FakeDisk disk_{kFakeDirectories};
  const std::unique_ptr<Rig> rig_ = Must(Rig::Start(disk_));
};

TEST_F(Lease, ThatLapsesDuringTheCommitUndoesNothing) {
  Gate disk;
  disk_.SetHook([&](const std::string& change, const std::string& /*path*/) {
    if (change == "sync") disk.progress()(0, 0);
    return absl::OkStatus();
  });
  const v1::BeginSaveReply begun = Send(Rig::SaveRequest("run", 1));
  rig_->Seal("run", begun);
  rig_->Pass(2 * Rig::kLease);
  rig_->End(begun.lease());
  const std::shared_future<absl::Status> repeated = rig_->Seal("run", begun);
  disk.Open();
  EXPECT_OK(repeated.get());
  rig_->Pass(2 * Rig::kLease);
  EXPECT_OK(rig_->Seal("run", begun).get());
  EXPECT_OK(rig_->Load("run", 1));
}

TEST_F(Lease, OfASealedRankIsNotCompletedByTheJobsNextStart) {
  const std::shared_future<absl::Status> old = rig_->Seal("run", Send(TwoRanks()[0]));
  const std::array next = TwoRanks();
  const v1::BeginSaveReply second = Send(next[1]);
  const std::shared_future<absl::Status> answer = rig_->Seal("run", second);
  EXPECT_THAT(Must(rig_->List()), testing::IsEmpty());
  ASSERT_OK(rig_->Seal("run", Send(next[0])).get());
  EXPECT_OK(answer.get());
  rig_->Pass(2 * Rig::kLease);
  EXPECT_FAILS(old.get(), absl::StatusCode::kAborted, "rank 0 was lost");
  EXPECT_EQ(Must(rig_->List())[0].summary().id(), second.checkpoint());
}

TEST_F(Lease, AFirstCallThatComesAfterItsRetryChangesNothing) {
  const v1::BeginSaveRequest first = Rig::SaveRequest("run", 1);
  v1::BeginSaveRequest retry = first;
  retry.set_again(true);
  const v1::BeginSaveReply begun = Send(retry);
  EXPECT_FAILS(rig_->Begin(first), absl::StatusCode::kUnavailable, "its own retry");
  EXPECT_OK(rig_->Seal("run", begun).get());
}

TEST_F(Lease, ARankThatWakesHearsWhatTheOthersWereTold) {
  std::array ranks = TwoRanks();
  const v1::BeginSaveReply awake = Send(ranks[0]);
  Send(ranks[1]);
  for (int half = 0; half < 3; ++half) {
    ASSERT_OK(rig_->Renew(awake.lease()));
    rig_->Pass(Rig::kLease / 2);
  }
  EXPECT_FAILS(rig_->Renew(awake.lease()), absl::StatusCode::kAborted, "rank 1 was lost");
  ranks[1].set_again(true);
  EXPECT_FAILS(rig_->Begin(ranks[1]), absl::StatusCode::kAborted, "rank 1 was lost");
}

}  // namespace
}  // namespace ckptd::test
