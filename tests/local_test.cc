// Links within a host: the suites over shm and gds, and gds on the fake GPU.

#include <sys/mman.h>

#include <array>
#include <filesystem>
#include <string>

#include "client/memory/memory_map.h"
#include "client/transport/routes.h"
#include "common/id.h"
#include "common/limits.h"
#include "common/pages.h"
#include "tests/conformance/suites.h"
#include "tests/support/fake_gpu.h"

namespace ckptd::test {
namespace {

using testing::HasSubstr;
using testing::Values;

INSTANTIATE_TEST_SUITE_P(Shm, LinkSuite, Values("shm"));
INSTANTIATE_TEST_SUITE_P(Local, PathSuite,
                         testing::Combine(Values("shm", "gds"), Values(HostKind(), FakeGpuKind())));

TEST(SharedSlots, AreUsedAgainUnlessTheServerMayStillHaveThem) {
  client::MemoryMap memories;
  const auto first_byte = [&](client::SharedSlots& slots) {
    return Must(slots.SlotFor(memories.host(), 0)).data();
  };
  *first_byte(*Must(memories.BorrowSlots())) = std::byte{7};
  auto again = Must(memories.BorrowSlots());
  EXPECT_EQ(*first_byte(*again), std::byte{7});
  again->Retire();
  again.reset();
  EXPECT_EQ(*first_byte(*Must(memories.BorrowSlots())), std::byte{0});
}

TEST(SharedSlots, ThatCouldShrinkAreRefused) {
  const Fd unsealed(memfd_create("slots", MFD_CLOEXEC));
  ASSERT_EQ(ftruncate(unsealed.get(), kLaneBytes), 0);
  const Fd small = Must(Pages::AllocateShared(kSlotBytes)).second;
  const Fd none;
  for (const Fd* fd : {&unsealed, &small, &none}) {
    EXPECT_FAILS(Pages::MapShared(*fd, kLaneBytes), absl::StatusCode::kInvalidArgument,
                 "a sealed memfd");
  }
}

TEST(Shm, IsPassedOverQuietlyOnAnotherHostUnlessItIsNamed) {
  std::vector<v1::Endpoint> offered(2);
  offered[0].set_transport("shm");
  offered[0].set_host("ckptd-" + Id::Random().Hex());
  offered[1].set_transport("tcp");
  client::MemoryMap memories;
  client::Registrar registrar;
  client::Routes automatic(offered, "auto", nullptr, registrar, memories, 0);
  ASSERT_OK(automatic.Current({absl::Minutes(1)}));
  EXPECT_EQ(automatic.name(), "tcp");
  EXPECT_THAT(automatic.reasons(), testing::ElementsAre("the server offers no rdma"));
  EXPECT_FAILS(
      client::Routes(offered, "shm", nullptr, registrar, memories, 0).Current({absl::Minutes(1)}),
      absl::StatusCode::kUnavailable, "shm: ckptd is not on this host");
}

class Gds : public testing::Test {
 protected:
  static constexpr int64_t kSize = 9 * kMiB + 7;

  Gds() { state_.Add("w", {.data = memory_->data(), .dtype = ckpt::DType::kU8, .shape = {kSize}}); }
  ~Gds() override { gpu_.Reset(); }

  std::array<ckpt::Report, 2> RoundTrip(const std::string& transport) {
    const std::string bytes = RandomBytes(kSize, ++seed_);
    memory_->Write(bytes);
    ckpt::Run run = server_.Open({.transport = transport});
    const ckpt::Report saved =
        Must(SaveState(run, ckpt::kNext, state_, {.gpu_budget = 0, .host_budget = 0}));
    memory_->Write(std::string(kSize, '\0'));
    const ckpt::Report restored = Must(Must(run.Find()).Restore(state_));
    EXPECT_TRUE(memory_->Read() == bytes);
    return {saved, restored};
  }

  FakeGpu& gpu_ = TheFakeGpu();
  const std::unique_ptr<Buffer> memory_ = FakeGpuKind().allocate(kSize);
  ckpt::State state_;
  const TestServer server_{"gds"};
  uint64_t seed_ = 0;
};

TEST_F(Gds, ByNameMovesNoByteThroughASlot) {
  gpu_.native_gds = true;
  gpu_.bytes_copied = 0;
  for (const ckpt::Report& report : RoundTrip("gds")) {
    EXPECT_EQ(report.transport, "gds");
    EXPECT_EQ(report.bytes_staged, 0) << report.fallback;
  }
  EXPECT_EQ(gpu_.bytes_copied, 0);
}

TEST_F(Gds, InCompatibilityModeSaysThatItStaged) {
  for (const ckpt::Report& report : RoundTrip("gds")) {
    EXPECT_EQ(report.bytes_staged, kSize);
    EXPECT_EQ(report.fallback, "compatibility mode");
  }
}

TEST_F(Gds, AutoTakesItOnlyToRestoreAndOnlyIfItIsNative) {
  for (const bool native : {false, true}) {
    gpu_.native_gds = native;
    const auto [saved, restored] = RoundTrip("auto");
    EXPECT_EQ(saved.transport, "shm");
    EXPECT_EQ(restored.transport, native ? "gds" : "shm");
    EXPECT_EQ(saved.fallback + restored.fallback, "");
  }
}

TEST_F(Gds, ThatFailsIsLeftForShmUnlessItIsNamed) {
  gpu_.native_gds = gpu_.files_fail = true;
  const ckpt::Report restored = RoundTrip("auto")[1];
  EXPECT_EQ(restored.transport, "shm");
  EXPECT_EQ(restored.fallback, "gds: the fake file: Input/output error");
  ckpt::Run named = server_.Open({.transport = "gds"});
  EXPECT_FAILS(Must(named.Find()).Restore(state_), ckpt::Code::kUnavailable, "Input/output error");
  EXPECT_THAT(Must(SaveBytes(named, 1, "on the host")).fallback, HasSubstr("cuFile was not used"));
}

TEST_F(Gds, ThatFailsOnEveryLinkInTurnIsGivenUpWithItsCause) {
  gpu_.files_fail = gpu_.failures_overlap = true;
  constexpr int64_t kSeveralLanes = 3 * kLaneBytes;
  const auto memory = FakeGpuKind().allocate(kSeveralLanes);
  ckpt::State state;
  state.Add("w", {.data = memory->data(), .dtype = ckpt::DType::kU8, .shape = {kSeveralLanes}});
  ckpt::Run run = server_.Open({.transport = "gds"});
  EXPECT_FAILS(SaveState(run, 1, state, {.gpu_budget = 0, .host_budget = 0}),
               ckpt::Code::kUnavailable, "Input/output error");
}

TEST_F(Gds, WritesAreReadBackAndReadsCheckedWhereTheyLand) {
  gpu_.native_gds = gpu_.misroutes = true;
  for (const ckpt::Report& report : RoundTrip("gds")) {
    EXPECT_EQ(report.bytes_staged, kSize);
    EXPECT_THAT(report.fallback, HasSubstr("a direct transfer failed"));
  }
}

TEST_F(Gds, RotIsBlamedOnTheDisk) {
  RoundTrip("gds");
  const std::filesystem::path pack = server_.Packs()[0];
  std::string bytes = ReadFile(pack);
  bytes[5] ^= 1;
  WriteFile(pack, bytes);
  EXPECT_FAILS(Must(server_.Open({.transport = "gds"}).Find()).Restore(state_),
               ckpt::Code::kCorrupt, R"("w" is damaged)");
}

}  // namespace
}  // namespace ckptd::test
