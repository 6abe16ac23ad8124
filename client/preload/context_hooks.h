// Hooks for the beginnings and ends of contexts and of graph captures.
#ifndef CKPTD_CLIENT_PRELOAD_CONTEXT_HOOKS_H_
#define CKPTD_CLIENT_PRELOAD_CONTEXT_HOOKS_H_

#include <cuda.h>

#include "client/preload/call.h"

namespace ckptd::preload {

CUresult CreateContext(Call& call, const CUcontext* made);
CUresult DestroyContext(Call& call, CUcontext context);
CUresult DetachContext(Call& call, CUcontext context);
CUresult EnablePeerAccess(Call& call);
CUresult RetainPrimaryContext(Call& call, const CUcontext* context);
// For a release or a reset.
CUresult EndPrimaryContext(Call& call, CUdevice gpu);

CUresult BeginCapture(Call& call, CUstream stream);
CUresult EndCapture(Call& call, CUstream stream);
CUresult DestroyStream(Call& call, CUstream stream);

}  // namespace ckptd::preload

#endif  // CKPTD_CLIENT_PRELOAD_CONTEXT_HOOKS_H_
