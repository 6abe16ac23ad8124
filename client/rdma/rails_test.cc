// Choosing NICs, on sysfs trees that are laid out as those of common GPU servers are.

#include "client/rdma/rails.h"

#include <algorithm>
#include <filesystem>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "client/rdma/options.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/checks.h"

namespace ckptd::client {
namespace {

using test::Must;
using testing::ElementsAre;

class Rails : public testing::Test {
 protected:
  // Two sockets. The first has two root complexes.
  static constexpr char kSwitch[] = "pci0000:15/0000:15:01.0/0000:16:00.0/";
  static constexpr char kOtherPort[] = "pci0000:15/0000:15:03.0/";
  static constexpr char kOtherComplex[] = "pci0000:26/0000:26:01.0/";
  static constexpr char kOtherSocket[] = "pci0000:97/0000:97:01.0/";

  std::filesystem::path AddDevice(const std::string& path, const std::string& link) {
    const std::filesystem::path device = sysfs_ / ("devices/" + path);
    const bool second = path.starts_with(kOtherSocket);
    test::WriteFile(device / "numa_node", second ? "1\n" : "0\n");
    test::WriteFile(device / "local_cpulist", second ? "2-3,6-7\n" : "0-1,4-5\n");
    const std::filesystem::path from = sysfs_ / link;
    std::filesystem::create_directories(from.parent_path());
    std::filesystem::create_directory_symlink(device.lexically_relative(from.parent_path()), from);
    return device;
  }

  PciDevice Gpu() {
    const auto device = AddDevice(absl::StrCat(kSwitch, "0000:17:00.0/0000:1b:00.0"),
                                  "bus/pci/devices/0000:1b:00.0");
    test::WriteFile(device / "max_link_speed", "32.0 GT/s PCIe\n");
    test::WriteFile(device / "max_link_width", "16\n");
    return topology_.Gpu("0000:1B:00.0");
  }

  void AddNic(const std::string& parent, const std::string& address, int gigabits) {
    const std::string name = absl::StrCat("mlx5_", nics_.size());
    AddDevice(absl::StrCat(parent, "0000:4", nics_.size(), ":00.0"),
              "class/infiniband/" + name + "/device");
    test::WriteFile(sysfs_ / ("class/infiniband/" + name + "/ports/1/rate"),
                    absl::StrCat(gigabits, " Gb/sec (4X NDR)\n"));
    nics_.push_back({{Must(Resolve({address, 0}))[0], Must(Resolve({"255.255.255.0", 0}))[0]},
                     topology_.Nic(name, 1),
                     name});
  }

  void Offer(const std::string& address, int gigabits) {
    endpoints_.emplace_back().set_host(address);
    endpoints_.back().set_gigabits(gigabits);
  }

  // The striped rails, then "|", then the first few spares.
  std::vector<std::string> Plan(const PciDevice& gpu, uint64_t turn = 0, size_t spares = 0) const {
    const std::vector<Rail> ranked = RankRails(nics_, endpoints_, gpu, turn);
    const auto usable = [&](size_t index) { return CheckRail(ranked[index]).ok(); };
    std::vector<size_t> order = StripeOver(ranked, usable, gpu);
    const size_t striped = order.size();
    for (size_t index = 0; index < ranked.size() && order.size() < striped + spares; ++index) {
      if (usable(index) && std::ranges::count(order, index) == 0) order.push_back(index);
    }
    std::vector<std::string> rails;
    rails.reserve(order.size() + 1);
    for (const size_t index : order) {
      rails.push_back(absl::StrCat(ranked[index].nic.interface.address.Numeric().host, ">",
                                   ranked[index].endpoint.host()));
    }
    rails.insert(rails.begin() + static_cast<ptrdiff_t>(striped), "|");
    return rails;
  }

  const test::TempDir sysfs_;
  const Topology topology_{sysfs_.path()};
  std::vector<RdmaPort> nics_;
  std::vector<v1::Endpoint> endpoints_;
};

TEST_F(Rails, TheNearestNicIsTakenAndTheOthersAreSparesInOrder) {
  AddNic(kOtherSocket, "10.0.0.4", 400);
  AddNic(kOtherComplex, "10.0.0.3", 400);
  AddNic(kOtherPort, "10.0.0.2", 400);
  AddNic(absl::StrCat(kSwitch, "0000:17:01.0/"), "10.0.0.1", 400);
  Offer("10.0.0.9", 400);
  EXPECT_THAT(Plan(Gpu(), 0, 9), ElementsAre("10.0.0.1>10.0.0.9", "|", "10.0.0.2>10.0.0.9",
                                             "10.0.0.3>10.0.0.9", "10.0.0.4>10.0.0.9"));
  EXPECT_THAT(nics_[0].pci.near_cpus, ElementsAre(2, 3, 6, 7));
}

TEST_F(Rails, SlowNicsAreStripedButNeverWithAFartherOne) {
  AddNic(absl::StrCat(kSwitch, "0000:17:01.0/"), "10.0.1.1", 100);
  AddNic(absl::StrCat(kSwitch, "0000:17:02.0/"), "10.0.2.1", 100);
  AddNic(kOtherSocket, "10.0.3.1", 100);
  for (const char* address : {"10.0.3.9", "10.0.2.9", "10.0.1.9"}) Offer(address, 400);
  EXPECT_THAT(Plan(Gpu(), 0, 1),
              ElementsAre("10.0.1.1>10.0.1.9", "10.0.2.1>10.0.2.9", "|", "10.0.3.1>10.0.3.9"));
  EXPECT_THAT(Plan({}),
              ElementsAre("10.0.1.1>10.0.1.9", "10.0.2.1>10.0.2.9", "10.0.3.1>10.0.3.9", "|"));
}

TEST_F(Rails, OneFastNicGoesToSeveralSlowOnesOfTheServer) {
  AddNic(absl::StrCat(kSwitch, "0000:17:01.0/"), "10.0.0.1", 400);
  for (const char* address : {"10.0.0.7", "10.0.0.8", "10.0.0.9"}) Offer(address, 200);
  EXPECT_THAT(Plan(Gpu(), 0, 9),
              ElementsAre("10.0.0.1>10.0.0.7", "10.0.0.1>10.0.0.8", "|", "10.0.0.1>10.0.0.9"));
}

TEST_F(Rails, RanksSpreadOverEquallyGoodNicsAtBothEnds) {
  AddNic(absl::StrCat(kSwitch, "0000:17:01.0/"), "10.0.0.1", 400);
  AddNic(absl::StrCat(kSwitch, "0000:17:02.0/"), "10.0.0.2", 400);
  for (const char* address : {"10.0.0.8", "10.0.0.9"}) Offer(address, 400);
  const PciDevice gpu = Gpu();
  EXPECT_THAT(Plan(gpu, 0), ElementsAre("10.0.0.1>10.0.0.8", "|"));
  EXPECT_THAT(Plan(gpu, 1), ElementsAre("10.0.0.2>10.0.0.9", "|"));
}

TEST_F(Rails, ARoutedPairIsASpareAndOneThatCannotWorkIsNone) {
  AddNic(absl::StrCat(kSwitch, "0000:17:01.0/"), "10.1.0.1", 400);
  AddNic(kOtherPort, "10.0.0.1", 100);
  Offer("10.0.0.9", 400);
  const PciDevice gpu = Gpu();
  EXPECT_THAT(Plan(gpu, 0, 9), ElementsAre("10.0.0.1>10.0.0.9", "|", "10.1.0.1>10.0.0.9"));
  nics_[1].active = false;
  EXPECT_THAT(Plan(gpu, 0, 9), ElementsAre("10.1.0.1>10.0.0.9", "|"));
  endpoints_[0].set_fabric(kInfiniBand);
  EXPECT_THAT(Plan(gpu, 0, 9), ElementsAre("|"));
}

TEST_F(Rails, OnlyAPathThatIsKnownToCrossSocketsIsStagedByDefault) {
  AddNic(kOtherComplex, "10.0.0.1", 400);
  AddNic(kOtherSocket, "10.0.0.2", 400);
  const PciDevice gpu = Gpu();
  EXPECT_EQ(WhyStaged(Staging::kAuto, gpu, nics_[0].pci, "near"), "");
  EXPECT_EQ(WhyStaged(Staging::kAuto, gpu, {}, "unknown"), "");
  EXPECT_THAT(WhyStaged(Staging::kAuto, gpu, nics_[1].pci, "far"),
              testing::HasSubstr("far are on different NUMA nodes"));
  EXPECT_EQ(WhyStaged(Staging::kNever, gpu, nics_[1].pci, "far"), "");
  EXPECT_NE(WhyStaged(Staging::kAlways, gpu, nics_[0].pci, "near"), "");
}

TEST_F(Rails, PortsOnOneSubnetNeedArpIgnore) {
  std::vector<InterfaceAddress> all;
  for (const char* address : {"10.0.0.1", "10.0.0.2", "10.0.1.1"}) {
    AddNic(kOtherPort, address, 400);
    nics_.back().interface.name = absl::StrCat("ib", nics_.size() - 1);
    all.push_back(nics_.back().interface);
  }
  EXPECT_THAT(InterfacesLackingArpIgnore(nics_, all, sysfs_.path()), ElementsAre("ib0", "ib1"));
  // One that was not chosen answers all the same.
  EXPECT_THAT(InterfacesLackingArpIgnore({nics_[0]}, all, sysfs_.path()), ElementsAre("ib1"));
  test::WriteFile(sysfs_ / "ib0/arp_ignore", "1\n");
  EXPECT_THAT(InterfacesLackingArpIgnore(nics_, all, sysfs_.path()), ElementsAre("ib1"));
  test::WriteFile(sysfs_ / "all/arp_ignore", "2\n");
  EXPECT_THAT(InterfacesLackingArpIgnore(nics_, all, sysfs_.path()), testing::IsEmpty());
}

TEST_F(Rails, NumaNodesWithoutCoresAreLeftOut) {
  EXPECT_THAT(topology_.Nodes(), testing::IsEmpty());
  test::WriteFile(sysfs_ / "devices/system/node/has_cpu", "0,2\n");
  test::WriteFile(sysfs_ / "devices/system/node/node0/cpulist", "0-1,4\n");
  test::WriteFile(sysfs_ / "devices/system/node/node1/cpulist", "\n");
  test::WriteFile(sysfs_ / "devices/system/node/node2/cpulist", "2-3\n");
  EXPECT_THAT(topology_.Nodes(), ElementsAre(ElementsAre(0, 1, 4), ElementsAre(2, 3)));
}

}  // namespace
}  // namespace ckptd::client
