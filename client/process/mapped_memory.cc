#include "client/process/mapped_memory.h"

#include <algorithm>
#include <fstream>
#include <utility>
#include <vector>

#include "absl/time/clock.h"
#include "client/run/probe.h"
#include "common/backoff.h"
#include "common/limits.h"
#include "common/log.h"
#include "common/pages.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

// Of the host's, and of the container's if this runs in one.
uint64_t AvailableMemory() {
  std::ifstream info("/proc/meminfo");
  uint64_t kib = 0;
  for (std::string word; info >> word && word != "MemAvailable:";) {
  }
  info >> kib;
  uint64_t limit = 0;
  uint64_t used = 0;
  if (std::ifstream("/sys/fs/cgroup/memory.max") >> limit &&
      std::ifstream("/sys/fs/cgroup/memory.current") >> used) {
    return std::min(kib * kKiB, limit - std::min(limit, used));
  }
  return kib * kKiB;
}

}  // namespace

absl::Status AddGpu(const std::string& uuid, Context& context, v1::Request::Kind kind, Gpus& gpus) {
  ASSIGN_OR_RETURN(const std::vector<GpuFacts> visible, DescribeGpus());
  const auto found = std::ranges::find(visible, uuid, &GpuFacts::uuid);
  if (found == visible.end()) {
    return Error(Code::kInternal, "the process's GPU, ", Quote(uuid),
                 ", is not visible to this command; check CUDA_VISIBLE_DEVICES");
  }
  ASSIGN_OR_RETURN(std::unique_ptr<Device> opened,
                   OpenDevice(static_cast<int>(found - visible.begin())));
  Device& gpu = *(gpus[uuid] = std::move(opened));
  if (context.options.transport == kGds) return absl::OkStatus();  // It has no link of its own.
  ASSIGN_OR_RETURN(const std::span<std::byte> trial, gpu.Reserve(kMiB));
  absl::Status status = gpu.Map(trial);
  if (status.ok()) {
    status = ProbeLink(context, kind, trial, {}).status();
    status.Update(gpu.Unmap(trial));
  }
  gpu.Unreserve(trial);
  return status;
}

absl::StatusOr<Regions> RegionsOf(const CudaProcess::Storage& storage, const Gpus& gpus) {
  Regions regions;
  for (const checkpoint_api::PerDevice& mapped : std::span(storage.devices, storage.count)) {
    const auto gpu = std::ranges::find_if(
        gpus, [&](const auto& one) { return one.second->Owns(mapped.stream); });
    if (gpu == gpus.end()) return absl::InternalError("the driver mapped memory on another GPU");
    RETURN_IF_ERROR(gpu->second->AwaitIdle(absl::InfiniteDuration()));
    if (mapped.size > 0) regions[gpu->first] = {mapped.data, mapped.size};
  }
  return regions;
}

absl::Status UndoCheckpoint(const CudaProcess& process, const CudaProcess::Storage& storage,
                            const Gpus& gpus) {
  ASSIGN_OR_RETURN(const Regions leaving, RegionsOf(storage, gpus));
  uint64_t total = 0;
  for (const auto& [uuid, region] : leaving) total += region.size();
  absl::Status no_room =
      Error(Code::kResourceExhausted, "the host has no room for ", FormatBytes(total));
  if (total + total / 8 > AvailableMemory()) return no_room;
  std::map<std::string, Pages> copies;
  for (const auto& [uuid, region] : leaving) {
    absl::StatusOr<Pages> copy = Pages::Allocate(region.size());
    if (!copy.ok()) return no_room;
    RETURN_IF_ERROR(gpus.at(uuid)->Copy(region, copy->bytes().data()));
    copies.emplace(uuid, *std::move(copy));
  }
  if (const absl::Status completed = process.Complete(storage); !completed.ok()) {
    return absl::InternalError(completed.message());
  }

  CudaProcess::Storage* again = nullptr;
  // Another process may take the memory just then, and these copies are the only ones.
  const auto for_want_of_memory = [](const absl::Status& failure) {
    if (!absl::IsResourceExhausted(failure)) return false;
    Log(Level::kWarning, "ckpt: ", failure.message(), "; trying again");
    return true;
  };
  RETURN_IF_ERROR(Retry(
      {absl::Seconds(1), absl::Seconds(1)}, [&] { return process.Restore(&again); },
      for_want_of_memory));
  ASSIGN_OR_RETURN(Regions returning, RegionsOf(*again, gpus));
  for (const auto& [uuid, copy] : copies) {
    if (returning[uuid].size() != copy.bytes().size()) {
      return absl::InternalError("the driver restores another amount of memory than it gave");
    }
    RETURN_IF_ERROR(gpus.at(uuid)->Copy(copy.bytes(), returning[uuid].data()));
    RETURN_IF_ERROR(gpus.at(uuid)->AwaitIdle(absl::InfiniteDuration()));
  }
  const absl::Status completed = process.Complete(*again);
  return completed.ok() ? completed : absl::InternalError(completed.message());
}

absl::Status UndoRestore(const CudaProcess& process, const CudaProcess::Storage& storage) {
  RETURN_IF_ERROR(process.Complete(storage));
  return DropMemory(process);
}

absl::Status DropMemory(const CudaProcess& process) {
  CudaProcess::Storage* unwanted = nullptr;
  RETURN_IF_ERROR(process.Checkpoint(&unwanted));
  return process.Complete(*unwanted);
}

}  // namespace ckptd::client
