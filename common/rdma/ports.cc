#include "common/rdma/ports.h"

#include <net/if.h>
#include <sys/ioctl.h>
#include <sys/socket.h>

#include <algorithm>
#include <bit>
#include <fstream>
#include <set>
#include <span>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_split.h"
#include "common/fd.h"
#include "common/text.h"

namespace ckptd {
namespace {

std::vector<std::string> DeviceNames() {
  int count = 0;
  const Owned<ibv_device*, ibv_free_device_list> list(ibv_get_device_list(&count));
  std::vector<std::string> names;
  for (ibv_device* device : std::span(list.get(), count))
    names.emplace_back(ibv_get_device_name(device));
  return names;
}

// librdmacm closes a device that has gone once no id is bound to it.
struct Binding {
  std::shared_ptr<EventChannel> channel;
  CmId id;
};

const char* FabricOf(const ibv_context& device, const ibv_port_attr& port) {
  if (device.device->transport_type == IBV_TRANSPORT_IWARP) return kIwarp;
  return port.link_layer == IBV_LINK_LAYER_ETHERNET ? kRoce : kInfiniBand;
}

// On RoCE the kernel goes by the interface that has the address, such as a VLAN, and the port by
// the one under that.
uint32_t MtuOf(const ibv_port_attr& port, const std::string& interface) {
  constexpr int kRoceHeaderBytes = 96;
  const uint32_t mtu = 128U << port.active_mtu;
  ifreq request{};
  interface.copy(request.ifr_name, sizeof(request.ifr_name) - 1);
  const Fd any(socket(AF_INET, SOCK_DGRAM | SOCK_CLOEXEC, 0));
  if (port.link_layer != IBV_LINK_LAYER_ETHERNET || ioctl(any.get(), SIOCGIFMTU, &request) != 0)
    return mtu;
  return std::min(mtu, std::bit_floor<uint32_t>(std::max(request.ifr_mtu - kRoceHeaderBytes, 256)));
}

bool OnOneSubnet(const InterfaceAddress& a, const InterfaceAddress& b) {
  return a.address.SharesSubnet(b.address, a.mask);
}

}  // namespace

absl::StatusOr<DeviceChoice> DeviceChoice::Parse(absl::string_view list) {
  DeviceChoice choice;
  for (absl::string_view text : absl::StrSplit(list, ',', absl::SkipWhitespace())) {
    text = absl::StripAsciiWhitespace(text);
    const std::vector<std::string> parts = absl::StrSplit(text, absl::MaxSplits(':', 1));
    const auto plain = [](char c) {
      return absl::ascii_isalnum(c) || c == '_' || c == '-' || c == '.';
    };
    Name& name = choice.names_.emplace_back(Name{parts[0]});
    if (name.device.empty() || !std::ranges::all_of(name.device, plain) ||
        (parts.size() > 1 && (!absl::SimpleAtoi(parts[1], &name.port) || name.port < 1))) {
      return Error(Code::kInvalidArgument, Quote(text),
                   " is not a device; list whole names with commas between, such as "
                   "mlx5_2,mlx5_3, or mlx5_2:1 for one port");
    }
  }
  return choice;
}

bool DeviceChoice::Admits(const std::string& device, int port) const {
  return all() || std::ranges::any_of(names_, [&](const Name& name) {
           return name.device == device && (name.port == 0 || name.port == port);
         });
}

std::vector<std::string> DeviceChoice::Absent() const {
  std::vector<std::string> absent;
  const std::vector<std::string> present = all() ? absent : DeviceNames();
  for (const Name& name : names_) {
    if (std::ranges::count(present, name.device) == 0) absent.push_back(name.device);
  }
  return absent;
}

absl::Status DeviceChoice::CheckAnyExists() const {
  const std::vector<std::string> absent = Absent();
  if (all() || absent.size() < names_.size()) return absl::OkStatus();
  const std::vector<std::string> present = DeviceNames();
  return Error(present.empty() ? Code::kUnavailable : Code::kInvalidArgument,
               "this host has no RDMA device called ", absl::StrJoin(absent, " or "), "; it has ",
               present.empty() ? "none" : absl::StrJoin(present, ", "));
}

absl::Status RdmaPort::CheckUsable() const {
  // A READ would need remote access to the caller's memory there.
  if (fabric == kIwarp)
    return Error(Code::kUnavailable, name(), " is iWARP, which is not supported");
  return active ? absl::OkStatus() : Error(Code::kUnavailable, name(), " is down");
}

absl::StatusOr<std::vector<RdmaPort>> FindRdmaPorts(const DeviceChoice& choice) {
  ASSIGN_OR_RETURN(EventChannel opened, OpenEventChannel());
  const auto channel = std::make_shared<EventChannel>(std::move(opened));
  std::vector<RdmaPort> ports;
  for (InterfaceAddress interface : InterfaceAddresses()) {
    ASSIGN_OR_RETURN(CmId id, CreateCmId(channel->get()));
    if (Cm().rdma_bind_addr(id.get(), interface.address.get()) != 0 || id->verbs == nullptr)
      continue;
    const std::string device = ibv_get_device_name(id->verbs->device);
    ibv_port_attr facts{};
    if (!choice.Admits(device, id->port_num) ||
        ibv_query_port(id->verbs, id->port_num, &facts) != 0)
      continue;
    RdmaPort port{.interface = interface,
                  .pci = Topology().Nic(device, id->port_num),
                  .device = device,
                  .number = id->port_num,
                  .fabric = FabricOf(*id->verbs, facts),
                  .active = facts.state == IBV_PORT_ACTIVE,
                  .mtu = MtuOf(facts, interface.name),
                  .context = id->verbs};
    port.keep_open = std::make_shared<Binding>(channel, std::move(id));
    const auto same = [&](const RdmaPort& other) {
      return other.name() == port.name() && OnOneSubnet(other.interface, interface);
    };
    if (std::ranges::none_of(ports, same)) ports.push_back(std::move(port));
  }
  if (!ports.empty()) return ports;
  return Error(Code::kUnavailable,
               choice.all() ? "no RDMA device has an IP address for connections"
                            : "no chosen RDMA device has a chosen port with an IP address");
}

std::vector<std::string> InterfacesLackingArpIgnore(const std::vector<RdmaPort>& ports,
                                                    const std::vector<InterfaceAddress>& all,
                                                    const std::filesystem::path& settings) {
  const auto is_on = [&](const std::string& interface, const char* name) {
    int value = 0;
    std::ifstream(settings / interface / name) >> value;
    return value > 0;
  };
  std::set<std::string> lacking;
  for (const InterfaceAddress& one : all) {
    const std::string interface = one.name.substr(0, one.name.find(':'));  // Without an alias.
    const auto neighbour = [&](const RdmaPort& port) {
      const std::string& name = port.interface.name;
      return name.substr(0, name.find(':')) != interface && OnOneSubnet(port.interface, one);
    };
    if (one.address.get()->sa_family != AF_INET || std::ranges::none_of(ports, neighbour)) continue;
    // With arp_filter, the site has routes by source address that do the same.
    if (!is_on("all", "arp_ignore") && !is_on(interface, "arp_ignore") &&
        !is_on("all", "arp_filter") && !is_on(interface, "arp_filter")) {
      lacking.insert(interface);
    }
  }
  return {lacking.begin(), lacking.end()};
}

}  // namespace ckptd
