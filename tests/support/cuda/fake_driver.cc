// Two GPUs, their contexts and their work.
//
// A kernel is a host function, which gets the first of its parameters, a pointer. It runs only when
// its context is waited for.

#include <cuda.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <deque>
#include <filesystem>
#include <fstream>
#include <map>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

#include "tests/support/cuda/fake_folder.h"

struct CUctx_st {
  CUdevice gpu;
  int references = 0;
  unsigned flags = 0;
  std::vector<std::pair<CUfunction, void*>> kernels{};
};

struct CUstream_st {
  CUcontext context;
};

namespace {

constexpr int kGpuCount = 2;

struct Work {
  std::mutex mutex;
  std::deque<CUctx_st> contexts = {{0}, {1}};  // The primary ones first.
  std::deque<CUstream_st> streams;
  std::map<CUstream, CUstreamCaptureStatus> captures;
};

Work& TheWork() {
  static auto* const work = new Work();
  return *work;
}

thread_local std::vector<CUcontext> current;

bool HasContext() { return !current.empty() && current.back()->references > 0; }

}  // namespace

// NOLINTBEGIN(readability-inconsistent-declaration-parameter-name,readability-named-parameter)
extern "C" {

CUresult cuInit(unsigned) {
  if (!ckptd::test::FakeHas("")) return CUDA_SUCCESS;
  const std::filesystem::path own = ckptd::test::InFakeFolder(std::to_string(getpid()));
  if (!create_directory(own)) return CUDA_SUCCESS;
  std::ofstream(own / "gpu0") << "its context";
  std::ofstream(own / "state") << 0;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetCount(int* count) {
  *count = kGpuCount;
  return CUDA_SUCCESS;
}

CUresult cuDeviceGet(CUdevice* device, int ordinal) {
  *device = ordinal;
  return ordinal >= 0 && ordinal < kGpuCount ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDeviceGetUuid(CUuuid* uuid, CUdevice device) {
  std::ranges::fill(uuid->bytes, static_cast<char>(0xA0 + device));
  return CUDA_SUCCESS;
}

CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute attribute, CUdevice) {
  *value = attribute == CU_DEVICE_ATTRIBUTE_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR_SUPPORTED ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuDeviceCanAccessPeer(int* can, CUdevice, CUdevice) {
  *can = ckptd::test::FakeHas("no_peers") ? 0 : 1;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) {
  const std::lock_guard lock(TheWork().mutex);
  *context = &TheWork().contexts[device];
  ++(*context)->references;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxRelease(CUdevice device) {
  const std::lock_guard lock(TheWork().mutex);
  int& references = TheWork().contexts[device].references;
  if (references == 0) return CUDA_ERROR_INVALID_CONTEXT;
  --references;
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxReset(CUdevice device) {
  const std::lock_guard lock(TheWork().mutex);
  TheWork().contexts[device] = {device};
  return CUDA_SUCCESS;
}

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned*, int* active) {
  const std::lock_guard lock(TheWork().mutex);
  *active = TheWork().contexts[device].references > 0 ? 1 : 0;
  return CUDA_SUCCESS;
}

CUresult cuCtxCreate_v2(CUcontext* context, unsigned, CUdevice device) {
  const std::lock_guard lock(TheWork().mutex);
  *context = current.emplace_back(&TheWork().contexts.emplace_back(CUctx_st{device, 1}));
  return CUDA_SUCCESS;
}

CUresult cuCtxDestroy(CUcontext context) {
  const std::lock_guard lock(TheWork().mutex);
  *context = {context->gpu};
  std::erase(current, context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPushCurrent(CUcontext context) {
  ckptd::test::AwaitFakeUnlock();
  current.push_back(context);
  return CUDA_SUCCESS;
}

CUresult cuCtxPopCurrent(CUcontext*) {
  current.pop_back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext* context) {
  *context = current.empty() ? nullptr : current.back();
  return CUDA_SUCCESS;
}

CUresult cuCtxGetDevice(CUdevice* device) {
  const std::lock_guard lock(TheWork().mutex);
  if (!HasContext()) return CUDA_ERROR_INVALID_CONTEXT;
  *device = current.back()->gpu;
  return CUDA_SUCCESS;
}

CUresult cuCtxGetFlags(unsigned* flags) {
  *flags = current.back()->flags;
  return CUDA_SUCCESS;
}

CUresult cuCtxSetFlags(unsigned flags) {
  current.back()->flags = flags;
  return CUDA_SUCCESS;
}

CUresult cuCtxSynchronize() {
  if (ckptd::test::FakeStepFails(getpid(), "sync")) return CUDA_ERROR_LAUNCH_FAILED;
  const std::lock_guard lock(TheWork().mutex);
  if (!HasContext()) return CUDA_ERROR_INVALID_CONTEXT;
  for (auto& [stream, status] : TheWork().captures) status = CU_STREAM_CAPTURE_STATUS_INVALIDATED;
  if (!TheWork().captures.empty()) return CUDA_ERROR_STREAM_CAPTURE_UNSUPPORTED;
  for (const auto& [kernel, data] : std::exchange(current.back()->kernels, {}))
    reinterpret_cast<void (*)(void*)>(kernel)(data);
  return CUDA_SUCCESS;
}

CUresult cuLaunchKernel(CUfunction kernel, unsigned, unsigned, unsigned, unsigned, unsigned,
                        unsigned, unsigned, CUstream, void** parameters, void** extra) {
  ckptd::test::AwaitFakeUnlock();
  const std::lock_guard lock(TheWork().mutex);
  if (!HasContext() || extra != nullptr) return CUDA_ERROR_INVALID_VALUE;
  current.back()->kernels.emplace_back(kernel, *static_cast<void**>(parameters[0]));
  return CUDA_SUCCESS;
}

CUresult cuStreamCreate(CUstream* stream, unsigned) {
  const std::lock_guard lock(TheWork().mutex);
  *stream = &TheWork().streams.emplace_back(CUstream_st{current.back()});
  return CUDA_SUCCESS;
}

CUresult cuStreamGetCtx(CUstream stream, CUcontext* context) {
  *context = stream->context;
  return CUDA_SUCCESS;
}

CUresult cuStreamBeginCapture(CUstream stream, CUstreamCaptureMode) {
  const std::lock_guard lock(TheWork().mutex);
  TheWork().captures[stream] = CU_STREAM_CAPTURE_STATUS_ACTIVE;
  return CUDA_SUCCESS;
}

CUresult cuStreamEndCapture(CUstream stream, CUgraph*) {
  const std::lock_guard lock(TheWork().mutex);
  const auto capture = TheWork().captures.extract(stream);
  if (!capture) return CUDA_ERROR_ILLEGAL_STATE;
  return capture.mapped() == CU_STREAM_CAPTURE_STATUS_ACTIVE
             ? CUDA_SUCCESS
             : CUDA_ERROR_STREAM_CAPTURE_INVALIDATED;
}

// These two only say whether they got their arguments: floats, and as many as any function has.
CUresult cuTexRefSetMipmapLevelClamp(CUtexref, float least, float most) {
  return least == 1.5F && most == -2.25F ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuNewerThanAnyHeader(int a, int b, int c, int d, int e, int f, std::array<long, 16> rest) {
  long expected = 7;
  const bool right = std::ranges::all_of(rest, [&](long word) { return word == expected++; });
  return right && std::array{a, b, c, d, e, f} == std::array{1, 2, 3, 4, 5, 6}
             ? CUDA_SUCCESS
             : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuCheckpointOperationComplete(struct CUIcheckpointOperation_st*);

CUresult cuGetProcAddress(const char* symbol, void** function, int version, cuuint64_t,
                          CUdriverProcAddressQueryResult*) {
#define CKPTD_ENTRY(name) {#name, reinterpret_cast<void*>(name)}
  const std::map<std::string, void*> functions = {
      CKPTD_ENTRY(cuGetProcAddress), CKPTD_ENTRY(cuLaunchKernel), CKPTD_ENTRY(cuMemAlloc),
      CKPTD_ENTRY(cuMemFree), CKPTD_ENTRY(cuCheckpointOperationComplete)};
#undef CKPTD_ENTRY
  const bool too_new = symbol == std::string("cuCheckpointOperationComplete") &&
                       (version < 13040 || ckptd::test::FakeHas("old"));
  *function = functions.contains(symbol) && !too_new ? functions.at(symbol) : nullptr;
  // As if a later CUDA had changed it.
  if (symbol == std::string("cuMemAlloc") && version >= 99000)
    *function = reinterpret_cast<void*>(cuCtxSynchronize);
  return CUDA_SUCCESS;
}

}  // extern "C"
// NOLINTEND(readability-inconsistent-declaration-parameter-name,readability-named-parameter)
