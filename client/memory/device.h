// A GPU as a whole: its addresses, the memory behind them, and all the work on it.
#ifndef CKPTD_CLIENT_MEMORY_DEVICE_H_
#define CKPTD_CLIENT_MEMORY_DEVICE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace ckptd::client {

// Holds the GPU's primary context. Thread-safe.
class Device {
 public:
  virtual ~Device() = default;

  // Addresses with no memory behind them, rounded up to the GPU's pages.
  virtual absl::StatusOr<std::span<std::byte>> Reserve(uint64_t bytes) = 0;
  virtual void Unreserve(std::span<std::byte> range) = 0;
  // Of a whole reservation. ResourceExhausted if the GPU is full.
  virtual absl::Status Map(std::span<std::byte> range) = 0;
  virtual absl::Status Unmap(std::span<std::byte> range) = 0;

  // These two may return before they are done.
  virtual absl::Status Zero(std::span<std::byte> range) = 0;
  virtual absl::Status Copy(std::span<const std::byte> from, std::byte* to) = 0;
  // Waits for the work of all streams.
  virtual absl::Status AwaitIdle(absl::Duration limit) = 0;
  virtual bool Owns(void* stream) = 0;

  // Of all processes.
  virtual uint64_t UsedBytes() = 0;
  virtual uint64_t FreeBytes() = 0;
};

struct GpuFacts {
  std::string uuid;  // As nvidia-smi prints it.
  std::string model;
  std::string bus_address;
  uint64_t memory_bytes = 0;
};

// The visible ones, by ordinal. It opens none.
absl::StatusOr<std::vector<GpuFacts>> DescribeGpus();
absl::StatusOr<std::unique_ptr<Device>> OpenDevice(int ordinal);

// These two take any CUcontext. The first is Aborted if the work of its streams takes longer.
absl::Status AwaitContext(void* context, absl::Duration limit);
struct GpuUse {
  std::string uuid;
  uint64_t bytes;  // Of all processes.
};
absl::StatusOr<GpuUse> UseOfGpuOf(void* context);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_MEMORY_DEVICE_H_
