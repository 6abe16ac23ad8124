// The driver's process checkpoint, with NVIDIA's own structures, and the states and errors that
// their header documents.

#include <newer_cuda.h>
#include <unistd.h>

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <fstream>
#include <functional>
#include <string>
#include <vector>

#include "client/process/checkpoint_api.h"
#include "tests/support/cuda/fake_folder.h"

namespace {

namespace api = ckptd::client::checkpoint_api;
namespace fs = std::filesystem;
using ckptd::test::FakeHas;
using ckptd::test::FakeStepFails;
using ckptd::test::InFakeFolder;

#define SAME_FIELD(Ours, ours, Theirs, theirs)                      \
  static_assert(sizeof(Ours) == sizeof(Theirs) &&                   \
                offsetof(Ours, ours) == offsetof(Theirs, theirs) && \
                sizeof(Ours::ours) == sizeof(Theirs::theirs))
// NOLINTBEGIN(bugprone-sizeof-expression): most are pointers.
SAME_FIELD(api::PerDevice, data, CUcheckpointCustomStoragePerDeviceData, devPtr);
SAME_FIELD(api::PerDevice, size, CUcheckpointCustomStoragePerDeviceData, size);
SAME_FIELD(api::PerDevice, stream, CUcheckpointCustomStoragePerDeviceData, stream);
SAME_FIELD(api::StorageInfo, handle, CUcheckpointCustomStorageInfo, handle);
SAME_FIELD(api::StorageInfo, devices, CUcheckpointCustomStorageInfo, perDeviceData);
SAME_FIELD(api::StorageInfo, count, CUcheckpointCustomStorageInfo, deviceCount);
SAME_FIELD(api::LockArgs, timeout_ms, CUcheckpointLockArgs, timeoutMs);
SAME_FIELD(api::CheckpointArgs, storage, CUcheckpointCheckpointArgs, customStorageInfo_out);
SAME_FIELD(api::RestoreArgs, storage, CUcheckpointRestoreArgs, customStorageInfo_out);
SAME_FIELD(api::UnlockArgs, reserved, CUcheckpointUnlockArgs, reserved);
// NOLINTEND(bugprone-sizeof-expression)

constexpr bool Same(auto ours, auto theirs) {
  return static_cast<int>(ours) == static_cast<int>(theirs);
}
static_assert(CUDA_VERSION >= api::kCustomStorageVersion);
static_assert(Same(api::State::kRunning, CU_PROCESS_STATE_RUNNING) &&
              Same(api::State::kLocked, CU_PROCESS_STATE_LOCKED) &&
              Same(api::State::kCheckpointed, CU_PROCESS_STATE_CHECKPOINTED) &&
              Same(api::State::kFailed, CU_PROCESS_STATE_FAILED) &&
              Same(api::State::kCheckpointing, CU_PROCESS_STATE_CHECKPOINTING) &&
              Same(api::State::kRestoring, CU_PROCESS_STATE_RESTORING));
static_assert(Same(api::kInvalidValue, CUDA_ERROR_INVALID_VALUE) &&
              Same(api::kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY) &&
              Same(api::kNotInitialized, CUDA_ERROR_NOT_INITIALIZED) &&
              Same(api::kNotReady, CUDA_ERROR_NOT_READY));

constexpr int kGpus = 2;

// While a process is checkpointed, the driver has its memory's size, or in host mode its bytes.
fs::path FileOf(int pid, const std::string& name) {
  return InFakeFolder(std::to_string(pid)) / name;
}
fs::path FileOf(int pid, const char* kind, int gpu) {
  return FileOf(pid, kind + std::to_string(gpu));
}

void Become(int pid, CUprocessState state, const char* call) {
  std::ofstream(FileOf(pid, "next_state")) << state;
  fs::rename(FileOf(pid, "next_state"), FileOf(pid, "state"));
  std::ofstream(FileOf(pid, "calls"), std::ios::app) << call << ' ';
}

CUresult Check(int pid, CUprocessState wanted, const auto& reserved) {
  CUprocessState state{};
  if (const CUresult result = cuCheckpointProcessGetState(pid, &state)) return result;
  if (!std::ranges::all_of(reserved, std::logical_not())) return CUDA_ERROR_INVALID_VALUE;
  return state == wanted ? CUDA_SUCCESS : CUDA_ERROR_ILLEGAL_STATE;
}

void RenameAll(int pid, const char* from, const char* to) {
  std::error_code absent;
  for (int gpu = 0; gpu < kGpus; ++gpu)
    fs::rename(FileOf(pid, from, gpu), FileOf(pid, to, gpu), absent);
}

template <typename Work>
void OnGpu(int gpu, const Work& work) {
  CUcontext context = nullptr;
  cuDevicePrimaryCtxRetain(&context, gpu);
  cuCtxPushCurrent(context);
  work();
  cuCtxPopCurrent(&context);
  cuDevicePrimaryCtxRelease(gpu);
}

}  // namespace

struct CUIcheckpointOperation_st {
  int pid;
  bool restoring;
  std::vector<int> gpus;
  std::vector<CUcheckpointCustomStoragePerDeviceData> regions;
  CUcheckpointCustomStorageInfo info;
};

namespace {

CUresult MapAll(int pid, bool restoring, CUcheckpointCustomStorageInfo** out) {
  if (FakeHas("old")) return CUDA_ERROR_INVALID_VALUE;
  const char* kind = restoring ? "size" : "gpu";
  CUIcheckpointOperation_st operation{pid, restoring};
  for (int gpu = 0; gpu < kGpus; ++gpu) {
    unsigned flags = 0;
    int active = 0;
    if (!fs::exists(FileOf(pid, kind, gpu))) continue;
    if (const CUresult result = cuDevicePrimaryCtxGetState(gpu, &flags, &active)) return result;
    if (active == 0) return CUDA_ERROR_INVALID_CONTEXT;
    // The order is not documented.
    operation.gpus.insert(restoring ? operation.gpus.begin() : operation.gpus.end(), gpu);
  }
  if (operation.gpus.empty()) return CUDA_ERROR_INVALID_VALUE;
  for (const int gpu : operation.gpus) {
    std::string bytes(fs::file_size(FileOf(pid, kind, gpu)), '?');
    std::ifstream(FileOf(pid, "gpu", gpu)).read(bytes.data(), std::ssize(bytes));
    auto& region = operation.regions.emplace_back(0, bytes.size());
    OnGpu(gpu, [&] {
      cuMemAlloc(&region.devPtr, region.size);
      cuMemcpy(region.devPtr, reinterpret_cast<CUdeviceptr>(bytes.data()), region.size);
      cuStreamCreate(&region.stream, 0);
    });
  }
  auto* kept = new CUIcheckpointOperation_st(std::move(operation));
  kept->info = {kept, kept->regions.data(), static_cast<unsigned>(kept->regions.size())};
  *out = &kept->info;
  Become(pid, restoring ? CU_PROCESS_STATE_RESTORING : CU_PROCESS_STATE_CHECKPOINTING,
         restoring ? "restore" : "checkpoint");
  for (int tries = 0; tries < 6000 && FakeHas("pause"); ++tries) {
    std::ofstream(InFakeFolder("paused")).flush();
    usleep(10000);
  }
  return CUDA_SUCCESS;
}

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,readability-named-parameter)
extern "C" {

CUresult cuCheckpointProcessGetState(int pid, CUprocessState* state) {
  int number = 0;
  if (!(std::ifstream(FileOf(pid, "state")) >> number)) return CUDA_ERROR_NOT_INITIALIZED;
  *state = static_cast<CUprocessState>(number);
  return CUDA_SUCCESS;
}

CUresult cuCheckpointProcessLock(int pid, CUcheckpointLockArgs* args) {
  if (FakeStepFails(pid, "lock")) return CUDA_ERROR_NOT_SUPPORTED;
  if (const CUresult result = Check(pid, CU_PROCESS_STATE_RUNNING, args->reserved1)) return result;
  if (args->timeoutMs == 0) return CUDA_ERROR_INVALID_VALUE;  // It would wait for ever.
  if (fs::exists(FileOf(pid, "busy"))) return CUDA_ERROR_NOT_READY;
  Become(pid, CU_PROCESS_STATE_LOCKED, "lock");
  return CUDA_SUCCESS;
}

CUresult cuCheckpointProcessCheckpoint(int pid, CUcheckpointCheckpointArgs* args) {
  if (FakeStepFails(pid, "checkpoint")) return CUDA_ERROR_NOT_SUPPORTED;
  if (const CUresult result = Check(pid, CU_PROCESS_STATE_LOCKED, args->reserved)) return result;
  if (args->customStorageInfo_out != nullptr)
    return MapAll(pid, false, args->customStorageInfo_out);
  if (FakeHas("no_host_memory")) return CUDA_ERROR_OUT_OF_MEMORY;
  RenameAll(pid, "gpu", "host");
  Become(pid, CU_PROCESS_STATE_CHECKPOINTED, "checkpoint");
  return CUDA_SUCCESS;
}

CUresult cuCheckpointProcessRestore(int pid, CUcheckpointRestoreArgs* args) {
  if (FakeStepFails(pid, "restore")) return CUDA_ERROR_NOT_SUPPORTED;
  if (const CUresult result = Check(pid, CU_PROCESS_STATE_CHECKPOINTED, args->reserved))
    return result;
  if (FakeHas("full")) return CUDA_ERROR_OUT_OF_MEMORY;
  if (args->customStorageInfo_out != nullptr) return MapAll(pid, true, args->customStorageInfo_out);
  if (!fs::exists(FileOf(pid, "host", 0))) return CUDA_ERROR_INVALID_VALUE;
  RenameAll(pid, "host", "gpu");
  Become(pid, CU_PROCESS_STATE_LOCKED, "restore");
  return CUDA_SUCCESS;
}

CUresult cuCheckpointOperationComplete(CUcheckpointOperationHandle operation) {
  const int pid = operation->pid;
  const bool restoring = operation->restoring;
  for (size_t at = 0; at < operation->gpus.size(); ++at) {
    const int gpu = operation->gpus[at];
    const CUcheckpointCustomStoragePerDeviceData& region = operation->regions[at];
    std::string bytes(region.size, '?');
    OnGpu(gpu, [&] {
      if (restoring)
        cuMemcpy(reinterpret_cast<CUdeviceptr>(bytes.data()), region.devPtr, region.size);
      cuMemFree(region.devPtr);
    });
    fs::remove(FileOf(pid, restoring ? "size" : "gpu", gpu));
    std::ofstream(FileOf(pid, restoring ? "gpu" : "size", gpu)) << bytes;
  }
  delete operation;
  Become(pid, restoring ? CU_PROCESS_STATE_LOCKED : CU_PROCESS_STATE_CHECKPOINTED, "complete");
  return CUDA_SUCCESS;
}

CUresult cuCheckpointProcessUnlock(int pid, CUcheckpointUnlockArgs* args) {
  if (FakeStepFails(pid, "unlock")) return CUDA_ERROR_NOT_SUPPORTED;
  if (const CUresult result = Check(pid, CU_PROCESS_STATE_LOCKED, args->reserved)) return result;
  Become(pid, CU_PROCESS_STATE_RUNNING, "unlock");
  return CUDA_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name,readability-named-parameter)
