// Saves from several ranks, with their leases and deadlines.

#include <array>
#include <chrono>
#include <cstdint>
#include <future>
#include <optional>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/time/time.h"
#include "ckptd/control.pb.h"
#include "client/control/server_stub.h"
#include "client/control/session.h"
#include "client/transport/transport.h"
#include "common/limits.h"
#include "common/net/socket.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/test_server.h"

namespace ckptd::test {
namespace {

using ckpt::Code;
using ckpt::DType;
using testing::ElementsAre;

class Ranks : public testing::Test {
 protected:
  ckpt::Run Open(int rank, int world_size = 2) const {
    return server_.Open({.rank = rank, .world_size = world_size, .attempt = attempt_});
  }

  // Saves one state from each of two ranks. Both must get the same answer, which is returned.
  ckpt::Status SaveBoth(const ckpt::State& first, const ckpt::State& second,
                        int64_t second_step = 0) {
    attempt_ = ckpt::NewAttempt();
    std::array runs = {Open(0), Open(1)};
    auto other =
        std::async(std::launch::async, [&] { return SaveState(runs[1], second_step, second); });
    ckpt::Status status = SaveState(runs[0], 0, first).status();
    EXPECT_EQ(other.get().status().code(), status.code());
    return status;
  }

  // A rank that begins, and is never heard from again.
  void BeginAndVanish(int rank) const {
    v1::BeginSaveRequest request;
    request.set_run("run");
    request.set_attempt(attempt_.bytes.data(), attempt_.bytes.size());
    request.set_step(0);
    request.set_rank(rank);
    request.set_world_size(2);
    request.set_timeout_ms(60'000);
    v1::BeginSaveReply reply;
    ASSERT_OK(client::ServerStub(server_.address(), absl::Minutes(1)).Call(request, reply));
  }

  // Moves the server's clock in steps that live ranks' renewals keep up with.
  ckpt::Status AwaitWhileTimePasses(ckpt::Save& save) {
    for (int i = 0; i < 1000; ++i) {
      ckpt::Status status = save.WaitDurable(std::chrono::milliseconds(1500)).status();
      if (status.code() != Code::kPending) return status;
      server_.Advance(absl::Seconds(15));
    }
    return {};
  }

  FakeDisk disk_{kFakeDirectories};
  TestServer server_{disk_, {.lanes = 1, .lease = absl::Seconds(40), .turn = absl::ZeroDuration()}};
  ckpt::Id attempt_ = ckpt::NewAttempt();
  std::string bytes_ = RandomBytes(1000, 1);
};

TEST_F(Ranks, CommitTogetherAndRestoreOntoAnotherSharding) {
  constexpr int64_t kSide = 1200;
  std::string matrix = RandomBytes(kSide * kSide * 8, 2);
  std::vector<ckpt::Run> runs;
  std::vector<ckpt::Save> saves;
  for (int rank = 0; rank < 3; ++rank) {
    EXPECT_FAILS(server_.Open().Find(), Code::kNotFound, "");
    std::string own = absl::StrCat("rng ", rank);
    ckpt::State state = StateOf(bytes_);
    state.Add("columns", {.data = &matrix[rank * kSide / 3 * 8],
                          .dtype = DType::kF64,
                          .shape = {kSide, kSide / 3},
                          .strides = {kSide, 1},
                          .global_shape = {kSide, kSide},
                          .offset = {0, rank * kSide / 3}});
    state.AddBlob("rng", &own, {.per_rank = true});
    saves.push_back(Must(runs.emplace_back(Open(rank, 3)).StartSave(0, state)));
    ASSERT_OK(saves.back().WaitCaptured());  // With one lane, which it must have given back.
  }
  uint64_t sent = 0;
  for (ckpt::Save& save : saves) sent += Must(save.WaitDurable()).bytes_sent;
  EXPECT_EQ(sent, matrix.size() + bytes_.size() + 15);

  std::string rows(matrix.size() / 2, '\0');
  std::string shared(bytes_.size(), '\0');
  std::string own;
  ckpt::State state = StateOf(shared);
  state.Add("columns", {.data = rows.data(),
                        .dtype = DType::kF64,
                        .shape = {kSide / 2, kSide},
                        .global_shape = {kSide, kSide},
                        .offset = {kSide / 2, 0}});
  state.AddBlob("rng", &own, {.per_rank = true});
  ASSERT_OK(Must(Open(1).Find()).Restore(state));
  EXPECT_TRUE(matrix.ends_with(rows));
  EXPECT_EQ(shared, bytes_);
  EXPECT_EQ(own, "rng 1");
}

TEST_F(Ranks, ShareTheUploadOfWhatTheyAllHold) {
  std::string shared = RandomBytes(12000, 4);
  std::vector<ckpt::Run> runs;
  std::vector<ckpt::Save> saves;
  for (int rank = 0; rank < 3; ++rank) {
    ckpt::State state = rank == 0 ? StateOf(bytes_) : ckpt::State();
    for (size_t i = 0; i < 11; ++i) state.AddBlob(std::to_string(i), &shared[i * 1000], 1000);
    saves.push_back(Must(runs.emplace_back(Open(rank, 3)).StartSave(0, state)));
  }
  for (ckpt::Save& save : saves) EXPECT_EQ(Must(save.WaitDurable()).bytes_sent, 4000);
}

TEST_F(Ranks, WhoseCopiesMayDifferKeepTheLowestsEvenIfItIsLate) {
  std::array<std::string, 3> copies = {"zero", "one!", "two!"};
  std::vector<ckpt::Run> runs;
  std::vector<ckpt::Save> saves;
  for (const int rank : {1, 2, 0}) {
    ckpt::State state;
    state.Add("w",
              {.data = copies[rank].data(), .dtype = DType::kU8, .shape = {4}, .may_differ = true});
    saves.push_back(Must(runs.emplace_back(Open(rank, 3)).StartSave(0, state)));
    ASSERT_OK(saves.back().WaitCaptured());
  }
  EXPECT_THAT(Must(saves[2].WaitDurable()).differing, ElementsAre("w"));
  EXPECT_EQ(Must(RestoreBytes(runs[0].Find())), "zero");
  EXPECT_EQ(Must(runs[0].Find()).info().stored_bytes, 4);
}

TEST_F(Ranks, OneThatHoldsTheSaveDecidesWhetherItCommits) {
  std::array runs = {Open(0), Open(1)};
  for (const int64_t step : {1, 2}) {
    std::optional<ckpt::Save> held = Must(runs[0].StartSave(step, StateOf(bytes_), {.hold = true}));
    ckpt::Save save = Must(runs[1].StartSave(step, StateOf(bytes_)));
    ASSERT_OK(held->WaitCaptured());
    EXPECT_FAILS(save.WaitDurable(std::chrono::milliseconds(200)), Code::kPending, "");
    step == 1 ? held->Commit() : held.reset();
    EXPECT_EQ(save.WaitDurable().ok(), step == 1);
  }
  EXPECT_THAT(Steps(runs[1]), ElementsAre(1));
}

TEST_F(Ranks, ThatDisagreeFailTheSaveByName) {
  const auto part = [&](int64_t offset, int64_t size, DType dtype = DType::kU8) {
    ckpt::State state;
    state.Add("w", {bytes_.data(), dtype, {size}, {}, {10}, {offset}});
    return state;
  };
  std::string other = RandomBytes(1000, 3);
  EXPECT_FAILS(SaveBoth(StateOf(bytes_), StateOf(other)), Code::kMismatch,
               R"("w" differs between rank)");
  EXPECT_FAILS(SaveBoth(part(0, 5), part(6, 4)), Code::kMismatch, R"("w": the shards leave a gap)");
  EXPECT_FAILS(SaveBoth(part(0, 6), part(5, 5)), Code::kMismatch, "[0:6] and [5:10] overlap");
  EXPECT_FAILS(SaveBoth(part(0, 5), part(5, 5, DType::kI8)), Code::kMismatch, "I8 [10] on rank 1");
  EXPECT_FAILS(SaveBoth(part(0, 5), part(5, 5), 1), Code::kMismatch, "the step is");
  EXPECT_TRUE(Eventually([&] { return disk_.Paths(".pack").empty(); }));
  EXPECT_THAT(disk_.Paths(".manifest"), ElementsAre());
}

TEST_F(Ranks, OneThatArrivesTwiceAbortsTheSave) {
  ckpt::Run before = Open(0);
  ckpt::Save save = Must(before.StartSave(0, StateOf(bytes_)));
  ckpt::Run restarted = Open(0);
  EXPECT_FAILS(SaveBytes(restarted, 0, bytes_), Code::kAborted, "rank 0 joined the save twice");
  EXPECT_FAILS(save.WaitDurable(), Code::kAborted, "rank 0 joined the save twice");
}

TEST_F(Ranks, OneWithABadViewTellsTheOthersAndStaysInStep) {
  std::array runs = {Open(0), Open(1)};
  ckpt::State bad;
  bad.Add("w", {.dtype = DType::kU8});
  EXPECT_FAILS(runs[1].StartSave(1, bad), Code::kInvalidArgument, "null");
  EXPECT_FAILS(SaveBytes(runs[0], 1, bytes_), Code::kAborted, R"(rank 1 gave up the save: "w")");
  for (const int64_t step : {1, 2}) {
    ckpt::Save save = Must(runs[0].StartSave(step, StateOf(bytes_)));
    EXPECT_OK(SaveBytes(runs[1], step, bytes_));
    EXPECT_OK(save.WaitDurable());
  }
}

TEST_F(Ranks, OneThatMissesASaveIsNeverPairedWithItAndCatchesUp) {
  std::array runs = {Open(0), Open(1)};
  ckpt::Save missed = Must(runs[0].StartSave(1, StateOf(bytes_)));
  EXPECT_FAILS(SaveBytes(runs[1], 2, bytes_), Code::kMismatch, "1 on rank 0 and 2 on rank 1");
  EXPECT_FAILS(SaveBytes(runs[0], 2, bytes_), Code::kMismatch, "saving step 1");
  ckpt::Save save = Must(runs[0].StartSave(3, StateOf(bytes_)));
  EXPECT_OK(SaveBytes(runs[1], 3, bytes_));
  EXPECT_THAT(Steps(runs[0]), ElementsAre(3));
}

TEST_F(Ranks, OneThatCancelsTellsTheOthers) {
  std::array runs = {Open(0), Open(1)};
  ckpt::Save save = Must(runs[0].StartSave(0, StateOf(bytes_)));
  ASSERT_OK(save.WaitCaptured());
  save.Cancel();
  EXPECT_FAILS(save.WaitDurable(), Code::kCancelled, "");
  EXPECT_FAILS(SaveBytes(runs[1], 0, bytes_), Code::kAborted, "rank 0 gave up the save: cancelled");
}

TEST_F(Ranks, ALostOneIsNamedAndItsSpaceReclaimed) {
  BeginAndVanish(1);
  ckpt::Run run = Open(0);
  ckpt::Save save = Must(run.StartSave(0, StateOf(bytes_)));
  ASSERT_OK(save.WaitCaptured());
  EXPECT_EQ(disk_.Paths(".pack").size(), 1);
  EXPECT_FAILS(AwaitWhileTimePasses(save), Code::kAborted, "rank 1 was lost");
  EXPECT_TRUE(Eventually([&] { return disk_.Paths(".pack").empty(); }));
}

TEST_F(Ranks, ThoseThatNeverComeAreNamed) {
  ckpt::Run run = Open(1, 3);
  ckpt::Save save = Must(run.StartSave(0, StateOf(bytes_)));
  EXPECT_FAILS(AwaitWhileTimePasses(save), Code::kAborted,
               "ranks 0, 2 did not join the save within 1m");
}

TEST_F(Ranks, AHungOneIsNamed) {
  std::array runs = {Open(0), Open(1)};
  Gate gate;
  ckpt::Save hung = Must(runs[1].StartSave(0, StateOf(bytes_), {.progress = gate.progress()}));
  ckpt::Save save = Must(runs[0].StartSave(0, StateOf(bytes_)));
  EXPECT_FAILS(AwaitWhileTimePasses(save), Code::kAborted, "rank 1 made no progress for 1m");
  gate.Open();
  EXPECT_FAILS(hung.WaitDurable(), Code::kAborted, "");
}

// Each of the links in front holds the one lane until the server loses patience with it.
TEST(Queue, ThatMovesIsNotADeadServer) {
  const TestServer server("tcp", {.lanes = 1, .lease = absl::Seconds(1), .turn = {}});
  ckpt::Run run = server.Open({.timeout = std::chrono::seconds(3)});
  ASSERT_OK(SaveBytes(run, 0, "x"));
  client::ServerStub control(server.address(), absl::Minutes(1));
  v1::FindRequest find;
  find.set_run("run");
  v1::FindReply found;
  ASSERT_OK(control.Call(find, found));
  const client::Session session(control, found.lease());
  const v1::Endpoint endpoint = session.endpoints().back();
  std::vector<Socket> idlers;
  for (int i = 0; i < 5; ++i) {
    idlers.push_back(Must(Socket::Connect(client::AddressOf(endpoint), {absl::Minutes(1)})));
    ASSERT_OK(idlers.back().Send(client::HelloFor(endpoint), {}, {absl::Minutes(1)}));
  }
  EXPECT_OK(SaveBytes(run, 1, "y"));
}

TEST_F(Ranks, TakeTurnsOnOneLane) {
  std::vector<std::future<bool>> jobs;
  jobs.reserve(3);
  for (int job = 0; job < 3; ++job) {
    jobs.push_back(std::async(std::launch::async, [this, job] {
      ckpt::Run run = server_.Open({}, std::to_string(job));
      const std::string bytes = RandomBytes(40 * kMiB, job);
      return SaveBytes(run, 0, bytes).ok() && Must(RestoreBytes(run.Find())) == bytes;
    }));
  }
  for (std::future<bool>& job : jobs) EXPECT_TRUE(job.get());
}

}  // namespace
}  // namespace ckptd::test
