// All that the library knows of its process.
#ifndef CKPTD_CLIENT_PRELOAD_PROCESS_H_
#define CKPTD_CLIENT_PRELOAD_PROCESS_H_

#include <mutex>
#include <shared_mutex>
#include <vector>

#include "client/preload/allocations.h"
#include "client/preload/blocks.h"
#include "client/preload/contexts.h"
#include "client/preload/gate.h"
#include "client/preload/interface.h"
#include "client/preload/listener.h"
#include "client/preload/sharing.h"

namespace ckptd::preload {

class Process final : public Program {
 public:
  const char* Obstacle() override;
  const char* WhyLeftToDriver() override;
  Stopped Stop(std::chrono::milliseconds limit) override;
  void Go() override;
  std::span<void* const> Contexts() override { return stopped_contexts_; }
  int Expose(std::span<const Contents>& contents) override;
  void EndExposure() override;
  bool MayRelease() override { return gate.Seal(); }
  int Release() override;
  int Recreate() override;

  // Waits for the GPUs, as cuMemFree does, and unmaps what has been freed. Waiting would spoil a
  // graph capture, so during one it does nothing, nor while a suspend reads the memory. Without
  // either lock.
  CUresult UnmapFreed();

  Gate gate;
  Sharing sharing;
  Listener listener;
  std::mutex entries_mutex;

  // Shared while contexts are used that the caller has not named. Held alone to end a context, or
  // to begin a capture. It is taken before the other.
  std::shared_mutex contexts_mutex;
  std::mutex mutex;  // For these three.
  MadeContexts made_contexts;
  Blocks blocks;
  Allocations allocations{blocks};

 private:
  template <typename Work>
  auto WithBlocks(const Work& work);

  std::vector<void*> stopped_contexts_;
};

// It is never destroyed. A forked child gets a new one, since it cannot use its parent's CUDA.
Process& ThisProcess();

}  // namespace ckptd::preload

#endif  // CKPTD_CLIENT_PRELOAD_PROCESS_H_
