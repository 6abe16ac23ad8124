#include "client/rdma/rails.h"

#include <algorithm>
#include <limits>
#include <map>
#include <tuple>
#include <utility>

namespace ckptd::client {
namespace {

constexpr size_t kMaxStriped = 4;
constexpr double kUnknownGigabits = 100;
// Of a PCIe link's raw rate, a NIC with this much leaves nothing worth a second.
constexpr double kEnough = 0.75;

double OrUsual(double gigabits) { return gigabits > 0 ? gigabits : kUnknownGigabits; }

}  // namespace

// A server of the first release names no device.
const std::string& Rail::FarNic() const {
  return endpoint.device().empty() ? endpoint.host() : endpoint.device();
}

std::string Rail::Nics() const { return absl::StrCat(nic.name(), " to ", FarNic()); }

std::string Rail::Name() const {
  return absl::StrCat("from ", nic.interface.address.Numeric().host, " to ",
                      destination.Numeric().ToString(), " (", Nics(), ")");
}

absl::Status CheckRail(const Rail& rail) {
  const auto& [nic, endpoint, destination, distance] = rail;
  RETURN_IF_ERROR(nic.CheckUsable());
  if (!endpoint.fabric().empty() && endpoint.fabric() != nic.fabric) {
    return Error(Code::kUnavailable, nic.name(), " is ", nic.fabric, ", and the server's ",
                 rail.FarNic(), " is ", endpoint.fabric());
  }
  // On InfiniBand the subnet manager finds the path's MTU. On RoCE the server takes the client's.
  if (nic.fabric == kRoce && endpoint.mtu() != 0 && endpoint.mtu() < nic.mtu) {
    return Error(Code::kUnavailable, nic.name(), " has an MTU of ", nic.mtu, ", and the server's ",
                 rail.FarNic(), " only ", endpoint.mtu());
  }
  return absl::OkStatus();
}

std::vector<Rail> RankRails(const std::vector<RdmaPort>& nics,
                            const std::vector<v1::Endpoint>& endpoints, const PciDevice& gpu,
                            uint64_t turn) {
  std::vector<Rail> rails;
  for (const RdmaPort& nic : nics) {
    for (const v1::Endpoint& endpoint : endpoints) {
      const auto far = Resolve({endpoint.host(), static_cast<uint16_t>(endpoint.port())});
      if (far.ok() && far->front().get()->sa_family == nic.interface.address.get()->sa_family)
        rails.push_back({nic, endpoint, far->front(), DistanceBetween(gpu, nic.pci)});
    }
  }
  // Among NICs that are as near, the one for which the GPU has fewer bridges to itself comes first.
  const auto rank = [&](const Rail& rail) {
    const auto own = gpu.path.end() - std::ranges::mismatch(gpu.path, rail.nic.pci.path).in1;
    return std::tuple(!CheckRail(rail).ok(), rail.routed(), rail.distance, own);
  };
  std::ranges::stable_sort(rails, {}, rank);

  // Within each rank, each turn starts at another NIC, and at another of the server's.
  for (auto begin = rails.begin(); begin != rails.end();) {
    const auto equals = std::ranges::equal_range(begin, rails.end(), rank(*begin), {}, rank);
    const auto per_nic = static_cast<size_t>(std::ranges::count(
        equals, begin->nic.name(), [](const Rail& rail) { return rail.nic.name(); }));
    const size_t nic_count = equals.size() / per_nic;
    const size_t first = turn % nic_count * per_nic + turn % per_nic;
    std::ranges::rotate(equals, begin + static_cast<ptrdiff_t>(first));
    begin = equals.end();
  }
  return rails;
}

std::vector<size_t> StripeOver(const std::vector<Rail>& ranked,
                               const std::function<bool(size_t index)>& usable,
                               const PciDevice& gpu) {
  std::vector<size_t> striped;
  std::map<std::string, double> near_load;
  std::map<std::string, double> far_load;
  double wanted = gpu.gigabits > 0 ? kEnough * gpu.gigabits : std::numeric_limits<double>::max();
  for (size_t index = 0; index < ranked.size() && wanted > 0 && striped.size() < kMaxStriped;
       ++index) {
    if (!usable(index)) continue;
    const Rail& rail = ranked[index];
    const Rail& best = striped.empty() ? rail : ranked[striped[0]];
    if (rail.routed() != best.routed() || rail.distance != best.distance) break;
    double& near = near_load[rail.nic.name()];
    double& far = far_load[rail.FarNic()];
    const double room =
        std::min(OrUsual(rail.nic.pci.gigabits) - near, OrUsual(rail.endpoint.gigabits()) - far);
    if (room <= 0) continue;
    striped.push_back(index);
    near += room;
    far += room;
    wanted -= room;
  }
  return striped;
}

}  // namespace ckptd::client
