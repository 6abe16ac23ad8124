// The program's large cuMemAlloc calls, which are served from blocks so that they can be released.
#ifndef CKPTD_CLIENT_PRELOAD_ALLOCATIONS_H_
#define CKPTD_CLIENT_PRELOAD_ALLOCATIONS_H_

#include <cuda.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <vector>

#include "client/preload/blocks.h"

namespace ckptd::preload {

using Secret = std::array<uint64_t, 2>;

struct Allocation {
  CUdeviceptr address = 0;
  size_t bytes = 0;  // That were asked for.
  size_t mapped_bytes = 0;
  CUcontext context = nullptr;  // It ends with this.
  Blocks::Handle block = 0;
  bool sync_memops = false;
  Secret secret{};  // Once it is shared by IPC.
  int opens = 0;    // If it is another process's.
};

// Not thread-safe.
class Allocations {
 public:
  // The driver packs smaller ones together.
  static constexpr size_t kLeastBytes = size_t{2} << 20;

  explicit Allocations(Blocks& blocks) : blocks_(blocks) {}

  // Nothing, if the driver is to try.
  std::optional<CUdeviceptr> Allocate(size_t bytes, CUcontext context, CUdevice gpu);
  // Maps its block, sets its address, and takes over the reference to the block, whatever happens.
  CUresult Place(Allocation& allocation);
  // Null unless the address is within one.
  Allocation* Find(CUdeviceptr address);
  Allocation* Find(const Secret& secret, CUcontext opened_in);

  // Kernels may still use a freed one, so it stays mapped until Unmap.
  void Free(CUdeviceptr address);
  std::vector<Allocation> TakeFreed();
  void Unmap(const Allocation& freed);
  void DropThoseOf(CUcontext context);

  // The driver copies between any two GPUs' own allocations, and one call gives a GPU access to all
  // of another's. Blocks allow neither, unless they are mapped on every GPU that is in use.
  void UseGpu(CUdevice gpu);
  const char* why_left_to_driver() const { return why_left_to_driver_; }

 private:
  struct Recipe {
    CUmemAllocationProp kind;
    size_t page_bytes;
  };

  std::optional<Recipe> FindRecipe(CUdevice gpu);

  Blocks& blocks_;
  std::map<CUdeviceptr, Allocation> allocations_;
  std::vector<Allocation> freed_;
  std::set<CUdevice> gpus_;
  std::map<CUdevice, std::optional<Recipe>> recipes_;
  const char* why_left_to_driver_ = nullptr;
};

}  // namespace ckptd::preload

#endif  // CKPTD_CLIENT_PRELOAD_ALLOCATIONS_H_
