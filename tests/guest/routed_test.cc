// A routed fabric with a firewall, on Soft-RoCE. routed.sh sets it up.

#include <cstdint>
#include <cstdlib>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>

#include "absl/strings/match.h"
#include "absl/strings/str_format.h"
#include "client/control/server_stub.h"
#include "client/rdma/options.h"
#include "client/rdma/path_lookup.h"
#include "client/rdma/rail_memory.h"
#include "common/clock.h"
#include "common/limits.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/test_server.h"

namespace ckptd::test {
namespace {

using testing::ElementsAre;
using testing::HasSubstr;

void Shell(const std::string& command) { ASSERT_EQ(std::system(command.c_str()), 0) << command; }

class Routed : public testing::Test {
 protected:
  ~Routed() override { Shell("ip netns exec router nft flush chain ip wall passing"); }

  static TestServer Serve(const std::string& devices, std::optional<uint8_t> tos = std::nullopt) {
    return TestServer("tcp", {.rdma = {Must(DeviceChoice::Parse(devices)), tos}});
  }

  static void Drop(const std::string& which) {
    Shell("ip netns exec router nft add rule ip wall passing " + which + " udp dport 4791 drop");
  }

  static std::map<std::string, uint64_t> Packets() {
    std::map<std::string, uint64_t> packets;
    for (const std::string device : {"c1", "c2", "s1", "s2"}) {
      packets[device] = std::stoull(
          ReadFile("/sys/class/infiniband/" + device + "/ports/1/hw_counters/rcvd_pkts"));
    }
    return packets;
  }

  // It prints how long that took.
  ckpt::Report Save(ckpt::Run& run, const char* what) {
    const std::string bytes = RandomBytes(2 * kMiB, ++saves_);
    const ckpt::Report report = Must(SaveBytes(run, ckpt::kNext, bytes));
    absl::PrintF("%s: %.2f s over %s\n", what, report.seconds, report.transport);
    EXPECT_TRUE(Must(RestoreBytes(run.Find())) == bytes);
    return report;
  }

  const ScopedVariable both_{client::kDevicesVariable, "c1,c2"};
  int saves_ = 0;
};

TEST_F(Routed, AChoiceOfDevicesAtEitherEndIsObeyed) {
  for (const auto& [near, far] : {std::pair("c1", "s2"), std::pair("c2", "s1")}) {
    const ScopedVariable chosen(client::kDevicesVariable, near);
    const TestServer server = Serve(far);
    ckpt::Run run = server.Open();
    const std::map<std::string, uint64_t> before = Packets();
    EXPECT_EQ(Save(run, "a chosen rail").nics, absl::StrCat(near, " to ", far));
    std::set<std::string> busy;
    for (const auto& [device, packets] : Packets()) {
      if (packets > before.at(device)) busy.insert(device);
    }
    EXPECT_THAT(busy, ElementsAre(near, far));
  }
}

TEST_F(Routed, EveryPacketOfALinkHasTheServersTrafficClass) {
  const TestServer server = Serve("s1", 104);
  ckpt::Run run = server.Open();
  const TempDir folder;
  Shell(absl::StrFormat(
      "cd %s; ip netns exec router tcpdump -Z root --immediate-mode -U -i s1 -s 64 -w capture udp "
      "port 4791 2>log & echo $! >pid",
      folder.path()));
  ASSERT_TRUE(Eventually([&] { return absl::StrContains(ReadFile(folder / "log"), "listening"); }));
  EXPECT_EQ(Save(run, "with a class").transport, "rdma");
  Shell("kill $(cat " + folder / "pid" + ")");
  ASSERT_TRUE(Eventually([&] { return absl::StrContains(ReadFile(folder / "log"), "captured"); }));

  // Opcodes below 32 are those of reliable connections. The class's last two bits are ECN's.
  const auto count = [&](const std::string& filter) {
    Shell(absl::StrFormat(
        "cd %s; tcpdump -Z root -nr capture 'udp[8] < 32 and %s' 2>log | wc -l >count",
        folder.path(), filter));
    return std::stoi(ReadFile(folder / "count"));
  };
  const int to_server = count("dst 10.0.3.2 and ip[1] & 252 = 104");
  const int from_server = count("src 10.0.3.2 and ip[1] & 252 = 104");
  absl::PrintF("captured in class 104: %d packets to the server, %d from it\n", to_server,
               from_server);
  EXPECT_GT(to_server, 100);
  EXPECT_GT(from_server, 100);
  EXPECT_EQ(count("ip[1] & 252 != 104"), 0);
}

TEST_F(Routed, OneSilentAddressLeavesTheOther) {
  Drop("ip daddr 10.0.3.2");
  const TestServer server = Serve("s1,s2");
  ckpt::Run run = server.Open();
  const ckpt::Report report = Save(run, "one address dropped");
  EXPECT_THAT(report.nics, testing::AllOf(HasSubstr("to s2"), testing::Not(HasSubstr("to s1"))));
  EXPECT_THAT(report.fallback, HasSubstr("to s1): no answer for 2.5s"));
}

TEST_F(Routed, WithAllRdmaDroppedSavesGoOverTcpUntilItIsBack) {
  Drop("");
  const TestServer server = Serve("s1,s2");
  ckpt::Run usual = server.Open({.transport = "tcp"}, "usual");
  Save(usual, "tcp by name");
  ckpt::Run run = server.Open();
  for (const char* which : {"all dropped, the first save", "all dropped, the next save"}) {
    const ckpt::Report report = Save(run, which);
    EXPECT_EQ(report.transport, "tcp");
    EXPECT_THAT(report.fallback, HasSubstr("no answer for 2.5s"));
  }
  Shell("ip netns exec router nft flush chain ip wall passing");
  EXPECT_TRUE(Eventually([&] { return Save(run, "let through again").transport == "rdma"; }));
}

TEST_F(Routed, AServerWithASmallerMtuIsNamedAndReachedOverTcp) {
  Shell("ip link set to_s1 mtu 1500");
  const TestServer server = Serve("s1");
  ckpt::Run run = server.Open();
  const ckpt::Report report = Save(run, "a smaller MTU");
  EXPECT_EQ(report.transport, "tcp");
  EXPECT_THAT(report.fallback, HasSubstr("has an MTU of 4096, and the server's s1 only 1024"));
  Shell("ip link set to_s1 mtu 9000");
}

// The kernel takes such a path on RoCE too, though only InfiniBand has a use for it.
TEST_F(Routed, TheKernelTakesAPathThatWasKept) {
  const TestServer server = Serve("s1");
  v1::InspectReply told;
  ASSERT_OK(
      client::ServerStub(server.address(), absl::Minutes(1)).Call(v1::InspectRequest(), told));
  const client::Rail rail = client::RankRails(Must(FindRdmaPorts(Must(DeviceChoice::Parse("c1")))),
                                              {told.endpoints(0)}, {}, 0)[0];
  ibv_sa_path_rec kept = *Must(client::LookUpPath(rail, {absl::Minutes(1)})).id->route.path_rec;
  kept.traffic_class = 8;  // No look-up would give these.
  kept.mtu = IBV_MTU_512;
  client::RailMemory::OfThisProcess().SetPath(rail, kept);
  const ibv_sa_path_rec taken =
      *Must(client::LookUpPath(rail, {absl::Minutes(1)})).id->route.path_rec;
  const auto fields = [](const ibv_sa_path_rec& path) {
    return std::tuple(path.dgid.global.interface_id, path.sgid.global.interface_id, path.flow_label,
                      path.hop_limit, path.traffic_class, path.reversible, path.pkey, path.sl,
                      path.mtu, path.rate, path.packet_life_time);
  };
  EXPECT_EQ(fields(taken), fields(kept));
}

TEST_F(Routed, TheServerListensAgainAfterItsDeviceIsReset) {
  const TestServer server = Serve("s2");
  ckpt::Run run = server.Open();
  EXPECT_EQ(Save(run, "before a reset").transport, "rdma");
  Shell("timeout 60 rdma link delete s2");
  EXPECT_EQ(Save(run, "with no device").transport, "tcp");
  Shell("rdma link add s2 type rxe netdev to_s2");
  EXPECT_TRUE(Eventually([&] { return Save(run, "after a reset").transport == "rdma"; }));
}

}  // namespace
}  // namespace ckptd::test
