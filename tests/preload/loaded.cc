// A library whose constructor calls CUDA, while the loader holds its lock.

#include <cuda.h>

namespace {

[[gnu::constructor]] void CallOnLoad() {
#ifdef ALLOCATES
  CUdeviceptr address = 0;
  cuMemAlloc(&address, size_t{2} << 20);
  cuMemFree(address);
#else
  CUcontext context = nullptr;
  cuCtxGetCurrent(&context);
#endif
}

}  // namespace
