// What needs verbs. `./dev test` runs it in the Soft-RoCE guest, and the tests that break a device
// through device_fault.sh.

#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cerrno>
#include <cstdint>
#include <future>
#include <set>
#include <span>
#include <string>
#include <utility>

#include "client/formats/file_bytes.h"
#include "common/fd.h"
#include "common/limits.h"
#include "common/net/address.h"
#include "common/rdma/queue_pair.h"
#include "common/rdma/verbs.h"
#include "common/wait.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/conformance/suites.h"
#include "tests/hardware/acceptance.h"
#include "tests/support/fake_gpu.h"

namespace ckptd::test {
namespace {

using testing::HasSubstr;
using testing::Values;

INSTANTIATE_TEST_SUITE_P(Rdma, LinkSuite, Values("rdma"));
INSTANTIATE_TEST_SUITE_P(Rdma, PathSuite,
                         testing::Combine(Values("rdma"), Values(HostKind(), FakeGpuKind())));

class Registration : public testing::Test {
 protected:
  ~Registration() override { gpu_.Reset(); }

  // Saves and restores two allocations of the fake GPU, and returns both reports.
  std::array<ckpt::Report, 2> RoundTrip(size_t size = 5 * kMiB) {
    const std::array bytes = {RandomBytes(size, 1), RandomBytes(size, 2)};
    const std::array memory = {kind_.allocate(size), kind_.allocate(size)};
    ckpt::State state;
    for (size_t i = 0; i < 2; ++i) {
      memory[i]->Write(bytes[i]);
      state.AddBlob(std::to_string(i), memory[i]->data(), size);
    }
    gpu_.bytes_copied = 0;
    ckpt::Run run = server_.Open();
    const ckpt::Report saved = Must(SaveState(run, ckpt::kNext, state));
    for (const auto& one : memory) one->Write(std::string(size, '\0'));
    const ckpt::Report restored = Must(Must(run.Find()).Restore(state));
    for (size_t i = 0; i < 2; ++i) EXPECT_TRUE(memory[i]->Read() == bytes[i]);
    return {saved, restored};
  }

  FakeGpu& gpu_ = TheFakeGpu();
  const MemoryKind kind_ = FakeGpuKind();
  TestServer server_{"rdma"};
};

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
  gpu_.registrations_left = 1;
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

// Soft-RoCE may hang for good if a device fails in the middle of a handshake.
constexpr size_t kALaneForEachLink = 9;
bool AllConnected() {
  return std::system("rdma resource show qp | grep -qE 'state (RESET|INIT|RTR)'") != 0;
}

// The guest's two devices are on subnets of their own.
class TwoNics : public testing::Test {
 protected:
  static int SecondAddress(const std::string& verb) {
    return std::system(("ip address " + verb + " 198.51.100.1/24 dev d1").c_str());
  }

  static uint64_t PacketsOf(const std::string& device) {
    return std::stoull(
        ReadFile("/sys/class/infiniband/" + device + "/ports/1/hw_counters/rcvd_pkts"));
  }

  const std::string bytes_ = RandomBytes(80 * kMiB, 5);
};

TEST_F(TwoNics, AreStriped) {
  const TestServer server("rdma");
  ckpt::Run run = server.Open({.transport = "rdma"});
  const std::array before = {PacketsOf("rxe0"), PacketsOf("rxe1")};
  EXPECT_EQ(Must(SaveBytes(run, 0, bytes_)).fallback, "");
  constexpr uint64_t kPacketsInASlot = kSlotBytes / 4096;
  EXPECT_GT(PacketsOf("rxe0") - before[0], 2 * kPacketsInASlot);
  EXPECT_GT(PacketsOf("rxe1") - before[1], 2 * kPacketsInASlot);
}

TEST_F(TwoNics, OneCarriesOnWhenTheOtherFails) {
  // The disk stalls, so that both devices have puts open when one fails.
  Gate gate;
  FakeDisk disk(kFakeDirectories);
  const TestServer server(
      disk, {.listen = {RdmaAddress()}, .insecure = true, .lanes = kALaneForEachLink});
  disk.SetHook([&](const std::string& change, const std::string& /*path*/) {
    if (change == "write") gate.progress()(0, 0);
    return absl::OkStatus();
  });
  const uint64_t before = PacketsOf("rxe1");
  auto failure = std::async(std::launch::async, [&] {
    EXPECT_TRUE(Eventually([&] { return PacketsOf("rxe1") > before + 500 && AllConnected(); }));
    const int status = SecondAddress("del");
    gate.Open();
    return status;
  });
  ckpt::Run run = server.Open({.transport = "rdma"});
  const ckpt::Report saved = Must(SaveBytes(run, 0, bytes_));
  EXPECT_EQ(failure.get(), 0);
  EXPECT_EQ(saved.bytes_staged, 0) << saved.fallback;
  EXPECT_THAT(saved.fallback, HasSubstr("rdma from 198.51.100.1"));
  EXPECT_TRUE(Must(RestoreBytes(run.Find())) == bytes_);

  // With its address back, the device resolves routes and may then drop every packet.
  ASSERT_EQ(SecondAddress("add"), 0);
  const TestServer offers_both("rdma");
  for (int run = 0; run < 4; ++run) {  // Each starts at either.
    ckpt::Run patient = offers_both.Open({.timeout = std::chrono::hours(1)}, std::to_string(run));
    EXPECT_EQ(Must(SaveBytes(patient, 0, "x")).transport, "rdma");
  }
  EXPECT_EQ(SecondAddress("del"), 0);
}

// Soft-RoCE's largest message is 8 MiB. Slots are smaller, so this takes a bare queue pair.
TEST(QueuePairTest, SplitsTransfersBeyondTheLargestMessage) {
  const WaitLimits limits{absl::Minutes(1)};
  std::string local = RandomBytes(9 * kMiB, 4);
  std::string remote(local.size(), '\0');
  const auto bytes = [](std::string& text) { return std::as_writable_bytes(std::span(text)); };

  const EventChannel listening = Must(OpenEventChannel());
  const CmId listener = Must(CreateCmId(listening.get()));
  Address address = Must(Resolve({RdmaAddress(), 0}))[0];
  ASSERT_EQ(Cm().rdma_bind_addr(listener.get(), address.get()), 0);
  ASSERT_EQ(Cm().rdma_listen(listener.get(), 1), 0);
  const ProtectionDomain domain = Must(AllocateDomain(listener->verbs));
  constexpr unsigned kAll =
      IBV_ACCESS_LOCAL_WRITE | IBV_ACCESS_REMOTE_WRITE | IBV_ACCESS_REMOTE_READ;
  const MemoryRegion near = Must(RegisterMemory(domain.get(), bytes(local), kAll));
  const MemoryRegion far = Must(RegisterMemory(domain.get(), bytes(remote), kAll));
  auto accepted = std::async(std::launch::async, [&] {
    const CmEvent request = Must(AwaitCmEvent(listening.get(), limits));
    EventChannel own = Must(OpenEventChannel());
    Cm().rdma_migrate_id(request.id, own.get());
    auto pair = Must(QueuePair::Create(std::move(own), CmId(request.id), domain.get()));
    EXPECT_OK(pair->Accept("", request.reads_in, limits));
    return pair;
  });

  EventChannel channel = Must(OpenEventChannel());
  CmId id = Must(CreateCmId(channel.get()));
  Cm().rdma_resolve_addr(id.get(), nullptr, rdma_get_local_addr(listener.get()), 2000);
  ASSERT_OK(AwaitCmEvent(channel.get(), limits));
  Cm().rdma_resolve_route(id.get(), 2000);
  ASSERT_OK(AwaitCmEvent(channel.get(), limits));
  const auto pair = Must(QueuePair::Create(std::move(channel), std::move(id), domain.get()));
  ASSERT_OK(pair->Connect("", limits));
  const auto other_end = accepted.get();

  const QueuePair::WorkRequest all{bytes(local), near->lkey,
                                   reinterpret_cast<uintptr_t>(remote.data()), far->rkey};
  ASSERT_OK(pair->Write({&all, 1}, limits));
  ASSERT_OK(pair->Send("written", limits));
  EXPECT_EQ(Must(other_end->Receive(limits)), "written");
  EXPECT_TRUE(remote == local);
  std::ranges::reverse(remote);
  ASSERT_OK(pair->Read({&all, 1}, limits));
  EXPECT_TRUE(remote == local);
}

// The links stay down, since Soft-RoCE makes no new connections after they come back.
TEST(LinkDown, ASaveThatWasUnderWayEndsOverTcp) {
  Gate gate;
  std::atomic<int> writes = 0;
  FakeDisk disk(kFakeDirectories);
  const TestServer server(
      disk, {.listen = {RdmaAddress()}, .insecure = true, .lanes = kALaneForEachLink});
  disk.SetHook([&](const std::string& change, const std::string& /*path*/) {
    if (change == "write" && ++writes > 2) gate.progress()(0, 0);
    return absl::OkStatus();
  });
  std::string bytes = RandomBytes(6 * kSlotBytes, 6);
  ckpt::Run run = server.Open();
  ckpt::Save save = Must(run.StartSave(0, StateOf(bytes)));
  ASSERT_TRUE(Eventually([&] { return writes > 2 && AllConnected(); }));
  ASSERT_EQ(std::system("ip link set d0 down && ip link set d1 down"), 0);
  gate.Open();
  const ckpt::Report report = Must(save.WaitDurable());
  EXPECT_EQ(report.transport, "tcp");
  EXPECT_THAT(report.fallback, HasSubstr("rdma from " + RdmaAddress()));
  EXPECT_TRUE(Must(RestoreBytes(server.Open({.transport = "tcp"}).Find())) == bytes);
}

}  // namespace
}  // namespace ckptd::test
