#include "client/memory/cuda/codec_streams.h"

#include <algorithm>
#include <cstdint>

#include "client/memory/cuda/stream_event.h"
#include "common/layout/ranges.h"
#include "common/limits.h"
#include "common/status.h"

namespace ckptd::client {

absl::Status CodecStreams::Run(CodecDirection direction, std::span<const PlacedBlock> blocks,
                               CUdeviceptr stored, CUstream stream) {
  Buffer& buffer = buffers_[turn_++ % buffers_.size()];
  const absl::MutexLock lock(&buffer.mutex);
  if (buffer.memory == nullptr) {
    absl::StatusOr<CudaOwned<std::byte*>> memory = AllocateSlot(gpu_);
    if (!memory.ok()) return launcher_.Code(direction, blocks, stored, stream);  // Slower.
    ASSIGN_OR_RETURN(buffer.stream, NewUrgentStream(gpu_));
    buffer.memory = *std::move(memory);
  }

  Range used = {kSlotBytes, 0};
  for (const PlacedBlock& block : blocks) {
    used = {std::min<uint64_t>(used.begin, block.offset),
            std::max<uint64_t>(used.end, block.offset + block.form.size)};
  }
  CUstream own = buffer.stream.get();
  const CUdeviceptr near = AsDevice(buffer.memory.get());
  const auto copy = [&](CUdeviceptr to, CUdeviceptr from) {
    return gpu_.cu.Check(
        gpu_.cu.cuMemcpyAsync(to + used.begin, from + used.begin, used.length(), own),
        "copy the state");
  };
  if (direction == CodecDirection::kDecode) RETURN_IF_ERROR(copy(near, stored));
  RETURN_IF_ERROR(launcher_.Code(direction, blocks, near, own));
  if (direction == CodecDirection::kEncode) RETURN_IF_ERROR(copy(stored, near));
  ASSIGN_OR_RETURN(const StreamEvent done, StreamEvent::Record(gpu_, own));
  return gpu_.cu.Check(gpu_.cu.cuStreamWaitEvent(stream, done.event(), 0), "order two streams");
}

}  // namespace ckptd::client
