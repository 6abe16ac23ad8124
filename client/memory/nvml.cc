#include "client/memory/nvml.h"

#include <dlfcn.h>

#include <array>
#include <span>
#include <utility>
#include <vector>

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

// Started while it lives, if it can be. Otherwise every call fails.
class Nvml {
 public:
  Nvml() { started_ = Call("nvmlInit_v2"); }
  Nvml(const Nvml&) = delete;
  Nvml& operator=(const Nvml&) = delete;
  ~Nvml() { Call("nvmlShutdown"); }

  template <typename... Arguments>
  bool Call(const char* name, Arguments... arguments) const {
    if (Library() == nullptr || !started_) return false;
    const auto function = reinterpret_cast<int (*)(Arguments...)>(dlsym(Library(), name));
    return function != nullptr && function(arguments...) == 0;
  }

 private:
  static void* Library() {
    static void* const library = dlopen("libnvidia-ml.so.1", RTLD_LAZY);
    return library;
  }

  bool started_ = true;
};

}  // namespace

std::string DriverVersion() {
  std::array<char, 96> version{};
  Nvml().Call("nvmlSystemGetDriverVersion", version.data(), unsigned{version.size()});
  return version.data();
}

std::optional<Bar1> Bar1Of(const std::string& bus_address) {
  const Nvml nvml;
  void* gpu = nullptr;
  std::array<uint64_t, 3> bytes{};  // In all, free, and used.
  if (!nvml.Call("nvmlDeviceGetHandleByPciBusId_v2", bus_address.c_str(), &gpu) ||
      !nvml.Call("nvmlDeviceGetBAR1MemoryInfo", gpu, bytes.data())) {
    return std::nullopt;
  }
  return Bar1{bytes[0], bytes[1]};
}

std::map<std::string, uint64_t> GpuBytesOf(pid_t pid) {
  const Nvml nvml;
  std::map<std::string, uint64_t> found;
  unsigned gpus = 0;
  nvml.Call("nvmlDeviceGetCount_v2", &gpus);
  std::vector<ProcessInfo> processes(kMaxProcesses);
  for (unsigned index = 0; index < gpus; ++index) {
    void* gpu = nullptr;
    std::array<char, 96> uuid{};
    unsigned count = kMaxProcesses;
    if (!nvml.Call("nvmlDeviceGetHandleByIndex_v2", index, &gpu) ||
        !nvml.Call("nvmlDeviceGetUUID", gpu, uuid.data(), unsigned{uuid.size()}) ||
        !nvml.Call("nvmlDeviceGetComputeRunningProcesses_v3", gpu, &count, processes.data())) {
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
