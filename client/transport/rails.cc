#include "client/transport/rails.h"

#include <algorithm>
#include <limits>
#include <set>
#include <tuple>
#include <utility>

#include "client/transport/transport.h"
#include "common/rdma/verbs.h"

namespace ckptd::client {
namespace {

constexpr size_t kMaxStriped = 4;
constexpr double kUnknownGigabits = 100;
// Of a PCIe link's raw rate, a NIC with this much leaves nothing worth a second.
constexpr double kEnough = 0.75;

struct Pairing {
  std::pair<Distance, size_t> apart;  // From the GPU; then by the bridges that it has to itself.
  size_t nic;
  size_t endpoint;
  bool routed;  // They are on different subnets.

  auto operator<=>(const Pairing&) const = default;
};

// Those on a shared subnet, if there are any.
std::vector<Pairing> PairUp(const std::vector<LocalNic>& nics,
                            const std::vector<v1::Endpoint>& endpoints, const PciDevice& gpu) {
  std::vector<Pairing> pairings;
  for (size_t endpoint = 0; endpoint < endpoints.size(); ++endpoint) {
    const absl::StatusOr<std::vector<Address>> far = Resolve(AddressOf(endpoints[endpoint]));
    for (size_t nic = 0; far.ok() && nic < nics.size(); ++nic) {
      const auto& [near, mask] = nics[nic].interface;
      if (near.get()->sa_family != far->front().get()->sa_family) continue;
      const PciDevice& device = nics[nic].device;
      const size_t own = gpu.path.end() - std::ranges::mismatch(gpu.path, device.path).in1;
      pairings.push_back({{DistanceBetween(gpu, device), own},
                          nic,
                          endpoint,
                          !near.SharesSubnet(far->front(), mask)});
    }
  }
  if (!std::ranges::all_of(pairings, &Pairing::routed)) {
    std::erase_if(pairings, [](const Pairing& pairing) { return pairing.routed; });
  }
  return pairings;
}

double OrUsual(double gigabits) { return gigabits > 0 ? gigabits : kUnknownGigabits; }

// The nearest first. Among those that are as near as the first, each turn starts at another.
void Order(std::vector<Pairing>& pairings, uint64_t turn) {
  std::ranges::sort(pairings);
  if (pairings.empty()) return;
  const auto equals = std::ranges::equal_range(pairings, pairings[0].apart, {}, &Pairing::apart);
  const auto per_nic =
      static_cast<size_t>(std::ranges::count(pairings, pairings[0].nic, &Pairing::nic));
  const size_t first =
      (turn % (equals.size() / per_nic) * per_nic + turn % per_nic) % equals.size();
  std::ranges::rotate(equals, equals.begin() + static_cast<ptrdiff_t>(first));
}

}  // namespace

std::vector<LocalNic> FindLocalNics() {
  std::vector<LocalNic> nics;
  std::set<std::tuple<ibv_context*, int, int>> ports;
  const absl::StatusOr<EventChannel> channel = OpenEventChannel();
  if (!channel.ok()) return nics;
  for (InterfaceAddress interface : InterfaceAddresses()) {
    const absl::StatusOr<CmId> id = CreateCmId(channel->get());
    if (id.ok() && Cm().rdma_bind_addr(id->get(), interface.address.get()) == 0 &&
        (*id)->verbs != nullptr &&
        ports.emplace((*id)->verbs, (*id)->port_num, interface.address.get()->sa_family).second) {
      nics.push_back(
          {interface, NicOf(**id), ibv_get_device_name((*id)->verbs->device), (*id)->port_num});
    }
  }
  return nics;
}

RailPlan PlanRails(const std::vector<LocalNic>& nics, const std::vector<v1::Endpoint>& endpoints,
                   const PciDevice& gpu, uint64_t turn) {
  std::vector<Pairing> pairings = PairUp(nics, endpoints, gpu);
  Order(pairings, turn);

  RailPlan plan{};
  std::vector<double> near_load(nics.size());
  std::vector<double> far_load(endpoints.size());
  const auto take = [&](const Pairing& pairing, double gigabits) {
    plan.rails.push_back({endpoints[pairing.endpoint], nics[pairing.nic].interface.address});
    near_load[pairing.nic] += gigabits;
    far_load[pairing.endpoint] += gigabits;
  };
  double wanted = gpu.gigabits > 0 ? kEnough * gpu.gigabits : std::numeric_limits<double>::max();
  for (const Pairing& pairing : pairings) {
    if (wanted <= 0 || plan.rails.size() == kMaxStriped ||
        pairing.apart.first != pairings[0].apart.first)
      break;
    const double room =
        std::min(OrUsual(nics[pairing.nic].device.gigabits) - near_load[pairing.nic],
                 OrUsual(endpoints[pairing.endpoint].gigabits()) - far_load[pairing.endpoint]);
    if (room <= 0) continue;
    take(pairing, room);
    wanted -= room;
  }
  plan.striped = std::max<size_t>(plan.rails.size(), 1);

  // Trying a rail that is down takes seconds, so each spare brings a NIC that is not listed yet.
  for (const int fresh : {2, 1}) {
    for (const Pairing& pairing : pairings) {
      if (int{near_load[pairing.nic] == 0} + int{far_load[pairing.endpoint] == 0} >= fresh)
        take(pairing, 1);
    }
  }
  if (pairings.empty() || pairings[0].routed) {
    for (const v1::Endpoint& endpoint : endpoints) plan.rails.push_back({endpoint});
  }
  return plan;
}

}  // namespace ckptd::client
