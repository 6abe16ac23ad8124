// Registering memory with NICs. It runs on Soft-RoCE, and under the sanitizers on the fake fabric.

#include <sys/mman.h>
#include <array>
#include <cerrno>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "client/formats/file_bytes.h"
#include "client/rdma/options.h"
#include "common/fd.h"
#include "common/limits.h"
#include "common/rdma/ports.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/hardware/acceptance.h"
#include "tests/support/fake_gpu.h"
#include "tests/support/test_server.h"

namespace ckptd::test {
namespace {

using testing::HasSubstr;

class Registration : public testing::Test {
 protected:
  ~Registration() override { gpu_.Reset(); }

  // Saves and restores some allocations of the fake GPU, and returns both reports.
  std::array<ckpt::Report, 2> RoundTrip(size_t size = 5 * kMiB, size_t count = 2,
                                        const ckpt::SaveOptions& options = {.host_budget = 0}) {
    std::vector<std::unique_ptr<Buffer>> memory;
    ckpt::State state;
    const uint64_t seed = seed_ += count;
    for (size_t i = 0; i < count; ++i) {
      memory.push_back(kind_.allocate(size));
      memory[i]->Write(RandomBytes(size, seed + i));
      state.Add(std::to_string(i), {.data = memory[i]->data(),
                                    .dtype = ckpt::DType::kU8,
                                    .shape = {static_cast<int64_t>(size)}});
    }
    gpu_.bytes_copied = 0;
    gpu_.registrations = 0;
    ckpt::Run run = server_.Open();
    const ckpt::Report saved = Must(SaveState(run, ckpt::kNext, state, options));
    for (const auto& one : memory) one->Write(std::string(size, '\0'));
    const ckpt::Report restored = Must(Must(run.Find()).Restore(state));
    for (size_t i = 0; i < count; ++i)
      EXPECT_TRUE(memory[i]->Read() == RandomBytes(size, seed + i));
    return {saved, restored};
  }

  void ExpectDirect(const std::array<ckpt::Report, 2>& reports, const std::string& way) {
    for (const ckpt::Report& report : reports) {
      EXPECT_EQ(report.registration, way);
      EXPECT_EQ(report.bytes_staged, 0) << report.fallback;
    }
  }

  FakeGpu& gpu_ = TheFakeGpu();
  MemoryKind kind_ = FakeGpuKind();
  uint64_t seed_ = 0;
  // Each device has registrations of its own, so one is easier to count.
  const ScopedVariable one_nic_{client::kDevicesVariable, Must(FindRdmaPorts({}))[0].device};
  TestServer server_{"rdma"};
};

TEST_F(Registration, EachAllocationIsRegisteredOnceAndAdjacentMappingsTogether) {
  ExpectDirect(RoundTrip(kMiB, 12), "dma-buf");
  EXPECT_EQ(gpu_.registrations, 2 * 12);
  kind_ = FakeMappedKind(kMiB / 2);
  ExpectDirect(RoundTrip(kMiB, 12), "dma-buf");
  EXPECT_EQ(gpu_.registrations, 2);
  gpu_.exports_neighbours = false;
  ExpectDirect(RoundTrip(kMiB, 12), "dma-buf");
  EXPECT_EQ(gpu_.registrations, 2 * 24);
}

TEST_F(Registration, ALargeStateGoesThroughASmallBudgetOrASmallBar1) {
  server_.options().lanes = 1;  // So that at most four slots are under way.
  server_.Restart();
  gpu_.budget = 5 * kSlotBytes;
  ExpectDirect(RoundTrip(kSlotBytes, 9), "dma-buf");
  EXPECT_LE(gpu_.most_bar1_used, gpu_.budget + kSlotBytes);
  EXPECT_EQ(gpu_.registrations, 2 * 9);
  gpu_.bar1_bytes = std::exchange(gpu_.budget, kGiB);
  ExpectDirect(RoundTrip(kSlotBytes, 9), "dma-buf");
}

TEST_F(Registration, PeermemTakesCopiesAndExpandableSegmentsWhicheverEndLacksDmaBuf) {
  kind_ = FakeMappedKind(kMiB / 4);
  gpu_.peermem = true;
  for (const bool gpu_lacks_it : {true, false}) {
    gpu_.dma_buf = !gpu_lacks_it;
    gpu_.nic_takes_dma_buf = gpu_lacks_it;
    ExpectDirect(RoundTrip(kMiB), "peermem");
    const auto copied = RoundTrip(kMiB, 2, {.gpu_budget = kGiB});
    EXPECT_EQ(copied[0].bytes_copied_on_gpu, 2 * kMiB);
    ExpectDirect(copied, "peermem");
  }
}

TEST_F(Registration, StagingCanBeForced) {
  const ScopedVariable always(client::kStagingVariable, "always");
  for (const ckpt::Report& report : RoundTrip(kMiB)) {
    EXPECT_EQ(report.transport, "rdma");
    EXPECT_EQ(report.bytes_staged, 2 * kMiB);
    EXPECT_EQ(report.fallback, "CKPT_RDMA_STAGING is always");
  }
  EXPECT_EQ(gpu_.registrations, 0);
}

TEST_F(Registration, ByDmaBufTheCpuNeverTouchesAByte) {
  for (const ckpt::Report& report : RoundTrip()) {
    EXPECT_EQ(report.transport, "rdma");
    EXPECT_EQ(report.registration, "dma-buf");
    EXPECT_EQ(report.bytes_staged, 0);
    EXPECT_EQ(report.fallback, "");
  }
  EXPECT_EQ(gpu_.bytes_copied, 0);
  server_.Stop();
  EXPECT_EQ(gpu_.live_regions, 0);
}

TEST_F(Registration, NoneIsLeftByAnyOfFiftySaves) {
  TestServer server("rdma", {.lanes = 1});
  const auto memory = kind_.allocate(kBlockBytes);
  ckpt::State state;
  state.AddBlob("w", memory->data(), kBlockBytes);
  ckpt::Run run = server.Open({.keep_last = 1});
  for (int step = 1; step <= 50; ++step) {
    memory->Write(RandomBytes(kBlockBytes, step));
    const ckpt::SaveOptions copied_or_not{.gpu_budget = step % 2 * kMiB};
    ASSERT_EQ(Must(SaveState(run, step, state, copied_or_not)).registration, "dma-buf");
    ASSERT_TRUE(Eventually([&] { return gpu_.live_regions <= 2; })) << "the lane has one a NIC";
  }
}

TEST_F(Registration, NewMemoryAtTheSameAddressIsRegisteredAnew) {
  ckpt::Run run = server_.Open();
  std::set<std::byte*> addresses;
  for (size_t step = 0; step == addresses.size(); ++step) {
    ASSERT_LT(step, 20) << "no address came twice";
    const auto memory = kind_.allocate(kBlockBytes);
    addresses.insert(memory->data());
    memory->Write(RandomBytes(kBlockBytes, step));
    ckpt::State state;
    state.Add("w", {.data = memory->data(), .dtype = ckpt::DType::kU8, .shape = {kBlockBytes}});
    EXPECT_EQ(
        Must(SaveState(run, ckpt::kNext, state, {.gpu_budget = 0, .host_budget = 0})).bytes_staged,
        0);
    EXPECT_TRUE(Must(RestoreBytes(run.Find())) == memory->Read());
  }
}

TEST_F(Registration, TheFakeGpuCannotBeTouched) {
  const auto memory = kind_.allocate(1);
  const Fd put_target(memfd_create("sink", 0));
  EXPECT_EQ(write(put_target.get(), memory->data(), 1), -1);
  EXPECT_EQ(errno, EFAULT);
}

TEST_F(Registration, FallsBackToPeermem) {
  gpu_.dma_buf = false;
  gpu_.peermem = true;
  for (const ckpt::Report& report : RoundTrip(kMiB)) {
    EXPECT_EQ(report.registration, "peermem");
    EXPECT_EQ(report.bytes_staged, 0);
  }
}

TEST_F(Registration, StagesWithNeitherAndSaysWhy) {
  gpu_.dma_buf = false;
  for (const ckpt::Report& report : RoundTrip(kMiB)) {
    EXPECT_EQ(report.transport, "rdma");
    EXPECT_EQ(report.bytes_staged, 2 * kMiB);
    EXPECT_EQ(report.fallback, "the fake GPU has no dma-buf, and it has no peermem");
  }
}

TEST_F(Registration, StagesOnlyTheBufferThatDoesNotFitBar1) {
  gpu_.bar1_bytes = kMiB;
  const ckpt::Report saved = RoundTrip(kMiB)[0];
  EXPECT_EQ(saved.registration, "dma-buf");
  EXPECT_EQ(saved.bytes_staged, kMiB);
  EXPECT_THAT(saved.fallback, HasSubstr("cannot register a dma-buf with "));
}

TEST_F(Registration, StagesWhenDirectTransfersGoAstray) {
  gpu_.misroutes = true;
  for (const ckpt::Report& report : RoundTrip(kMiB)) {
    EXPECT_EQ(report.bytes_staged, 2 * kMiB);
    EXPECT_THAT(report.fallback, HasSubstr("PCIe ACS"));
  }
}

TEST_F(Registration, SplitsBuffersBeyondTheLargestRegion) {
  gpu_.max_region_bytes = kSlotsPerLane * kSlotBytes;
  for (const ckpt::Report& report : RoundTrip(gpu_.max_region_bytes + 12345)) {
    EXPECT_EQ(report.bytes_staged, 0) << report.fallback;
  }
}

TEST_F(Registration, TheNicIsNotGivenAMappedFileToWrite) {
  const TempDir directory;
  const std::string bytes = RandomBytes(kMiB, 3);
  WriteFile(directory / "in", bytes);
  const auto in = Must(client::FileBytes::Open(directory / "in"));
  const auto out = Must(client::FileBytes::Create(directory / "out", kMiB));
  std::array<ckpt::State, 2> states;
  states[0].AddBlob("file", in->bytes().data(), kMiB);
  states[1].AddBlob("file", out->bytes().data(), kMiB);
  ckpt::Run run = server_.Open();
  ASSERT_OK(SaveState(run, 0, states[0]));
  EXPECT_THAT(Must(Must(run.Find()).Restore(states[1])).fallback, HasSubstr("mapped file"));
  EXPECT_TRUE(out->text() == bytes);
}

TEST_F(Registration, OnlyAutoFallsBackToTcp) {
  gpu_.max_region_bytes = 4096;  // Not even a queue pair's buffers can be registered.
  ckpt::Run automatic = server_.Open();
  const ckpt::Report report = Must(SaveBytes(automatic, 0, "bytes"));
  EXPECT_EQ(report.transport, "tcp");
  EXPECT_THAT(report.fallback, HasSubstr("cannot register"));
  ckpt::Run named = server_.Open({.transport = "rdma"});
  EXPECT_FAILS(SaveBytes(named, 1, "other"), ckpt::Code::kUnavailable, "cannot register");
  EXPECT_THAT(Steps(named), testing::ElementsAre(0));
}

TEST_F(Registration, AcceptanceTellsADirectPathFromOneThatOnlyWorks) {
  const auto tried = [&](const char* path) {
    return TryPath(server_.Url("accepted"), path, kind_, kMiB);
  };
  EXPECT_EQ(tried("dma-buf").verdict, Outcome::kDirect);
  EXPECT_THAT(tried("peermem").detail, HasSubstr("registered by dma-buf"));
  gpu_.dma_buf = false;
  const Outcome staged = tried("dma-buf");
  EXPECT_EQ(staged.verdict, Outcome::kFailed);
  EXPECT_THAT(staged.detail, HasSubstr("the fake GPU has no dma-buf"));
  gpu_.peermem = true;
  EXPECT_EQ(tried("peermem").verdict, Outcome::kDirect);
  EXPECT_EQ(tried("tcp").verdict, Outcome::kStaged);
  EXPECT_THAT(Must(ckpt::List(server_.Url("accepted"))), testing::IsEmpty());
}

TEST_F(Registration, AcceptancePassesWithPeermemAloneAndWithManyAllocations) {
  gpu_.peermem = true;
  gpu_.spare_bytes = kGiB;
  const std::string url = server_.Url("accepted");
  for (const char* path : {"dma-buf", "peermem"}) {
    gpu_.nic_takes_dma_buf = path == std::string("dma-buf");
    for (const MemoryKind& kind : {kind_, FakeMappedKind(kMiB / 4)}) {
      const Outcome one = TryPath(url, path, kind, kMiB);
      EXPECT_EQ(one.verdict, Outcome::kDirect) << one.detail;
    }
    const Outcome many = TryAllocations(url, path, kind_, {.count = 20, .bytes = kBlockBytes});
    EXPECT_EQ(many.verdict, Outcome::kDirect) << many.detail;
  }
}

}  // namespace
}  // namespace ckptd::test
