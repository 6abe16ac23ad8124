#include "client/rdma/options.h"

#include <cstdlib>

#include "absl/strings/ascii.h"
#include "common/text.h"

namespace ckptd::client {

absl::StatusOr<RdmaOptions> RdmaOptions::FromEnvironment() {
  const auto value_of = [](const char* variable) {
    return absl::StripAsciiWhitespace(absl::NullSafeStringView(std::getenv(variable)));
  };
  const absl::StatusOr<DeviceChoice> devices = DeviceChoice::Parse(value_of(kDevicesVariable));
  const absl::Status valid = devices.ok() ? devices->CheckAnyExists() : devices.status();
  // A host with no device at all, such as a login node, may share a cluster's environment.
  if (absl::IsInvalidArgument(valid)) return Annotate(valid, kDevicesVariable);

  const std::string staging = absl::AsciiStrToLower(value_of(kStagingVariable));
  if (staging.empty() || staging == "auto") return RdmaOptions{*devices, Staging::kAuto};
  if (staging == "always") return RdmaOptions{*devices, Staging::kAlways};
  if (staging == "never") return RdmaOptions{*devices, Staging::kNever};
  return Error(Code::kInvalidArgument, kStagingVariable, " is ", Quote(staging),
               "; use auto, always or never");
}

std::string WhyStaged(Staging staging, const PciDevice& gpu, const PciDevice& nic,
                      const std::string& nic_name) {
  if (staging == Staging::kAlways) return absl::StrCat(kStagingVariable, " is always");
  // Processors pass one device's reads of another's memory between their sockets very slowly.
  if (staging == Staging::kNever || !OnDifferentNodes(gpu, nic)) return "";
  return absl::StrCat("the GPU and ", nic_name, " are on different NUMA nodes (", kStagingVariable,
                      "=never sends directly all the same)");
}

}  // namespace ckptd::client
