// The program's CUDA contexts.
#ifndef CKPTD_CLIENT_PRELOAD_CONTEXTS_H_
#define CKPTD_CLIENT_PRELOAD_CONTEXTS_H_

#include <cuda.h>

#include <set>
#include <vector>

namespace ckptd::preload {

// Null unless it is active.
CUcontext PrimaryContext(CUdevice gpu);

// Those that the program has made. The driver knows the primary ones.
using MadeContexts = std::set<CUcontext>;

std::vector<CUcontext> AllContexts(const MadeContexts& made);

// Makes a context current for a while, unless it is null.
class PushedContext {
 public:
  explicit PushedContext(CUcontext context)
      : pushed_(context != nullptr && cuCtxPushCurrent(context) == CUDA_SUCCESS) {}
  PushedContext(const PushedContext&) = delete;
  PushedContext& operator=(const PushedContext&) = delete;
  ~PushedContext() {
    CUcontext popped = nullptr;
    if (pushed_) cuCtxPopCurrent(&popped);
  }

 private:
  const bool pushed_;
};

}  // namespace ckptd::preload

#endif  // CKPTD_CLIENT_PRELOAD_CONTEXTS_H_
