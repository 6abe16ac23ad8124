// The findings for hosts and servers that no test machine is, on sysfs trees and plain values.

#include <array>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/doctor/judge.h"
#include "common/limits.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/checks.h"

namespace ckptd::doctor {
namespace {

using testing::ContainsRegex;
using testing::ElementsAre;
using testing::IsEmpty;

// The warnings and problems, each of which must have a fix.
std::vector<std::string> Complaints(const Findings& findings) {
  std::vector<std::string> lines;
  for (const Finding& one : findings) {
    if (one.verdict < Verdict::kWarning) continue;
    EXPECT_NE(one.fix, "") << one.text;
    lines.push_back(absl::StrCat(one.verdict == Verdict::kWarning ? "warning " : "problem ",
                                 one.check, ": ", one.text, ": ", one.fix));
  }
  return lines;
}

// A GPU and a RoCE NIC under one switch, with nothing amiss.
class GpuHost : public testing::Test {
 protected:
  GpuHost() {
    AddDevice("0000:17:00.0", "0000:1b:00.0");
    AddDevice("0000:17:01.0", "0000:1c:00.0");
    Write("bus/pci/devices/0000:1b:00.0/vendor", "0x10de\n");
    Write("bus/pci/devices/0000:1b:00.0/class", "0x030200\n");
    WritePort("state", "4: ACTIVE\n");
    WritePort("link_layer", "Ethernet\n");
    WritePort("rate", "400 Gb/sec (4X NDR)\n");
    for (const char* index : {"0", "1"}) {
      WritePort(absl::StrCat("gid_attrs/types/", index), "RoCE v2\n");
      WritePort(absl::StrCat("gid_attrs/ndevs/", index), "eth2\n");
    }
    WritePort("gids/0", "fe80:0000:0000:0000:0e42:a1ff:fe00:0001\n");
    WritePort("gids/1", "0000:0000:0000:0000:0000:ffff:0a00:0001\n");
    std::filesystem::create_directory_symlink(sysfs_ / "bus/pci/devices/0000:1c:00.0",
                                              sysfs_ / "class/infiniband/mlx5_0/device");
  }

  void Write(const std::string& path, const std::string& text) {
    test::WriteFile(sysfs_ / path, text);
  }
  void WritePort(const std::string& file, const std::string& text) {
    Write("class/infiniband/mlx5_0/ports/1/" + file, text);
  }

  void AddDevice(const std::string& bridge, const std::string& address) {
    const std::string folder =
        "devices/pci0000:15/0000:15:01.0/0000:16:00.0/" + bridge + "/" + address;
    Write(folder + "/iommu_group/type", "identity\n");
    SetAcs(bridge, 0b00001);
    std::filesystem::create_directory_symlink(sysfs_ / folder,
                                              sysfs_ / ("bus/pci/devices/" + address));
  }

  // As the second extended capability.
  void SetAcs(const std::string& bridge, char control) {
    std::string config(4096, '\0');
    config.replace(0x100, 4, "\x01\x00\x81\x14", 4);
    config[0x148] = 0xd;
    config[0x14e] = control;
    Write("bus/pci/devices/" + bridge + "/config", config);
  }

  Host Read() const {
    Host host;
    ReadDevices(sysfs_.path(), host);
    host.gpus = {{"GPU 0",
                  "NVIDIA H100",
                  80 * kGiB,
                  {{128 * kGiB, 128 * kGiB}},
                  Topology(sysfs_.path()).Gpu("0000:1B:00.0")}};
    for (Nic& nic : host.nics) {
      nic.dma_buf = true;
      nic.mtu = 4096;
      nic.address = "10.0.0.1";
    }
    ReadPciSettings(sysfs_.path(), host);
    return host;
  }

  const test::TempDir sysfs_;
};

TEST_F(GpuHost, ThatIsSoundGetsNoComplaint) {
  const Findings findings = JudgeHost(Read());
  EXPECT_THAT(Complaints(findings), IsEmpty());
  for (const char* text :
       {"mlx5_0 is active at 10.0.0.1: Ethernet, 400 Gb/s, MTU 4096, with a RoCE v2 GID",
        "GPU 0: mlx5_0 is under the same switch",
        "nothing redirects traffic between GPU 0 and mlx5_0"}) {
    EXPECT_THAT(findings, testing::Contains(testing::Field(&Finding::text, text)));
  }
  EXPECT_EQ(ExpectedPath(Read()), "rdma, straight from GPU memory by dma-buf");
}

TEST_F(GpuHost, WithEfaOrIwarpIsToldThatTcpWillBeUsed) {
  const auto expect_only_a_note = [&](const std::string& kind) {
    Host host = Read();
    host.nics[0].address = "";
    host.rdma_cm = absl::UnavailableError("no rdma_cm");
    const Findings findings = JudgeHost(host);
    EXPECT_THAT(Complaints(findings), IsEmpty());
    EXPECT_THAT(findings, testing::Contains(testing::Field(
                              &Finding::text, ContainsRegex("mlx5_0 is " + kind + ".*tcp"))));
    EXPECT_EQ(ExpectedPath(host), "tcp, from GPU memory through host buffers");
  };
  std::filesystem::create_symlink("../../drivers/efa",
                                  sysfs_ / "class/infiniband/mlx5_0/device/driver");
  expect_only_a_note("EFA");
  Write("class/infiniband/mlx5_0/node_type", "4: RNIC\n");
  expect_only_a_note("iWARP");
}

TEST_F(GpuHost, WhoseNicIsOnTheOtherSocketStagesUnlessToldNotTo) {
  Write("bus/pci/devices/0000:1b:00.0/numa_node", "0\n");
  Write("bus/pci/devices/0000:1c:00.0/numa_node", "1\n");
  Host host = Read();
  EXPECT_THAT(Complaints(JudgeHost(host)), ElementsAre(ContainsRegex("^warning distance.*staged")));
  EXPECT_EQ(ExpectedPath(host), "rdma, from GPU memory through host buffers");
  host.staging = client::Staging::kNever;
  EXPECT_EQ(ExpectedPath(host), "rdma, straight from GPU memory by dma-buf");
}

TEST(Fabric, AnMtuOrAKindThatDoesNotMatchIsNamed) {
  const auto address = [](const char* text) { return test::Must(Resolve({text, 0}))[0]; };
  std::vector<RdmaPort> ports = {{.interface = {address("10.0.0.1"), address("255.0.0.0"), "eth2"},
                                  .device = "mlx5_0",
                                  .mtu = 4096}};
  v1::InspectReply server;
  v1::Endpoint& endpoint = *server.add_endpoints();
  endpoint.set_transport("rdma");
  endpoint.set_host("10.0.0.9");
  endpoint.set_device("mlx5_2");
  endpoint.set_fabric(kRoce);
  endpoint.set_mtu(4096);
  EXPECT_THAT(JudgeRails(ports, server), IsEmpty());
  endpoint.set_mtu(1024);
  EXPECT_THAT(Complaints(JudgeRails(ports, server)),
              ElementsAre(ContainsRegex("^problem mtu: mlx5_0 .* 4096.* mlx5_2 only 1024.*eth2")));
  ports[0].mtu = 512;  // The server takes the client's.
  EXPECT_THAT(JudgeRails(ports, server), IsEmpty());
  endpoint.set_fabric(kInfiniBand);
  EXPECT_THAT(Complaints(JudgeRails(ports, server)),
              ElementsAre(ContainsRegex("^warning fabric: mlx5_0 is RoCE.* is InfiniBand")));
}

TEST_F(GpuHost, HasItsAcsIommuGidsAndPortsReadFromSysfs) {
  SetAcs("0000:17:01.0", 0b11101);
  Write("bus/pci/devices/0000:1b:00.0/iommu_group/type", "DMA-FQ\n");
  WritePort("gid_attrs/types/1", "IB/RoCE v1\n");
  EXPECT_THAT(Complaints(JudgeHost(Read())),
              ElementsAre(ContainsRegex("^warning gid"),
                          ContainsRegex("^warning acs.*setpci -s 0000:17:01.0"),
                          ContainsRegex("^warning iommu.*0000:1b:00.0.*iommu=pt")));
  Write("bus/pci/devices/0000:17:00.0/config", std::string(64, '\0'));
  EXPECT_THAT(JudgeHost(Read()),
              testing::Contains(testing::Field(&Finding::fix, "run this as root, on the host")));
  WritePort("state", "1: DOWN\n");
  EXPECT_THAT(Complaints(JudgeHost(Read())),
              ElementsAre(ContainsRegex("^problem rdma: mlx5_0 is down.*bring eth2 up")));
}

TEST_F(GpuHost, HasEachFaultNamedWithItsFix) {
  struct Case {
    void (*spoil)(Host&);
    const char* complaint;
    const char* path;
  };
  const auto cases = std::to_array<Case>({
      {[](Host& host) { host.gpus.clear(); }, "^problem gpu.*nvidia-smi", "^rdma, from host"},
      {[](Host& host) { host.allocated = absl::InternalError("out of memory"); },
       "^problem gpu: GPU 0 cannot be tried: out of memory.*CUDA_VISIBLE", "^rdma, from host"},
      {[](Host& host) { host.gpus[0].bar1 = {256 * kMiB, 200 * kMiB}; }, "^warning bar1.*Resizable",
       "dma-buf"},
      {[](Host& host) { host.gpus[0].pci = {.path = {"pci0000:97"}}; }, "^warning distance.*is far",
       "dma-buf"},
      {[](Host& host) { host.exported = absl::UnavailableError("no"); },
       "^warning dma-buf.*open kernel", "^rdma.*host buffers"},
      {[](Host& host) { host.nics[0].dma_buf = false; }, "^warning dma-buf.*5.12",
       "^rdma.*host buffers"},
      {[](Host& host) { host.nics[0].mtu = 1024; }, "^warning mtu.*ip link set eth2", "dma-buf"},
      {[](Host& host) { host.nics[0].address = ""; }, "^problem rdma.*no IP address.*eth2", "^tcp"},
      {[](Host& host) { host.nics[0].opened = absl::InternalError("no"); },
       "^problem rdma.*/dev/infiniband", "^tcp"},
      {[](Host& host) { host.locked_memory_limit = 64 * kMiB; }, "^warning memlock.*ulimit",
       "dma-buf"},
  });
  for (const Case& one : cases) {
    Host host = Read();
    one.spoil(host);
    EXPECT_THAT(Complaints(JudgeHost(host)), testing::Contains(ContainsRegex(one.complaint)));
    EXPECT_THAT(ExpectedPath(host), ContainsRegex(one.path));
  }
}

TEST_F(GpuHost, NeedsOnlyOneOfDmaBufAndPeermemAndOneOfItsPorts) {
  Write("module/nvidia_peermem/version", "580\n");
  Write("class/infiniband/mlx5_1/ports/1/state", "1: DOWN\n");
  Host host = Read();
  host.nics[0].dma_buf = false;
  EXPECT_THAT(Complaints(JudgeHost(host)), IsEmpty());
  EXPECT_EQ(ExpectedPath(host), "rdma, straight from GPU memory by peermem");
}

TEST(JudgeServer, NamesDisksThatAreFullOrDoNotLastAndTooLittleLockedMemory) {
  v1::InspectReply server;
  server.set_io_uring(true);
  server.set_lanes(16);
  server.set_locked_memory_limit(8 * kMiB);
  for (const auto& [kind, free] :
       {std::pair("xfs", 50 * kGiB), {"xfs", kGiB}, {"xfs", kMiB}, {"tmpfs", 50 * kGiB}}) {
    v1::InspectReply::Disk& disk = *server.add_disks();
    disk.set_file_system(kind);
    disk.set_size_bytes(100 * kGiB);
    disk.set_free_bytes(free);
  }
  EXPECT_THAT(Complaints(JudgeServer(server, "store")),
              ElementsAre(ContainsRegex("^warning disk.*1 GiB free"),
                          ContainsRegex("^problem disk"), ContainsRegex("^warning disk.*reboot")));
  server.clear_disks();
  server.add_endpoints()->set_transport("rdma");
  EXPECT_THAT(Complaints(JudgeServer(server, "store")),
              ElementsAre(ContainsRegex("^problem memlock.*needs 256 MiB")));
}

}  // namespace
}  // namespace ckptd::doctor
