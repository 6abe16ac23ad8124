// What the server keeps and frees: retention, pins, damage, and disks that are full or fail.

#include <array>
#include <atomic>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "ckptd/control.pb.h"
#include "client/control/server_stub.h"
#include "client/process/suspend_store.h"
#include "common/id.h"
#include "common/limits.h"
#include "common/status.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/test_server.h"

namespace ckptd::test {
namespace {

using ckpt::Code;
using testing::ElementsAre;

class Store : public testing::Test {
 protected:
  // Fails the first such change to a path that ends with `suffix`, in each copy of the manifests.
  void FailOnce(const std::string& change, const std::string& suffix, int error) {
    const int copies = suffix == ".tmp" || suffix == "manifests" ? 2 : 1;
    disk_.SetHook(
        [=, left = std::make_shared<std::atomic<int>>(copies)](const auto& what, const auto& path) {
          return what == change && path.ends_with(suffix) && (*left)-- > 0 ? ErrnoError(error, path)
                                                                           : absl::OkStatus();
        });
  }

  bool EventuallyHasPacks(size_t count) {
    return Eventually([&] { return disk_.Paths(".pack").size() == count; });
  }

  void Restart() {
    server_.Restart();
    run_ = server_.Open({.keep_last = 2});
  }

  FakeDisk disk_{kFakeDirectories};
  TestServer server_{disk_};
  ckpt::Run run_ = server_.Open({.keep_last = 2});
};

TEST_F(Store, SpreadsASaveOverItsDirectories) {
  ASSERT_OK(SaveBytes(run_, 0, RandomBytes(9 * kMiB, 1)));
  EXPECT_THAT(disk_.Paths(".pack"), testing::AllOf(testing::Contains(testing::StartsWith("/a/")),
                                                   testing::Contains(testing::StartsWith("/b/"))));
}

TEST_F(Store, RetentionSparesPinsAndReaders) {
  for (const int step : {1, 2}) ASSERT_OK(SaveBytes(run_, step, std::to_string(step)));
  ASSERT_OK(run_.Pin(1));
  {
    const auto reader = run_.Find(2);
    for (const int step : {3, 4, 5}) ASSERT_OK(SaveBytes(run_, step, std::to_string(step)));
    EXPECT_THAT(Steps(run_), ElementsAre(1, 2, 4, 5));
    EXPECT_EQ(Must(RestoreBytes(reader)), "2");
  }
  EXPECT_TRUE(EventuallyHasPacks(3));
  EXPECT_THAT(Steps(run_), ElementsAre(1, 4, 5));
}

TEST_F(Store, APinOutlastsARestartAndStopsEveryRemoval) {
  for (const int step : {1, 2}) ASSERT_OK(SaveBytes(run_, step, "x"));
  ASSERT_OK(run_.Pin(2));
  Restart();
  EXPECT_FAILS(run_.Remove(2), Code::kConflict, "unpin it first");
  EXPECT_FAILS(run_.RemoveAll(), Code::kConflict, "unpin it first");
  EXPECT_FAILS(SaveBytes(run_, 2, "y", {.overwrite = true}), Code::kConflict, "unpin it first");
  EXPECT_FAILS(run_.Pin(3), Code::kNotFound, "no step 3");
  ASSERT_OK(run_.Unpin(2));
  EXPECT_EQ(Must(run_.RemoveAll()), 2);
  EXPECT_TRUE(EventuallyHasPacks(0));
}

TEST_F(Store, AReaderOutlastsARemoval) {
  ASSERT_OK(SaveBytes(run_, 0, "bytes"));
  {
    const auto reader = run_.Find();
    ASSERT_OK(run_.Remove(0));
    EXPECT_FAILS(run_.Find(), Code::kNotFound, "");
    EXPECT_EQ(Must(RestoreBytes(reader)), "bytes");
  }
  EXPECT_TRUE(EventuallyHasPacks(0));
}

TEST_F(Store, AfterARestartRetentionWaitsOneLease) {
  for (const int step : {1, 2}) ASSERT_OK(SaveBytes(run_, step, "x"));
  auto reader = run_.Find(1);
  Restart();
  ASSERT_OK(SaveBytes(run_, 3, "x"));
  EXPECT_THAT(Steps(run_), ElementsAre(1, 2, 3));
  EXPECT_OK(RestoreBytes(reader));
  reader = run_.Find(3);
  server_.Advance(absl::Minutes(1));
  EXPECT_TRUE(Eventually([&] { return Steps(run_) == std::vector<int64_t>{2, 3}; }));
}

TEST_F(Store, RotIsFoundAndNamedAndSparesOtherTensors) {
  std::array bytes = {RandomBytes(100000, 1), RandomBytes(100000, 2)};
  ckpt::State good;
  good.AddBlob("good", bytes.data());
  ckpt::State both = good;
  both.AddBlob("rotten", &bytes[1]);
  ASSERT_OK(SaveState(run_, 0, both));
  const ckpt::Checkpoint found = Must(run_.Find());
  ASSERT_OK(found.Verify());
  disk_.FlipBit(disk_.Paths(".pack")[0], 190000);
  EXPECT_FAILS(found.Verify(), Code::kCorrupt, R"(damaged: "rotten":)");
  EXPECT_FAILS(found.Restore(both), Code::kCorrupt, R"("rotten" is damaged)");
  EXPECT_OK(found.Restore(good, {.strict = false}));
}

TEST_F(Store, VerifyNamesEveryDamagedTensor) {
  std::vector<std::string> blobs(20);
  ckpt::State state;
  for (size_t at = 0; at < blobs.size(); ++at)
    state.AddBlob(std::to_string(10 + at), &(blobs[at] = RandomBytes(64, at)));
  ASSERT_OK(SaveState(run_, 0, state));
  std::string names;
  for (int at = 0; at < 20; at += 2) {
    disk_.FlipBit(disk_.Paths(".pack")[0], int64_t{64} * at);
    names += absl::StrCat(at == 0 ? "" : ", ", "\"", 10 + at, "\"");
  }
  EXPECT_FAILS(Must(run_.Find()).Verify(), Code::kCorrupt, "damaged: " + names + ": ");
}

TEST(Scrubber, FindsRotBeforeARestoreAndTheNextSaveSendsThoseBytes) {
  FakeDisk disk(kFakeDirectories);
  TestServer server(disk, {.scrub = {.interval = absl::Milliseconds(100)}});
  ckpt::Run run = server.Open();
  const std::string bytes = RandomBytes(kMiB, 1);
  ASSERT_OK(SaveBytes(run, 0, bytes));
  ASSERT_TRUE(Eventually([&] { return disk.bytes_read() >= 2 * kMiB; }));
  EXPECT_FALSE(Must(run.List())[0].suspect);
  disk.FlipBit(disk.Paths(".pack")[0], 777'777);
  ASSERT_TRUE(Eventually([&] { return Must(run.List())[0].suspect; }));
  EXPECT_EQ(Must(SaveBytes(run, 1, bytes)).bytes_sent, kMiB);
  EXPECT_FALSE(Must(run.List())[1].suspect);

  const std::string manifest = disk.Paths(".manifest")[1];
  disk.FlipBitOfManifest(manifest, 20);
  EXPECT_TRUE(Eventually([&] { return Must(run.List())[1].suspect; }));
}

TEST(Scrubber, KeepsToItsRateAndHoldsUpNoRemoval) {
  FakeDisk disk(kFakeDirectories);
  TestServer server(disk,
                    {.scrub = {.bytes_per_second = kKiB, .interval = absl::Milliseconds(100)}});
  ckpt::Run run = server.Open();
  ASSERT_OK(SaveBytes(run, 0, RandomBytes(3 * kSlotBytes, 1)));
  ASSERT_TRUE(Eventually([&] { return disk.bytes_read() > 0; }));
  absl::SleepFor(absl::Milliseconds(500));
  EXPECT_LE(disk.bytes_read(), kSlotBytes);
  ASSERT_OK(run.Remove(0));
  EXPECT_TRUE(Eventually([&] { return disk.Paths(".pack").empty(); }));
}

TEST_F(Store, FilesInMemoryAreCheckedAsTheyAreCopied) {
  disk_.SetInMemory();
  std::vector<std::string> saved;
  for (const uint64_t size : {1UL, 300000UL, 65536UL, 777UL, 2 * kMiB + 1}) {
    saved.push_back(RandomBytes(size, size));
  }
  const auto state_of = [](std::vector<std::string>& blobs) {
    ckpt::State state;
    for (size_t at = 0; at < blobs.size(); ++at) state.AddBlob(std::to_string(at), &blobs[at]);
    return state;
  };
  ASSERT_OK(SaveState(run_, 0, state_of(saved)));
  std::vector<std::string> restored(saved.size());
  ASSERT_OK(Must(run_.Find()).Restore(state_of(restored)));
  EXPECT_TRUE(restored == saved);
  disk_.FlipBit(disk_.Paths(".pack")[0], 290000);
  EXPECT_FAILS(Must(run_.Find()).Verify(), Code::kCorrupt, R"(damaged: "1":)");
}

TEST_F(Store, AMissingPackIsCorruptionAndNeverNotFound) {
  for (const int step : {0, 1}) ASSERT_OK(SaveBytes(run_, step, "x"));
  ASSERT_OK(disk_.Remove(disk_.Paths(".pack")[0]));
  EXPECT_FAILS(RestoreBytes(run_.Find()), Code::kCorrupt, "No such file");
  EXPECT_FAILS(RestoreBytes(run_.Find()), Code::kCorrupt,
               "no other step of the run is known to be");
  Restart();
  EXPECT_FAILS(RestoreBytes(run_.Find()), Code::kCorrupt, "no data directory has");
}

TEST_F(Store, AnyBitOfAManifestIsChecked) {
  ASSERT_OK(SaveBytes(run_, 0, "x"));
  const std::string path = disk_.Paths(".manifest")[0];
  const auto size =
      static_cast<int64_t>(Must(Must(disk_.Open(path, FakeDisk::Mode::kBuffered))->Size()));
  for (int64_t at = 8; at < size; ++at) {  // The leading magic is only for people.
    disk_.FlipBitOfManifest(path, at);
    EXPECT_FAILS(RestoreBytes(run_.Find()), Code::kCorrupt, "") << at;
    disk_.FlipBitOfManifest(path, at);
  }
}

TEST_F(Store, ADamagedLatestManifestIsAnErrorAndBlocksNoSave) {
  for (const int step : {1, 2}) ASSERT_OK(SaveBytes(run_, step, std::to_string(step)));
  const std::string path = disk_.Paths(".manifest")[1];
  disk_.FlipBitOfManifest(path, -40);
  Restart();
  EXPECT_FAILS(run_.Find(), Code::kCorrupt, R"(step 2 of the run "run" is damaged)");
  EXPECT_FAILS(run_.Find(), Code::kCorrupt, "the newest sound step is 1");
  EXPECT_THAT(Must(run_.List())[1].damage, testing::HasSubstr(path));
  ASSERT_OK(RestoreBytes(run_.Find(1)));
  ASSERT_OK(SaveBytes(run_, 2, "again"));
  EXPECT_TRUE(EventuallyHasPacks(2));
  Restart();
  EXPECT_EQ(Must(RestoreBytes(run_.Find())), "again");
}

TEST_F(Store, ACheckpointThatOnlySharesAFileWithDamageIsNotReplaced) {
  std::array bytes = {RandomBytes(300000, 1), RandomBytes(100000, 2)};
  ckpt::State state;
  state.AddBlob("frozen", bytes.data());
  state.AddBlob("trained", &bytes[1]);
  ASSERT_OK(SaveState(run_, 1, state));
  const std::string shared = disk_.Paths(".pack")[0];
  bytes[1] = "other";
  ASSERT_OK(SaveState(run_, 2, state));
  disk_.FlipBit(shared, 390000);
  EXPECT_FAILS(Must(run_.Find(1)).Verify(), Code::kCorrupt, "step 2 uses a file that has failed");
  ckpt::Run other = server_.Open();
  EXPECT_FAILS(SaveBytes(other, 1, "new"), Code::kConflict, "below its latest");

  disk_.FlipBit(shared, 390000);
  ASSERT_TRUE(Must(run_.List())[0].damaged);
  ASSERT_OK(Must(run_.Find(1)).Verify());
  EXPECT_FALSE(Must(run_.List())[0].damaged);
}

TEST_F(Store, ASaveRidesOutAShortageOrIsToldToTryAgain) {
  for (const char* suffix : {".tmp", ".pack"}) {
    std::atomic<int> refusals = 0;
    disk_.SetHook([&](const std::string& change, const std::string& path) {
      const bool refused = change == "create" && path.ends_with(suffix) && ++refusals <= 10;
      return refused ? ErrnoError(EMFILE, path) : absl::OkStatus();
    });
    EXPECT_EQ(Must(SaveBytes(run_, ckpt::kNext, suffix)).bytes_sent, std::strlen(suffix));
    disk_.SetHook({});
  }
  disk_.SetHook([](const std::string& change, const std::string& path) {
    return change == "write" ? ErrnoError(ENOMEM, path) : absl::OkStatus();
  });
  ckpt::Run hasty = server_.Open({.timeout = std::chrono::seconds(3)});
  EXPECT_FAILS(SaveBytes(hasty, 9, "x"), Code::kUnavailable, "Cannot allocate memory");
}

TEST(Unmounted, ADiskThatIsAwayIsNeverCorruptionAndNothingIsForgotten) {
  TestServer server;
  ckpt::Run run = server.Open();
  ckpt::Run hasty = server.Open({.timeout = std::chrono::seconds(1)});
  ASSERT_OK(SaveBytes(run, 1, "bytes"));
  const ckpt::Result<ckpt::Checkpoint> found = hasty.Find();
  std::filesystem::rename(server.folder(), server.folder() + ".away");
  EXPECT_FAILS(RestoreBytes(found), Code::kUnavailable, "is its disk mounted?");
  EXPECT_FAILS(hasty.Find(), Code::kUnavailable, "");
  EXPECT_FAILS(hasty.Remove(1), Code::kUnavailable, "is its disk mounted?");
  std::filesystem::rename(server.folder() + ".away", server.folder());
  EXPECT_FALSE(Must(run.List())[0].suspect);
  EXPECT_EQ(Must(RestoreBytes(run.Find())), "bytes");
  EXPECT_OK(SaveBytes(run, 2, "more"));
}

TEST_F(Store, AFullDiskFailsTheSaveAndARemovalMakesRoom) {
  disk_.SetCapacity(30 * kMiB);
  const std::string first = RandomBytes(9 * kMiB, 1);
  ASSERT_OK(SaveBytes(run_, 0, first));
  EXPECT_FAILS(SaveBytes(run_, 1, RandomBytes(9 * kMiB, 2)), Code::kNoSpace, "no space left");
  EXPECT_TRUE(Must(RestoreBytes(run_.Find())) == first);
  ASSERT_OK(run_.Remove(0));
  ASSERT_TRUE(EventuallyHasPacks(0));
  EXPECT_OK(SaveBytes(run_, 1, first));
}

TEST_F(Store, ReservedSpaceIsTheSavesAloneAndTheRestGoesBack) {
  disk_.SetCapacity(60 * kMiB);
  const client::SuspendStore store = Must(client::SuspendStore::Open(
      Must(ParseUrl(server_.Url("parked"))), {{.transport = "auto", .timeout = absl::Minutes(1)}}));
  EXPECT_FAILS(store.OpenSave(kGiB), absl::StatusCode::kResourceExhausted, "1 GiB is to be");
  const std::unique_ptr<client::Save> save = Must(store.OpenSave(30 * kMiB));
  const std::string other = RandomBytes(20 * kMiB, 1);
  EXPECT_FAILS(SaveBytes(run_, 0, other), Code::kNoSpace, "no space left");
  std::string bytes = RandomBytes(17 * kMiB, 2);
  client::State state;
  client::AddBytes(state, "w", std::as_writable_bytes(std::span(bytes)));
  ASSERT_OK(store.SaveAndPin(*save, state));
  EXPECT_TRUE(Must(RestoreBytes(server_.Open({}, "parked").Find())) == bytes);
  EXPECT_OK(SaveBytes(run_, 0, other));
}

TEST_F(Store, AFaultBeforeTheRenameLeavesNothing) {
  ASSERT_OK(SaveBytes(run_, 0, "old"));
  for (const auto& [change, suffix] :
       std::vector<std::pair<std::string, std::string>>{{"create", ".pack"},
                                                        {"allocate", ".pack"},
                                                        {"write", ".pack"},
                                                        {"sync", ".pack"},
                                                        {"syncdir", "packs"},
                                                        {"create", ".tmp"},
                                                        {"write", ".tmp"},
                                                        {"sync", ".tmp"}}) {
    FailOnce(change, suffix, EIO);
    EXPECT_FAILS(SaveBytes(run_, 1, "new"), Code::kFailed, "Input/output error")
        << change << suffix;
    EXPECT_EQ(Must(RestoreBytes(run_.Find())), "old");
    EXPECT_TRUE(EventuallyHasPacks(1));
    EXPECT_TRUE(Eventually([&] { return disk_.Paths(".tmp").empty(); }));
  }
}

TEST_F(Store, AFaultAfterTheRenameIsUnknownAndFreesNothing) {
  ASSERT_OK(SaveBytes(run_, 0, "old"));
  disk_.SetHook([&](const std::string& change, const std::string& /*path*/) {
    if (change == "rename") FailOnce("syncdir", "manifests", EIO);
    return absl::OkStatus();
  });
  EXPECT_FAILS(SaveBytes(run_, 1, "new"), Code::kOutcomeUnknown, "Input/output error");
  ckpt::Run hasty = server_.Open({.timeout = std::chrono::seconds(1)});
  EXPECT_FAILS(hasty.Find(), Code::kUnavailable, "until ckptd restarts");
  EXPECT_FAILS(hasty.List(), Code::kUnavailable, "until ckptd restarts");
  EXPECT_FAILS(run_.Remove(0), Code::kUnavailable, "read-only");
  EXPECT_EQ(Must(RestoreBytes(run_.Find(0))), "old");
  Restart();
  EXPECT_EQ(Must(RestoreBytes(run_.Find())), "new");
}

TEST_F(Store, ACommitThatIsOverdueIsNeverNotFound) {
  Gate disk;
  disk_.SetHook([&](const std::string& change, const std::string& path) {
    if (change == "write" && path.ends_with(".tmp")) disk.progress()(0, 0);
    return absl::OkStatus();
  });
  std::string bytes = "slow";
  ckpt::Run run = server_.Open({.timeout = std::chrono::seconds(2)});
  ckpt::Save save = Must(run.StartSave(3, StateOf(bytes)));
  EXPECT_FAILS(save.WaitDurable(), Code::kOutcomeUnknown, "have not finished the commit");
  EXPECT_FAILS(run.Find(save.id()), Code::kUnavailable, "still committing step 3");
  disk.Open();
  EXPECT_TRUE(Eventually([&] { return run_.Find(save.id()).ok(); }));
  disk_.SetHook({});
}

// A seal is repeated when its answer was lost, perhaps to a server that has restarted since.
TEST_F(Store, ARepeatedSealTellsTheOutcome) {
  client::ServerStub control(server_.address(), absl::Minutes(1));
  const ckpt::Id id = Must(SaveBytes(run_, 0, "x")).id;
  server_.Restart();
  v1::SealRequest seal;
  seal.set_run("run");
  seal.set_checkpoint(id.bytes.data(), id.bytes.size());
  v1::Empty empty;
  EXPECT_OK(control.Call(seal, empty));
  seal.set_checkpoint(Id::Random().Bytes());
  EXPECT_FAILS(control.Call(seal, empty), absl::StatusCode::kUnavailable, "the server restarted");
}

}  // namespace
}  // namespace ckptd::test
