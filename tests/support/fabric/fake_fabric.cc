#include "tests/support/fabric/fake_fabric.h"

#include <arpa/inet.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <algorithm>
#include <stdexcept>

#include "tests/support/fabric/objects.h"

namespace ckptd::test {

namespace fabric {

State& TheState() {
  static auto* state = new State();
  return *state;
}

bool Reaches(const Device& from, const Device& to) {
  const auto& silent = TheState().settings.silent;
  return !from.gone && !to.gone && from.nic.active && to.nic.active &&
         from.nic.fabric == to.nic.fabric && !silent.contains({from.nic.name, to.nic.name}) &&
         !silent.contains({to.nic.name, from.nic.name});
}

}  // namespace fabric

namespace {

using fabric::TheState;

fabric::Device& DeviceCalled(const std::string& name) {
  for (fabric::Device& device : TheState().devices) {
    if (!device.gone && device.nic.name == name) return device;
  }
  throw std::invalid_argument("there is no fake NIC " + name);
}

struct ListedAddress : ifaddrs {
  sockaddr_in address{.sin_family = AF_INET};
  sockaddr_in mask{.sin_family = AF_INET, .sin_addr = {htonl(0xffffff00)}};
};

}  // namespace

void ResetFabric(const std::vector<FakeNic>& nics) {
  static std::once_flag once;
  std::call_once(once, [] {
    fabric::ReplaceVerbs();
    fabric::ReplaceCm();
  });
  {
    const std::lock_guard lock(TheState().mutex);
    for (fabric::Device& device : TheState().devices) device.gone = true;
    TheState().settings = {};
    TheState().counts = {};
  }
  for (const FakeNic& nic : nics) AddNic(nic);
}

void SetFabric(const FabricSettings& settings) {
  const std::lock_guard lock(TheState().mutex);
  TheState().settings = settings;
}

FabricCounts CountFabric() {
  const std::lock_guard lock(TheState().mutex);
  return TheState().counts;
}

void AddNic(const FakeNic& nic) {
  const std::lock_guard lock(TheState().mutex);
  fabric::Device& device = TheState().devices.emplace_back();
  device.nic = nic;
  fabric::SetUpVerbs(device);
}

void RemoveNic(const std::string& name) {
  const std::lock_guard lock(TheState().mutex);
  fabric::Device& device = DeviceCalled(name);
  device.gone = true;
  device.events.Push(IBV_EVENT_DEVICE_FATAL);
  fabric::TellRemoval(device);
}

void SetNicActive(const std::string& name, bool active) {
  const std::lock_guard lock(TheState().mutex);
  fabric::Device& device = DeviceCalled(name);
  device.nic.active = active;
  device.events.Push(active ? IBV_EVENT_PORT_ACTIVE : IBV_EVENT_PORT_ERR);
}

extern "C" int getifaddrs(ifaddrs** ifap) noexcept {
  const std::lock_guard lock(TheState().mutex);
  *ifap = nullptr;
  for (fabric::Device& device : TheState().devices) {
    if (device.gone || device.nic.remote) continue;
    auto* one = new (std::nothrow) ListedAddress();
    inet_pton(AF_INET, device.nic.address.c_str(), &one->address.sin_addr);
    one->ifa_name = device.nic.name.data();
    one->ifa_flags = IFF_UP;
    one->ifa_addr = reinterpret_cast<sockaddr*>(&one->address);
    one->ifa_netmask = reinterpret_cast<sockaddr*>(&one->mask);
    *ifap = one;
    ifap = &one->ifa_next;
  }
  return 0;
}

extern "C" void freeifaddrs(ifaddrs* ifa) noexcept {
  while (ifa != nullptr) delete static_cast<ListedAddress*>(std::exchange(ifa, ifa->ifa_next));
}

}  // namespace ckptd::test
