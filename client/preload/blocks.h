// Physical GPU memory from the driver's virtual memory calls, and where it is mapped.
#ifndef CKPTD_CLIENT_PRELOAD_BLOCKS_H_
#define CKPTD_CLIENT_PRELOAD_BLOCKS_H_

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <vector>

#include "client/preload/interface.h"

namespace ckptd::preload {

// The program knows a block by its first handle, which Recreate would outdate. So that is only a
// name here. Not thread-safe.
class Blocks {
 public:
  using Handle = CUmemGenericAllocationHandle;

  // These do what the driver's functions of similar names do.
  CUresult Create(Handle* name, size_t bytes, const CUmemAllocationProp* kind, uint64_t flags);
  CUresult Map(CUdeviceptr address, size_t bytes, size_t offset, Handle name, uint64_t flags);
  CUresult SetAccess(CUdeviceptr address, size_t bytes, std::span<const CUmemAccessDesc> access);
  CUresult Unmap(CUdeviceptr address, size_t bytes);
  CUresult Retain(Handle* name, CUdeviceptr address);
  CUresult Unretain(Handle name);

  // Takes over a reference to what was made in another way, and returns its name.
  Handle Adopt(Handle real, const char* obstacle);
  Handle Real(Handle name) const;
  void Share(Handle name, const char* obstacle);

  // As in Program.
  const char* Obstacle() const;
  CUresult Expose(std::span<const Contents>& contents);
  void EndExposure();
  CUresult Release();
  CUresult Recreate();

 private:
  // It has one reference in the driver for as long as it is here, unless it is released.
  struct Block {
    Handle real;
    bool movable = false;
    size_t bytes = 0;
    CUmemAllocationProp kind{};
    const char* obstacle = nullptr;
    bool released = false;
    uint64_t number = 0;
    int references = 1;  // The program's.
    int mappings = 0;
  };
  struct Mapping {
    size_t bytes;
    size_t offset;
    Handle name;
    std::vector<CUmemAccessDesc> access{};
    bool released = false;
  };

  Handle Add(Block block);
  CUresult DropIfUnused(Handle name);
  bool Exposes(const Mapping& mapping) const;
  CUresult MapForAWhile(const Block& block, CUdeviceptr& address);

  std::map<Handle, Block> blocks_;
  std::map<CUdeviceptr, Mapping> mappings_;
  uint64_t count_ = 0;
  std::vector<Contents> contents_;
  std::map<CUdeviceptr, size_t> for_a_while_;
};

}  // namespace ckptd::preload

#endif  // CKPTD_CLIENT_PRELOAD_BLOCKS_H_
