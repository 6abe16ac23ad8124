#include "client/preload/process.h"

#include <pthread.h>

#include <atomic>

namespace ckptd::preload {
namespace {

constinit std::atomic<Process*> this_process = nullptr;

[[gnu::constructor]] void ForgetAtFork() {
  pthread_atfork(nullptr, nullptr, [] {
    if (Process* parent = this_process.exchange(nullptr)) parent->listener.CloseInChild();
  });
}

}  // namespace

Process& ThisProcess() {
  Process* known = this_process;
  if (known != nullptr) return *known;
  auto* made = new Process();
  if (this_process.compare_exchange_strong(known, made)) return *made;
  delete made;
  return *known;
}

const char* Process::Obstacle() {
  const std::lock_guard lock(mutex);
  const char* obstacle = blocks.Obstacle();
  return obstacle != nullptr ? obstacle : sharing.Obstacle();
}

const char* Process::WhyLeftToDriver() {
  const std::lock_guard lock(mutex);
  return allocations.why_left_to_driver();
}

Program::Stopped Process::Stop(std::chrono::milliseconds limit) {
  const Stopped stopped = gate.Close(limit);
  if (stopped != Stopped::kYes) return stopped;
  const std::lock_guard lock(mutex);
  const std::vector<CUcontext> all = AllContexts(made_contexts);
  stopped_contexts_.assign(all.begin(), all.end());
  return stopped;
}

void Process::Go() {
  gate.Open();
  const Gate::Pass pass(gate, CallKind::kMayTouchMemory);
  UnmapFreed();
}

template <typename Work>
auto Process::WithBlocks(const Work& work) {
  const std::lock_guard lock(mutex);
  const PushedContext any(stopped_contexts_.empty() ? nullptr
                                                    : static_cast<CUcontext>(stopped_contexts_[0]));
  return work();
}

int Process::Expose(std::span<const Contents>& contents) {
  return WithBlocks([&] { return blocks.Expose(contents); });
}

void Process::EndExposure() {
  WithBlocks([&] { blocks.EndExposure(); });
}

int Process::Release() {
  return WithBlocks([&] { return blocks.Release(); });
}

int Process::Recreate() {
  return WithBlocks([&] { return blocks.Recreate(); });
}

CUresult Process::UnmapFreed() {
  const std::shared_lock contexts_lock(contexts_mutex);
  if (gate.capturing() || Gate::WasLetThrough()) return CUDA_SUCCESS;
  std::unique_lock lock(mutex);
  const std::vector<Allocation> freed = allocations.TakeFreed();
  if (freed.empty()) return CUDA_SUCCESS;
  const std::vector<CUcontext> all = AllContexts(made_contexts);
  lock.unlock();
  CUresult result = CUDA_SUCCESS;
  for (CUcontext context : all) {
    const PushedContext pushed(context);
    const CUresult waited = cuCtxSynchronize();
    if (context == freed.back().context) result = waited;
  }
  lock.lock();
  for (const Allocation& allocation : freed) allocations.Unmap(allocation);
  return result;
}

}  // namespace ckptd::preload
