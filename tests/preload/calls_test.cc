// What a program sees of the library of `ckpt run`. This one starts itself again with it.

#include <cuda.h>
#include <dlfcn.h>
#include <unistd.h>

#include <array>
#include <bit>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <string>
#include <thread>
#include <vector>

#include "common/limits.h"
#include "tests/preload/commands.h"

namespace ckptd::test {
namespace {

namespace fs = std::filesystem;
using Handle = CUmemGenericAllocationHandle;

#define EXPECT_CUDA(call) EXPECT_EQ(call, CUDA_SUCCESS)

constexpr size_t kPage = 2 * kMiB;

[[gnu::constructor]] void StartAgainPreloaded(int /*argc*/, char** argv) {
  if (std::getenv("FAKE_CUDA") != nullptr) return;
  const std::string fake = testing::TempDir() + "/fake";
  fs::create_directory(fake);
  setenv("FAKE_CUDA", fake.c_str(), 1);
  setenv("LD_PRELOAD", kPreload, 1);
  setenv("LD_LIBRARY_PATH", "client", 1);
  execv(argv[0], argv);
}

char* At(CUdeviceptr address) { return std::bit_cast<char*>(address); }
std::string BytesAt(CUdeviceptr address, size_t count) { return {At(address), count}; }

size_t FreeOnGpu() {
  size_t free = 0;
  size_t total = 0;
  EXPECT_CUDA(cuMemGetInfo(&free, &total));
  return free;
}

uint64_t AccessOf(CUdevice gpu, CUdeviceptr address) {
  const CUmemLocation place{CU_MEM_LOCATION_TYPE_DEVICE, gpu};
  unsigned long long flags = 0;
  EXPECT_CUDA(cuMemGetAccess(&flags, &place, address));
  return flags;
}

Handle NewBlock(size_t bytes) {
  const CUmemAllocationProp kind{.type = CU_MEM_ALLOCATION_TYPE_PINNED,
                                 .requestedHandleTypes = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR,
                                 .location = {CU_MEM_LOCATION_TYPE_DEVICE, 0}};
  Handle handle = 0;
  EXPECT_CUDA(cuMemCreate(&handle, bytes, &kind, 0));
  return handle;
}

CUdeviceptr MapBlock(Handle handle, size_t bytes,
                     CUmemAccess_flags flags = CU_MEM_ACCESS_FLAGS_PROT_READWRITE) {
  CUdeviceptr address = 0;
  const CUmemAccessDesc access{{CU_MEM_LOCATION_TYPE_DEVICE, 0}, flags};
  EXPECT_CUDA(cuMemAddressReserve(&address, bytes, 0, 0, 0));
  EXPECT_CUDA(cuMemMap(address, bytes, 0, handle, 0));
  EXPECT_CUDA(cuMemSetAccess(address, bytes, &access, 1));
  return address;
}

// The tests touch the GPU's memory directly. The fake's lock orders that for ThreadSanitizer.
void PassTheDriversLock() {
  CUdevice gpu = 0;
  EXPECT_CUDA(cuCtxGetDevice(&gpu));
}

CUdeviceptr Allocate(const std::string& bytes) {
  CUdeviceptr address = 0;
  EXPECT_CUDA(cuMemAlloc(&address, bytes.size()));
  bytes.copy(At(address), bytes.size());
  PassTheDriversLock();
  return address;
}

void Increment(CUdeviceptr address) {
  void (*const kernel)(void*) = [](void* byte) { ++*static_cast<char*>(byte); };
  std::array<void*, 1> parameters = {&address};
  EXPECT_CUDA(cuLaunchKernel(reinterpret_cast<CUfunction>(kernel), 1, 1, 1, 1, 1, 1, 0, nullptr,
                             parameters.data(), nullptr));
}

template <typename Function>
Function* Found(void* address) {
  return reinterpret_cast<Function*>(address);
}

class Preloaded : public testing::Test {
 protected:
  static void SetUpTestSuite() {
    fs::create_directory(Folder());
    server = new Process({"server/ckptd", "--listen=127.0.0.1:0", "--data-dir=" + Folder()});
    ASSERT_TRUE(Eventually([] { return server->out().ends_with('\n'); })) << server->error();
  }
  static void TearDownTestSuite() { delete server; }
  static std::string Folder() { return testing::TempDir() + "/store"; }

  Preloaded() {
    EXPECT_CUDA(cuInit(0));
    EXPECT_CUDA(cuDevicePrimaryCtxRetain(&context_, 0));
    EXPECT_CUDA(cuCtxPushCurrent(context_));
    free_ = FreeOnGpu();
  }
  ~Preloaded() override {
    EXPECT_CUDA(cuCtxPopCurrent(&context_));
    EXPECT_CUDA(cuDevicePrimaryCtxReset(0));
    EXPECT_EQ(FreeOnGpu(), free_);
  }

  static std::string Url() {
    const std::string out = server->out();
    const size_t start = out.rfind(' ') + 1;
    return "ckpt://" + out.substr(start, out.size() - start - 1) + "/run";
  }

  nlohmann::json Cycle() const {
    PassTheDriversLock();
    nlohmann::json report = commands_.Ckpt("suspend", getpid(), {Url()});
    EXPECT_TRUE(commands_.IsSuspended(getpid()));
    commands_.Ckpt("resume", getpid());
    PassTheDriversLock();
    return report;
  }

  void ExpectRefused(const std::string& why, int status = 1) const {
    const std::string calls = DriverCalls();
    commands_.Ckpt("suspend", getpid(), {Url(), "--lock-timeout=300ms"}, status,
                   why + ".*still runs");
    EXPECT_EQ(DriverCalls(), calls);
  }

  std::string DriverCalls() const {
    const fs::path path = commands_.Of(getpid(), "calls");
    return exists(path) ? ReadFile(path) : "";
  }

  static inline Process* server = nullptr;
  const Commands commands_{testing::TempDir() + "/fake"};
  void* const driver_ = dlopen("libcuda.so.1", RTLD_LAZY);
  CUcontext context_ = nullptr;
  size_t free_ = 0;
};

// It must be the first.
TEST_F(Preloaded, LoadsNothingUntilASuspend) {
  Allocate(std::string(kPage, 'x'));
  commands_.Ckpt("resume", getpid(), {Url()}, 1, "is not suspended");
  EXPECT_THAT(ReadFile("/proc/self/maps"), testing::Not(testing::HasSubstr("libckpt.so")));
  Process needs({"objdump", "--private-headers", kPreload});
  ASSERT_EQ(needs.Wait(), 0);
  EXPECT_THAT(needs.out(), testing::ContainsRegex("NEEDED +libc.so"));
#ifndef __SANITIZE_THREAD__  // That build links //tools/tsan into everything.
  EXPECT_THAT(needs.out(), testing::Not(testing::ContainsRegex("NEEDED +lib([^c]|c[^.])")));
#endif
}

TEST_F(Preloaded, PassesArgumentsOnAndLeavesOtherSymbolsAlone) {
  void* with_floats = dlsym(driver_, "cuTexRefSetMipmapLevelClamp");
  EXPECT_CUDA(Found<CUresult(void*, float, float)>(with_floats)(nullptr, 1.5F, -2.25F));
  using Longest = CUresult(int, int, int, int, int, int, std::array<long, 16>);
  void* longest = dlsym(driver_, "cuNewerThanAnyHeader");
  EXPECT_CUDA(Found<Longest>(longest)(
      1, 2, 3, 4, 5, 6, {7, 8, 9, 10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 21, 22}));
  EXPECT_EQ(dlsym(driver_, "cuNewerThanAnyHeader"), longest);
  EXPECT_EQ(dlerror(), nullptr);
  // The library exports it, but this driver does not have it.
  for (void* where : {driver_, dlopen(nullptr, RTLD_LAZY)}) {
    EXPECT_EQ(dlsym(where, "cuGraphLaunch"), nullptr);
    EXPECT_NE(dlerror(), nullptr);
  }
  // The next after this program is the library. After that it would be libc's.
  Dl_info next{};
  ASSERT_NE(dladdr(dlsym(RTLD_NEXT, "dlsym"), &next), 0);
  EXPECT_THAT(next.dli_fname, testing::EndsWith("libckpt_run.so"));
}

TEST_F(Preloaded, TakesLargeAllocationsOverHoweverTheFunctionWasFound) {
  void* by_name = nullptr;
  void* find = nullptr;
  EXPECT_CUDA(cuGetProcAddress("cuGetProcAddress", &find, 12000, 0, nullptr));
  EXPECT_CUDA(Found<decltype(cuGetProcAddress)>(find)("cuMemAlloc", &by_name, 3020, 0, nullptr));
  std::vector<std::pair<CUdeviceptr, std::string>> all;
  for (void* function : {reinterpret_cast<void*>(cuMemAlloc), dlsym(driver_, "cuMemAlloc_v2"),
                         dlsym(RTLD_DEFAULT, "cuMemAlloc_v2"), by_name}) {
    auto& [address, bytes] = all.emplace_back(0, RandomBytes(kPage + 5, all.size()));
    EXPECT_CUDA(Found<decltype(cuMemAlloc)>(function)(&address, bytes.size()));
    bytes.copy(At(address), bytes.size());
  }
  const CUdeviceptr small = Allocate(std::string(kPage - 1, 's'));
  Increment(all[0].first);  // It has not run yet.
  ++all[0].second[0];
  const nlohmann::json report = Cycle();
  EXPECT_EQ(report["bytes"], all.size() * 2 * kPage);
  EXPECT_EQ(report["bytes_outside"], kPage - 1);
  EXPECT_CUDA(cuCtxSynchronize());
  for (const auto& [address, bytes] : all) {
    EXPECT_TRUE(BytesAt(address, bytes.size()) == bytes);
    EXPECT_CUDA(cuMemFree(address));
  }
  EXPECT_CUDA(cuMemFree(small));
  EXPECT_EQ(FreeOnGpu(), free_);
}

TEST_F(Preloaded, AnAllocationLooksLikeTheDriversOwn) {
  const CUdeviceptr address = Allocate(std::string(kPage + 5, 'x'));
  CUdeviceptr start = 0;
  size_t bytes = 0;
  EXPECT_CUDA(cuMemGetAddressRange(&start, &bytes, address + kPage));
  EXPECT_EQ(std::pair(start, bytes), std::pair(address, kPage + 5));
  const unsigned on = 1;
  EXPECT_CUDA(cuPointerSetAttribute(&on, CU_POINTER_ATTRIBUTE_SYNC_MEMOPS, address));
  CUcontext context = nullptr;
  unsigned flags = 0;
  unsigned capable = 0;
  std::array attributes = {CU_POINTER_ATTRIBUTE_CONTEXT,
                           CU_POINTER_ATTRIBUTE_IS_LEGACY_CUDA_IPC_CAPABLE};
  std::array<void*, 2> values = {static_cast<void*>(&context), &capable};
  EXPECT_CUDA(cuPointerGetAttributes(2, attributes.data(), values.data(), address + 7));
  EXPECT_EQ(std::pair(context, capable), std::pair(context_, on));
  EXPECT_CUDA(cuCtxGetFlags(&flags));
  EXPECT_NE(flags, 0);
  Handle handle = 0;
  EXPECT_EQ(cuMemRetainAllocationHandle(&handle, At(address)), CUDA_ERROR_INVALID_VALUE);
  EXPECT_EQ(cuMemFree(address + 1), CUDA_ERROR_INVALID_VALUE);
  for (const size_t too_many : {2 * kGiB, SIZE_MAX})
    EXPECT_EQ(cuMemAlloc(&start, too_many), CUDA_ERROR_OUT_OF_MEMORY);
}

TEST_F(Preloaded, AFreeWaitsForKernelsButSpoilsNoCapture) {
  const CUdeviceptr first = Allocate(std::string(kPage, 'a'));
  const CUdeviceptr second = Allocate(std::string(kPage, 'a'));
  Increment(first);  // It would fault if it ran later.
  EXPECT_CUDA(cuMemFree(first));
  EXPECT_CUDA(cuCtxSynchronize());
  EXPECT_EQ(FreeOnGpu(), free_ - kPage);

  CUstream stream = nullptr;
  CUgraph graph = nullptr;
  Increment(second);
  EXPECT_CUDA(cuStreamCreate(&stream, 0));
  EXPECT_CUDA(cuStreamBeginCapture(stream, CU_STREAM_CAPTURE_MODE_RELAXED));
  EXPECT_CUDA(cuMemFree(second));
  ExpectRefused("its capture of a CUDA graph did not finish within 300ms", 4);
  EXPECT_CUDA(cuStreamEndCapture(stream, &graph));
  EXPECT_CUDA(cuCtxSynchronize());
  EXPECT_EQ(FreeOnGpu(), free_);
}

TEST_F(Preloaded, ASuspendWaitsForTheCallsThatAreUnderWay) {
  WriteFile(commands_.InFake("pause_sync"), "");
  std::jthread waiting([&] {
    cuCtxPushCurrent(context_);
    EXPECT_CUDA(cuCtxSynchronize());
  });
  EXPECT_TRUE(Eventually([&] { return fs::exists(commands_.InFake("paused")); }));
  ExpectRefused("one of its CUDA calls did not finish", 4);
  fs::remove(commands_.InFake("pause_sync"));
  waiting.join();
  fs::remove(commands_.InFake("paused"));
}

TEST_F(Preloaded, ALibraryThatIsLoadedMeanwhileDoesNotKeepTheLoadersLock) {
  const CUdeviceptr address = Allocate(std::string(kPage, 'a'));
  for (const bool allocates : {false, true}) {
    const fs::path pause = commands_.InFake("pause_sync");
    WriteFile(pause, "");
    const auto command = commands_.Start("suspend", getpid(), {Url()});
    EXPECT_TRUE(Eventually([&] { return fs::exists(commands_.InFake("paused")); }));
    void* library =
        dlopen(allocates ? "tests/preload/liballocates.so" : "tests/preload/libasks.so", RTLD_NOW);
    EXPECT_NE(library, nullptr);
    fs::remove(pause);
    if (allocates) {
      Commands::Finish(*command, 4, "while it loaded a library.*still runs");
    } else {
      Commands::Finish(*command);
      commands_.Ckpt("resume", getpid());
    }
    fs::remove(commands_.InFake("paused"));
  }
  EXPECT_EQ(BytesAt(address, 2), "aa");
  EXPECT_EQ(FreeOnGpu(), free_ - kPage);  // What it freed meanwhile has been given back.
}

TEST_F(Preloaded, AllocationsEndWithTheirContextAndReachEveryGpuInUse) {
  const CUdeviceptr before = Allocate(std::string(kPage, 'a'));
  CUcontext other = nullptr;
  EXPECT_CUDA(Found<CUresult(CUcontext*, unsigned, CUdevice)>(dlsym(driver_, "cuCtxCreate_v2"))(
      &other, 0, 1));
  const CUdeviceptr after = Allocate(std::string(kPage, 'b'));
  Increment(after);
  Cycle();
  EXPECT_EQ(BytesAt(after, 2), "cb");
  EXPECT_EQ(AccessOf(1, before), CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  EXPECT_EQ(AccessOf(0, after), CU_MEM_ACCESS_FLAGS_PROT_READWRITE);
  EXPECT_CUDA(cuCtxDestroy(other));
  EXPECT_EQ(FreeOnGpu(), free_ - kPage);
}

TEST_F(Preloaded, TheProgramsOwnBlocksKeepTheirBytesHandlesAndMappings) {
  std::vector<Handle> handles;
  std::vector<CUdeviceptr> addresses;
  for (size_t at = 0; at < 4; ++at) {
    addresses.push_back(MapBlock(handles.emplace_back(NewBlock(2 * kPage)), 2 * kPage));
    RandomBytes(2 * kPage, at).copy(At(addresses.back()), 2 * kPage);
  }
  // Mapped twice; known only by its mapping; mapped in part, to be read; and not mapped.
  const CUdeviceptr alias = MapBlock(handles[0], 2 * kPage);
  EXPECT_CUDA(cuMemRelease(handles[1]));
  const CUdeviceptr part = MapBlock(handles[2], kPage, CU_MEM_ACCESS_FLAGS_PROT_READ);
  for (const int at : {2, 3}) EXPECT_CUDA(cuMemUnmap(addresses[at], 2 * kPage));
  EXPECT_EQ(Cycle()["bytes"], 8 * kPage);

  EXPECT_EQ(AccessOf(0, part), CU_MEM_ACCESS_FLAGS_PROT_READ);
  Handle retained = 0;
  EXPECT_CUDA(cuMemRetainAllocationHandle(&retained, At(addresses[1] + 9)));
  EXPECT_EQ(retained, handles[1]);
  for (const int at : {2, 3}) addresses[at] = MapBlock(handles[at], 2 * kPage);
  EXPECT_CUDA(cuMemUnmap(part, kPage));
  *At(alias) = static_cast<char>(~*At(alias));
  EXPECT_EQ(*At(alias), *At(addresses[0]));
  *At(alias) = static_cast<char>(~*At(alias));
  EXPECT_CUDA(cuMemUnmap(alias, 2 * kPage));
  for (size_t at = 0; at < 4; ++at) {
    EXPECT_TRUE(BytesAt(addresses[at], 2 * kPage) == RandomBytes(2 * kPage, at)) << at;
    EXPECT_CUDA(cuMemUnmap(addresses[at], 2 * kPage));
    EXPECT_CUDA(cuMemRelease(handles[at]));
    // The driver now gives out a handle that the program may still have for another block.
    const Handle fresh = NewBlock(kPage);
    EXPECT_THAT(std::vector(handles.begin() + at + 1, handles.end()),
                testing::Not(testing::Contains(fresh)));
    CUmemAllocationProp kind{};
    EXPECT_CUDA(cuMemGetAllocationPropertiesFromHandle(&kind, fresh));
    EXPECT_CUDA(cuMemRelease(fresh));
  }
}

TEST_F(Preloaded, SharedMemoryIsRefusedForAsLongAsItIsShared) {
  for (const size_t bytes : {kPage, size_t{100}}) {
    const CUdeviceptr address = Allocate(std::string(bytes, 'x'));
    CUipcMemHandle handle{};
    EXPECT_CUDA(cuIpcGetMemHandle(&handle, address));
    ExpectRefused("it has exported GPU memory");
    EXPECT_CUDA(cuMemFree(address));
  }

  CUdeviceptr managed = 0;
  EXPECT_CUDA(cuMemAllocManaged(&managed, kPage, CU_MEM_ATTACH_GLOBAL));
  ExpectRefused("it has managed memory");
  EXPECT_CUDA(cuMemFree(managed));

  const Handle block = NewBlock(kPage);
  Handle imported = 0;
  int fd = -1;
  EXPECT_CUDA(
      cuMemExportToShareableHandle(&fd, block, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0));
  ExpectRefused("it has exported GPU memory");
  EXPECT_CUDA(cuMemRelease(block));
  EXPECT_CUDA(cuMemImportFromShareableHandle(&imported, std::bit_cast<void*>(intptr_t{fd}),
                                             CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR));
  close(fd);
  ExpectRefused("it has imported GPU memory");
  EXPECT_CUDA(cuMemRelease(imported));

  // As with a registration, the descriptor is closed while the kernel still has the file.
  EXPECT_CUDA(cuMemGetHandleForAddressRange(&fd, Allocate(std::string(kPage, 'x')), kPage,
                                            CU_MEM_RANGE_HANDLE_TYPE_DMA_BUF_FD, 0));
  const int other_reference = dup(fd);
  close(fd);
  ExpectRefused("it has given GPU memory to a device");
  close(other_reference);
  Cycle();
}

// It must be the last.
TEST_F(Preloaded, AFunctionOfAnUnknownVersionRunsAndIsRefused) {
  void* newer = nullptr;
  EXPECT_CUDA(cuGetProcAddress("cuMemFree", &newer, 99000, 0, nullptr));
  EXPECT_CUDA(Found<decltype(cuMemFree)>(newer)(Allocate(std::string(kPage, 'x'))));
  Cycle();
  EXPECT_CUDA(cuGetProcAddress("cuMemAlloc", &newer, 99000, 0, nullptr));
  EXPECT_CUDA(Found<CUresult()>(newer)());
  ExpectRefused("newer than `ckpt run`");
}

}  // namespace
}  // namespace ckptd::test
