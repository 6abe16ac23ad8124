// Points in a stream, to wait for.
#ifndef CKPTD_CLIENT_MEMORY_CUDA_STREAM_EVENT_H_
#define CKPTD_CLIENT_MEMORY_CUDA_STREAM_EVENT_H_

#include <optional>
#include <utility>

#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/memory/cuda/driver.h"

namespace ckptd::client {

class StreamEvent {
 public:
  // The context must be current.
  static absl::StatusOr<StreamEvent> Record(const Gpu& gpu, CUstream stream);

  // After the work of all streams. None before CUDA 12.5.
  static absl::StatusOr<std::optional<StreamEvent>> RecordAll(const Gpu& gpu);
  // Whether the stream got there in time.
  absl::StatusOr<bool> Await(absl::Duration limit) const;
  CUevent event() const { return event_.get(); }

 private:
  StreamEvent(const Gpu& gpu, CudaOwned<CUevent> event) : gpu_(gpu), event_(std::move(event)) {}
  static absl::StatusOr<StreamEvent> Create(const Gpu& gpu);

  Gpu gpu_;
  CudaOwned<CUevent> event_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_MEMORY_CUDA_STREAM_EVENT_H_
