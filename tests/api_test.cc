// The rules of the public API, for one rank.

#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <vector>

#include "common/names.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/test_server.h"

extern "C" const char* RoundTripFromC(const char* url);

namespace ckptd::test {
namespace {

using ckpt::Code;
using ckpt::DType;
using testing::ElementsAre;

class Api : public testing::Test {
 protected:
  TestServer server_;
  ckpt::Run run_ = server_.Open();
};

TEST_F(Api, WorksFromC) { EXPECT_STREQ(RoundTripFromC(server_.Url().c_str()), ""); }

TEST_F(Api, KeepsByEveryRuleFollowsAndRewinds) {
  ckpt::Run run = server_.Open({.keep_every = 4, .keep_best = {1, "score", true}});
  for (const auto& [step, score] : {std::pair(3, 0.5), {4, 0.1}, {5, 0.9}, {6, 0.2}, {7, 0.3}})
    ASSERT_OK(SaveBytes(run, step, "bytes", {.metrics = {{"score", score}}}));
  const std::vector<ckpt::CheckpointInfo> kept = Must(run.List());
  ASSERT_EQ(kept.size(), 3);
  EXPECT_TRUE(kept[1].best && !kept[2].best);
  EXPECT_EQ(kept[1].metrics, (ckpt::Metrics{{"score", 0.9}}));
  EXPECT_FAILS(SaveBytes(run, 8, "", {.metrics = {{"", 1}}}), Code::kInvalidArgument, "name");

  ckpt::Cursor cursor{.step = 4};
  EXPECT_EQ(Must(run_.Follow(cursor)).step(), 5);
  EXPECT_EQ(cursor.missed_step, std::nullopt);
  EXPECT_EQ(Must(run_.Follow(cursor)).step(), 7);
  EXPECT_EQ(cursor.missed_step, 6);
  EXPECT_FAILS(run_.Follow(cursor, std::chrono::milliseconds(30)), Code::kPending, "no new step");
  EXPECT_FAILS(run.Rewind(6), Code::kNotFound, "has no step 6");
  EXPECT_EQ(Must(run.Rewind(4)), 2);
  EXPECT_EQ(Must(run.Find()).step(), 4);
}

TEST_F(Api, StepsOnlyGoUp) {
  EXPECT_FAILS(run_.Find(), Code::kNotFound, R"(the run "run" has no checkpoints)");
  EXPECT_EQ(Must(SaveBytes(run_, ckpt::kNext, "zero")).step, 0);
  const ckpt::Id replaced = Must(SaveBytes(run_, 10, "ten")).id;
  EXPECT_FAILS(SaveBytes(run_, 10, "again"), Code::kConflict, "ask to overwrite");
  EXPECT_FAILS(SaveBytes(run_, 5, "five", {.overwrite = true}), Code::kConflict, "fork it");
  EXPECT_FAILS(SaveBytes(run_, -1, "minus"), Code::kInvalidArgument, "count from 0");
  const ckpt::Id id = Must(SaveBytes(run_, 10, "TEN", {.overwrite = true})).id;
  EXPECT_EQ(Must(SaveBytes(run_, ckpt::kNext, "eleven")).step, 11);
  EXPECT_EQ(Must(RestoreBytes(run_.Find(id))), "TEN");
  EXPECT_EQ(Must(RestoreBytes(run_.Find(0))), "zero");
  EXPECT_FAILS(run_.Find(replaced), Code::kNotFound, "has no checkpoint");
  EXPECT_FAILS(run_.Find(3), Code::kNotFound, "its latest step is 11");
}

TEST_F(Api, OfTwoSavesOfOneStepOnlyTheFirstToCommitWins) {
  ASSERT_OK(SaveBytes(run_, 1, "old"));
  std::string slow = "slow";
  Gate gate;
  ckpt::Run first = server_.Open();  // It has no history, so only the step is in dispute.
  ckpt::Save save =
      Must(first.StartSave(1, StateOf(slow), {.overwrite = true, .progress = gate.progress()}));
  ckpt::Run other = server_.Open();
  ASSERT_OK(SaveBytes(other, 1, "quick", {.overwrite = true}));
  gate.Open();
  EXPECT_FAILS(save.WaitDurable(), Code::kConflict, "overwritten by another save");
  EXPECT_EQ(Must(RestoreBytes(run_.Find())), "quick");
}

TEST_F(Api, AMismatchWritesNothing) {
  std::array<int32_t, 4> a = {1, 2, 3, 4};
  int32_t b = 5;
  ckpt::State saved;
  saved.Add("a", {.data = a.data(), .dtype = DType::kI32, .shape = {2, 2}});
  saved.Add("b", {.data = &b, .dtype = DType::kI32});
  ASSERT_OK(SaveState(run_, 0, saved));
  const ckpt::Checkpoint found = Must(run_.Find());
  a = {};
  b = 0;
  const auto restore = [&](const std::string& name, ckpt::TensorView view, bool strict) {
    ckpt::State state;
    state.Add("b", {.data = &b, .dtype = DType::kI32});
    view.data = a.data();
    state.Add(name, view);
    return found.Restore(state, {.strict = strict});
  };
  EXPECT_FAILS(restore("a", {.dtype = DType::kF32, .shape = {2, 2}}, false), Code::kMismatch,
               R"("a" is I32 [2, 2] in the checkpoint and F32 [2, 2] in the state)");
  EXPECT_FAILS(restore("a", {.dtype = DType::kI32, .shape = {4}}, false), Code::kMismatch,
               "I32 [4]");
  EXPECT_FAILS(restore("a", {.dtype = DType::kI32, .shape = {2, 2}, .per_rank = true}, false),
               Code::kMismatch, "is shared in the checkpoint");
  EXPECT_FAILS(restore("c", {.dtype = DType::kI32}, true), Code::kMismatch,
               R"(the checkpoint lacks "c"; the state lacks "a")");
  EXPECT_EQ(b, 0);

  const ckpt::Report report = Must(restore("c", {.dtype = DType::kI32}, false));
  EXPECT_THAT(report.missing, ElementsAre("c"));
  EXPECT_THAT(report.unread, ElementsAre("a"));
  EXPECT_EQ(b, 5);
  EXPECT_THAT(a, ElementsAre(0, 0, 0, 0));
}

TEST_F(Api, BadViewsAreNamed) {
  std::array<char, 8> bytes{};
  const auto save = [&](const std::vector<ckpt::TensorView>& views, const std::string& name = "w") {
    ckpt::State state;
    for (const ckpt::TensorView& view : views) state.Add(name, view);
    return SaveState(run_, 0, state);
  };
  const ckpt::TensorView good{.data = bytes.data(), .dtype = DType::kU8, .shape = {4}};
  ckpt::TensorView half = good;
  half.global_shape = {8};
  EXPECT_FAILS(save({{.dtype = DType::kU8}}), Code::kInvalidArgument,
               R"("w": its data pointer is null)");
  EXPECT_FAILS(save({{.data = bytes.data()}}), Code::kInvalidArgument, "no known dtype");
  EXPECT_FAILS(save({{bytes.data(), DType::kF4, {4}, {2}}}), Code::kInvalidArgument,
               "must be dense");
  EXPECT_FAILS(save({{bytes.data(), DType::kU8, {4}, {INT64_MIN}}}), Code::kInvalidArgument,
               "strides");
  EXPECT_FAILS(save({good}, "\xff"), Code::kInvalidArgument, "not UTF-8");
  EXPECT_FAILS(save({good, good}), Code::kInvalidArgument, "added twice");
  EXPECT_FAILS(save({half}), Code::kMismatch, "leave a gap");
  EXPECT_THAT(Steps(run_), ElementsAre());
}

TEST_F(Api, BadOptionsAreNamed) {
  const auto open = [&](const ckpt::RunOptions& options) {
    return ckpt::Run::Open(server_.Url(), options);
  };
  EXPECT_FAILS(open({.rank = 1}), Code::kInvalidArgument, "rank is 1 and world_size is 1");
  EXPECT_FAILS(open({.transport = "udp"}), Code::kInvalidArgument,
               "use auto, rdma, shm, tcp or gds");
  EXPECT_FAILS(ckpt::Run::Open(server_.Url("run@1")), Code::kInvalidArgument, "has a step");
  EXPECT_FAILS(ckpt::Run::Open(server_.Url("")), Code::kInvalidArgument, "names no run");
  ckpt::Run ranked = Must(open({.world_size = 2}));
  EXPECT_FAILS(SaveBytes(ranked, 0, "x"), Code::kInvalidArgument, "needs an attempt id");
  ranked = Must(open({.world_size = 2, .attempt = ckpt::NewAttempt()}));
  EXPECT_FAILS(SaveBytes(ranked, ckpt::kNext, "x"), Code::kInvalidArgument, "needs a step");
}

TEST_F(Api, ATransportAskedForByNameNeverFallsBack) {
  EXPECT_EQ(Must(SaveBytes(run_, 0, "x")).fallback, "the server offers no rdma");
  ckpt::Run named = server_.Open({.transport = "rdma"});
  EXPECT_FAILS(SaveBytes(named, 1, "x"), Code::kFailed, "the server offers no rdma");
  EXPECT_FAILS(RestoreBytes(named.Find()), Code::kFailed, "the server offers no rdma");
}

TEST_F(Api, AnUnreachableServerIsNeverNotFound) {
  ckpt::Run hasty = server_.Open({.timeout = std::chrono::seconds(1)});
  server_.Stop();
  EXPECT_FAILS(hasty.Find(), Code::kUnavailable, "Connection refused");
  EXPECT_FAILS(ckpt::Run::Open(server_.Url()), Code::kUnavailable, server_.address().ToString());
  server_.Restart();
  EXPECT_FAILS(run_.Find(), Code::kNotFound, "");
}

TEST_F(Api, AReaderWhoseHoldLapsedFindsTheSameCheckpointAgain) {
  ASSERT_OK(SaveBytes(run_, 0, "zero"));
  const ckpt::Result<ckpt::Checkpoint> found = run_.Find();
  server_.Restart();
  ckpt::Run other = server_.Open();
  ASSERT_OK(SaveBytes(other, 1, "one!"));
  EXPECT_EQ(Must(RestoreBytes(found)), "zero");
  server_.Restart();
  ASSERT_OK(server_.Open().Remove(0));
  EXPECT_FAILS(RestoreBytes(found), Code::kAborted, "step 0 was removed");
}

TEST_F(Api, ManifestsTravelInPages) {
  constexpr size_t kCount = 9000;
  std::vector<uint32_t> values(kCount);
  std::iota(values.begin(), values.end(), 1);
  ckpt::State state;
  for (size_t i = 0; i < kCount; ++i) {
    state.Add(std::string(200, 'n') + std::to_string(i),
              {.data = &values[i], .dtype = DType::kU32});
  }
  ASSERT_OK(SaveState(run_, 0, state));
  const std::vector<uint32_t> expected = values;
  std::ranges::fill(values, 0);
  const ckpt::Checkpoint found = Must(run_.Find());
  EXPECT_EQ(Must(found.Tensors()).size(), kCount);
  ASSERT_OK(found.Restore(state));
  EXPECT_EQ(values, expected);

  // The copy gets a view of its own, and the next save finds the others in the last.
  ckpt::State more = state;
  uint32_t extra = kCount + 1;
  more.Add("extra", {.data = &extra, .dtype = DType::kU32});
  EXPECT_EQ(Must(SaveState(run_, 1, more)).bytes_sent, sizeof(extra));
  EXPECT_FAILS(Must(run_.Find()).Restore(state), Code::kMismatch, R"(the state lacks "extra")");
  EXPECT_TRUE(std::ranges::is_sorted(Must(Must(run_.Find()).Tensors()), {}, &ckpt::Entry::name));
}

TEST_F(Api, AnEmptyStateIsACheckpoint) {
  ASSERT_OK(SaveState(run_, 4, {}));
  server_.Restart();
  EXPECT_EQ(Must(Must(server_.Open().Find()).Restore({})).step, 4);
}

TEST_F(Api, KeepsMemoryAliveUntilCaptured) {
  auto bytes = std::make_shared<std::string>("weights");
  const std::weak_ptr<std::string> watch = bytes;
  Gate gate;
  ckpt::Save save = [&] {
    ckpt::State state;
    state.Add("w", {.data = bytes->data(), .dtype = DType::kU8, .shape = {7}, .keep_alive = bytes});
    return Must(run_.StartSave(0, state, {.progress = gate.progress()}));
  }();
  bytes.reset();
  EXPECT_FAILS(save.WaitCaptured(std::chrono::milliseconds(1)), Code::kPending, "");
  EXPECT_FALSE(watch.expired());
  gate.Open();
  ASSERT_OK(save.WaitCaptured());
  EXPECT_TRUE(watch.expired());
}

TEST_F(Api, ACancelledSaveLeavesNothing) {
  std::string bytes = "x";
  Gate gate;
  ckpt::Save save = Must(run_.StartSave(0, StateOf(bytes), {.progress = gate.progress()}));
  save.Cancel();
  gate.Open();
  EXPECT_FAILS(save.WaitDurable(), Code::kCancelled, "");
  EXPECT_THAT(Steps(run_), ElementsAre());
  EXPECT_OK(SaveBytes(run_, 0, "x"));
}

// Leaves a failure that nobody has seen.
void FailUnseen(ckpt::Run& run) {
  std::string bytes = "before";
  Gate gate;
  const ckpt::Save save = Must(run.StartSave(0, StateOf(bytes), {.progress = gate.progress()}));
  bytes[0] = 'B';
  gate.Open();
}

TEST_F(Api, AnUnseenFailureIsRaisedOnceByTheNextCall) {
  FailUnseen(run_);
  EXPECT_FAILS(SaveBytes(run_, 1, "x"), Code::kAborted, "saving step 0");
  FailUnseen(run_);
  EXPECT_FAILS(run_.Wait(), Code::kAborted, "saving step 0");
  EXPECT_OK(run_.Wait());
}

TEST(ApiExit, AnUnseenFailureMakesTheExitStatusOne) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  const auto job = [] {
    const TestServer server;
    ckpt::Run run = server.Open();
    FailUnseen(run);
  };
  EXPECT_EXIT((job(), std::exit(0)), testing::ExitedWithCode(1), "the last save failed");
}

TEST_F(Api, AForkedChildCannotDisturbItsParentsSave) {
  std::string bytes = "parent";
  Gate gate;
  std::optional<ckpt::Save> save =
      Must(run_.StartSave(0, StateOf(bytes), {.progress = gate.progress()}));
  const pid_t child = fork();
  if (child == 0) {
    save->Cancel();
    const bool refused = save->WaitDurable().status().code() == Code::kInvalidArgument &&
                         run_.Find().status().code() == Code::kInvalidArgument;
    save.reset();
    _exit(refused ? 0 : 1);
  }
  int status = -1;
  waitpid(child, &status, 0);
  EXPECT_EQ(status, 0);
  gate.Open();
  EXPECT_OK(save->WaitDurable());
}

TEST_F(Api, StructsOfOtherSizesAreReadAsFarAsTheyGo) {
  struct {
    ckpt_run_options known;
    int64_t newer;
  } options{};
  const auto open = [&](size_t size) {
    options.known.struct_size = size;
    ckpt_run* run = nullptr;
    ckpt::Status status =
        ckpt::Status::From(ckpt_run_open(server_.Url().c_str(), &options.known, &run));
    ckpt_run_free(run);
    return status;
  };
  EXPECT_OK(open(sizeof(options)));
  options.newer = 1;
  EXPECT_FAILS(open(sizeof(options)), Code::kInvalidArgument, "use a newer library");
  options.known.keep_last = -1;
  EXPECT_OK(open(offsetof(ckpt_run_options, keep_last)));
  EXPECT_FAILS(open(0), Code::kInvalidArgument, "struct_size");
}

}  // namespace
}  // namespace ckptd::test
