// Hooks for the program's own virtual memory calls.
#ifndef CKPTD_CLIENT_PRELOAD_BLOCK_HOOKS_H_
#define CKPTD_CLIENT_PRELOAD_BLOCK_HOOKS_H_

#include <cuda.h>

#include <cstddef>
#include <cstdint>
#include <initializer_list>

#include "client/preload/blocks.h"
#include "client/preload/call.h"

namespace ckptd::preload {

CUresult CreateBlock(Call& call, Blocks::Handle* name, size_t bytes,
                     const CUmemAllocationProp* kind, uint64_t flags);
CUresult MapBlock(Call& call, CUdeviceptr address, size_t bytes, size_t offset, Blocks::Handle name,
                  uint64_t flags);
CUresult SetBlockAccess(Call& call, CUdeviceptr address, size_t bytes,
                        const CUmemAccessDesc* access, size_t count);
CUresult UnmapBlock(Call& call, CUdeviceptr address, size_t bytes);
CUresult RetainBlock(Call& call, Blocks::Handle* name, CUdeviceptr address);
CUresult ReleaseBlock(Call& call, Blocks::Handle name);
CUresult ExportBlock(Call& call);
// For an import, or a multicast object.
CUresult AdoptBlock(Call& call, Blocks::Handle* name);
CUresult MapArrays(Call& call, const CUarrayMapInfo* maps, unsigned count);
// Proceeds with the real handles in place of those arguments.
CUresult WithHandles(Call& call, std::initializer_list<size_t> arguments);

}  // namespace ckptd::preload

#endif  // CKPTD_CLIENT_PRELOAD_BLOCK_HOOKS_H_
