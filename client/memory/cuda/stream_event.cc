#include "client/memory/cuda/stream_event.h"

#include <dlfcn.h>

#include "absl/status/status.h"
#include "absl/time/clock.h"
#include "client/memory/memory.h"
#include "common/clock.h"
#include "common/status.h"

namespace ckptd::client {

absl::StatusOr<StreamEvent> StreamEvent::Create(const Gpu& gpu) {
  CUevent event = nullptr;
  RETURN_IF_ERROR(
      gpu.cu.Check(gpu.cu.cuEventCreate(&event, CU_EVENT_DISABLE_TIMING), "make an event"));
  return StreamEvent(gpu, Own(gpu, event, gpu.cu.cuEventDestroy));
}

absl::StatusOr<StreamEvent> StreamEvent::Record(const Gpu& gpu, CUstream stream) {
  ASSIGN_OR_RETURN(StreamEvent mark, Create(gpu));
  RETURN_IF_ERROR(gpu.cu.Check(gpu.cu.cuEventRecord(mark.event(), stream), "use the stream"));
  return mark;
}

absl::StatusOr<std::optional<StreamEvent>> StreamEvent::RecordAll(const Gpu& gpu) {
  static const auto record = reinterpret_cast<CUresult (*)(CUcontext, CUevent)>(
      dlsym(LoadedCudaDriver(), "cuCtxRecordEvent"));
  if (record == nullptr) return std::nullopt;
  ASSIGN_OR_RETURN(StreamEvent mark, Create(gpu));
  RETURN_IF_ERROR(gpu.cu.Check(record(gpu.context, mark.event()), "wait for the GPU's work"));
  return std::optional(std::move(mark));
}

// The driver has no wait with a limit.
absl::StatusOr<bool> StreamEvent::Await(absl::Duration limit) const {
  const absl::Time deadline = SteadyNow() + limit;
  const CurrentContext current(gpu_);
  CUresult result = CUDA_SUCCESS;
  while ((result = gpu_.cu.cuEventQuery(event_.get())) == CUDA_ERROR_NOT_READY) {
    if (SteadyNow() >= deadline) return false;
    absl::SleepFor(absl::Microseconds(100));
  }
  RETURN_IF_ERROR(gpu_.cu.Check(result, "finish the stream's work"));
  return true;
}

}  // namespace ckptd::client
