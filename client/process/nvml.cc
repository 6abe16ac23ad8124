#include "client/process/nvml.h"

#include <dlfcn.h>

#include <array>
#include <span>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"

namespace ckptd::client {
namespace {

// nvmlProcessInfo_v2_t.
struct ProcessInfo {
  unsigned pid;
  uint64_t bytes;  // All ones if it is not known.
  unsigned gpu_instance;
  unsigned compute_instance;
};

constexpr unsigned kMaxProcesses = 1024;

template <typename... Arguments>
bool Call(void* library, const char* name, Arguments... arguments) {
  const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name));
  return function != nullptr && function(arguments...) == 0;
}

}  // namespace

std::map<std::string, uint64_t> GpuBytesOf(pid_t pid) {
  static void* const nvml = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
  std::map<std::string, uint64_t> found;
  if (nvml == nullptr || !Call(nvml, "nvmlInit_v2")) return found;
  const absl::Cleanup shut_down = [] { Call(nvml, "nvmlShutdown"); };
  unsigned gpus = 0;
  Call(nvml, "nvmlDeviceGetCount_v2", &gpus);
  std::vector<ProcessInfo> processes(kMaxProcesses);
  for (unsigned index = 0; index < gpus; ++index) {
    void* gpu = nullptr;
    std::array<char, 96> uuid{};
    unsigned count = kMaxProcesses;
    if (!Call(nvml, "nvmlDeviceGetHandleByIndex_v2", index, &gpu) ||
        !Call(nvml, "nvmlDeviceGetUUID", gpu, uuid.data(), unsigned{uuid.size()}) ||
        !Call(nvml, "nvmlDeviceGetComputeRunningProcesses_v3", gpu, &count, processes.data())) {
      continue;
    }
    for (const ProcessInfo& process : std::span(processes).first(count)) {
      if (std::cmp_equal(process.pid, pid) && process.bytes != UINT64_MAX) {
        found[uuid.data()] = process.bytes;
      }
    }
  }
  return found;
}

}  // namespace ckptd::client
