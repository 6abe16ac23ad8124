// RDMA devices and a fabric within the process, for what Soft-RoCE cannot be or do: InfiniBand with
// its subnet manager, iWARP, a failing NIC, or a link of 50 GB/s. Linking this replaces libibverbs,
// librdmacm and the host's list of addresses. Every device has one port, on a subnet of 256
// addresses.
#ifndef CKPTD_TESTS_SUPPORT_FABRIC_FAKE_FABRIC_H_
#define CKPTD_TESTS_SUPPORT_FABRIC_FAKE_FABRIC_H_

#include <infiniband/verbs.h>
#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "common/rdma/ports.h"

namespace ckptd::test {

struct FakeNic {
  std::string name;
  std::string address;
  std::string fabric = kRoce;
  bool active = true;
  ibv_mtu mtu = IBV_MTU_4096;
  bool remote = false;  // On another host, so it is not listed here.
};

struct FabricSettings {
  // Pairs of devices between which every packet is lost. Look-ups still work, as a router makes
  // them.
  std::set<std::pair<std::string, std::string>> silent{};
  // Between these, messages pass and slots do not, as through a switch whose MTU is too small.
  std::set<std::pair<std::string, std::string>> narrow{};
  absl::Duration retry_time;  // Until a NIC gives such a transfer up.
  int lookups_to_time_out = 0;
  uint16_t lid = 1;  // Of every port. A path with another leads nowhere.
  // The next transfers to or from the fake GPU's memory end so.
  std::vector<ibv_wc_status> failures{};
  double bytes_per_second = 0;  // Of one wire that all share. 0: no limit.
  bool moves_bytes = true;
};

struct FabricCounts {
  int path_queries = 0;  // To InfiniBand's subnet manager.
  int requests = 0;      // For a connection.
  int connections = 0;
  std::set<int> traffic_classes;          // Of the connections.
  std::map<std::string, uint64_t> bytes;  // By device.
};

inline constexpr uint32_t kFakeVendorError = 0x51;

// These are thread-safe. The first must come before any other use of RDMA.
void ResetFabric(const std::vector<FakeNic>& nics);
void SetFabric(const FabricSettings& settings);
FabricCounts CountFabric();
void AddNic(const FakeNic& nic);
// As a driver's reload or a firmware reset does.
void RemoveNic(const std::string& name);
void SetNicActive(const std::string& name, bool active);

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_SUPPORT_FABRIC_FAKE_FABRIC_H_
