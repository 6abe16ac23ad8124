// A CUDA program for the fake driver, which knows nothing of ckptd. On each GPU, a thread checks
// all its memory and changes some, for ever. A round adds a byte to $FAKE_CUDA/PID/roundsN.
//
//   worker    it has a child that does the same, whose id it prints, and one that only sleeps
//   stranger  that child has no LD_PRELOAD
//   export    it writes an IPC handle of its weights to $FAKE_CUDA/handle
//   import    it checks those too
//   capture   it uses one GPU, and captures a graph nearly all the time

#include <cuda.h>
#include <dlfcn.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <bit>
#include <csignal>
#include <cstdint>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <random>
#include <set>
#include <source_location>
#include <span>
#include <string>
#include <thread>
#include <vector>

namespace {

constexpr size_t kWeightWords = size_t{1} << 19;
constexpr size_t kStateWords = (size_t{1} << 18) + 1;

void Require(bool holds, std::source_location where = std::source_location::current()) {
  if (holds) return;
  std::cerr << "job.cc:" << where.line() << " fails\n";
  std::_Exit(1);
}

void Check(CUresult result, std::source_location where = std::source_location::current()) {
  Require(result == CUDA_SUCCESS, where);
}

std::filesystem::path InFake(const std::string& name) {
  const char* folder = std::getenv("FAKE_CUDA");
  return std::filesystem::path(folder != nullptr ? folder : ".") / name;
}

std::span<uint64_t> Allocate(size_t words) {
  CUdeviceptr address = 0;
  Check(cuMemAlloc(&address, words * sizeof(uint64_t)));
  return {std::bit_cast<uint64_t*>(address), words};
}

struct Model {
  std::vector<uint64_t> expected = std::vector<uint64_t>(kWeightWords);
  std::vector<std::span<uint64_t>> weights = {Allocate(kWeightWords)};
  std::span<uint64_t> state = Allocate(kStateWords);
  uint64_t round = static_cast<uint64_t>(getpid()) << 32;
};

void Fill(void* data) {
  Model& model = *static_cast<Model*>(data);
  std::ranges::copy(model.expected, model.weights[0].begin());
  model.state.front() = model.state.back() = model.round;
}

void Step(void* data) {
  Model& model = *static_cast<Model*>(data);
  for (const std::span<uint64_t> weights : model.weights)
    Require(std::memcmp(weights.data(), model.expected.data(), weights.size_bytes()) == 0);
  Require(model.state.front() == model.round && model.state.back() == model.round);
  model.state.front() = model.state.back() = ++model.round;
}

void Launch(void (*kernel)(void*), Model& model) {
  // As the CUDA runtime finds it.
  static auto* const launch = [] {
    auto* find = reinterpret_cast<decltype(&cuGetProcAddress)>(
        dlsym(dlopen("libcuda.so.1", RTLD_LAZY), "cuGetProcAddress_v2"));
    void* found = nullptr;
    Check(find("cuLaunchKernel", &found, 4000, 0, nullptr));
    return reinterpret_cast<decltype(&cuLaunchKernel)>(found);
  }();
  void* data = &model;
  std::array<void*, 1> parameters = {static_cast<void*>(&data)};
  Check(launch(reinterpret_cast<CUfunction>(kernel), 1, 1, 1, 1, 1, 1, 0, nullptr,
               parameters.data(), nullptr));
}

void Share(const std::set<std::string>& words, Model& model) {
  CUipcMemHandle handle{};
  if (words.contains("export")) {
    Check(cuIpcGetMemHandle(&handle, std::bit_cast<CUdeviceptr>(model.weights[0].data())));
    std::ofstream(InFake("handle")).write(handle.reserved, sizeof(handle));
  }
  if (words.contains("import")) {
    std::ifstream(InFake("handle")).read(handle.reserved, sizeof(handle));
    CUdeviceptr first = 0;
    CUdeviceptr again = 0;
    Check(cuIpcOpenMemHandle(&first, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    Check(cuIpcOpenMemHandle(&again, handle, CU_IPC_MEM_LAZY_ENABLE_PEER_ACCESS));
    Require(first == again);
    Check(cuIpcCloseMemHandle(again));
    model.weights.emplace_back(std::bit_cast<uint64_t*>(first), kWeightWords);
  }
}

void Work(CUdevice gpu, const std::set<std::string>& words) {
  CUcontext context = nullptr;
  CUstream stream = nullptr;
  Check(cuDevicePrimaryCtxRetain(&context, gpu));
  Check(cuCtxPushCurrent(context));
  Check(cuStreamCreate(&stream, 0));
  Model model;
  std::ranges::generate(model.expected, std::mt19937_64(gpu));
  Launch(Fill, model);
  Check(cuCtxSynchronize());
  if (gpu == 0) Share(words, model);
  while (true) {
    Launch(Step, model);
    if (words.contains("capture")) {
      Check(cuCtxSynchronize());
      Check(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_GLOBAL));
    }
    usleep(10000);
    CUgraph graph = nullptr;
    Check(words.contains("capture") ? cuStreamEndCapture(stream, &graph) : cuCtxSynchronize());
    std::ofstream(InFake(std::to_string(getpid()) + "/rounds" + std::to_string(gpu)), std::ios::app)
        << '.';
  }
}

// Returns 0 in the child, which ends with its parent.
pid_t Fork() {
  const pid_t child = fork();
  if (child == 0) prctl(PR_SET_PDEATHSIG, SIGKILL);
  return child;
}

}  // namespace

int main(int argc, char** argv) {
  const std::set<std::string> words(argv + 1, argv + argc);
  if (words.contains("worker")) {
    const pid_t child = Fork();
    if (child == 0 && words.contains("stranger")) unsetenv("LD_PRELOAD");
    if (child == 0) execl(argv[0], argv[0], nullptr);
    std::cout << child << '\n' << std::flush;
  }
  Check(cuInit(0));
  if (words.contains("worker") && Fork() == 0) pause();  // As a data loader's worker is started.
  std::jthread second;
  if (!words.contains("capture")) second = std::jthread(Work, 1, words);
  Work(0, words);
}
