#include "client/preload/context_hooks.h"

#include <pthread.h>

#include <bit>
#include <cstdint>
#include <mutex>

#include "client/preload/process.h"

namespace ckptd::preload {
namespace {

void UseCurrentGpu() {
  CUdevice gpu = 0;
  if (cuCtxGetDevice(&gpu) != CUDA_SUCCESS) return;
  const std::lock_guard lock(ThisProcess().mutex);
  ThisProcess().allocations.UseGpu(gpu);
}

void ForgetContext(CUcontext context) {
  const std::lock_guard lock(ThisProcess().mutex);
  ThisProcess().made_contexts.erase(context);
  ThisProcess().allocations.DropThoseOf(context);
}

// The legacy default stream cannot be captured, so a null stream is the thread's own.
CUstream Named(CUstream stream) { return stream != nullptr ? stream : CU_STREAM_PER_THREAD; }

uintptr_t CaptureKey(CUstream stream) {
  return Named(stream) == CU_STREAM_PER_THREAD ? pthread_self() : std::bit_cast<uintptr_t>(stream);
}

void AfterCapture(CUstream stream) {
  ThisProcess().gate.CaptureEnded(CaptureKey(stream));
  ThisProcess().UnmapFreed();
}

}  // namespace

CUresult CreateContext(Call& call, const CUcontext* made) {
  RETURN_IF_CUDA_FAILS(call.Proceed());
  UseCurrentGpu();
  const std::lock_guard lock(ThisProcess().mutex);
  ThisProcess().made_contexts.insert(*made);
  return CUDA_SUCCESS;
}

CUresult DestroyContext(Call& call, CUcontext context) {
  const std::lock_guard lock(ThisProcess().contexts_mutex);
  RETURN_IF_CUDA_FAILS(call.Proceed());
  ForgetContext(context);
  return CUDA_SUCCESS;
}

CUresult DetachContext(Call& call, CUcontext context) {
  const std::lock_guard lock(ThisProcess().contexts_mutex);
  RETURN_IF_CUDA_FAILS(call.Proceed());
  CUcontext current = nullptr;  // It was, and stays so unless this has ended it.
  cuCtxGetCurrent(&current);
  if (current != context) ForgetContext(context);
  return CUDA_SUCCESS;
}

CUresult EnablePeerAccess(Call& call) {
  UseCurrentGpu();
  return call.Proceed();
}

CUresult RetainPrimaryContext(Call& call, const CUcontext* context) {
  RETURN_IF_CUDA_FAILS(call.Proceed());
  const PushedContext pushed(*context);
  UseCurrentGpu();
  return CUDA_SUCCESS;
}

CUresult EndPrimaryContext(Call& call, CUdevice gpu) {
  const std::lock_guard lock(ThisProcess().contexts_mutex);
  CUcontext before = PrimaryContext(gpu);
  RETURN_IF_CUDA_FAILS(call.Proceed());
  if (before != nullptr && PrimaryContext(gpu) == nullptr) ForgetContext(before);
  return CUDA_SUCCESS;
}

CUresult BeginCapture(Call& call, CUstream stream) {
  const std::lock_guard lock(ThisProcess().contexts_mutex);
  RETURN_IF_CUDA_FAILS(call.Proceed());
  ThisProcess().gate.CaptureBegan(CaptureKey(stream));
  return CUDA_SUCCESS;
}

// Some of its errors end the capture, and others do not.
CUresult EndCapture(Call& call, CUstream stream) {
  const CUresult result = call.Proceed();
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  if (result != CUDA_SUCCESS) cuStreamIsCapturing(Named(stream), &status);
  if (status == CU_STREAM_CAPTURE_STATUS_NONE) AfterCapture(stream);
  return result;
}

CUresult DestroyStream(Call& call, CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  if (ThisProcess().gate.capturing()) cuStreamIsCapturing(stream, &status);
  RETURN_IF_CUDA_FAILS(call.Proceed());
  if (status != CU_STREAM_CAPTURE_STATUS_NONE) AfterCapture(stream);
  return CUDA_SUCCESS;
}

}  // namespace ckptd::preload
