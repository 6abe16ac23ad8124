// Saves of a GPU that has no room for a copy at the call.

#include <atomic>
#include <string>

#include "absl/time/clock.h"
#include "client/memory/pinned_pool.h"
#include "client/run/demand.h"
#include "client/run/put_stream.h"
#include "client/run/run.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/fake_gpu.h"
#include "tests/support/floats.h"
#include "tests/support/test_server.h"

namespace ckptd::test {
namespace {

using testing::HasSubstr;

class LateCopy : public testing::Test {
 protected:
  // More than the host's usual budget, so that it is not copied at the call.
  static constexpr uint64_t kHalf = 136 * kMiB;

  LateCopy() {
    state_.AddBlob("a", memory_->data(), kHalf);
    state_.AddBlob("b", memory_->data() + kHalf, kHalf);
    state_.AddBlob("c", last_->data(), kMiB);
    disk_.SetHook([this](const std::string& change, const std::string& path) {
      if (slow_ && change == "write" && path.ends_with(".pack"))
        absl::SleepFor(absl::Milliseconds(250));
      return absl::OkStatus();
    });
  }
  ~LateCopy() override { TheFakeGpu().Reset(); }

  // All but its two ends is zeroes, which keeps the test quick.
  void Fill(uint64_t seed) {
    start_ = MixedBytes(6 * kMiB, seed);
    end_ = MixedBytes(kMiB, seed + 100);
    memory_->Write(start_);
    last_->Write(end_);
  }

  // As a training loop does it, up to the point where the state changes again.
  ckpt::Save Capture(int64_t step, const ckpt::SaveOptions& options = {}) {
    Fill(step);
    ckpt::Save save = Must(run_.StartSave(step, state_, options));
    EXPECT_OK(save.WaitCaptured());
    memory_->Write(std::string(start_.size(), 'x'));
    last_->Write(std::string(end_.size(), 'x'));
    return save;
  }

  void ExpectRestores() {
    ASSERT_OK(Must(run_.Find()).Restore(state_));
    EXPECT_TRUE(memory_->Read().starts_with(start_));
    EXPECT_TRUE(last_->Read() == end_);
  }

  const std::unique_ptr<Buffer> memory_ = FakeGpuKind().allocate(2 * kHalf);
  const std::unique_ptr<Buffer> last_ = FakeGpuKind().allocate(kMiB);
  ckpt::State state_;
  std::string start_;
  std::string end_;
  std::atomic<bool> slow_ = true;
  FakeDisk disk_{kFakeDirectories};
  TestServer server_{disk_, {.lanes = 1}};
  ckpt::Run run_ = server_.Open({.keep_last = 1, .incremental = false});
};

TEST_F(LateCopy, GoesToTheHostWhenTheStoreKeepsTheJobWaitingAndLetsTheSaveStartOver) {
  const ckpt::Report first = Must(Capture(1).WaitDurable());
  EXPECT_GT(first.bytes_copied_to_host, 0);
  EXPECT_EQ(first.bytes_staged, first.bytes);  // Over tcp, each byte once.
  EXPECT_THAT(first.fallback, HasSubstr("copied to pinned host memory"));
  ExpectRestores();

  ckpt::Save save = Capture(2, {.hold = true});
  slow_ = false;
  server_.Restart();
  save.Commit();
  const ckpt::Report second = Must(save.WaitDurable());
  EXPECT_EQ(second.bytes_copied_to_host, second.bytes);
  EXPECT_THAT(second.fallback, HasSubstr("tried again"));
  ExpectRestores();
}

TEST_F(LateCopy, IsNotMadeWhenTheStoreIsDoneInTimeOrNobodyGainsByIt) {
  const auto copied = [](ckpt::Save save) { return Must(save.WaitDurable()).bytes_copied_to_host; };
  EXPECT_EQ(copied(Capture(1, {.host_budget = 0})), 0);
  Gate gate;
  ckpt::Save blocking = Must(run_.StartSave(2, state_, {.progress = gate.progress()}));
  EXPECT_EQ(blocking.WaitDurable(std::chrono::milliseconds(1)).status().code(),
            ckpt::Code::kPending);
  gate.Open();
  EXPECT_EQ(copied(std::move(blocking)), 0);

  run_ = server_.Open({.incremental = false});
  ckpt::Save unasked = Must(run_.StartSave(3, state_));
  ASSERT_TRUE(Eventually([&] { return Steps(run_).back() == 3; }));
  ASSERT_OK(unasked.WaitCaptured());
  EXPECT_EQ(copied(std::move(unasked)), 0);
}

TEST(PutStream, KeepsToTheLastSavesRateUntilItsPatienceEnds) {
  const TestServer server;
  const auto context =
      Must(client::Connect(server.Url(), {.transport = "tcp", .timeout = absl::Minutes(1)}));
  v1::Lease lease;
  ASSERT_OK(context->servers.Pick().Call(v1::BeginProbeRequest(), lease));
  client::Session session(context->servers.Pick(), lease);
  std::string bytes(kBlockBytes, '\0');
  const client::Region region{reinterpret_cast<std::byte*>(bytes.data()), {.run = bytes.size()}};
  client::MemoryRanges ranges{.written = true};
  ranges.Add(&context->memories.host(), region);
  client::Pace pace{.bytes_stored = 5e9};
  client::PutStream stream(Must(client::Transfer::ToOneServer(*context, session, ranges, 0, {})),
                           pace);
  const v1::Shard shard;
  v1::Piece piece;
  piece.set_length(bytes.size());
  client::Batch batch;
  client::Append(batch, piece, shard, &context->memories.host(), client::Span::Whole(region));
  batch.request.set_kind(v1::Request::GET);  // A probe takes no puts.
  ASSERT_OK(stream.Push(batch));
  EXPECT_TRUE(Eventually([&] { return stream.rate() < 1e9; }));
  pace.bytes_stored = 1;  // As the stream does itself, for the next.
  EXPECT_EQ(stream.rate(absl::Hours(1)), 5e9);
}

TEST(Demand, ExpectsTheJobToAskAsLateAsItDidLastTime) {
  client::Pace pace;
  client::Demand first(pace);
  EXPECT_EQ(first.time_left(), absl::InfiniteDuration());
  first.AskedForCapture();
  EXPECT_LT(client::Demand(pace).time_left(), absl::Hours(1));
  pace.slack_seconds = 7200;
  EXPECT_GT(client::Demand(pace).time_left(), absl::Hours(1));
}

TEST_F(LateCopy, StaysWithinItsShareOfTheHost) {
  const ScopedVariable ranks("LOCAL_WORLD_SIZE", "1000000");
  EXPECT_EQ(Must(Capture(1).WaitDurable()).bytes_copied_to_host, 0);
  // Eight ranks that have each taken their share of 1600 may keep it, and give some up when others
  // take the rest.
  EXPECT_EQ(client::SafeShare(1600, 0, 8), 100);
  EXPECT_EQ(client::SafeShare(800, 100, 8), 100);
  EXPECT_EQ(client::SafeShare(0, 100, 8), 50);
}

TEST_F(LateCopy, FitsTheSpareGpuMemoryOnceItIsCompressed) {
  slow_ = false;
  TheFakeGpu().spare_bytes = 8 * kMiB;
  const ckpt::Report all = Must(Capture(1).WaitDurable());
  EXPECT_EQ(all.bytes_copied_on_gpu, all.bytes);
  ExpectRestores();
  TheFakeGpu().spare_bytes = kMiB;
  const ckpt::Report some = Must(Capture(2, {.host_budget = 0}).WaitDurable());
  EXPECT_GT(some.bytes_copied_on_gpu, 0);
  EXPECT_LT(some.bytes_copied_on_gpu, some.bytes);
  ExpectRestores();
}

TEST_F(LateCopy, ASaveThatStartsOverFailsIfItThenNeedsWhatItDidNotCopy) {
  slow_ = false;
  TheFakeGpu().spare_bytes = 8 * kMiB;
  run_ = server_.Open();
  ASSERT_OK(Capture(1).WaitDurable());
  ckpt::Save save = Capture(2, {.hold = true});
  ASSERT_OK(server_.Open().Remove(1));
  server_.Restart();
  save.Commit();
  EXPECT_FAILS(save.WaitDurable(), ckpt::Code::kUnavailable, "it cannot start over");
}

}  // namespace
}  // namespace ckptd::test
