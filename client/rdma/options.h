// What a user can choose about rdma at the client.
#ifndef CKPTD_CLIENT_RDMA_OPTIONS_H_
#define CKPTD_CLIENT_RDMA_OPTIONS_H_

#include <string>

#include "common/rdma/ports.h"
#include "common/status.h"
#include "common/topology.h"

namespace ckptd::client {

inline constexpr char kDevicesVariable[] = "CKPT_RDMA_DEVICES";
inline constexpr char kStagingVariable[] = "CKPT_RDMA_STAGING";

// Whether GPU memory goes through host buffers although a NIC could reach it.
enum class Staging { kAuto, kAlways, kNever };

struct RdmaOptions {
  // InvalidArgument names the variable that is at fault.
  static absl::StatusOr<RdmaOptions> FromEnvironment();

  DeviceChoice devices;
  Staging staging = Staging::kAuto;
};

// Empty if the NIC is to reach the GPU's memory itself.
std::string WhyStaged(Staging staging, const PciDevice& gpu, const PciDevice& nic,
                      const std::string& nic_name);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RDMA_OPTIONS_H_
