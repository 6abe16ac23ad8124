// The checkpoint of a whole process's GPU memory, and finding the one that is a process's own.
#ifndef CKPTD_CLIENT_PROCESS_IMAGE_H_
#define CKPTD_CLIENT_PROCESS_IMAGE_H_

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "absl/status/statusor.h"
#include "client/process/cuda_process.h"
#include "client/process/mapped_memory.h"
#include "client/process/suspend_store.h"

namespace ckptd::client {

struct Image {
  std::unique_ptr<Checkpoint> checkpoint;
  std::map<std::string, uint64_t> sizes;  // By the GPU's UUID.

  const v1::Summary& summary() const { return checkpoint->info().summary(); }
};

// `identity` is the process's, and must outlive the state.
State StateOf(const Regions& regions, std::string& identity);

// The URL's step, or the run's latest. FailedPrecondition unless it is of this process.
absl::StatusOr<Image> FindImage(const SuspendStore& store, const CudaProcess& process);

// The one that the process is suspended to: its last pinned one in the run. If the URL has a step,
// it must be that.
absl::StatusOr<Image> FindCurrentImage(const SuspendStore& store, const CudaProcess& process,
                                       std::optional<int64_t> step);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PROCESS_IMAGE_H_
