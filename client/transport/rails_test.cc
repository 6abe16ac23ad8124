// Choosing NICs, on sysfs trees that are laid out as those of common GPU servers are.

#include "client/transport/rails.h"

#include <filesystem>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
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
                     topology_.Nic(name, 1)});
  }

  void Offer(const std::string& address, int gigabits) {
    endpoints_.emplace_back().set_host(address);
    endpoints_.back().set_gigabits(gigabits);
  }

  // The striped rails, then "|", then the spares.
  std::vector<std::string> Plan(const PciDevice& gpu, uint64_t turn = 0) const {
    const RailPlan plan = PlanRails(nics_, endpoints_, gpu, turn);
    std::vector<std::string> rails;
    rails.reserve(plan.rails.size() + 1);
    for (const Rail& rail : plan.rails) {
      rails.push_back(absl::StrCat(rail.source ? rail.source->Numeric().host : "any", ">",
                                   rail.endpoint.host()));
    }
    rails.insert(rails.begin() + static_cast<ptrdiff_t>(plan.striped), "|");
    return rails;
  }

  const test::TempDir sysfs_;
  const Topology topology_{sysfs_.path()};
  std::vector<LocalNic> nics_;
  std::vector<v1::Endpoint> endpoints_;
};

TEST_F(Rails, TheNearestNicIsTakenAndTheOthersAreSparesInOrder) {
  AddNic(kOtherSocket, "10.0.0.4", 400);
  AddNic(kOtherComplex, "10.0.0.3", 400);
  AddNic(kOtherPort, "10.0.0.2", 400);
  AddNic(absl::StrCat(kSwitch, "0000:17:01.0/"), "10.0.0.1", 400);
  Offer("10.0.0.9", 400);
  EXPECT_THAT(Plan(Gpu()), ElementsAre("10.0.0.1>10.0.0.9", "|", "10.0.0.2>10.0.0.9",
                                       "10.0.0.3>10.0.0.9", "10.0.0.4>10.0.0.9"));
  EXPECT_THAT(nics_[0].device.near_cpus, ElementsAre(2, 3, 6, 7));
}

TEST_F(Rails, SlowNicsAreStripedButNeverWithAFartherOne) {
  AddNic(absl::StrCat(kSwitch, "0000:17:01.0/"), "10.0.1.1", 100);
  AddNic(absl::StrCat(kSwitch, "0000:17:02.0/"), "10.0.2.1", 100);
  AddNic(kOtherSocket, "10.0.3.1", 100);
  for (const char* address : {"10.0.3.9", "10.0.2.9", "10.0.1.9"}) Offer(address, 400);
  EXPECT_THAT(Plan(Gpu()),
              ElementsAre("10.0.1.1>10.0.1.9", "10.0.2.1>10.0.2.9", "|", "10.0.3.1>10.0.3.9"));
  EXPECT_THAT(Plan({}),
              ElementsAre("10.0.1.1>10.0.1.9", "10.0.2.1>10.0.2.9", "10.0.3.1>10.0.3.9", "|"));
}

TEST_F(Rails, OneFastNicGoesToSeveralSlowOnesOfTheServer) {
  AddNic(absl::StrCat(kSwitch, "0000:17:01.0/"), "10.0.0.1", 400);
  for (const char* address : {"10.0.0.7", "10.0.0.8", "10.0.0.9"}) Offer(address, 200);
  EXPECT_THAT(Plan(Gpu()),
              ElementsAre("10.0.0.1>10.0.0.7", "10.0.0.1>10.0.0.8", "|", "10.0.0.1>10.0.0.9"));
}

TEST_F(Rails, RanksSpreadOverEquallyGoodNicsAtBothEnds) {
  AddNic(absl::StrCat(kSwitch, "0000:17:01.0/"), "10.0.0.1", 400);
  AddNic(absl::StrCat(kSwitch, "0000:17:02.0/"), "10.0.0.2", 400);
  for (const char* address : {"10.0.0.8", "10.0.0.9"}) Offer(address, 400);
  const PciDevice gpu = Gpu();
  EXPECT_THAT(Plan(gpu, 0), ElementsAre("10.0.0.1>10.0.0.8", "|", "10.0.0.2>10.0.0.9"));
  EXPECT_THAT(Plan(gpu, 1), ElementsAre("10.0.0.2>10.0.0.9", "|", "10.0.0.1>10.0.0.8"));
}

TEST_F(Rails, AcrossRoutersOrWithNoSysfsTheKernelHasTheLastWord) {
  Offer("10.9.0.9", 0);
  EXPECT_THAT(Plan(topology_.Gpu("0000:00:00.0")), ElementsAre("any>10.9.0.9", "|"));
  AddNic(kOtherPort, "10.0.0.1", 400);
  EXPECT_THAT(Plan(Gpu()), ElementsAre("10.0.0.1>10.9.0.9", "|", "any>10.9.0.9"));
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
