// CUDA's IPC for the allocations that are served from blocks, of which the driver's knows nothing.
//
// A handle names the exporter's socket, and has a secret for which that gives out the block's
// descriptor. So the importer needs this library too.
#ifndef CKPTD_CLIENT_PRELOAD_IPC_H_
#define CKPTD_CLIENT_PRELOAD_IPC_H_

#include <cuda.h>

#include <string_view>

#include "client/preload/call.h"

namespace ckptd::preload {

// Hooks.
CUresult GetIpcHandle(Call& call, CUipcMemHandle* handle, CUdeviceptr address);
CUresult OpenIpcHandle(Call& call, CUdeviceptr* address);
CUresult CloseIpcHandle(Call& call, CUdeviceptr address);

// Returns a descriptor, or -1.
int ExportForIpc(std::string_view secret_bytes);

}  // namespace ckptd::preload

#endif  // CKPTD_CLIENT_PRELOAD_IPC_H_
