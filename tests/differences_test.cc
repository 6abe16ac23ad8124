// Saves of differences and their chains, and followers, on the fake GPU.

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <mutex>
#include <random>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include "client/run/copy.h"
#include "common/layout/chains.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/fake_gpu.h"
#include "tests/support/floats.h"
#include "tests/support/test_cluster.h"

namespace ckptd::test {
namespace {

using ckpt::Code;

constexpr int64_t kHeight = 384;
constexpr int64_t kWidth = 512;
constexpr uint64_t kMatrixBytes = 2 * kHeight * kWidth;

struct Part {
  int64_t row = 0;
  int64_t column = 0;
  int64_t rows = kHeight;
  int64_t columns = kWidth;

  std::string Of(const std::string& matrix) const {
    std::string bytes;
    for (int64_t at = row; at < row + rows; ++at)
      bytes += matrix.substr(2 * (at * kWidth + column), 2 * columns);
    return bytes;
  }
};

// A part of the matrix "w", on the GPU.
class Holder {
 public:
  explicit Holder(ckpt::Run run, Part part = {}) : run(std::move(run)), part(part) {}

  ckpt::State State() const {
    ckpt::State state;
    state.Add("w", {.data = memory->data(),
                    .dtype = ckpt::DType::kBF16,
                    .shape = {part.rows, part.columns},
                    .global_shape = {kHeight, kWidth},
                    .offset = {part.row, part.column}});
    return state;
  }
  ckpt::Result<ckpt::Report> Save(int64_t step, const std::string& matrix,
                                  const ckpt::SaveOptions& options = {.gpu_budget = kGiB}) {
    memory->Write(part.Of(matrix));
    return SaveState(run, step, State(), options);
  }
  ckpt::Update Fetch(int64_t step) { return Must(Must(run.Find(step)).Fetch(State())); }
  // Returns the bytes that it took.
  uint64_t Follow(int64_t step) { return Must(Fetch(step).Apply()).bytes_sent; }
  ckpt::Status Restore(int64_t step) { return Must(run.Find(step)).Restore(State()).status(); }
  bool Holds(const std::string& matrix) const { return memory->Read() == part.Of(matrix); }

  ckpt::Run run;
  Part part;
  std::unique_ptr<Buffer> memory = FakeGpuKind().allocate(2 * part.rows * part.columns);
};

class Differences : public testing::Test {
 protected:
  Differences() { TheFakeGpu().Reset(); }

  // Saves the next version, and returns the bytes that this sent.
  uint64_t Step(Holder& trainer, double share = 0.01) {
    versions_.push_back(versions_.empty() ? BytesOfKind(BlockKind::kBf16, kMatrixBytes, 1)
                                          : Nudged(versions_.back(), share, versions_.size()));
    return Must(trainer.Save(last(), versions_.back())).bytes_sent;
  }
  uint64_t Step(double share = 0.01) { return Step(trainer_, share); }
  int64_t last() const { return std::ssize(versions_) - 1; }
  testing::AssertionResult Restores(ckpt::Run run, int64_t step, Part part = {}) const {
    Holder reader(std::move(run), part);
    const ckpt::Status status = reader.Restore(step);
    return status.ok() ? testing::AssertionResult(reader.Holds(versions_[step])) : IsOk(status);
  }

  static constexpr uint64_t kSmall = kMatrixBytes / 100;  // 16 bits for each change.
  const MemoryKind gpu_ = FakeGpuKind();
  TestServer server_;
  Holder trainer_{server_.Open({.deltas = true})};
  std::vector<std::string> versions_;
};

TEST_F(Differences, AChainBeginsAnewAtItsLongestAndFollowersPassThatWithDifferences) {
  Holder follower(server_.Open());
  Holder late(server_.Open());
  Step();
  EXPECT_EQ(follower.Follow(0), kMatrixBytes);
  for (int count = 1; count <= kMaxDifferences + 2; ++count) {
    EXPECT_EQ(Step(0.001) > kMatrixBytes, count == kMaxDifferences + 1) << count;
    EXPECT_LT(follower.Follow(count), kSmall) << count;
    if (count == kMaxDifferences - 1) late.Follow(count);
  }
  EXPECT_LT(late.Follow(last()), kSmall);
  EXPECT_TRUE(follower.Holds(versions_.back()) && late.Holds(versions_.back()));
  EXPECT_EQ(follower.Follow(last()), 0);
}

TEST_F(Differences, NoStepTakesMuchMoreToLoadOrToKeepThanAPlainOne) {
  Holder trainer(server_.Open({.keep_last = 1, .compression = "off", .deltas = true}));
  for (int count = 0; count < 16; ++count) {
    Step(trainer, 0.08);
    Holder reader(server_.Open());
    EXPECT_LE(Must(Must(reader.run.Find()).Restore(reader.State())).bytes_sent,
              kMatrixBytes * 1.25);
    EXPECT_TRUE(reader.Holds(versions_.back()));
  }
  EXPECT_TRUE(Eventually([&] { return server_.PackBytes() < kMatrixBytes * 1.5; }));
}

TEST_F(Differences, AShardThatHasChangedTooMuchIsStoredWholeAndTheNextIsADifferenceAgain) {
  Step();
  Step();
  EXPECT_EQ(Step(0.9), kMatrixBytes);
  EXPECT_LT(Step(), kSmall);
  EXPECT_EQ(Step(0), 0);
  for (int64_t step = 0; step <= last(); ++step) EXPECT_TRUE(Restores(server_.Open(), step));
}

TEST_F(Differences, AReturnToTheBaseIsRestoredAsThat) {
  Step();
  Step();
  versions_.push_back(versions_[0]);
  EXPECT_LT(Must(trainer_.Save(2, versions_[2])).bytes_sent, kSmall);
  Step();
  for (const int step : {2, 3}) EXPECT_TRUE(Restores(server_.Open(), step));
}

TEST_F(Differences, AHandleWhoseLastSaveIsNotTheLatestStillSavesRightly) {
  Step();
  Step();
  const std::string lost = Nudged(versions_.back(), 0.01, 99);
  trainer_.memory->Write(lost);
  {
    ckpt::Save save =
        Must(trainer_.run.StartSave(2, trainer_.State(), {.gpu_budget = kGiB, .hold = true}));
    ASSERT_OK(save.WaitCaptured());
  }
  EXPECT_LT(Step(), kSmall);
  ASSERT_OK(trainer_.run.Rewind(1));
  Step();
  EXPECT_TRUE(Restores(server_.Open(), last()));
}

TEST_F(Differences, MemoryThatChangesWhileItIsEncodedFailsTheSave) {
  Step();
  Step();
  TheFakeGpu().before_differences = [&] { trainer_.memory->Write("raced"); };
  EXPECT_FAILS(trainer_.Save(2, Nudged(versions_[1], 0.01, 7)), Code::kAborted,
               "changed before it was captured");
  TheFakeGpu().Reset();
  EXPECT_LT(Step(), kSmall);
  EXPECT_TRUE(Restores(server_.Open(), 2));
}

TEST_F(Differences, ADamagedOneIsFoundAndNeverBuiltOn) {
  Step();
  const std::vector<std::filesystem::path> base = server_.Packs();
  Step();
  for (const std::filesystem::path& pack : server_.Packs()) {
    if (std::ranges::count(base, pack) == 0) FlipByte(pack, 100);
  }
  Holder follower(server_.Open());
  follower.Follow(0);
  EXPECT_FAILS(Must(follower.run.Find(1)).Verify(), Code::kCorrupt, "\"w\"");
  EXPECT_FAILS(Must(follower.run.Find(1)).Fetch(follower.State()), Code::kCorrupt, "\"w\"");
  EXPECT_TRUE(follower.Holds(versions_[0]));
  EXPECT_FALSE(Restores(server_.Open(), 1));
  EXPECT_GE(Step(), kMatrixBytes);
  EXPECT_TRUE(Restores(server_.Open(), 2));
}

TEST_F(Differences, TiedAndOverlappingTensorsAreRestoredInPlace) {
  std::string bytes = BytesOfKind(BlockKind::kBf16, 3 * kMatrixBytes, 1);
  ckpt::State state;
  state.AddBlob("tied 1", bytes.data(), kMatrixBytes);
  state.AddBlob("tied 2", bytes.data(), kMatrixBytes);
  state.AddBlob("all", &bytes[kMatrixBytes], 2 * kMatrixBytes);
  state.AddBlob("half", &bytes[kMatrixBytes], kMatrixBytes);
  ASSERT_OK(SaveState(trainer_.run, 0, state));
  const std::string saved = Nudged(bytes, 0.01, 2);
  std::ranges::copy(saved, bytes.begin());
  EXPECT_LT(Must(SaveState(trainer_.run, 1, state)).bytes_sent, 3 * kMatrixBytes + kSmall);
  std::ranges::fill(bytes, 0);
  ASSERT_OK(Must(trainer_.run.Find()).Restore(state));
  EXPECT_TRUE(bytes == saved);
}

TEST_F(Differences, ViewsMayOverlapWhereTheSavedOnesDidNot) {
  const auto state_of = [](std::byte* all, std::byte* top, int64_t columns) {
    ckpt::State state;
    for (const auto& [name, data, rows] :
         {std::tuple("all", all, kHeight), std::tuple("top", top, kHeight / 2)}) {
      state.Add(name, {.data = data,
                       .dtype = ckpt::DType::kBF16,
                       .shape = {rows, columns},
                       .global_shape = {rows, kWidth},
                       .offset = {0, 0}});
    }
    return state;
  };
  const auto top = gpu_.allocate(kMatrixBytes);
  versions_ = {BytesOfKind(BlockKind::kBf16, kMatrixBytes, 1)};
  for (int64_t step = 0; step < 3; ++step) {
    top->Write(versions_[step]);
    trainer_.memory->Write(versions_[step]);
    ASSERT_OK(
        SaveState(trainer_.run, step, state_of(trainer_.memory->data(), top->data(), kWidth)));
    versions_.push_back(Nudged(versions_[step], 0.01, step));
  }
  for (const int64_t columns : {kWidth, kWidth / 2}) {
    Holder reader(server_.Open(), {.columns = columns});
    const ckpt::State state = state_of(reader.memory->data(), reader.memory->data(), columns);
    for (const int64_t step : {0, 1, 2}) {
      ASSERT_OK(Must(Must(reader.run.Find(step)).Fetch(state)).Apply());
      EXPECT_TRUE(reader.Holds(versions_[step]));
    }
    ASSERT_OK(Must(reader.run.Find(1)).Restore(state));
    EXPECT_TRUE(reader.Holds(versions_[1]));
  }
}

TEST_F(Differences, WithoutThemAFollowerAndACopyTakeOnlyTheChangedBlocks) {
  Holder trainer(server_.Open());
  Holder follower(server_.Open());
  Step(trainer);
  follower.Follow(0);
  ++versions_.emplace_back(versions_[0])[3 * kBlockBytes];
  ASSERT_OK(trainer.Save(1, versions_[1]));
  EXPECT_EQ(follower.Follow(1), kBlockBytes);
  EXPECT_TRUE(follower.Holds(versions_[1]));

  const client::RunOptions options{.transport = "tcp", .timeout = absl::Seconds(60)};
  const auto from = Must(client::Run::Open(server_.Url(), options));
  const auto to = Must(client::Run::Open(server_.Url("copy"), options));
  EXPECT_EQ(Must(CopyCheckpoints(*from, *to, {.all = true})).report.bytes_sent,
            kMatrixBytes + kBlockBytes);
  EXPECT_TRUE(Restores(server_.Open({}, "copy"), 1));
}

TEST_F(Differences, RanksMayShareAShardThatOnlySomeHaveADifferenceOf) {
  const ckpt::Id attempt = ckpt::NewAttempt();
  std::vector<Holder> ranks;
  ranks.reserve(3);
  for (const int rank : {0, 1, 2}) {
    ranks.emplace_back(
        server_.Open({.rank = rank, .world_size = 3, .attempt = attempt, .deltas = rank != 1}));
  }
  versions_ = {BytesOfKind(BlockKind::kBf16, kMatrixBytes, 1)};
  for (int64_t step = 0; step < 6; ++step) {
    std::vector<ckpt::Save> saves;
    for (int64_t at = step; at < step + 3; ++at) {
      Holder& rank = ranks[at % 3];
      rank.memory->Write(versions_[step]);
      saves.push_back(Must(rank.run.StartSave(step, rank.State(), {.gpu_budget = kGiB})));
    }
    for (ckpt::Save& save : saves) ASSERT_OK(save.WaitDurable());
    EXPECT_TRUE(Restores(server_.Open(), step));
    versions_.push_back(Nudged(versions_[step], 0.01, step));
  }
}

TEST_F(Differences, ACopyTakesTheChainAlongAndThenOnlyWhatItLacks) {
  for (int count = 0; count < 4; ++count) Step();
  const client::RunOptions options{.transport = "tcp", .timeout = absl::Seconds(60)};
  const auto from = Must(client::Run::Open(server_.Url(), options));
  const auto to = Must(client::Run::Open(server_.Url("copy"), options));
  EXPECT_GT(Must(CopyCheckpoints(*from, *to, {.step = 2})).report.bytes_sent, kMatrixBytes);
  EXPECT_LT(Must(CopyCheckpoints(*from, *to, {.step = 3})).report.bytes_sent, kSmall);
  ASSERT_OK(trainer_.run.RemoveAll());
  for (const int step : {2, 3}) EXPECT_TRUE(Restores(server_.Open({}, "copy"), step));
}

TEST_F(Differences, AClusterRepairsAChainAndAnArchiveBringsItBack) {
  const ScopedVariable no_config("RCLONE_CONFIG", "/dev/null");
  const TempDir archive;
  server::ServerOptions options{.archive = archive.path(), .archive_poll = absl::Milliseconds(250)};
  {
    TestCluster cluster(2, options);
    Holder trainer(cluster.Open({.keep_last = 1, .deltas = true}));
    Step(trainer);
    for (int count = 0; count < 3; ++count) EXPECT_LT(Step(trainer), kSmall);
    ASSERT_TRUE(Eventually([&] { return Must(trainer.run.List()).back().archived; }));
    std::map<std::filesystem::path, std::string> packs;
    for (const std::filesystem::path& pack : cluster[0].Packs()) packs[pack] = ReadFile(pack);
    for (const auto& [path, bytes] : packs) FlipByte(path, 100);
    ASSERT_OK(Must(trainer.run.Find()).Verify());
    EXPECT_TRUE(Eventually([&] {
      std::multiset<std::string> now;
      for (const std::filesystem::path& pack : cluster[0].Packs()) now.insert(ReadFile(pack));
      return std::ranges::all_of(packs, [&](const auto& at) { return now.contains(at.second); });
    }));
  }
  const TestServer empty("tcp", options);
  EXPECT_TRUE(Restores(empty.Open(), last(), {7, 9, 100, 31}));
}

TEST_F(Differences, AnApplyWritesNothingAfterAChangeAndReportsAMixture) {
  Step();
  Step();
  for (const Part part : {Part(), Part{3, 5, 300, 200}}) {
    Holder follower(server_.Open(), part);
    follower.Follow(0);
    ckpt::Update update = follower.Fetch(1);
    follower.memory->Write("changed");
    const std::string changed = follower.memory->Read();
    EXPECT_FAILS(update.Apply(), Code::kAborted, "has changed since the fetch, so nothing was");
    EXPECT_TRUE(follower.memory->Read() == changed);
    EXPECT_FAILS(update.Apply(), Code::kInvalidArgument, "fetch another");

    follower.Follow(0);
    update = follower.Fetch(1);
    TheFakeGpu().before_differences = [&] { follower.memory->Write("raced"); };
    EXPECT_FAILS(update.Apply(), Code::kCorrupt, "the state is now a mixture");
    TheFakeGpu().Reset();
    follower.Follow(1);
    EXPECT_TRUE(follower.Holds(versions_[1]));
  }
}

TEST_F(Differences, WhatHasNoDifferencesWaitsOnTheGpuIfThatHasRoom) {
  Step();
  Step();
  for (const uint64_t spare : {uint64_t{0}, kGiB}) {
    TheFakeGpu().spare_bytes = spare;
    Holder follower(server_.Open());
    ckpt::Update update = follower.Fetch(1);
    EXPECT_TRUE(follower.memory->Read() == std::string(kMatrixBytes, '\0'));
    const ckpt::Report report = Must(update.Apply());
    EXPECT_EQ(report.bytes_copied_on_gpu, spare > 0 ? kMatrixBytes : 0);
    EXPECT_EQ(report.bytes_copied_to_host, spare > 0 ? 0 : kMatrixBytes);
    EXPECT_TRUE(follower.Holds(versions_[1]));
  }
}

// A trainer, its store and its followers, to each of which anything may happen at any step.
class RandomPublishing {
 public:
  explicit RandomPublishing(uint64_t seed) : random_(seed) {
    for (const Part part : {Part(), Part(), Part{100, 0, 200}, Part{0, 256, kHeight, 255}})
      followers_.emplace_back(server_->Open(), part);
  }

  void Turn() {
    if (Chance(0.1)) CutPower();
    if (Chance(0.1)) trainer_ = Holder(server_->Open({.deltas = true}));
    Save();
    while (saved_.size() > 1 && Chance(0.45)) {
      const int64_t step = AnyStep();
      ASSERT_OK(trainer_.run.Remove(step));
      saved_.erase(step);
      trainer_ = Holder(server_->Open({.deltas = true}));
    }
    for (Holder& follower : followers_) Follow(follower);
  }

  void CheckAll() {
    for (const auto& [step, bytes] : saved_) {
      Holder& reader = followers_[random_() % followers_.size()];
      ASSERT_OK(Must(reader.run.Find(step)).Verify());
      ASSERT_OK(reader.Restore(step));
      EXPECT_TRUE(reader.Holds(bytes)) << step;
    }
  }

  int small_updates = 0;

 private:
  bool Chance(double chance) { return std::bernoulli_distribution(chance)(random_); }
  int64_t AnyStep() { return std::next(saved_.begin(), random_() % saved_.size())->first; }

  void Save() {
    matrix_ = Nudged(matrix_, Chance(0.8) ? 0.01 : Chance(0.5) ? 0 : 0.3, random_());
    if (Chance(0.2))
      matrix_.replace(random_() % (kMatrixBytes / 2), 9000, RandomBytes(9000, step_));
    ASSERT_OK(trainer_.Save(++step_, matrix_, {.gpu_budget = Chance(0.7) ? kGiB : 0}));
    saved_[step_] = matrix_;
  }

  // In the middle of a save, whose trainer dies too.
  void CutPower() {
    std::unique_ptr<FakeDisk> left;
    int changes = static_cast<int>(random_() % 12);
    const uint64_t luck = random_();
    std::mutex mutex;
    disk_->SetHook([&](const std::string& /*change*/, const std::string& /*path*/) {
      const std::lock_guard lock(mutex);
      if (changes-- == 0) left = disk_->AfterPowerCut(luck % disk_->power_cuts());
      return absl::OkStatus();
    });
    Save();
    disk_->SetHook({});
    if (left == nullptr) return;
    server_.reset();
    disk_ = std::move(left);
    server_ = std::make_unique<TestServer>(*disk_);
    trainer_ = Holder(server_->Open({.deltas = true}));
    if (!trainer_.run.Find(step_).ok()) saved_.erase(step_);
    for (Holder& follower : followers_) follower.run = server_->Open();
  }

  void Follow(Holder& follower) {
    if (Chance(0.3)) return;
    if (Chance(0.1)) follower.memory->Write(RandomBytes(1 + random_() % 9, random_()));
    if (Chance(0.1)) follower.run = server_->Open();
    const int64_t step = Chance(0.85) ? saved_.rbegin()->first : AnyStep();
    TheFakeGpu().spare_bytes = Chance(0.5) ? kGiB : 0;
    const std::string before = follower.memory->Read();
    ckpt::Update update = follower.Fetch(step);
    ASSERT_TRUE(follower.memory->Read() == before);
    if (Chance(0.1)) return;
    const uint64_t bytes = Must(update.Apply()).bytes_sent;
    if (bytes > 0 && bytes < before.size() / 4) ++small_updates;
    ASSERT_TRUE(follower.Holds(saved_[step])) << step;
  }

  std::mt19937_64 random_;
  std::unique_ptr<FakeDisk> disk_ = std::make_unique<FakeDisk>(kFakeDirectories);
  std::unique_ptr<TestServer> server_ = std::make_unique<TestServer>(*disk_);
  Holder trainer_{server_->Open({.deltas = true})};
  std::vector<Holder> followers_;
  std::string matrix_ = BytesOfKind(BlockKind::kBf16, kMatrixBytes, 1);
  int64_t step_ = 0;
  std::map<int64_t, std::string> saved_;
};

TEST_F(Differences, EveryResultOfARandomHistoryIsWhatWasSaved) {
  for (uint64_t seed = 1; seed <= 3; ++seed) {
    SCOPED_TRACE(seed);
    RandomPublishing publishing(seed);
    for (int turn = 0; turn < 40; ++turn) ASSERT_NO_FATAL_FAILURE(publishing.Turn());
    publishing.CheckAll();
    EXPECT_GT(publishing.small_updates, 15);
  }
}

}  // namespace
}  // namespace ckptd::test
