// Arenas, on the machine's GPU, or else on the fake driver. ckptd is another process, so that this
// one's descriptors are all the client's. In the Soft-RoCE guest it is reached over rdma.

#include <dlfcn.h>

#include <cstdlib>
#include <filesystem>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "ckpt/ckpt.hpp"
#include "common/limits.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/checks.h"
#include "tests/support/process.h"

namespace ckptd::test {
namespace {

namespace fs = std::filesystem;
using testing::ElementsAre;

// Beside this program, in Bazel's output.
fs::path Built(const char* path) {
  return fs::read_symlink("/proc/self/exe").parent_path() / ".." / path;
}

template <typename... Arguments>
void CallDriver(const char* name, Arguments... arguments) {
  static void* const driver =
      dlopen(fs::exists("/dev/nvidiactl") ? "libcuda.so.1"
                                          : Built("tests/support/cuda/libcuda.so.1").c_str(),
             RTLD_LAZY);
  ASSERT_NE(driver, nullptr) << dlerror();
  ASSERT_EQ(reinterpret_cast<int (*)(Arguments...)>(dlsym(driver, name))(arguments...), 0) << name;
}

void Write(void* to, const std::string& bytes) {
  CallDriver("cuMemcpy", to, bytes.data(), bytes.size());
  CallDriver("cuCtxSynchronize");
}

std::string Read(void* from, size_t size) {
  std::string bytes(size, '\0');
  CallDriver("cuMemcpy", bytes.data(), from, size);
  return bytes;
}

size_t FreeOnGpu() {
  size_t free = 0;
  size_t total = 0;
  CallDriver("cuMemGetInfo_v2", &free, &total);
  return free;
}

// What CRIU could not dump.
std::multiset<std::string> LinksAndDevices() {
  std::multiset<std::string> found;
  for (const fs::directory_entry& entry : fs::directory_iterator("/proc/self/fd")) {
    std::error_code gone;
    const std::string target = fs::read_symlink(entry, gone);
    for (const char* kind : {"socket:", "infiniband", "memfd:"}) {
      // The second is the fake GPU's memory.
      if (absl::StrContains(target, kind) && !absl::StrContains(target, "memfd:gpu"))
        found.insert(target);
    }
  }
  return found;
}

ckpt::Arena NewArena() {
  void* context = nullptr;
  CallDriver("cuInit", 0U);
  CallDriver("cuDevicePrimaryCtxRetain", &context, 0);
  CallDriver("cuCtxPushCurrent_v2", context);
  return Must(ckpt::Arena::Create(0));
}

class Arena : public testing::Test {
 protected:
  Arena() {
    StartServer();
    Write(weights_, bytes_);
  }

  // On the same port as before.
  void StartServer() {
    server_ = std::make_unique<Process>(std::vector<std::string>{
        Built("server/ckptd"), "--insecure", "--data-dir", store_.path(), "--listen", address_});
    EXPECT_TRUE(Eventually([&] { return server_->out().ends_with('\n'); })) << server_->error();
    address_ = server_->out().substr(13);
    address_.pop_back();
    url_ = "ckpt://" + address_ + "/arena";
  }

  std::vector<std::string> Stored() const {
    std::vector<std::string> steps;
    for (const ckpt::CheckpointInfo& info : Must(ckpt::List(url_))) {
      steps.push_back(std::to_string(info.step) + (info.pinned ? " pinned" : ""));
    }
    return steps;
  }

  bool Intact() const { return !arena_.suspended() && Read(weights_, bytes_.size()) == bytes_; }

  const char* const rdma_ = std::getenv("CKPT_TEST_RDMA_ADDRESS");
  const TempDir store_;
  std::string address_ = std::string(rdma_ != nullptr ? rdma_ : "127.0.0.1") + ":0";
  std::string url_;
  std::unique_ptr<Process> server_;
  ckpt::Arena arena_ = NewArena();
  std::string bytes_ = RandomBytes((rdma_ != nullptr ? 3 : 33) * kMiB + 5, 1);
  void* const weights_ = Must(arena_.Allocate(bytes_.size()));
};

TEST_F(Arena, LeavesNothingOpenOnAnyTransport) {
  const auto before = LinksAndDevices();
  for (const char* transport : {"tcp", "shm", "rdma", "rdma"}) {
    if (transport == std::string("rdma") && rdma_ == nullptr) continue;
    Write(weights_, bytes_ = RandomBytes(bytes_.size(), bytes_[0] + 256));
    const ckpt::Report report = Must(arena_.Suspend(url_, {.transport = transport}));
    EXPECT_EQ(report.transport, transport);
    EXPECT_EQ(report.bytes_sent, bytes_.size());
    EXPECT_EQ(LinksAndDevices(), before) << transport;
    EXPECT_EQ(Must(arena_.Resume({.transport = transport})).transport, transport);
    EXPECT_TRUE(Intact());
  }
}

TEST_F(Arena, GivesUpItsMemoryAndSavesOnlyWhatIsKept) {
  void* cache = Must(arena_.Allocate(64 * kMiB, {.discard = true}));
  void* freed = Must(arena_.Allocate(1));
  Write(cache, "keys");
  const size_t free = FreeOnGpu();
  const ckpt::Report report = Must(arena_.Suspend(url_));
  EXPECT_GE(FreeOnGpu(), free + 90 * kMiB);
  EXPECT_EQ(report.bytes, bytes_.size() + 1);
  EXPECT_EQ(report.bytes_discarded, 64 * kMiB);
  EXPECT_FAILS(arena_.Allocate(1), ckpt::Code::kConflict, "is suspended");
  EXPECT_FAILS(arena_.Suspend(url_), ckpt::Code::kConflict, "already suspended");
  EXPECT_OK(arena_.Free(freed));
  EXPECT_EQ(Must(arena_.Resume()).bytes, bytes_.size());
  EXPECT_TRUE(Intact());
  EXPECT_EQ(Read(cache, 4), std::string(4, '\0'));
  EXPECT_FAILS(arena_.Resume(), ckpt::Code::kConflict, "not suspended");
}

TEST_F(Arena, SendsOnlyWhatChangedAndRemovesWhatIsSpent) {
  ASSERT_OK(arena_.Suspend(url_));
  ASSERT_OK(arena_.Resume());
  EXPECT_THAT(Stored(), ElementsAre("0"));
  EXPECT_EQ(Must(arena_.Suspend(url_)).bytes_sent, 0);
  EXPECT_THAT(Stored(), ElementsAre("1 pinned"));
  ASSERT_OK(arena_.Resume({.keep = true}));
  bytes_.back() ^= 1;
  Write(weights_, bytes_);
  EXPECT_EQ(Must(arena_.Suspend(url_ + "@7")).bytes_sent, 5);  // The last block.
  EXPECT_THAT(Stored(), ElementsAre("1 pinned", "7 pinned"));
  ASSERT_OK(arena_.Resume());
  EXPECT_TRUE(Intact());
}

TEST_F(Arena, ResumesItsOwnCheckpointWhateverElseIsSaved) {
  ASSERT_OK(arena_.Suspend(url_));
  ckpt::Run run = Must(ckpt::Run::Open(url_, {.keep_last = 1}));
  ASSERT_OK(Must(run.StartSave(1, {})).WaitDurable());
  server_.reset();
  EXPECT_FAILS(arena_.Resume(), ckpt::Code::kUnavailable, "still suspended");
  StartServer();
  EXPECT_EQ(Must(arena_.Resume()).step, 0);
  EXPECT_TRUE(Intact());
}

TEST_F(Arena, AFailedSuspendLeavesTheMemory) {
  EXPECT_FAILS(arena_.Suspend("store/arena"), ckpt::Code::kInvalidArgument, "ckpt://");
  EXPECT_FAILS(arena_.Suspend(url_, {.progress = [](uint64_t, uint64_t) { return false; }}),
               ckpt::Code::kCancelled, "");
  // After the server has checked every byte, only the arena's own look can tell.
  const auto write_late = [&](uint64_t done, uint64_t total) {
    if (done == total) {
      NewArena();  // For this thread's context.
      Write(weights_, "late");
    }
    return true;
  };
  EXPECT_FAILS(arena_.Suspend(url_, {.progress = write_late}), ckpt::Code::kAborted,
               "changed while");
  bytes_.replace(0, 4, "late");
  EXPECT_THAT(Stored(), ElementsAre());
  server_.reset();
  EXPECT_FAILS(arena_.Suspend(url_), ckpt::Code::kUnavailable, "cannot reach");
  EXPECT_TRUE(Intact());
}

TEST_F(Arena, AResumeOnAFullGpuCanBeTriedAgain) {
  ASSERT_OK(arena_.Allocate(256 * kMiB, {.discard = true}));
  ASSERT_OK(arena_.Suspend(url_));
  {
    ckpt::Arena other = NewArena();
    ASSERT_OK(other.Allocate(FreeOnGpu() - 200 * kMiB));
    const size_t free = FreeOnGpu();
    EXPECT_FAILS(arena_.Resume(), ckpt::Code::kNoSpace, "out of memory");
    EXPECT_EQ(FreeOnGpu(), free);
  }
  EXPECT_THAT(Stored(), ElementsAre("0 pinned"));
  ASSERT_OK(arena_.Resume());
  EXPECT_TRUE(Intact());
}

TEST_F(Arena, RefusesBadArguments) {
  EXPECT_FAILS(ckpt::Arena::Create(99), ckpt::Code::kInvalidArgument, "no GPU 99");
  EXPECT_FAILS(arena_.Allocate(0), ckpt::Code::kInvalidArgument, "0 bytes");
  EXPECT_FAILS(arena_.Allocate(SIZE_MAX), ckpt::Code::kInvalidArgument, "cannot allocate");
  EXPECT_FAILS(arena_.Free(&bytes_), ckpt::Code::kInvalidArgument, "not one that this arena");
  EXPECT_EQ(ckpt_arena_pool_allocate(1, 0, nullptr), nullptr);
  ASSERT_OK(arena_.Free(weights_));
  EXPECT_EQ(Must(arena_.Suspend(url_)).bytes, 0);
  EXPECT_OK(arena_.Resume());
}

TEST_F(Arena, APoolsMemoryOutlivesTheHandle) {
  ckpt_arena* handle = nullptr;
  ASSERT_OK(ckpt::Status::From(ckpt_arena_create(0, &handle)));
  ASSERT_OK(ckpt::Status::From(ckpt_arena_pool_choose(handle, 0)));
  const size_t free = FreeOnGpu();
  void* data = ckpt_arena_pool_allocate(20 * kMiB, 0, nullptr);
  ckpt_arena_destroy(handle);
  Write(data, "alive");
  EXPECT_EQ(Read(data, 5), "alive");
  ckpt_arena_pool_free(data, 20 * kMiB, 0, nullptr);
  EXPECT_EQ(FreeOnGpu(), free);
}

}  // namespace
}  // namespace ckptd::test
