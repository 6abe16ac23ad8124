// Every function that the library binds. Those that the fake does not have refuse.

#include "client/memory/cuda/driver.h"

#define CKPTD_QUOTED(name) #name
#define CKPTD_STUB(name)                                                      \
  extern "C" __attribute__((weak)) int Stub_##name() asm(CKPTD_QUOTED(name)); \
  int Stub_##name() { return CUDA_ERROR_NOT_SUPPORTED; }

CKPTD_CUDA_FUNCTIONS(CKPTD_STUB)

// Tests link these, and the library of `ckpt run` has to answer them by itself.
CKPTD_STUB(cuIpcCloseMemHandle)
CKPTD_STUB(cuIpcOpenMemHandle)
CKPTD_STUB(cuMemRetainAllocationHandle)
CKPTD_STUB(cuPointerSetAttribute)
