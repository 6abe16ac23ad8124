// What needs verbs. `./dev test` runs it in the Soft-RoCE guest, and the tests that break a device
// through device_fault.sh.

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <future>
#include <span>
#include <string>
#include <utility>

#include "common/limits.h"
#include "common/net/address.h"
#include "common/rdma/queue_pair.h"
#include "common/rdma/verbs.h"
#include "common/wait.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/conformance/suites.h"
#include "tests/support/fake_gpu.h"

namespace ckptd::test {
namespace {

using testing::HasSubstr;
using testing::Values;

INSTANTIATE_TEST_SUITE_P(Rdma, LinkSuite, Values("rdma"));
INSTANTIATE_TEST_SUITE_P(Rdma, PathSuite,
                         testing::Combine(Values("rdma"), Values(HostKind(), FakeGpuKind())));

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
  EXPECT_THAT(report.fallback, HasSubstr("rdma from "));  // Whichever rail fell silent first.
  EXPECT_TRUE(Must(RestoreBytes(server.Open({.transport = "tcp"}).Find())) == bytes);
}

}  // namespace
}  // namespace ckptd::test
