#include "client/memory/cuda/kernel_outputs.h"

#include <algorithm>

#include "common/limits.h"

namespace ckptd::client {

absl::StatusOr<std::shared_ptr<KernelOutputs::Output>> KernelOutputs::Borrow(uint64_t bytes) {
  const auto idle = [](const std::shared_ptr<Output>& output) {
    return output.use_count() == 1 &&
           (!output->written || output->written->Await(absl::ZeroDuration()).value_or(false));
  };
  const absl::MutexLock lock(&mutex_);
  for (const std::shared_ptr<Output>& output : outputs_) {
    if (output->buffer->bytes().size() >= bytes && idle(output)) return output;
  }
  std::erase_if(outputs_, idle);
  auto buffer = PinnedBuffer::Allocate(gpu_, RoundUp(std::max<uint64_t>(bytes, 1), 2 * kMiB));
  if (!buffer.ok()) return absl::ResourceExhaustedError(buffer.status().message());
  return outputs_.emplace_back(new Output{*std::move(buffer)});
}

}  // namespace ckptd::client
