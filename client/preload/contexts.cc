#include "client/preload/contexts.h"

namespace ckptd::preload {

CUcontext PrimaryContext(CUdevice gpu) {
  unsigned flags = 0;
  int active = 0;
  CUcontext context = nullptr;
  cuDevicePrimaryCtxGetState(gpu, &flags, &active);
  if (active == 0 || cuDevicePrimaryCtxRetain(&context, gpu) != CUDA_SUCCESS) return nullptr;
  cuDevicePrimaryCtxRelease(gpu);
  return context;
}

std::vector<CUcontext> AllContexts(const MadeContexts& made) {
  std::vector<CUcontext> all(made.begin(), made.end());
  int count = 0;
  cuDeviceGetCount(&count);
  for (CUdevice gpu = 0; gpu < count; ++gpu) {
    if (CUcontext primary = PrimaryContext(gpu)) all.push_back(primary);
  }
  return all;
}

}  // namespace ckptd::preload
