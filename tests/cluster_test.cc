// Clusters on a real etcd, with nodes that stop in good order. Python's tests kill and cut them
// off.
#include <algorithm>
#include <cstdint>
#include <deque>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "ckptd/cluster.pb.h"
#include "client/control/server_stub.h"
#include "common/clock.h"
#include "common/limits.h"
#include "common/status.h"
#include "server/cluster/metadata/keys.h"
#include "server/control/token_file.h"
#include "tests/conformance/suites.h"
#include "tests/support/certificates.h"
#include "tests/support/floats.h"
#include "tests/support/test_cluster.h"

namespace ckptd::test {
namespace {

using ckpt::Code;
using testing::ElementsAre;
using testing::HasSubstr;

std::shared_ptr<std::deque<TestServer>> OneServer(server::ServerOptions options) {
  const auto servers = std::make_shared<std::deque<TestServer>>();
  servers->emplace_back("tcp", std::move(options));
  return servers;
}

std::shared_ptr<std::deque<TestServer>> ThreeNodes(server::ServerOptions options) {
  const auto cluster = std::make_shared<TestCluster>(3, std::move(options));
  return {cluster, &cluster->nodes()};
}

INSTANTIATE_TEST_SUITE_P(Every, CatalogSuite,
                         testing::Values(StoreKind{"files", 1, OneServer},
                                         StoreKind{"etcd", 2, ThreeNodes}));

// With the same name: from each node, the one that it reads first.
std::vector<std::filesystem::path> CopiesOf(TestCluster& cluster, const std::string& extension) {
  std::vector<std::filesystem::path> copies;
  for (const TestServer& node : cluster.nodes()) {
    std::vector<std::filesystem::path> files = node.Files(extension);
    std::ranges::sort(files);
    for (const std::filesystem::path& path : files) {
      if (!copies.empty() && copies[0].filename() != path.filename()) continue;
      copies.push_back(path);
      break;
    }
  }
  return copies;
}

v1::AdministerRequest DrainOf(const TestServer& node) {
  v1::AdministerRequest request;
  request.set_drain(node.address().ToString());
  return request;
}

v1::AdministerRequest ForgetOf(const TestServer& node) {
  v1::AdministerRequest request;
  request.set_forget(node.address().ToString());
  return request;
}

class Cluster : public testing::Test {
 protected:
  static constexpr auto kShort = std::chrono::milliseconds(1500);

  void ExpectRestores(const TestCluster& cluster, const ckpt::RunOptions& options = {}) const {
    EXPECT_TRUE(Must(RestoreBytes(cluster.Open(options).Find(1))) == bytes_);
  }
  void SaveTo(const TestCluster& cluster, const ckpt::RunOptions& options = {}) const {
    ckpt::Run run = cluster.Open(options);
    ASSERT_OK(SaveBytes(run, 1, bytes_));
  }
  static bool Heals(const TestCluster& cluster) {
    return Eventually([&] { return cluster.Survey().short_checkpoints() == 0; });
  }

  const std::string bytes_ = RandomBytes(24 * kMiB, 1);
};

TEST_F(Cluster, StripesEvenlyAndSurvivesAnyOneNodeOverEachLocalTransport) {
  for (const char* transport : {"tcp", "shm"}) {
    TestCluster cluster(3, {}, transport);
    ckpt::Run run = cluster[0].Open();
    const ckpt::Report report = Must(SaveBytes(run, 1, bytes_));
    EXPECT_EQ(report.transport, transport);
    EXPECT_EQ(report.bytes_sent, bytes_.size());
    for (TestServer& node : cluster.nodes()) {
      EXPECT_NEAR(node.PackBytes(), 16 * kMiB, 5 * kMiB);
      node.Stop();
      EXPECT_TRUE(Must(RestoreBytes(run.Find())) == bytes_);
      node.Restart();
    }
    size_t recorded = 0;
    for (const auto& [key, value] : TestEtcd::Shared().Entries(cluster.options().cluster.prefix)) {
      recorded += value.size();
    }
    EXPECT_LT(recorded, 2 * kKiB);
  }
}

TEST_F(Cluster, ASaveThatLosesANodeFinishesOnTheOthers) {
  for (const int victim : {0, 1}) {
    TestCluster cluster(3);
    ckpt::Run run = cluster[0].Open();
    std::string bytes = bytes_;
    ckpt::Save save = Must(run.StartSave(1, StateOf(bytes), {.hold = true}));
    ASSERT_TRUE(Eventually([&] { return cluster[victim].PackBytes() > 0; }));
    cluster[victim].Stop();
    save.Commit();
    EXPECT_THAT(Must(save.WaitDurable()).fallback, HasSubstr("tried again"));
    EXPECT_EQ(cluster.Survey().short_checkpoints(), 0);
    cluster[victim].Restart();
    EXPECT_TRUE(Eventually([&] { return cluster[victim].Packs().empty(); }));
    ExpectRestores(cluster);
  }
}

TEST_F(Cluster, ASaveInheritsNothingThatLacksACopy) {
  TestCluster cluster(3);
  SaveTo(cluster);
  ckpt::Run run = cluster.Open();
  cluster[2].Stop();
  // One stripe of the three is on the other two nodes.
  EXPECT_EQ(Must(SaveBytes(run, 2, bytes_)).bytes_sent, bytes_.size() / 3 * 2);
  EXPECT_EQ(Must(SaveBytes(run, 3, bytes_)).bytes_sent, 0);
  const v1::SurveyReply survey = cluster.Survey();
  ASSERT_EQ(survey.worst_size(), 1);
  EXPECT_EQ(survey.worst(0).summary().step(), 1);
  EXPECT_EQ(survey.worst(0).copies(), 1);
}

TEST_F(Cluster, ACorruptOrMissingCopyIsReadAroundAndMended) {
  TestCluster cluster(3, {.scrub = {.interval = absl::Milliseconds(500)}});
  SaveTo(cluster);
  for (const char* extension : {".pack", ".manifest"}) {
    const std::vector<std::filesystem::path> copies = CopiesOf(cluster, extension);
    ASSERT_EQ(copies.size(), 2);
    const std::string right = ReadFile(copies[0]);
    for (const std::filesystem::path& copy : copies) {
      if (copy == copies[0]) FlipByte(copy, right.size() / 2);
      if (copy == copies[1]) std::filesystem::remove(copy);
      ExpectRestores(cluster);
      EXPECT_OK(Must(cluster.Open().Find()).Verify());
      EXPECT_TRUE(Eventually([&] {
        return std::filesystem::exists(copy) && ReadFile(copy) == right;
      })) << copy;
      EXPECT_TRUE(Heals(cluster));
    }
  }
}

TEST_F(Cluster, DamageIsReportedOnlyWhenEveryCopyHasBeenSeenToHaveIt) {
  TestCluster cluster(2, {.cluster = {.repair_bytes_per_second = 0}});
  SaveTo(cluster);
  const std::vector<std::filesystem::path> copies = CopiesOf(cluster, ".pack");
  FlipByte(copies[0], 5);
  EXPECT_THAT(Must(Must(cluster.Open().Find()).Verify()).fallback, HasSubstr("do not match"));
  cluster[1].Stop();
  EXPECT_FAILS(RestoreBytes(cluster.Open({.timeout = kShort}).Find()), Code::kUnavailable,
               "is down");
  cluster[1].Restart();
  FlipByte(copies[1], 6);
  EXPECT_FAILS(RestoreBytes(cluster.Open().Find()), Code::kCorrupt, "\"w\" is damaged");
  EXPECT_FAILS(Must(cluster.Open().Find()).Verify(), Code::kCorrupt, "damaged: \"w\"");
}

TEST_F(Cluster, CopiesThatAreWrongInDifferentBlocksMendEachOther) {
  TestCluster cluster(2);
  SaveTo(cluster);
  const std::vector<std::filesystem::path> copies = CopiesOf(cluster, ".pack");
  const std::string right = ReadFile(copies[0]);
  FlipByte(copies[0], 5);
  FlipByte(copies[1], kBlockBytes + 5);
  std::ignore = Must(cluster.Open().Find()).Verify();
  EXPECT_TRUE(
      Eventually([&] { return ReadFile(copies[0]) == right && ReadFile(copies[1]) == right; }));
}

TEST_F(Cluster, CompressedCopiesAreReadAroundAndMendedToo) {
  TestCluster cluster(2);
  const std::string bytes = MixedBytes(3 * kMiB, 1);
  ckpt::Run run = cluster.Open({.compression = "on"});
  ASSERT_OK(SaveBytes(run, 1, bytes));
  EXPECT_LT(cluster.PackBytes(), 2 * bytes.size() * 0.8);
  const std::vector<std::filesystem::path> copies = CopiesOf(cluster, ".pack");
  const std::string right = ReadFile(copies[0]);
  FlipByte(copies[0], 5);
  EXPECT_TRUE(Must(RestoreBytes(run.Find())) == bytes);
  EXPECT_OK(Must(run.Find()).Verify());
  EXPECT_TRUE(Eventually([&] { return ReadFile(copies[0]) == right && Heals(cluster); }));
  FlipByte(copies[0], 1);
  FlipByte(copies[1], kMiB);
  std::ignore = Must(run.Find()).Verify();
  EXPECT_TRUE(
      Eventually([&] { return ReadFile(copies[0]) == right && ReadFile(copies[1]) == right; }));
}

TEST_F(Cluster, WithTooFewNodesOrNoEtcdNothingChanges) {
  TestEtcd etcd;
  TestCluster cluster(2, {}, "tcp", etcd);
  SaveTo(cluster);
  ckpt::Run run = cluster[0].Open({.timeout = kShort});
  cluster[1].Stop();
  EXPECT_FAILS(SaveBytes(run, 2, "two"), Code::kUnavailable, "too few nodes for 2 copies");
  EXPECT_FAILS(run.Remove(1), Code::kUnavailable, "too few nodes for 2 copies");
  cluster[1].Restart();

  const ckpt::Result<ckpt::Checkpoint> found = cluster.Open().Find();
  etcd.Kill();
  EXPECT_FAILS(run.Find(9), Code::kUnavailable, "cannot reach etcd");
  EXPECT_TRUE(Must(RestoreBytes(found)) == bytes_);
  etcd.Start();
  ExpectRestores(cluster);
  EXPECT_EQ(cluster.PackBytes(), 2 * bytes_.size());
}

TEST_F(Cluster, ANodeIsAddedAndAnotherDrainedAndForgottenUnderAReader) {
  TestCluster cluster(2);
  SaveTo(cluster);
  const ckpt::Result<ckpt::Checkpoint> reading = cluster[0].Open().Find();
  EXPECT_FAILS(cluster.Administer(DrainOf(cluster[0])), absl::StatusCode::kFailedPrecondition,
               "add a node first");
  cluster.Add();
  EXPECT_FAILS(cluster.Administer(ForgetOf(cluster[0])), absl::StatusCode::kFailedPrecondition,
               "is up");
  cluster[0].Stop();
  EXPECT_FAILS(cluster.Administer(ForgetOf(cluster[0])), absl::StatusCode::kFailedPrecondition,
               "still count on");
  cluster[0].Restart();
  ASSERT_OK(cluster.Administer(DrainOf(cluster[0])));
  ckpt::Run run = cluster[0].Open();
  ASSERT_OK(SaveBytes(run, 2, "two"));
  EXPECT_TRUE(Eventually(
      [&] { return cluster[0].Packs().empty() && cluster[0].Files(".manifest").empty(); }));
  EXPECT_TRUE(Must(RestoreBytes(reading)) == bytes_);
  cluster[0].Stop();
  ASSERT_OK(cluster.Administer(ForgetOf(cluster[0])));
  EXPECT_EQ(cluster.Survey().nodes_size(), 2);
  EXPECT_FAILS(cluster[0].TryRestart(), absl::StatusCode::kFailedPrecondition,
               "has forgotten this node");
  cluster[1].Stop();
  EXPECT_TRUE(Must(RestoreBytes(reading)) == bytes_);
}

TEST_F(Cluster, RepairKeepsToItsRateAndASurplusCopyIsTrimmed) {
  TestCluster cluster(
      3, {.cluster = {.repair_bytes_per_second = 4 * kMiB, .repair_delay = absl::Milliseconds(1)}});
  SaveTo(cluster);
  const uint64_t lost = cluster[2].PackBytes();
  const absl::Time start = SteadyNow();
  cluster[2].Stop();
  EXPECT_TRUE(Heals(cluster));
  EXPECT_GT(SteadyNow() - start, absl::Seconds(0.9) * lost / (2 * 4 * kMiB));
  cluster[2].Restart();
  EXPECT_TRUE(Eventually([&] { return cluster.PackBytes() == 2 * bytes_.size(); }));
  ExpectRestores(cluster);
}

TEST_F(Cluster, AWholeZoneCanFailOnceCopiesAreSpreadOverTwo) {
  TestCluster cluster(2, {.cluster = {.zone = "left"}});
  SaveTo(cluster);
  for (int added = 0; added < 2; ++added) {
    server::ServerOptions options = cluster.options();
    options.cluster.zone = "right";
    cluster.nodes().emplace_back("tcp", options);
  }
  ckpt::Run other = cluster.Open({}, "other");
  ASSERT_OK(SaveBytes(other, 1, bytes_));
  ASSERT_TRUE(Eventually([&] {
    const v1::SurveyReply survey = cluster.Survey();
    std::map<std::string, uint64_t> stored;
    for (const v1::SurveyReply::Node& node : survey.nodes())
      stored[node.zone()] += node.stored_bytes();
    return stored["left"] == stored["right"] && cluster.PackBytes() == 4 * bytes_.size();
  }));
  for (const int first : {0, 2}) {
    for (const int node : {first, first + 1}) cluster[node].Stop();
    ExpectRestores(cluster);
    EXPECT_TRUE(Must(RestoreBytes(other.Find())) == bytes_);
    for (const int node : {first, first + 1}) cluster[node].Restart();
  }
}

TEST_F(Cluster, ANodeRefetchesOnlyWhatItsDeadDiskHeld) {
  TestCluster cluster(2, {.cluster = {.repair_delay = absl::Milliseconds(300)}});
  SaveTo(cluster);
  TestServer& node = cluster[0];
  const size_t packs = node.Packs().size();
  std::map<std::filesystem::path, std::filesystem::file_time_type> spared;
  for (const std::filesystem::path& pack : node.Packs()) {
    if (pack.string().starts_with(node.folder() + "/b/")) spared[pack] = last_write_time(pack);
  }
  ASSERT_TRUE(!spared.empty() && spared.size() < packs);
  std::filesystem::remove_all(node.folder() + "/a");
  ExpectRestores(cluster);
  ASSERT_TRUE(Eventually([&] { return node.Packs().size() == packs; }));
  ASSERT_TRUE(Heals(cluster));
  for (const auto& [pack, written] : spared) EXPECT_EQ(last_write_time(pack), written);
  node.Restart();
  cluster[1].Stop();
  ExpectRestores(cluster);
}

TEST_F(Cluster, TheOnlyCopyOnAnUnmountedDiskIsNeverCalledDamaged) {
  TestCluster cluster(1, {.cluster = {.replicas = 1, .repair_delay = absl::Milliseconds(1)}});
  SaveTo(cluster);
  const std::string disk = cluster[0].folder() + "/a";
  std::filesystem::rename(disk, disk + ".away");
  cluster[0].Restart();
  EXPECT_FAILS(RestoreBytes(cluster.Open({.timeout = kShort}).Find(1)), Code::kUnavailable,
               "is away");
  std::filesystem::rename(disk + ".away", disk);
  // The node takes the disk back when it next looks for it.
  EXPECT_TRUE(Eventually([&] { return RestoreBytes(cluster.Open().Find(1)).ok(); }));
  ExpectRestores(cluster);
  EXPECT_FALSE(Must(cluster.Open().List())[0].suspect);
}

TEST_F(Cluster, AStripeThatIsWhollyOnAnUnmountedDiskStaysAndNoSaveRefersToIt) {
  TestCluster cluster(1, {.cluster = {.replicas = 1}});
  ckpt::Run run = cluster.Open();
  ASSERT_OK(SaveBytes(run, 1, "small"));
  const std::string disk = cluster[0].Packs().at(0).parent_path().parent_path();
  std::filesystem::rename(disk, disk + ".away");
  cluster[0].Restart();
  EXPECT_TRUE(Eventually([&] { return cluster.Survey().short_checkpoints() == 1; }));
  ASSERT_OK(SaveBytes(run, 2, "small"));
  EXPECT_EQ(Must(RestoreBytes(run.Find(2))), "small");
  std::filesystem::rename(disk + ".away", disk);
  EXPECT_TRUE(Heals(cluster));
  EXPECT_EQ(Must(RestoreBytes(run.Find(1))), "small");
}

TEST_F(Cluster, ANodeReadsAndMendsAManifestFromItsOtherDisk) {
  TestCluster cluster(1, {.cluster = {.replicas = 1}});
  SaveTo(cluster);
  const std::filesystem::path copy = CopiesOf(cluster, ".manifest").at(0);
  const std::string right = ReadFile(copy);
  FlipByte(copy, right.size() - 40);
  cluster[0].Restart();
  ExpectRestores(cluster);
  EXPECT_TRUE(Eventually([&] { return ReadFile(copy) == right; }));
  EXPECT_TRUE(Heals(cluster));
}

// Its digests and its manifest are large enough to go over links, and its blocks share pages.
TEST_F(Cluster, ManySmallTensorsAreCommittedAndRepairedAroundDamage) {
  TestCluster cluster(2);
  std::vector<std::string> blobs(70'000);
  ckpt::State state;
  for (size_t at = 0; at < blobs.size(); ++at)
    state.AddBlob(std::to_string(at), &(blobs[at] = bytes_.substr(at * 300, 300)));
  ckpt::Run run = cluster.Open();
  ASSERT_OK(SaveState(run, 1, state));
  for (const std::filesystem::path& pack : cluster[0].Packs()) FlipByte(pack, 0);
  TestServer& added = cluster.Add();
  v1::AdministerRequest three;
  three.set_replicas(3);
  ASSERT_OK(cluster.Administer(three));
  ASSERT_TRUE(Heals(cluster));
  for (const int node : {0, 1}) cluster[node].Stop();
  EXPECT_OK(Must(added.Open().Find()).Verify());
}

TEST_F(Cluster, ASingleStoreBecomesTheFirstNode) {
  TestCluster cluster(0);
  TestServer& first = cluster.nodes().emplace_back();
  SaveTo(cluster);
  ckpt::Run run = first.Open();
  ASSERT_OK(SaveBytes(run, 2, bytes_));
  ASSERT_OK(run.Pin(1));
  first.options().cluster = cluster.options().cluster;
  first.Restart();
  EXPECT_TRUE(Must(RestoreBytes(run.Find())) == bytes_);
  EXPECT_EQ(cluster.Survey().short_checkpoints(), 2);
  cluster.Add();
  EXPECT_TRUE(Heals(cluster));
  first.options().cluster = {};
  EXPECT_FAILS(first.TryRestart(), absl::StatusCode::kInvalidArgument, "give --etcd");
  for (const char* copy : {"/a/cluster.json", "/b/cluster.json"})
    std::filesystem::remove(first.folder() + copy);
  EXPECT_FAILS(first.TryRestart(), absl::StatusCode::kInvalidArgument, "cluster.json is missing");
  ExpectRestores(cluster);
  EXPECT_TRUE(Must(cluster.Open().List())[0].pinned);
}

TEST_F(Cluster, ARestoreIsWholeIfItsServerBecomesANodeMeanwhile) {
  TestCluster cluster(0);
  TestServer& server = cluster.nodes().emplace_back("tcp", server::ServerOptions{.lanes = 1});
  ckpt::Run run = server.Open();
  std::vector<std::string> saved;
  saved.reserve(60);
  for (uint64_t at = 0; at < 60; ++at) saved.push_back(RandomBytes(100'000 + at * 49'999, at));
  std::vector<std::string> restored(saved.size());
  const auto state_of = [](std::vector<std::string>& blobs) {
    ckpt::State state;
    for (size_t at = 0; at < blobs.size(); ++at) state.AddBlob(std::to_string(at), &blobs[at]);
    return state;
  };
  ASSERT_OK(SaveState(run, 1, state_of(saved)));
  // With one of its two disks away, it gets only the batches of the other.
  const std::string away = server.folder() + "/b";
  const ckpt::Checkpoint found = Must(run.Find());
  std::filesystem::rename(away, away + ".away");
  const auto convert = [&](uint64_t done, uint64_t /*total*/) {
    if (done == 0 || std::filesystem::exists(away)) return true;
    server.Stop();
    std::filesystem::rename(away + ".away", away);
    server.options().cluster = cluster.options().cluster;
    server.Restart();
    return true;
  };
  const ckpt::Report report = Must(found.Restore(state_of(restored), {.progress = convert}));
  EXPECT_THAT(report.fallback, HasSubstr("tried again"));
  EXPECT_EQ(report.bytes_sent, report.bytes);
  EXPECT_TRUE(restored == saved);
}

TEST_F(Cluster, StrangersAreRefused) {
  TestCluster ours(2);
  TestCluster theirs(1);
  const auto refuses = [&](TestServer& node, const char* text) {
    node.options().cluster.etcd = ours.options().cluster.etcd;
    node.options().cluster.prefix = ours.options().cluster.prefix;
    EXPECT_THAT(std::string(node.TryRestart().message()), HasSubstr(text));
  };
  EXPECT_FAILS(ckpt::Run::Open(absl::StrCat("ckpt://", ours[0].address().ToString(), ",",
                                            theirs[0].address().ToString(), "/run")),
               Code::kInvalidArgument, "nodes of different clusters");
  refuses(theirs[0], "this is a node of the cluster");
  TestServer single;
  EXPECT_FAILS(ckpt::Run::Open(absl::StrCat("ckpt://", single.address().ToString(), ",",
                                            theirs[0].address().ToString(), "/run")),
               Code::kInvalidArgument, "not a node of a cluster");
  ckpt::Run run = single.Open();
  ASSERT_OK(SaveBytes(run, 1, "mine"));
  refuses(single, "only the first node");
  TestServer other;
  other.options().cluster.replicas = 3;
  refuses(other, "keeps 2 copies");
  other.options().cluster.replicas.reset();
  other.options().cluster.advertise = ours[1].address();
  refuses(other, "another node is at");
  other.options().cluster.advertise.reset();
  std::filesystem::remove_all(other.folder());
  std::filesystem::copy(ours[1].folder(), other.folder(), std::filesystem::copy_options::recursive);
  refuses(other, "are a copy of");

  cluster::Envelope forged;
  forged.set_proof(std::string(32, 'x'));
  EXPECT_FAILS(RpcChannel("ckptd", ours[0].address(), nullptr)
                   .Call("/ckptd.cluster.Peer/Status", {}, forged, forged, absl::Minutes(1), {})
                   .status,
               absl::StatusCode::kPermissionDenied, "not a node of this cluster");
}

TEST_F(Cluster, AnotherStoreAtANodesAddressIsNotBelieved) {
  TestCluster cluster(2);
  SaveTo(cluster);
  ckpt::Run run = cluster[0].Open();
  cluster[0].Wipe();
  cluster[0].options().cluster = {};
  cluster[0].Restart();
  EXPECT_TRUE(Must(RestoreBytes(run.Find())) == bytes_);
}

TEST_F(Cluster, IsRebuiltFromTheDisksWhenEtcdIsLostOrStale) {
  TestEtcd etcd;
  TestCluster cluster(3, {}, "tcp", etcd);
  const TempDir backup;
  std::filesystem::copy(etcd.folder(), backup / "data", std::filesystem::copy_options::recursive);
  SaveTo(cluster);
  ckpt::Run run = cluster.Open({.timeout = kShort});
  for (int step = 2; step < 6; ++step) ASSERT_OK(SaveBytes(run, step, bytes_));
  ASSERT_OK(run.Pin(1));
  v1::AdministerRequest three;
  three.set_replicas(3);
  ASSERT_OK(cluster.Administer(three));
  ASSERT_TRUE(Eventually([&] { return CopiesOf(cluster, ".pin").size() == 3; }));

  etcd.Kill();
  std::filesystem::remove_all(etcd.folder());
  std::filesystem::rename(backup / "data", etcd.folder());
  etcd.Start();
  EXPECT_FAILS(run.Find(), Code::kUnavailable, "gone back in time");
  for (TestServer& node : cluster.nodes()) node.Stop();
  EXPECT_FAILS(cluster[0].TryRestart(), absl::StatusCode::kFailedPrecondition, "etcd is older");
  for (TestServer& node : cluster.nodes()) node.options().cluster.prefix = "/anew/";
  EXPECT_FAILS(cluster[0].TryRestart(), absl::StatusCode::kFailedPrecondition, "see --rebuild");

  for (TestServer& node : cluster.nodes()) {
    if (&node == &cluster[2]) {
      EXPECT_FAILS(run.Find(), Code::kUnavailable, "");
    }
    node.options().cluster.rebuild = 3;
    node.Restart();
  }
  ASSERT_TRUE(Eventually([&] { return run.List().ok(); }));  // The nodes have to report first.
  EXPECT_THAT(Steps(run), ElementsAre(1, 2, 3, 4, 5));
  EXPECT_TRUE(Must(run.List())[0].pinned);
  EXPECT_TRUE(Heals(cluster));
  EXPECT_EQ(cluster.Survey().replicas(), 3);
  ExpectRestores(cluster);
}

TEST_F(Cluster, ARebuildServesACheckpointOnlyOnceAllItsPacksAreThere) {
  TestCluster cluster(2, {.cluster = {.replicas = 1}});
  ckpt::Run run = cluster.Open();
  ASSERT_OK(SaveBytes(run, 1, bytes_));
  const ckpt::Id removed = Must(SaveBytes(run, 2, RandomBytes(24 * kMiB, 2))).id;
  for (TestServer& node : cluster.nodes()) node.Stop();
  // One pack of step 2 is gone, as if its removal had been under way.
  for (const std::filesystem::path& pack : cluster[0].Packs()) {
    if (bytes_.find(ReadFile(pack).substr(0, 64)) != std::string::npos) continue;
    std::filesystem::remove(pack);
    break;
  }
  for (TestServer& node : cluster.nodes()) {
    node.options().cluster.prefix += "anew/";
    node.options().cluster.rebuild = 2;
    node.Restart();
  }
  EXPECT_TRUE(Must(RestoreBytes(run.Find())) == bytes_);
  EXPECT_THAT(Steps(run), ElementsAre(1));
  EXPECT_THAT(cluster.Survey().troubles(), ElementsAre(HasSubstr("--id " + removed.ToString())));

  v1::RemoveRequest request;
  request.set_id(removed.bytes.data(), removed.bytes.size());
  v1::RemoveReply reply;
  ASSERT_OK(client::ServerStub(cluster[0].address(), absl::Minutes(1)).Call(request, reply));
  EXPECT_TRUE(Eventually([&] { return cluster.PackBytes() == bytes_.size(); }));
}

TEST_F(Cluster, ANewerNodeJoinsOnlyOnceTheOlderOnesHaveStopped) {
  TestCluster cluster(2);
  const std::string key = cluster.options().cluster.prefix + server::kClusterKey;
  const auto stored = [&] {
    cluster::ClusterRecord record;
    record.ParseFromString(TestEtcd::Shared().Entries(key).begin()->second);
    return record;
  };
  cluster[0].Stop();
  cluster::ClusterRecord older = stored();
  older.set_format_version(1);
  ASSERT_OK(TestEtcd::Shared().Put(key, older.SerializeAsString()));
  EXPECT_FAILS(cluster[0].TryRestart(), absl::StatusCode::kFailedPrecondition, "stop all nodes");
  EXPECT_EQ(stored().format_version(), 1);
  cluster[1].Stop();
  for (TestServer& node : cluster.nodes()) ASSERT_OK(node.TryRestart());
  EXPECT_EQ(stored().format_version(), 2);
}

TEST_F(Cluster, ARebuildNeverMakesADamagedRunANewOne) {
  TestCluster cluster(1, {.cluster = {.replicas = 1}});
  for (const std::string name : {"rotten", "gone"}) {
    ckpt::Run run = cluster.Open({}, name);
    ASSERT_OK(SaveBytes(run, 1, name));
  }
  for (const std::filesystem::path& pack : cluster[0].Packs()) {
    if (ReadFile(pack).starts_with("gone")) {
      std::filesystem::remove(pack);
    } else {
      FlipByte(pack, 0);
    }
  }
  EXPECT_FAILS(RestoreBytes(cluster.Open({}, "rotten").Find()), Code::kCorrupt, "");
  cluster[0].options().cluster.prefix += "anew/";
  cluster[0].options().cluster.rebuild = 1;
  cluster[0].Restart();
  EXPECT_TRUE(Must(cluster.Open({}, "rotten").Find()).info().suspect);
  EXPECT_FAILS(cluster.Open({}, "gone").Find(), Code::kCorrupt, "without all of its packs");
}

TEST_F(Cluster, ASnapshotFromDuringASaveDeletesNothingWhateverEtcdsRevision) {
  TestEtcd etcd;
  TestCluster cluster(2, {}, "tcp", etcd);
  ckpt::Run run = cluster.Open();
  std::string bytes = bytes_;
  ckpt::Save save = Must(run.StartSave(1, StateOf(bytes), {.hold = true}));
  ASSERT_TRUE(Eventually([&] { return cluster.PackBytes() > 0; }));
  const TempDir backup;
  std::filesystem::copy(etcd.folder(), backup / "data", std::filesystem::copy_options::recursive);
  save.Commit();
  ASSERT_OK(save.WaitDurable());
  for (TestServer& node : cluster.nodes()) node.Stop();

  etcd.Kill();
  std::filesystem::remove_all(etcd.folder());
  std::filesystem::rename(backup / "data", etcd.folder());
  etcd.Start();
  for (int other = 0; other < 20; ++other) ASSERT_OK(etcd.Put("/other", ""));
  EXPECT_FAILS(cluster[0].TryRestart(), absl::StatusCode::kFailedPrecondition, "etcd is older");
  TestServer fresh;
  fresh.options().cluster = cluster.options().cluster;
  EXPECT_FAILS(fresh.TryRestart(), absl::StatusCode::kFailedPrecondition, "etcd is older");
  EXPECT_EQ(cluster.PackBytes(), 2 * bytes_.size());
}

TEST_F(Cluster, AFullEtcdIsNamedAndStopsNoRestore) {
  TestEtcd etcd;
  TestCluster cluster(2, {}, "tcp", etcd);
  SaveTo(cluster);
  etcd.Kill();
  etcd.Start({"--quota-backend-bytes=1"});
  ASSERT_FALSE(etcd.Put("/other", "").ok());
  ExpectRestores(cluster);
  EXPECT_THAT(cluster.Survey().troubles(), ElementsAre(HasSubstr("etcd is full")));
  EXPECT_FAILS(cluster.Open({.timeout = kShort}).Remove(1), Code::kUnavailable, "etcd is full");
}

TEST_F(Cluster, TheSurveyShowsSavesOnADrainingNodeAndQuotasThatDiffer) {
  TestCluster cluster(3);
  cluster[2].options().quotas["team"] = kGiB;
  cluster[2].Restart();
  EXPECT_THAT(cluster.Survey().troubles(), testing::Contains(HasSubstr("--quota flags")));
  ckpt::Run run = cluster.Open();
  std::string bytes = bytes_;
  ckpt::Save save = Must(run.StartSave(1, StateOf(bytes), {.hold = true}));
  ASSERT_TRUE(Eventually([&] { return cluster[0].PackBytes() > 0; }));
  ASSERT_OK(cluster.Administer(DrainOf(cluster[0])));
  const v1::SurveyReply survey = cluster.Survey();
  for (const v1::SurveyReply::Node& node : survey.nodes()) EXPECT_EQ(node.saves(), 1);
  save.Commit();
}

TEST_F(Cluster, ACopyThatANodeWillNotMendIsMadeElsewhere) {
  TestCluster cluster(2, {.cluster = {.repair_bytes_per_second = 0}});
  SaveTo(cluster);
  cluster[0].Stop();
  std::filesystem::remove(cluster[0].Packs()[0]);
  cluster[0].Restart();
  EXPECT_TRUE(Eventually([&] { return cluster.Survey().short_checkpoints() == 1; }));
  cluster.Add().options().cluster.repair_bytes_per_second = kGiB;
  cluster[2].Restart();
  EXPECT_TRUE(Heals(cluster));
}

TEST_F(Cluster, SpeaksTlsToClientsPeersAndEtcdAndChecksTokensOnEveryNode) {
  const Certificates files;
  const TlsFiles own{files.Pem("ca"), files.Pem("server"), files.Key("server")};
  const TempDir folder;
  const auto as = [&](const server::Caller& caller) {
    WriteFile(folder / caller.name, Must(server::AddToken(folder / "tokens", caller)));
    return ckpt::RunOptions{.token_file = folder / caller.name,
                            .tls_ca = own.authority,
                            .tls_cert = files.Pem("client"),
                            .tls_key = files.Key("client")};
  };
  const ckpt::RunOptions writer = as({.name = "writer", .writes = {"run"}});
  const ckpt::RunOptions reader = as({.name = "reader", .reads = {"run"}, .writes = {"other"}});
  const TestEtcd etcd(own);
  // The first endpoint is dead.
  TestCluster cluster(2,
                      {.token_file = folder / "tokens",
                       .tls = own,
                       .cluster = {.etcd = {{"127.0.0.1", 1}}, .etcd_tls = own}},
                      "tcp", etcd);
  SaveTo(cluster, writer);
  ExpectRestores(cluster, reader);

  ckpt::Run run = cluster.Open(writer);
  std::string bytes = "held";
  ckpt::Save save = Must(run.StartSave(2, StateOf(bytes), {.hold = true}));
  client::ServerStub control(
      cluster[1].address(), absl::Minutes(1),
      Must(client::Credentials::Load(
          {reader.token_file, {reader.tls_ca, reader.tls_cert, reader.tls_key}})));
  v1::AttachRequest attach;
  attach.set_checkpoint(save.id().bytes.data(), save.id().bytes.size());
  attach.set_rank(0);
  v1::Lease lease;
  for (const char* name : {"run", "other"}) {
    attach.set_run(name);
    EXPECT_FAILS(control.Call(attach, lease), absl::StatusCode::kPermissionDenied, "run");
  }
  EXPECT_FAILS(control.Call(DrainOf(cluster[0]), lease), absl::StatusCode::kPermissionDenied,
               "the whole store");
  save.Commit();
  EXPECT_OK(save.WaitDurable());

  cluster[1].options().cluster.etcd_tls = {own.authority};
  cluster[1].options().cluster.node_timeout = absl::Milliseconds(1);
  EXPECT_FAILS(cluster[1].TryRestart(), absl::StatusCode::kUnavailable, "cannot reach etcd");
}

TEST(ClusterRecords, ARunWhoseRecordsFitNoOneMessageIsListedAndRemoved) {
  constexpr int kCheckpoints = 700;
#ifdef __SANITIZE_THREAD__
  constexpr size_t kPadding =
      100;  // They still take several pages. All the bytes would take minutes.
#else
  constexpr size_t kPadding = kMaxReplyBytes / (kCheckpoints - 20);
#endif
  const TestEtcd etcd;
  const TestCluster cluster(1, {.cluster = {.replicas = 1}}, "tcp", etcd);
  const std::string prefix = cluster.options().cluster.prefix;
  const std::string run_prefix = server::RunPrefix(prefix, server::RunKey("run"));
  cluster::CheckpointRecord record;
  record.mutable_summary()->set_run("run");
  record.GetReflection()->MutableUnknownFields(&record)->AddLengthDelimited(
      1000, std::string(kPadding, 'x'));
  for (int step = 0; step < kCheckpoints; ++step) {
    const Id id = Id::Random();
    record.mutable_summary()->set_step(step);
    record.mutable_summary()->set_id(id.Bytes());
    ASSERT_OK(etcd.Put(run_prefix + "checkpoint/" + id.Hex(), record.SerializeAsString()));
  }
  cluster::Head head;
  head.set_run("run");
  ASSERT_OK(etcd.Put(prefix + server::kHeadKeys + server::RunKey("run"), head.SerializeAsString()));

  ckpt::Run run = cluster.Open();
  EXPECT_EQ(Steps(run).size(), kCheckpoints);
  EXPECT_EQ(Must(run.RemoveAll()), kCheckpoints);
  EXPECT_TRUE(Eventually([&] { return etcd.Entries(run_prefix).empty(); }));
}

}  // namespace
}  // namespace ckptd::test
