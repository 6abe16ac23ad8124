// Hooks for cuMemAlloc, and for the calls that could tell that it was served from a block.
#ifndef CKPTD_CLIENT_PRELOAD_MEMORY_HOOKS_H_
#define CKPTD_CLIENT_PRELOAD_MEMORY_HOOKS_H_

#include <cuda.h>

#include <cstddef>
#include <optional>

#include "client/preload/call.h"

namespace ckptd::preload {

// Whose an allocation is that this thread makes now.
struct Owner {
  CUcontext context;
  CUdevice gpu;
};

std::optional<Owner> CurrentOwner();

CUresult AllocateMemory(Call& call, CUdeviceptr* address, size_t bytes);
CUresult FreeMemory(Call& call, CUdeviceptr address);
CUresult GetAddressRange(Call& call, CUdeviceptr* start, size_t* bytes, CUdeviceptr address);
CUresult GetAttribute(Call& call, void* value, CUpointer_attribute attribute, CUdeviceptr address);
CUresult GetAttributes(Call& call, unsigned count, const CUpointer_attribute* attributes,
                       void** values, CUdeviceptr address);
CUresult SetAttribute(Call& call, const unsigned char* value, CUpointer_attribute attribute,
                      CUdeviceptr address);

}  // namespace ckptd::preload

#endif  // CKPTD_CLIENT_PRELOAD_MEMORY_HOOKS_H_
