// Tests steer the fake driver, and see its state, through the folder $FAKE_CUDA.
//
//   old             it is driver 580, without custom storage
//   full            the GPUs have next to no memory free
//   no_host_memory  the host cannot give as many bytes as the file says; needs LD_PRELOAD
//   pause           a checkpoint or restore maps the memory, makes `paused`, and waits
//   no_peers        the GPUs cannot reach each other's memory
//   pause_STEP      that step makes `paused`, and waits. The steps are lock, checkpoint, restore
//   and
//                   unlock in the caller, and create, unmap and sync in a process that uses memory
//   PID/fail_STEP   that step fails for the process
//   PID/state       a CUprocessState. Without it, the process does not use CUDA
//   PID/busy        its work on the GPU never ends
//   PID/gpuN        its memory on that GPU, which is gone while it is checkpointed
//   PID/calls       the calls that changed its state
#ifndef CKPTD_TESTS_SUPPORT_CUDA_FAKE_FOLDER_H_
#define CKPTD_TESTS_SUPPORT_CUDA_FAKE_FOLDER_H_

#include <unistd.h>

#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <string>

namespace ckptd::test {

inline std::filesystem::path InFakeFolder(const std::string& name) {
  const char* folder = std::getenv("FAKE_CUDA");
  return folder == nullptr ? std::filesystem::path() : std::filesystem::path(folder) / name;
}

inline bool FakeHas(const std::string& name) { return std::filesystem::exists(InFakeFolder(name)); }

// Returns whether the step is to fail.
inline bool FakeStepFails(int pid, const std::string& step) {
  for (int tries = 0; tries < 6000 && FakeHas("pause_" + step); ++tries) {
    std::ofstream(InFakeFolder("paused")).flush();
    usleep(10000);
  }
  return FakeHas(std::to_string(pid) + "/fail_" + step);
}

// A process's calls wait while it is locked or checkpointed.
inline void AwaitFakeUnlock() {
  const std::filesystem::path path = InFakeFolder(std::to_string(getpid()) + "/state");
  for (int state = 0; std::ifstream(path) >> state && state != 0;) usleep(1000);
}

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_SUPPORT_CUDA_FAKE_FOLDER_H_
