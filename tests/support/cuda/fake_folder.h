// Tests steer the fake driver, and see its state, through the folder $FAKE_CUDA.
//
//   old             it is driver 580, without custom storage
//   full            the GPUs have next to no memory free
//   no_host_memory  the host cannot give as many bytes as the file says; needs LD_PRELOAD
//   pause           a checkpoint or restore maps the memory, makes `paused`, and waits
//   PID/state       a CUprocessState. Without it, the process does not use CUDA
//   PID/busy        its work on the GPU never ends
//   PID/gpuN        its memory on that GPU, which is gone while it is checkpointed
//   PID/calls       the calls that changed its state
#ifndef CKPTD_TESTS_SUPPORT_CUDA_FAKE_FOLDER_H_
#define CKPTD_TESTS_SUPPORT_CUDA_FAKE_FOLDER_H_

#include <cstdlib>
#include <filesystem>
#include <string>

namespace ckptd::test {

inline std::filesystem::path InFakeFolder(const std::string& name) {
  const char* folder = std::getenv("FAKE_CUDA");
  return folder == nullptr ? std::filesystem::path() : std::filesystem::path(folder) / name;
}

inline bool FakeHas(const std::string& name) { return std::filesystem::exists(InFakeFolder(name)); }

}  // namespace ckptd::test

#endif  // CKPTD_TESTS_SUPPORT_CUDA_FAKE_FOLDER_H_
