// The structures of the CUDA driver's process checkpoint, as of CUDA 13.4. They are declared here
// so that any toolkit can build the library. The tests compare them with NVIDIA's own header.
#ifndef CKPTD_CLIENT_PROCESS_CHECKPOINT_API_H_
#define CKPTD_CLIENT_PROCESS_CHECKPOINT_API_H_

#include <array>
#include <cstddef>
#include <cstdint>

namespace ckptd::client::checkpoint_api {

inline constexpr int kCustomStorageVersion = 13040;

enum class State { kRunning, kLocked, kCheckpointed, kFailed, kCheckpointing, kRestoring };

enum Result {
  kSuccess = 0,
  kInvalidValue = 1,
  kOutOfMemory = 2,
  kNotInitialized = 3,
  kNotReady = 600,
};

struct PerDevice {
  std::byte* data;
  size_t size;
  void* stream;
};

struct StorageInfo {
  void* handle;
  PerDevice* devices;
  unsigned count;
};

struct LockArgs {
  unsigned timeout_ms;
  std::array<unsigned, 15> reserved;
};

// Older drivers need `storage` to be null, in both.
struct CheckpointArgs {
  StorageInfo** storage;
  std::array<uint64_t, 7> reserved;
};

struct RestoreArgs {
  void* gpu_pairs;
  uint64_t gpu_pair_count;
  StorageInfo** storage;
  std::array<uint64_t, 5> reserved;
};

struct UnlockArgs {
  std::array<uint64_t, 8> reserved;
};

}  // namespace ckptd::client::checkpoint_api

#endif  // CKPTD_CLIENT_PROCESS_CHECKPOINT_API_H_
