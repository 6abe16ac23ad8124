// What needs a GPU: the suites on each kind of allocation, the dma-buf export, and stream order.

#include <cuda_runtime_api.h>
#include <unistd.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <string>

#include "absl/strings/str_cat.h"
#include "client/memory/memory_map.h"
#include "client/rdma/windows.h"
#include "common/limits.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/conformance/suites.h"
#include "tests/support/floats.h"
#include "tests/support/gpu_kinds.h"

namespace ckptd::test {
namespace {

INSTANTIATE_TEST_SUITE_P(Gpu, MemorySuite, testing::ValuesIn(GpuKinds()));
INSTANTIATE_TEST_SUITE_P(Gpu, PathSuite,
                         testing::Combine(testing::Values("tcp", "shm"),
                                          testing::ValuesIn(GpuKinds())));

MemoryKind WithCuFile(MemoryKind kind) {
  kind.why_missing = [] {
    if (std::string why = WhyNoGpu(); !why.empty()) return why;
    const auto buffer = GpuKind("cudaMalloc").allocate(1);
    client::MemoryMap memories;
    return std::string(
        Must(memories.Find(buffer->data())).memory->CheckFileAccess(false).message());
  };
  return kind;
}

INSTANTIATE_TEST_SUITE_P(Gds, PathSuite,
                         testing::Combine(testing::Values("gds"),
                                          testing::Values(WithCuFile(GpuKind("cudaMalloc")),
                                                          WithCuFile(GpuKind("vmm")))));

// As the registrar does it: the enclosing allocations, or a window of them.
TEST_P(MemorySuite, ExportsADmaBufThatCoversTheBytes) {
  for (const size_t size : {size_t{1000}, size_t{700}, 9 * kMiB + 5, 3 * kGiB / 2}) {
    const bool managed = std::string(GetParam().name) == "managed";
    const auto neighbour = GetParam().allocate(300);  // Moves a small one off its page boundary.
    const auto buffer = GetParam().allocate(managed ? 1000 : size);
    client::MemoryMap memories;
    client::Memory& memory = *Must(memories.Find(buffer->data())).memory;
    if (managed) {
      EXPECT_FAILS(memory.Export({buffer->data(), 1000}), absl::StatusCode::kUnavailable,
                   "managed memory");
      continue;
    }
    const std::span<std::byte> whole = memory.Enclose({buffer->data() + 3, size - 3});
    for (const auto window : {whole, whole.subspan(whole.size() / 3, whole.size() / 3)}) {
      const client::DmaBuf exported = Must(memory.Export(window));
      EXPECT_THAT(std::filesystem::read_symlink(absl::StrCat("/proc/self/fd/", exported.fd.get())),
                  testing::HasSubstr("dmabuf"));
      EXPECT_LT(exported.offset, 32 * kMiB);
      EXPECT_EQ(exported.offset % getpagesize(),
                reinterpret_cast<uintptr_t>(window.data()) % getpagesize());
      EXPECT_EQ(lseek(exported.fd.get(), 0, SEEK_END),
                RoundUp(exported.offset + window.size(), getpagesize()));
    }
  }
}

class Streams : public testing::Test {
 protected:
  void SetUp() override {
    SKIP_IF_MISSING(GpuKind("cudaMalloc"))
    Cuda(cudaStreamCreateWithFlags(&stream_, cudaStreamNonBlocking));
    memory_ = GpuKind("cudaMalloc").allocate(kMiB);
    state_.Add("w", {.data = memory_->data(), .dtype = ckpt::DType::kU8, .shape = {kMiB}});
  }
  void TearDown() override {
    if (stream_ != nullptr) cudaStreamDestroy(stream_);
  }

  // Queues a pause, and then a write of `value` to every byte.
  void FillLater(char value) {
    Cuda(cudaLaunchHostFunc(stream_, [](void* /*unused*/) { usleep(200'000); }, nullptr));
    Cuda(cudaMemsetAsync(memory_->data(), value, kMiB, stream_));
  }

  cudaStream_t stream_ = nullptr;
  std::unique_ptr<Buffer> memory_;
  ckpt::State state_;
};

TEST_F(Streams, SavesAndRestoresComeAfterTheStreamsWork) {
  const TestServer server;
  ckpt::Run run = server.Open();
  ASSERT_OK(SaveState(run, 0, state_));  // Loads the kernels, which may wait for the whole GPU.
  FillLater('a');
  ASSERT_OK(SaveState(run, 1, state_, {.stream = stream_}));
  FillLater('b');
  ASSERT_OK(Must(run.Find()).Restore(state_, {.stream = stream_}));
  Cuda(cudaDeviceSynchronize());
  EXPECT_TRUE(memory_->Read() == std::string(kMiB, 'a'));
}

TEST_F(Streams, WorkAfterTheCallMayChangeWhatWasCopied) {
  const TestServer server;
  ckpt::Run run = server.Open();
  FillLater('a');
  ckpt::Save save = Must(run.StartSave(1, state_, {.stream = stream_, .gpu_headroom = 0}));
  Cuda(cudaMemsetAsync(memory_->data(), 'b', kMiB, stream_));
  EXPECT_EQ(Must(save.WaitDurable()).bytes_copied_on_gpu, kMiB);
  EXPECT_TRUE(Must(RestoreBytes(run.Find())) == std::string(kMiB, 'a'));
}

TEST_F(Streams, ACopyCanBeExportedAndItsMemoryGoesToWhoeverNeedsIt) {
  const auto source = GpuKind("cudaMalloc").allocate(2 * kGiB);
  const client::Region region{source->data(), {.run = 2 * kGiB}};
  const client::Span whole = client::Span::Whole(region);
  client::MemoryMap memories;
  client::Memory& memory = *Must(memories.Find(source->data())).memory;
  for (const char* kind : {"cudaMalloc", "vmm"}) {
    {
      const auto snapshot =
          Must(memory.StartCopying({&whole, 1}, client::CopyPlace::kGpu, stream_));
      ASSERT_TRUE(Must(snapshot->Await(absl::Minutes(1))));
      EXPECT_OK(memory.Export(memory.Enclose({snapshot->data(), 2 * kGiB}).subspan(kGiB)));
    }
    const auto most = GpuKind("cudaMalloc").allocate(FreeGpuBytes() - kGiB / 4);
    EXPECT_NO_THROW(GpuKind(kind).allocate(kGiB)) << kind;
  }
}

TEST_F(Streams, OnlyAdjacentMappingsShareAWindowAndThatCanBeExported) {
  constexpr size_t kEach = 20 * kMiB;
  client::MemoryMap memories;
  for (const MemoryKind& kind : {MappedKind(kEach), GpuKind("cudaMalloc"), GpuKind("pool")}) {
    const bool mapped = kind.name == std::string("vmm");
    std::vector<std::unique_ptr<Buffer>> buffers;
    std::vector<std::span<std::byte>> tensors;
    for (size_t index = 0; index < 10; ++index) {
      if (!mapped || buffers.empty()) buffers.push_back(kind.allocate(kEach * (mapped ? 10 : 1)));
      tensors.emplace_back(buffers.back()->data() + (mapped ? index * kEach : 0) + 512, kMiB);
    }
    client::Memory& memory = *Must(memories.Find(tensors[0].data())).memory;
    // The limit cuts a mapping in two.
    const auto windows = client::PlanWindows(memory, tensors, 128 * kMiB);
    EXPECT_EQ(windows.size(), mapped ? 2 : 10) << kind.name;
    for (const std::span<std::byte> window : windows) EXPECT_OK(memory.Export(window)) << kind.name;
    EXPECT_GT(memory.RegistrationBudget(), 0);
  }
}

TEST_F(Streams, ACopyForPeermemIsOneOrdinaryAllocationAndIsGivenBack) {
  const auto source = GpuKind("cudaMalloc").allocate(kGiB);
  const client::Region region{source->data(), {.run = kGiB}};
  const client::Span whole = client::Span::Whole(region);
  client::MemoryMap memories;
  client::Memory& memory = *Must(memories.Find(source->data())).memory;
  auto snapshot =
      Must(memory.StartCopying({&whole, 1}, client::CopyPlace::kGpuForPeermem, stream_));
  ASSERT_TRUE(Must(snapshot->Await(absl::Minutes(1))));
  EXPECT_GE(memory.Enclose({snapshot->data(), 1}).size(), kGiB);
  const size_t free = FreeGpuBytes();
  snapshot.reset();
  EXPECT_GE(FreeGpuBytes(), free + kGiB);
}

TEST_F(Streams, MemoryThatAStepWasSeenToNeedIsNotSpare) {
  client::MemoryMap memories;
  client::Memory& memory = *Must(memories.Find(memory_->data())).memory;
  EXPECT_EQ(memory.Spare(std::nullopt), 0);
  EXPECT_GT(memory.Spare(std::nullopt), FreeGpuBytes() / 2);
  EXPECT_EQ(memory.Spare(FreeGpuBytes()), 0);
  {
    const auto activations = GpuKind("cudaMalloc").allocate(FreeGpuBytes() - kGiB);
    usleep(200'000);
  }
  EXPECT_EQ(memory.Spare(std::nullopt), 0);
}

// With 100 MiB left, the codec does without its buffers, and the host takes the copies.
TEST_F(Streams, AFullGpuIsCompressedAndCopiedToTheHostWhileTheStoreIsSlow) {
  FakeDisk disk(kFakeDirectories);
  disk.SetHook([](const std::string& change, const std::string& /*path*/) {
    if (change == "write") usleep(50'000);
    return absl::OkStatus();
  });
  const TestServer server(disk, {.lanes = 1});
  std::string bytes;
  for (const std::string some = MixedBytes(10 * kMiB, 1); bytes.size() < 400 * kMiB;) bytes += some;
  const auto memory = GpuKind("cudaMalloc").allocate(bytes.size());
  ckpt::State state;
  state.AddBlob("w", memory->data(), bytes.size());
  for (const bool full : {false, true}) {
    memory->Write(bytes);
    ckpt::Run run = server.Open({.incremental = false});
    ASSERT_OK(SaveState(run, ckpt::kNext, state_));
    const auto rest = GpuKind("cudaMalloc").allocate(FreeGpuBytes() - (full ? 100 * kMiB : kGiB));
    ckpt::Save save = Must(run.StartSave(ckpt::kNext, state));
    ASSERT_OK(save.WaitCaptured());
    memory->Write(std::string(bytes.size(), 'x'));
    EXPECT_GT(Must(save.WaitDurable()).bytes_copied_to_host, bytes.size() / 4);
    ASSERT_OK(Must(run.Find()).Restore(state));
    EXPECT_TRUE(memory->Read() == bytes);
  }
}

TEST_F(Streams, AStateThatFitsTheSpareMemoryOnlyWhenCompressedIsCopiedThere) {
  const TestServer server;
  const auto zeroes = GpuKind("cudaMalloc").allocate(4 * kGiB);
  state_.AddBlob("zeroes", zeroes->data(), 4 * kGiB);
  memory_->Write(RandomBytes(kMiB, 1));
  size_t free = 0;
  size_t total = 0;
  Cuda(cudaMemGetInfo(&free, &total));
  ckpt::Run run = server.Open();
  ckpt::Save save = Must(run.StartSave(1, state_, {.gpu_headroom = free - total / 10 - 2 * kGiB}));
  ASSERT_OK(save.WaitCaptured());
  EXPECT_EQ(Must(save.WaitDurable()).bytes_copied_on_gpu, 4 * kGiB + kMiB);
  EXPECT_OK(Must(run.Find()).Restore(state_));
}

TEST_F(Streams, RefusesAViewThatRunsPastItsAllocation) {
  const TestServer server;
  ckpt::Run run = server.Open();
  ckpt::State state;
  state.Add("w", {.data = memory_->data(), .dtype = ckpt::DType::kU8, .shape = {1024 * kGiB}});
  EXPECT_FAILS(SaveState(run, 0, state), ckpt::Code::kInvalidArgument, "check its shape");
}

}  // namespace
}  // namespace ckptd::test
