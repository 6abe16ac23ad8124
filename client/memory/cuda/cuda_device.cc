#include <array>
#include <bit>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "client/memory/cuda/driver.h"
#include "client/memory/cuda/stream_event.h"
#include "client/memory/device.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/text.h"

namespace ckptd::client {
namespace {

class CudaDevice final : public Device {
 public:
  CudaDevice(const Gpu& gpu, CUdevice device) : gpu_(gpu), cu_(gpu.cu), device_(device) {
    int capable = 0;
    cu_.cuDeviceGetAttribute(&capable, CU_DEVICE_ATTRIBUTE_GPU_DIRECT_RDMA_WITH_CUDA_VMM_SUPPORTED,
                             device);
    kind_.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    kind_.location = {.type = CU_MEM_LOCATION_TYPE_DEVICE, .id = device};
    kind_.allocFlags.gpuDirectRDMACapable = capable != 0 ? 1 : 0;
  }
  ~CudaDevice() override { cu_.cuDevicePrimaryCtxRelease(device_); }

  absl::StatusOr<std::span<std::byte>> Reserve(uint64_t bytes) override {
    const CurrentContext current(gpu_);
    size_t page = 0;
    RETURN_IF_ERROR(cu_.Check(
        cu_.cuMemGetAllocationGranularity(&page, &kind_, CU_MEM_ALLOC_GRANULARITY_MINIMUM),
        "manage virtual memory"));
    const uint64_t size = RoundUp(bytes, page);
    CUdeviceptr start = 0;
    RETURN_IF_ERROR(CheckRoom(cu_.cuMemAddressReserve(&start, size, 0, 0, 0), size));
    return std::span(std::bit_cast<std::byte*>(start), size);
  }

  void Unreserve(std::span<std::byte> range) override {
    const CurrentContext current(gpu_);
    cu_.cuMemAddressFree(AsDevice(range.data()), range.size());
  }

  absl::Status Map(std::span<std::byte> range) override {
    const CurrentContext current(gpu_);
    const CUdeviceptr start = AsDevice(range.data());
    CUmemGenericAllocationHandle memory = 0;
    RETURN_IF_ERROR(CheckRoom(cu_.cuMemCreate(&memory, range.size(), &kind_, 0), range.size()));
    CUresult result = cu_.cuMemMap(start, range.size(), 0, memory, 0);
    cu_.cuMemRelease(memory);  // The mapping keeps it.
    if (result == CUDA_SUCCESS) {
      const CUmemAccessDesc access{kind_.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
      result = cu_.cuMemSetAccess(start, range.size(), &access, 1);
      if (result != CUDA_SUCCESS) cu_.cuMemUnmap(start, range.size());
    }
    return CheckRoom(result, range.size());
  }

  absl::Status Unmap(std::span<std::byte> range) override {
    const CurrentContext current(gpu_);
    return cu_.Check(cu_.cuMemUnmap(AsDevice(range.data()), range.size()), "unmap memory");
  }

  absl::Status Zero(std::span<std::byte> range) override {
    const CurrentContext current(gpu_);
    return cu_.Check(cu_.cuMemsetD8(AsDevice(range.data()), 0, range.size()), "zero memory");
  }

  absl::Status Copy(std::span<const std::byte> from, std::byte* to) override {
    const CurrentContext current(gpu_);
    return cu_.Check(cu_.cuMemcpy(AsDevice(to), AsDevice(from.data()), from.size()), "copy memory");
  }

  absl::Status AwaitIdle(absl::Duration limit) override {
    return AwaitContext(gpu_.context, limit);
  }

  bool Owns(void* stream) override {
    const CurrentContext current(gpu_);
    CUcontext context = nullptr;
    cu_.cuStreamGetCtx(static_cast<CUstream>(stream), &context);
    return context == gpu_.context;
  }

  uint64_t UsedBytes() override { return Measure().second; }
  uint64_t FreeBytes() override { return Measure().first; }

 private:
  // What is free, and what is used.
  std::pair<uint64_t, uint64_t> Measure() const {
    const CurrentContext current(gpu_);
    size_t free = 0;
    size_t total = 0;
    cu_.cuMemGetInfo(&free, &total);
    return {free, total - free};
  }

  absl::Status CheckRoom(CUresult result, uint64_t bytes) const {
    if (result != CUDA_ERROR_OUT_OF_MEMORY) return cu_.Check(result, "map " + FormatBytes(bytes));
    return Error(Code::kResourceExhausted, "the GPU is out of memory: ", FormatBytes(bytes),
                 " more is needed, and ", FormatBytes(Measure().first), " is free");
  }

  const Gpu gpu_;
  const Driver& cu_;
  const CUdevice device_;
  CUmemAllocationProp kind_{};
};

}  // namespace

absl::StatusOr<std::vector<GpuFacts>> DescribeGpus() {
  ASSIGN_OR_RETURN(const Driver* cu, Driver::Start());
  int count = 0;
  RETURN_IF_ERROR(cu->Check(cu->cuDeviceGetCount(&count), "count the GPUs"));
  std::vector<GpuFacts> gpus;
  for (int ordinal = 0; ordinal < count; ++ordinal) {
    CUdevice device = 0;
    CUuuid uuid{};
    RETURN_IF_ERROR(cu->Check(cu->cuDeviceGet(&device, ordinal), "find a GPU"));
    RETURN_IF_ERROR(cu->Check(cu->cuDeviceGetUuid(&uuid, device), "identify a GPU"));
    std::array<char, 256> model{};
    std::array<char, 32> address{};
    size_t bytes = 0;
    cu->cuDeviceGetName(model.data(), model.size() - 1, device);
    cu->cuDeviceGetPCIBusId(address.data(), address.size() - 1, device);
    cu->cuDeviceTotalMem(&bytes, device);
    std::string& text =
        gpus.emplace_back(GpuFacts{"GPU", model.data(), address.data(), bytes}).uuid;
    for (size_t at = 0; at < sizeof(uuid.bytes); ++at) {
      if (at <= 10 && at % 2 == 0 && at != 2) text += '-';
      absl::StrAppendFormat(&text, "%02x", static_cast<uint8_t>(uuid.bytes[at]));
    }
  }
  return gpus;
}

absl::StatusOr<std::unique_ptr<Device>> OpenDevice(int ordinal) {
  ASSIGN_OR_RETURN(const Driver* cu, Driver::Start());
  CUdevice device = 0;
  if (cu->cuDeviceGet(&device, ordinal) != CUDA_SUCCESS) {
    return Error(Code::kInvalidArgument, "there is no GPU ", ordinal);
  }
  Gpu gpu{*cu, nullptr};
  RETURN_IF_ERROR(cu->Check(cu->cuDevicePrimaryCtxRetain(&gpu.context, device), "open the GPU"));
  return std::make_unique<CudaDevice>(gpu, device);
}

absl::Status AwaitContext(void* context, absl::Duration limit) {
  ASSIGN_OR_RETURN(const Driver* cu, Driver::Start());
  const Gpu gpu{*cu, static_cast<CUcontext>(context)};
  const CurrentContext current(gpu);
  ASSIGN_OR_RETURN(const std::optional<StreamEvent> mark, StreamEvent::RecordAll(gpu));
  if (!mark) return cu->Check(cu->cuCtxSynchronize(), "finish the GPU's work");
  ASSIGN_OR_RETURN(const bool reached, mark->Await(limit));
  if (reached) return absl::OkStatus();
  return Error(Code::kAborted, "the work on the GPU did not finish within ",
               absl::FormatDuration(limit));
}

absl::StatusOr<GpuUse> UseOfGpuOf(void* context) {
  ASSIGN_OR_RETURN(const Driver* cu, Driver::Start());
  ASSIGN_OR_RETURN(const std::vector<GpuFacts> gpus, DescribeGpus());
  const CurrentContext current({*cu, static_cast<CUcontext>(context)});
  CUdevice device = 0;
  size_t free = 0;
  size_t total = 0;
  RETURN_IF_ERROR(cu->Check(cu->cuCtxGetDevice(&device), "find a context's GPU"));
  RETURN_IF_ERROR(cu->Check(cu->cuMemGetInfo(&free, &total), "measure the GPU's memory"));
  return GpuUse{gpus.at(device).uuid, total - free};
}

}  // namespace ckptd::client
