// Another process's GPU memory, while the driver has it mapped into this one.
#ifndef CKPTD_CLIENT_PROCESS_MAPPED_MEMORY_H_
#define CKPTD_CLIENT_PROCESS_MAPPED_MEMORY_H_

#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/control/context.h"
#include "client/memory/device.h"
#include "client/process/cuda_process.h"
#include "common/net/link_messages.h"

namespace ckptd::client {

// All by the GPU's UUID.
using Gpus = std::map<std::string, std::unique_ptr<Device>>;
using Regions = std::map<std::string, std::span<std::byte>>;

// Opens a GPU, and has the server check a small transfer with it, so that what can go wrong on the
// way does so while the process is still untouched.
absl::Status AddGpu(const std::string& uuid, Context& context, v1::Request::Kind kind, Gpus& gpus);

// Waits for whatever the driver has queued on them.
absl::StatusOr<Regions> RegionsOf(const CudaProcess::Storage& storage, const Gpus& gpus);

// The driver cannot abort, so these go round the rest of its cycle instead.
//
// Ends a checkpoint with the process locked and its memory as it was, by way of this process's host
// memory. ResourceExhausted, with nothing done, if there is not enough of that.
absl::Status UndoCheckpoint(const CudaProcess& process, const CudaProcess::Storage& storage,
                            const Gpus& gpus);
// Ends a restore with the process checkpointed again. It never runs meanwhile.
absl::Status UndoRestore(const CudaProcess& process, const CudaProcess::Storage& storage);
// Checkpoints a locked process, and saves nothing.
absl::Status DropMemory(const CudaProcess& process);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PROCESS_MAPPED_MEMORY_H_
