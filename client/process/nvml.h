// What NVML, the library behind nvidia-smi, knows of a process.
#ifndef CKPTD_CLIENT_PROCESS_NVML_H_
#define CKPTD_CLIENT_PROCESS_NVML_H_

#include <sys/types.h>

#include <cstdint>
#include <map>
#include <string>

namespace ckptd::client {

// The bytes that it has on each GPU, by UUID. Empty where that is not known: without NVML, or in a
// PID namespace of its own.
std::map<std::string, uint64_t> GpuBytesOf(pid_t pid);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PROCESS_NVML_H_
