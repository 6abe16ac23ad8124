// Stores with an archive, which is a local directory that the real rclone reads and writes.
#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <numeric>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_join.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/archive/remote/archive.h"
#include "tests/support/checks.h"
#include "tests/support/rig.h"
#include "tests/support/test_cluster.h"
#include "tests/support/test_server.h"

namespace ckptd::test {
namespace {

namespace fs = std::filesystem;
using ckpt::Code;
using testing::IsEmpty;

constexpr std::chrono::milliseconds kBriefly{700};

// The first tensor is the same at every step. The second lies beside it in the first step's pack.
struct StepTensors {
  explicit StepTensors(int64_t step)
      : frozen(RandomBytes(3 * kMiB, 0)), changing(RandomBytes(kMiB + 100, step)) {}

  ckpt::State State() {
    ckpt::State state = StateOf(frozen);
    state.AddBlob("x", changing.data(), changing.size());
    return state;
  }

  std::string frozen;
  std::string changing;
};

ckpt::Status SaveStep(ckpt::Run& run, int64_t step) {
  StepTensors tensors(step);
  return SaveState(run, step, tensors.State()).status();
}

ckpt::Status CheckStep(ckpt::Run& run, int64_t step) {
  StepTensors got(-1);
  got.frozen.assign(got.frozen.size(), '\0');
  ckpt::Result<ckpt::Checkpoint> checkpoint = run.Find(step);
  if (!checkpoint.ok()) return checkpoint.status();
  const ckpt::Status status = checkpoint->Restore(got.State()).status();
  const StepTensors wanted(step);
  EXPECT_TRUE(!status.ok() || (got.frozen == wanted.frozen && got.changing == wanted.changing));
  return status;
}

// Such as "1 only 2 archived 3".
std::string Listed(ckpt::Run& run) {
  std::vector<std::string> words;
  for (const ckpt::CheckpointInfo& one : Must(run.List())) {
    words.push_back(absl::StrCat(one.step, one.pinned ? " pinned" : "",
                                 one.damaged ? " damaged" : "",
                                 one.only_archived ? " only"
                                 : one.archived    ? " archived"
                                                   : ""));
  }
  return absl::StrJoin(words, " ");
}

testing::AssertionResult ComesToList(ckpt::Run& run, const std::string& wanted) {
  if (Eventually([&] { return Listed(run) == wanted; })) return testing::AssertionSuccess();
  return testing::AssertionFailure() << Listed(run);
}

class WithArchive : public testing::Test {
 protected:
  WithArchive() { fs::create_directory(path_); }

  server::ServerOptions Options() const {
    server::ServerOptions options;
    options.archive = path_;
    options.archive_poll = absl::Milliseconds(250);
    options.lease = absl::Seconds(2);
    return options;
  }

  std::vector<fs::path> Archived(const std::string& extension) const {
    std::vector<fs::path> found;
    std::error_code ignored;
    for (const char* folder : {"/manifests", "/packs"}) {
      for (const fs::directory_entry& one : fs::directory_iterator(path_ + folder, ignored)) {
        if (extension.empty() || one.path().extension() == extension) found.push_back(one.path());
      }
    }
    return found;
  }

  bool ComesToHave(size_t checkpoints) const {
    return Eventually([&] {
      return Archived(".archived").size() == checkpoints &&
             Archived(".manifest").size() == checkpoints && Archived(".pending").empty();
    });
  }

  void Unmount() const { fs::rename(path_, path_ + " away"); }
  void Mount() const { fs::rename(path_ + " away", path_); }

  const ScopedVariable no_config_{"RCLONE_CONFIG", "/dev/null"};
  const TempDir directory_;
  const std::string path_ = directory_ / "the archive";
};

// A single server, or a cluster of so many nodes.
class Archiving : public WithArchive, public testing::WithParamInterface<size_t> {
 protected:
  Archiving() { StartEmpty(); }

  void StartEmpty() {
    server_.reset();
    cluster_.reset();
    if (GetParam() == 1) server_ = std::make_unique<TestServer>("tcp", Options());
    if (GetParam() > 1) cluster_ = std::make_unique<TestCluster>(GetParam(), Options());
  }
  ckpt::Run Open(const ckpt::RunOptions& options = {}, const std::string& run = "run") const {
    return server_ != nullptr ? server_->Open(options, run) : cluster_->Open(options, run);
  }

  std::unique_ptr<TestServer> server_;
  std::unique_ptr<TestCluster> cluster_;
};

INSTANTIATE_TEST_SUITE_P(Nodes, Archiving, testing::Values(1, 3));

TEST_P(Archiving, AnEmptyStoreListsAndRestoresAllOfIt) {
  {
    ckpt::Run run = Open({.keep_last = 2});
    ASSERT_OK(SaveStep(run, 1));
    ASSERT_OK(run.Pin(1));
    for (const int step : {2, 3, 4}) ASSERT_OK(SaveStep(run, step));
    ASSERT_TRUE(ComesToList(run, "1 pinned archived 3 archived 4 archived"));
    ASSERT_TRUE(ComesToHave(3));
    uint64_t bytes = 0;
    for (const fs::path& pack : Archived(".pack")) bytes += fs::file_size(pack);
    EXPECT_LT(bytes, 7 * kMiB);
  }
  StartEmpty();
  ckpt::Run run = Open({.keep_last = 1});
  EXPECT_EQ(Listed(run), "1 pinned only 3 only 4 only");
  EXPECT_OK(Must(run.Find(3)).Tensors());
  EXPECT_EQ(server_ != nullptr ? server_->PackBytes() : cluster_->PackBytes(), 0);
  // In this order, step 1 finds holes in the pack that they share.
  for (const int step : {4, 1}) EXPECT_OK(CheckStep(run, step));
  EXPECT_TRUE(ComesToList(run, "1 pinned archived 3 only 4 archived"));

  EXPECT_OK(CheckStep(run, 4));
  ASSERT_OK(SaveStep(run, 5));
  EXPECT_TRUE(ComesToList(run, "1 pinned archived 5 archived"));
  EXPECT_TRUE(ComesToHave(2));
  ASSERT_OK(run.Unpin(1));
  ASSERT_OK(run.RemoveAll());
  EXPECT_TRUE(Eventually([&] { return Archived("").empty(); }));
}

TEST_P(Archiving, OneThatCannotBeReachedStopsNoJobAndIsNeverTakenForEmpty) {
  ckpt::Run run = Open({.keep_last = 1});
  ASSERT_OK(SaveStep(run, 1));
  ASSERT_TRUE(ComesToList(run, "1 archived"));
  Unmount();
  for (const int step : {2, 3}) ASSERT_OK(SaveStep(run, step));
  EXPECT_TRUE(ComesToList(run, "3"));
  Mount();
  EXPECT_TRUE(ComesToList(run, "3 archived"));
  EXPECT_TRUE(ComesToHave(1));

  Unmount();
  StartEmpty();
  ckpt::Run hasty = Open({.timeout = kBriefly});
  EXPECT_FAILS(hasty.Find(), Code::kUnavailable, "has yet to learn what the archive");
  EXPECT_FAILS(hasty.List(), Code::kUnavailable, "archive");
  EXPECT_FAILS(SaveStep(hasty, 1), Code::kUnavailable, "archive");
  Mount();
  ckpt::Run again = Open();
  EXPECT_EQ(Listed(again), "3 only");
  Unmount();
  EXPECT_FAILS(CheckStep(hasty, 3), Code::kUnavailable, "archive");
  Mount();
  EXPECT_OK(CheckStep(again, 3));
}

TEST_P(Archiving, WrongOrLostBytesInItAreDamageAndTheOtherStepsRestore) {
  {
    ckpt::Run run = Open();
    ASSERT_OK(SaveStep(run, 1));
    ASSERT_TRUE(ComesToHave(1));
    const std::vector<fs::path> first = Archived(".pack");
    ASSERT_OK(SaveStep(run, 2));
    ASSERT_TRUE(ComesToHave(2));
    const std::vector<fs::path> second = Archived(".pack");
    ASSERT_OK(SaveStep(run, 3));
    ASSERT_TRUE(ComesToHave(3));
    for (const fs::path& pack : Archived(".pack")) {
      if (std::ranges::count(second, pack) == 0) {
        fs::remove(pack);
      } else if (std::ranges::count(first, pack) == 0) {
        FlipByte(pack, 50);
      }
    }
  }
  StartEmpty();
  ckpt::Run run = Open();
  EXPECT_EQ(Listed(run), "1 only 2 only 3 damaged only");
  EXPECT_FAILS(CheckStep(run, 3), Code::kCorrupt, "has lost packs/");
  EXPECT_FAILS(CheckStep(run, 2), Code::kCorrupt, "the newest sound step is 1");
  EXPECT_OK(CheckStep(run, 1));
  EXPECT_TRUE(ComesToList(run, "1 archived 2 damaged only 3 damaged only"));
}

TEST_P(Archiving, BytesThatAreWrongOnEveryDiskComeBackFromIt) {
  ckpt::Run run = Open();
  ASSERT_OK(SaveStep(run, 1));
  ASSERT_TRUE(ComesToList(run, "1 archived"));
  for (size_t node = 0; node < GetParam(); ++node) {
    for (const fs::path& pack : (server_ != nullptr ? *server_ : (*cluster_)[node]).Packs())
      FlipByte(pack, 50);
  }
  // Repair may mend it for one restore before it leaves the disks, and the next brings it back.
  EXPECT_TRUE(Eventually([&] { return CheckStep(run, 1).ok() && Listed(run) == "1 archived"; }));
}

TEST_F(WithArchive, FullDisksGiveUpAllButEachRunsLatest) {
  FakeDisk disk({"/a"});
  disk.SetCapacity(16 * kMiB + 19 * kMiB);
  server::ServerOptions options = Options();
  options.data_directories = {"/a"};
  TestServer server(disk, options);
  ckpt::Run other = server.Open({}, "other");
  ASSERT_OK(SaveBytes(other, 1, RandomBytes(4 * kMiB, 0)));
  ckpt::Run run = server.Open();
  for (int step = 1; step <= 5; ++step) {
    ASSERT_OK(SaveBytes(run, step, RandomBytes(4 * kMiB, step)));
    ASSERT_TRUE(Eventually([&] { return Must(run.List()).back().archived; }));
  }
  EXPECT_EQ(Listed(run), "1 only 2 only 3 archived 4 archived 5 archived");
  EXPECT_TRUE(Must(RestoreBytes(run.Find(1))) == RandomBytes(4 * kMiB, 1));
  EXPECT_TRUE(ComesToList(run, "1 archived 2 only 3 only 4 archived 5 archived"));
  EXPECT_EQ(Listed(other), "1 archived");

  // Without the flag they are still listed, and a removal waits for the archive.
  server.options().archive.clear();
  server.Restart();
  ckpt::Run hasty = server.Open({.timeout = kBriefly});
  EXPECT_FAILS(hasty.Find(2), Code::kUnavailable, "start ckptd with --archive");
  for (const int step : {2, 4}) ASSERT_OK(run.Remove(step));
  server.options().archive = path_;
  server.Restart();
  EXPECT_TRUE(ComesToHave(4));
  EXPECT_EQ(Listed(run), "1 archived 3 only 5 archived");
  EXPECT_TRUE(Eventually([&] { return disk.Paths(".removed").empty(); }));
  EXPECT_EQ(disk.Paths(".archived").size(), 4);

  fs::create_directory(server.options().archive = directory_ / "empty");
  server.Restart();
  EXPECT_TRUE(Eventually([&] {
    return absl::StrContains(hasty.Find(3).status().message(), "is not that one; copy it there") ||
           absl::StrContains(hasty.Find(9).status().message(), "is not that one; copy it there");
  }));
  EXPECT_FALSE(Must(hasty.List())[1].damaged);
  fs::rename(path_, server.options().archive = directory_ / "moved");
  server.Restart();
  EXPECT_TRUE(Must(RestoreBytes(run.Find(3))) == RandomBytes(4 * kMiB, 3));
}

TEST_F(WithArchive, ARemovalThatAFullDiskCannotRecordIsRefused) {
  FakeDisk disk({"/a"});
  server::ServerOptions options = Options();
  options.data_directories = {"/a"};
  TestServer server(disk, options);
  ckpt::Run run = server.Open();
  ASSERT_OK(SaveStep(run, 1));
  ASSERT_TRUE(ComesToList(run, "1 archived"));
  disk.SetHook([](const std::string& change, const std::string& path) {
    return change == "rename" ? ErrnoError(ENOSPC, path) : absl::OkStatus();
  });
  EXPECT_FAILS(run.Remove(1), Code::kNoSpace, "cannot record the removal for the archive");
  EXPECT_OK(CheckStep(run, 1));
  disk.SetHook({});
  ASSERT_OK(run.Remove(1));
  server.Restart();
  EXPECT_TRUE(ComesToHave(0));
  EXPECT_EQ(Listed(run), "");
}

TEST_F(WithArchive, AWrongPasswordOrTooShortAPathIsNotTakenForANewOne) {
  // As "rclone obscure" gives them.
  const std::string right = "gxnIcctDsHZ3p6cBlnRXFsZHAijb", wrong = "u8Y9nHImpLLx5AQKhnwBusm53Whj";
  const auto encrypted = [&](const std::string& password) {
    return absl::StrCat(":crypt,remote='", path_, "',password=", password, ":");
  };
  server::ServerOptions options = Options();
  options.archive = encrypted(right) + "store";
  TestServer server("tcp", options);
  ckpt::Run run = server.Open();
  ASSERT_OK(SaveStep(run, 1));
  ASSERT_TRUE(ComesToList(run, "1 archived"));
  server.Wipe();
  for (const auto& [archive, cause] : {std::pair(encrypted(wrong) + "store", "cannot decrypt"),
                                       std::pair(encrypted(right), "\"store\" is one")}) {
    server.options().archive = archive;
    server.Restart();
    ckpt::Run hasty = server.Open({.timeout = kBriefly});
    const std::string wanted = cause;
    EXPECT_TRUE(
        Eventually([&] { return absl::StrContains(hasty.Find().status().message(), wanted); }));
    EXPECT_FAILS(SaveStep(hasty, 1), Code::kUnavailable, wanted);
  }
  server.options().archive = options.archive;
  server.Restart();
  ckpt::Run again = server.Open();
  EXPECT_TRUE(Eventually([&] { return CheckStep(again, 1).ok(); }));
}

TEST_F(WithArchive, AJobThatOutlivesItsStoreGoesOnWhileTheArchiveIsDown) {
  TestServer server("tcp", Options());
  ckpt::Run run = server.Open();
  ASSERT_OK(SaveStep(run, 1));
  ASSERT_TRUE(ComesToHave(1));
  server.Wipe();
  Unmount();
  server.Restart();
  for (const int step : {2, 3}) ASSERT_OK(SaveStep(run, step));
  Mount();
  EXPECT_TRUE(ComesToList(run, "1 only 2 archived 3 archived"));
}

TEST_F(WithArchive, AJobThatOutlivesItsStoreGoesOnThoughTheArchiveLacksItsLastStep) {
  server::ServerOptions options = Options();
  options.archive = ":local:" + path_;  // Like sftp, it has directories.
  TestServer server("tcp", options);
  ckpt::Run run = server.Open();
  ASSERT_OK(SaveStep(run, 1));
  ASSERT_TRUE(ComesToHave(1));
  server.options().archive.clear();
  server.Restart();
  ASSERT_OK(SaveStep(run, 2));
  server.Wipe();
  server.options().archive = options.archive;
  server.Restart();
  EXPECT_EQ(Listed(run), "1 only");
  EXPECT_OK(SaveStep(run, 3));
}

TEST_F(WithArchive, ARestoreThatFindsNoRoomAndIsGivenUpHoldsUpNoSave) {
  {
    TestServer server("tcp", Options());
    ckpt::Run run = server.Open();
    ASSERT_OK(SaveBytes(run, 1, RandomBytes(16 * kMiB, 1)));
    ASSERT_TRUE(ComesToHave(1));
  }
  FakeDisk disk({"/a"});
  disk.SetCapacity(22 * kMiB);
  server::ServerOptions options = Options();
  options.data_directories = {"/a"};
  TestServer server(disk, options);
  ckpt::Run run = server.Open();
  int asked = 0;
  EXPECT_FAILS(Must(run.Find(1)).Verify([&](uint64_t, uint64_t) { return ++asked < 4; }),
               Code::kCancelled, "");
  ckpt::Run other = server.Open();
  ASSERT_OK(SaveBytes(other, 2, "small"));
  EXPECT_FAILS(RestoreBytes(run.Find(1)), Code::kNoSpace, "no space left");
}

TEST_F(WithArchive, ASecondStoreIsRefusedWhileTheFirstLivesAndTheFirstOnceItIsReplaced) {
  TestServer first("tcp", Options());
  ckpt::Run run = first.Open();
  ASSERT_OK(SaveStep(run, 1));
  ASSERT_TRUE(ComesToList(run, "1 archived"));
  TestServer second("tcp", Options());
  ckpt::Run hasty = second.Open({.timeout = kBriefly});
  EXPECT_TRUE(Eventually([&] {
    return absl::StrContains(hasty.Find().status().message(), "give each store a path of its own");
  }));
  ASSERT_OK(SaveStep(run, 2));
  ASSERT_TRUE(ComesToList(run, "1 archived 2 archived"));

  first.Stop();
  second.Restart();
  ckpt::Run taken = second.Open();
  EXPECT_EQ(Listed(taken), "1 only 2 only");
  first.Restart();
  ASSERT_OK(run.Remove(1));
  ASSERT_OK(SaveStep(run, 3));
  EXPECT_TRUE(Eventually([&] {
    return absl::StrContains(ReadFile(first.folder() + "/b/manifests/archive.json"),
                             "is in use by");
  }));
  ckpt::Run stale = first.Open({.timeout = kBriefly});
  EXPECT_FAILS(stale.Find(), Code::kUnavailable, "is in use by");
  EXPECT_OK(CheckStep(taken, 1));
  EXPECT_EQ(Archived(".archived").size(), 2);
}

TEST_F(WithArchive, AClusterGoesOnWithoutTheNodeInCharge) {
  TestCluster cluster(3, Options());
  ckpt::Run run = cluster.Open();
  ASSERT_OK(SaveStep(run, 1));
  ASSERT_TRUE(ComesToHave(1));
  const v1::SurveyReply survey = cluster.Survey();
  const std::string owner = ReadFile(path_ + "/owner.json");
  for (TestServer& node : cluster.nodes()) {
    const auto told = std::ranges::find(survey.nodes(), node.address().ToString(),
                                        &v1::SurveyReply::Node::address);
    if (absl::StrContains(owner, "\"node\": \"" + told->id())) node.Stop();
  }
  ASSERT_OK(SaveStep(run, 2));
  ASSERT_OK(run.Remove(1));
  EXPECT_TRUE(ComesToList(run, "2 archived"));
  EXPECT_TRUE(ComesToHave(1));
  EXPECT_NE(ReadFile(path_ + "/owner.json"), owner);
}

TEST(Rclone, ShowsNoParameterOfARemote) {
  for (const auto& [root, name] : std::vector<std::pair<std::string, std::string>>{
           {"s3:bucket/path/", "s3:bucket/path"},
           {"sftp:/", "sftp:/"},
           {":s3,endpoint='http://h:1',secret_access_key=hush:bucket", ":s3:bucket"},
           {"/mnt/a:b//c/", "/mnt/a:b/c"}}) {
    EXPECT_EQ(Must(server::Rclone::Find(root))->name(), name);
  }
  const ScopedVariable no_config("RCLONE_CONFIG", "/dev/null");
  for (const char* root :
       {"none,key=hush:x", "none,key=\"hush\":x", "none,endpoint=http://h,key=hush:x"}) {
    const auto rclone = server::Rclone::Find(root);
    const absl::Status failure = rclone.ok() ? (*rclone)->ListAll().status() : rclone.status();
    EXPECT_THAT(std::string(failure.message()), testing::ContainsRegex("config file|in quotes"));
    EXPECT_FALSE(absl::StrContains(failure.message(), "hush")) << failure;
  }
  const ScopedVariable no_path("PATH", "/none");
  EXPECT_FAILS(server::Rclone::Find("s3:x"), absl::StatusCode::kInvalidArgument, "not on PATH");
}

// The catalog's side of each step, with the power cut at every change.
class LongPowerCutWithArchive : public WithArchive {
 protected:
  static Blobs BlobsOf(int64_t step) {
    return {{"a", RandomBytes(600 * kKiB, 0)}, {"b", RandomBytes(300 * kKiB, step)}};
  }

  static std::string ListedBy(Rig& rig) {
    std::vector<std::string> words;
    for (const v1::Checkpoint& one : Must(rig.List()))
      words.push_back(absl::StrCat(one.summary().step(), one.only_archived() ? " only" : ""));
    return absl::StrJoin(words, " ");
  }

  void CheckCuts() {
    const std::lock_guard lock(mutex_);
    for (uint64_t luck = 0; luck < std::min<uint64_t>(disk_.power_cuts(), 16); ++luck) {
      const std::unique_ptr<FakeDisk> left = disk_.AfterPowerCut(luck == 15 ? UINT64_MAX : luck);
      const std::unique_ptr<Rig> rig = Must(Rig::Start(*left));
      rig->Pass(2 * Rig::kLease);
      const std::string listed = ListedBy(*rig);
      ASSERT_THAT(allowed_, testing::Contains(listed));
      EXPECT_THAT(left->Paths(".aside"), IsEmpty());
      bool any_here = false;
      for (const v1::Checkpoint& one : Must(rig->List())) {
        if (one.only_archived()) continue;
        any_here = true;
        EXPECT_TRUE(Must(rig->Load("run", one.summary().step())) == BlobsOf(one.summary().step()));
      }
      EXPECT_TRUE(any_here || left->Paths(".pack").empty());
      // Or the archive would bring it back.
      if (owed_ && listed.empty()) {
        EXPECT_EQ(Must(rig->records().TakeSnapshot()).removed.size(), 2);
      }
    }
  }

  void Do(const std::string& after, const std::function<void()>& step) {
    SCOPED_TRACE(after);
    std::unique_lock lock(mutex_);
    allowed_.insert(after);
    lock.unlock();
    step();
    lock.lock();
    allowed_ = {after};
    lock.unlock();
    CheckCuts();
  }

  FakeDisk disk_{kFakeDirectories};
  std::mutex mutex_;
  std::set<std::string> allowed_;
  bool owed_ = true;
};

TEST_F(LongPowerCutWithArchive, LosesNothingAndLeavesNothing) {
  server::Archive archive(Must(server::Rclone::Find(path_)));
  WriteFile(path_ + "/owner.json", "{}");
  const std::unique_ptr<Rig> rig = Must(Rig::Start(disk_, kFakeDirectories, &archive));
  server::ArchiveRecords& records = rig->records();
  std::vector<v1::Root> entries;
  for (const int step : {1, 2}) {
    ASSERT_OK(rig->Save(Rig::SaveRequest("run", step), BlobsOf(step)));
    const auto found = Must(rig->catalog().Find(server::RequestFor("run", step)));
    v1::Root& entry = entries.emplace_back(found.reader->manifest().root());
    entry.set_archived_by("a store");
    server::PacksToSend all;
    for (int pack = 0; pack < entry.packs_size(); ++pack) all.packs.push_back(pack);
    ASSERT_OK(records.SendPacks(*found.reader, all, [](uint32_t) {}, {}));
    ASSERT_OK(archive.SendManifest(found.reader->manifest(), {}));
  }
  disk_.SetHook([&](const std::string& /*change*/, const std::string& /*path*/) {
    CheckCuts();
    return absl::OkStatus();
  });
  const auto evict = [&](int at) {
    return [&, at] { EXPECT_TRUE(records.Evict({&entries[at].summary(), 1})); };
  };
  Do("1 2", [&] {
    for (const v1::Root& entry : entries) EXPECT_OK(records.MarkArchived(entry));
  });
  Do("1 only 2", evict(0));
  Do("1 only 2 only", evict(1));
  Do("1 2 only", [&] {
    std::vector<uint32_t> packs(entries[0].packs_size());
    std::iota(packs.begin(), packs.end(), 0);
    absl::StatusOr<server::Catalog::Found> found;
    ASSERT_TRUE(Eventually(
        [&] { return (found = rig->catalog().Find(server::RequestFor("run", 1))).ok(); }));
    ASSERT_TRUE(Eventually([&] { return Must(found->bring_back(packs)) == 0; }));
    rig->Pass(absl::ZeroDuration());
  });
  Do("2 only", [&] { EXPECT_OK(rig->Remove("run", 1)); });
  Do("", [&] { EXPECT_OK(rig->Remove("run", 2)); });
  owed_ = false;
  Do("", [&] {
    for (const v1::Root& entry : entries) EXPECT_OK(records.ForgetRemoved(entry.summary()));
    rig->Pass(absl::ZeroDuration());
  });
  disk_.SetHook({});
  EXPECT_OK(rig->CheckNoLeak());
}

}  // namespace

}  // namespace ckptd::test
