// Finding and keeping a path over rdma, on the fake fabric.

#include <chrono>
#include <cstdlib>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "absl/time/clock.h"
#include "client/rdma/options.h"
#include "client/run/run.h"
#include "client/transfer/transfer.h"
#include "common/limits.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/conformance/suites.h"
#include "tests/support/fabric/fake_fabric.h"
#include "tests/support/fake_gpu.h"
#include "tests/support/test_cluster.h"

namespace ckptd::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

// What the suites run on, which is like the guest's.
void UseTwoNics() { ResetFabric({{"nic0", "10.0.0.1"}, {"nic1", "10.0.1.1"}}); }

class TwoFakeNics : public testing::Environment {
  void SetUp() override {
    UseTwoNics();
    setenv("CKPT_TEST_RDMA_ADDRESS", "127.0.0.1", 1);
    setenv("CKPT_TEST_RDMA_DEVICES", "nic0,nic1", 1);
  }
};
const testing::Environment* const kEnvironment = testing::AddGlobalTestEnvironment(new TwoFakeNics);

INSTANTIATE_TEST_SUITE_P(FakeFabric, LinkSuite, testing::Values("rdma"));

// Silence then costs a second.
const ckpt::RunOptions kHasty{.timeout = std::chrono::seconds(4)};

// The names of the client's devices start with c, and those of the server's with s.
class Fabric : public testing::Test {
 protected:
  ~Fabric() override {
    server_.reset();
    UseTwoNics();
    TheFakeGpu().Reset();
  }

  server::ServerOptions Build(const std::vector<FakeNic>& nics,
                              server::ServerOptions options = {}) {
    ResetFabric(nics);
    std::string near;
    std::string far;
    for (const FakeNic& nic : nics) (nic.name[0] == 'c' ? near : far) += nic.name + ",";
    chosen_.emplace(client::kDevicesVariable, near);
    options.rdma.devices = Must(DeviceChoice::Parse(far));
    return options;
  }

  void Serve(const std::vector<FakeNic>& nics, const server::ServerOptions& options = {}) {
    server_.emplace(disk_, Build(nics, options));
  }

  ckpt::Report Save(ckpt::Run& run, size_t size = kBlockBytes) {
    const std::string bytes = RandomBytes(size, ++saves_);
    const ckpt::Report report = Must(SaveBytes(run, ckpt::kNext, bytes));
    EXPECT_TRUE(Must(RestoreBytes(server_->Open({.transport = "tcp"}).Find())) == bytes);
    return report;
  }

  ckpt::Report SaveFromGpu() {
    const auto memory = FakeGpuKind().allocate(kMiB);
    memory->Write(RandomBytes(kMiB, ++saves_));
    ckpt::State state;
    state.Add("w", {.data = memory->data(), .dtype = ckpt::DType::kU8, .shape = {kMiB}});
    ckpt::Run run = server_->Open();
    return Must(SaveState(run, ckpt::kNext, state, {.host_budget = 0}));
  }

  const std::vector<FakeNic> one_rail_ = {{"c0", "10.0.0.1"}, {"s0", "10.0.0.9"}};
  FakeDisk disk_{kFakeDirectories};
  std::optional<ScopedVariable> chosen_;
  std::optional<TestServer> server_;
  int saves_ = 0;
};

TEST_F(Fabric, SixteenSilentRailsAbortNoSaveAndAreRememberedUntilOneAnswers) {
  std::vector<FakeNic> nics = {{"s0", "10.1.0.9"}, {"s1", "10.2.0.9"}};
  FabricSettings walled;
  for (int index = 0; index < 8; ++index) {
    nics.push_back({absl::StrCat("c", index), absl::StrCat("10.0.", index, ".1")});
    for (const char* far : {"s0", "s1"}) walled.silent.emplace(nics.back().name, far);
  }
  Serve(nics);
  SetFabric(walled);
  ckpt::Run run = server_->Open(kHasty);
  const ckpt::Report first = Save(run);
  EXPECT_EQ(first.transport, "tcp");
  EXPECT_THAT(first.fallback, testing::ContainsRegex("no answer for 1s.*failed on 12 more rails"));
  ckpt::Run named =
      server_->Open({.transport = "rdma", .timeout = std::chrono::seconds(2)}, "named");
  EXPECT_FAILS(SaveBytes(named, 0, "x"), ckpt::Code::kUnavailable, "no answer for");

  // A save that waited for the rails would now find them.
  SetFabric({});
  EXPECT_EQ(Save(run).transport, "tcp");
  EXPECT_TRUE(Eventually([&] { return Save(run).transport == "rdma"; }));
}

TEST_F(Fabric, ARoutedRailStandsInForASilentOneOnTheSameSubnet) {
  Serve({{"c0", "10.0.0.1"}, {"c1", "10.0.1.1"}, {"s0", "10.0.0.9"}});
  ckpt::Run run = server_->Open(kHasty);
  EXPECT_EQ(Save(run).nics, "c0 to s0");
  EXPECT_FALSE(CountFabric().bytes.contains("c1"));
  SetFabric({.silent = {{"c0", "s0"}}});
  const ckpt::Report report = Save(run);
  EXPECT_EQ(report.nics, "c1 to s0");
  EXPECT_THAT(report.fallback, HasSubstr("(c0 to s0): no answer"));
}

TEST_F(Fabric, ARailThatFallsSilentInMidSaveIsLeft) {
  Serve(one_rail_);
  disk_.SetHook([](const std::string& change, const std::string& /*path*/) {
    if (change == "write") SetFabric({.silent = {{"c0", "s0"}}});
    return absl::OkStatus();
  });
  ckpt::Run run = server_->Open(kHasty);
  const ckpt::Report report = Save(run, 6 * kSlotBytes);
  EXPECT_EQ(report.transport, "tcp");
  EXPECT_THAT(report.fallback, HasSubstr("(c0 to s0)"));
}

TEST_F(Fabric, ANicThatAnswersAndCarriesNothingIsLeftForAnotherAndRemembered) {
  Serve({{"c0", "10.0.0.1"}, {"c1", "10.0.1.1"}, {"s0", "10.0.0.9"}});
  SetFabric({.narrow = {{"c0", "s0"}}, .retry_time = absl::Seconds(1)});
  ckpt::Run run = server_->Open();
  EXPECT_EQ(Save(run).nics, "c1 to s0");
  SetFabric({});
  const ckpt::Report next = Save(run);
  EXPECT_EQ(next.nics, "c1 to s0");
  EXPECT_THAT(next.fallback, HasSubstr("(c0 to s0): a transfer on c0 failed"));
}

TEST_F(Fabric, OneBadNicDoesNotUseUpTheTriesOfTheOthers) {
  std::vector<FakeNic> nics = {{"c0", "10.0.0.1"}, {"c1", "10.0.1.1"}};
  FabricSettings settings;
  for (int index = 0; index < 8; ++index) {
    nics.push_back({absl::StrCat("s", index), absl::StrCat("10.0.0.", 10 + index)});
    settings.narrow.emplace("c0", nics.back().name);
  }
  Serve(nics);
  SetFabric(settings);
  ckpt::Run run = server_->Open();
  EXPECT_THAT(Save(run).nics, testing::StartsWith("c1 to s"));
  for (const FakeNic& nic : nics) settings.narrow.emplace("c1", nic.name);
  SetFabric(settings);
  EXPECT_EQ(Save(run).transport, "tcp");
}

TEST_F(Fabric, APortThatCannotWorkIsNotEvenTried) {
  Serve({{.name = "c0", .address = "10.0.0.1", .active = false},
         {"c1", "10.0.0.2", kInfiniBand},
         {"c2", "10.0.0.3", kIwarp},
         {"c3", "10.0.0.4"},
         {.name = "s0", .address = "10.0.0.9", .mtu = IBV_MTU_1024}});
  ckpt::Run run = server_->Open();
  const ckpt::Report report = Save(run);
  EXPECT_EQ(report.transport, "tcp");
  for (const char* reason :
       {"c0 is down", "c1 is InfiniBand, and the server's s0 is RoCE", "c2 is iWARP",
        "c3 has an MTU of 4096, and the server's s0 only 1024"}) {
    EXPECT_THAT(report.fallback, HasSubstr(reason));
  }
  EXPECT_EQ(CountFabric().requests, 0);
}

TEST_F(Fabric, AChoiceThatNamesNoDeviceOfTheHostIsAnError) {
  Serve(one_rail_);
  const auto open_with = [&](const char* variable, const std::string& value) {
    const ScopedVariable set(variable, value);
    return ckpt::Run::Open(server_->Url());
  };
  using enum ckpt::Code;
  EXPECT_FAILS(open_with(client::kDevicesVariable, "c"), kInvalidArgument,
               "CKPT_RDMA_DEVICES: this host has no RDMA device called c; it has c0, s0");
  for (const char* list : {"^c0", "=c0", "c0:x", "c0:0", "c0 s0", ":1"})
    EXPECT_FAILS(open_with(client::kDevicesVariable, list), kInvalidArgument, "is not a device");
  EXPECT_FAILS(open_with(client::kStagingVariable, "1"), kInvalidArgument, "auto, always or never");
  ckpt::Run spaced = Must(open_with(client::kDevicesVariable, " gone , c0:1,\r"));
  EXPECT_EQ(Save(spaced).nics, "c0 to s0");
  ckpt::Run other_port = Must(open_with(client::kDevicesVariable, "c0:2"));
  EXPECT_THAT(Save(other_port).fallback, HasSubstr("no chosen RDMA device"));

  server_->options().rdma.devices = Must(DeviceChoice::Parse("s9"));
  EXPECT_FAILS(server_->TryRestart(), absl::StatusCode::kInvalidArgument, "called s9");
}

TEST_F(Fabric, TheSubnetManagerIsAskedOnceAndAgainAfterATimeoutOrAChange) {
  Serve({{"c0", "10.0.0.1", kInfiniBand}, {"s0", "10.0.0.9", kInfiniBand}}, {.rdma = {.tos = 104}});
  SetFabric({.lookups_to_time_out = 2});
  ckpt::Run run = server_->Open();
  for (int save = 0; save < 3; ++save) EXPECT_EQ(Save(run, 3 * kSlotBytes).transport, "rdma");
  EXPECT_EQ(CountFabric().path_queries, 3);
  EXPECT_THAT(CountFabric().traffic_classes, ElementsAre(104));
  SetFabric({.lid = 2});
  EXPECT_EQ(Save(run).transport, "rdma");
  EXPECT_EQ(CountFabric().path_queries, 4);
}

TEST_F(Fabric, AnIdleLinkIsKeptUntilAnotherWaitsForItsLane) {
  // No turn ends by itself.
  Serve(one_rail_, {.lanes = 1, .turn = absl::Hours(1)});
  const std::shared_ptr<client::Context> context =
      Must(client::Connect(server_->Url(), {.transport = "rdma", .timeout = absl::Minutes(1)}));
  v1::Lease lease;
  ASSERT_OK(context->servers.Pick().Call(v1::BeginProbeRequest(), lease));
  client::Session session(context->servers.Pick(), lease);
  std::string bytes(kBlockBytes, '\0');
  const client::Region region{reinterpret_cast<std::byte*>(bytes.data()), {.run = bytes.size()}};
  client::Memory& host = context->memories.host();
  client::MemoryRanges ranges{.written = true};
  ranges.Add(&host, region);
  const auto transfer = Must(client::Transfer::ToOneServer(*context, session, ranges, 0, {}));
  const v1::Shard shard;
  const auto get_and_idle = [&] {
    client::Batch batch;
    v1::Piece piece;
    piece.set_length(bytes.size());
    client::Append(batch, piece, shard, &host, client::Span::Whole(region));
    batch.request.set_kind(v1::Request::GET);
    EXPECT_OK(transfer->Push(batch));
    absl::SleepFor(4 * kCheckInterval);
    EXPECT_OK(transfer->Check());
  };
  get_and_idle();
  get_and_idle();
  EXPECT_EQ(CountFabric().connections, 1);

  ckpt::Run other = server_->Open({.transport = "tcp"});
  Save(other);
  get_and_idle();
  client::Report report;
  ASSERT_OK(transfer->Finish(report));
  EXPECT_EQ(CountFabric().connections, 2);
  EXPECT_THAT(report.fallbacks, testing::IsEmpty());
}

TEST_F(Fabric, TheServerLogsWhatItsDeviceReportsAndListensAgain) {
  Serve(one_rail_);
  ckpt::Run run = server_->Open(kHasty);
  const auto comes_to = [&](const std::string& fallback) {
    return Eventually([&] { return Save(run).fallback == fallback; });
  };
  testing::internal::CaptureStderr();
  SetNicActive("s0", false);
  EXPECT_TRUE(comes_to("the server offers no rdma"));
  SetNicActive("s0", true);
  EXPECT_TRUE(comes_to(""));
  RemoveNic("s0");
  EXPECT_TRUE(comes_to("the server offers no rdma"));
  AddNic(one_rail_[1]);
  EXPECT_TRUE(comes_to(""));
  const std::string log = testing::internal::GetCapturedStderr();
  for (const char* line :
       {"s0 port 1 reports: port error", "s0 reports: local catastrophic error",
        "s0 reports: RDMA_CM_EVENT_DEVICE_REMOVAL", "no more rdma links on 10.0.0.9"}) {
    EXPECT_THAT(log, HasSubstr(line));
  }
}

TEST_F(Fabric, OnlyALocalErrorIsBlamedOnPcieAndEachIsLoggedWithTheVendorsCode) {
  Serve(one_rail_);
  testing::internal::CaptureStderr();
  SetFabric({.failures = std::vector(2, IBV_WC_RETRY_EXC_ERR)});
  const ckpt::Report congested = SaveFromGpu();
  SetFabric({.failures = std::vector(2, IBV_WC_LOC_PROT_ERR)});
  const ckpt::Report unreachable = SaveFromGpu();
  EXPECT_THAT(testing::internal::GetCapturedStderr(),
              HasSubstr("c0 failed: transport retry counter exceeded (vendor error 0x51)"));
  EXPECT_EQ(congested.transport, "rdma");
  EXPECT_EQ(congested.bytes_staged, 0);
  EXPECT_THAT(congested.fallback, Not(HasSubstr("ACS")));
  EXPECT_EQ(unreachable.transport, "rdma");
  EXPECT_EQ(unreachable.bytes_staged, kMiB);
  EXPECT_THAT(unreachable.fallback, HasSubstr("ACS"));
}

TEST_F(Fabric, AnAllocationIsRegisteredOnceForEachDeviceWhateverTheNumberOfNodes) {
  const MemoryKind kind = FakeGpuKind();
  const TestCluster cluster(3, Build(one_rail_));
  const std::string bytes = RandomBytes(6 * kSlotBytes, 1);
  const auto memory = kind.allocate(bytes.size());
  memory->Write(bytes);
  ckpt::State state;
  state.Add("w", {.data = memory->data(), .dtype = ckpt::DType::kU8, .shape = {6 * kSlotBytes}});
  ckpt::Run run = cluster.Open();
  EXPECT_EQ(Must(SaveState(run, 0, state, {.host_budget = 0})).registration, "dma-buf");
  memory->Write(std::string(bytes.size(), '\0'));
  EXPECT_EQ(Must(Must(run.Find()).Restore(state)).registration, "dma-buf");
  EXPECT_TRUE(memory->Read() == bytes);
  EXPECT_EQ(TheFakeGpu().registrations, 2);
}

}  // namespace
}  // namespace ckptd::test
