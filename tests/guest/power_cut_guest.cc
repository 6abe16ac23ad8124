// The two halves of power_cut.sh, for the guest to run.
#include <filesystem>
#include <iostream>
#include <string>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/store/disk/posix_disk.h"
#include "tests/support/test_server.h"

namespace ckptd::test {
namespace {

constexpr int64_t kKeepLast = 3;

ckpt::State Blobs(std::array<std::string, 2>& blobs) {
  ckpt::State state;
  state.AddBlob("frozen", blobs.data());
  state.AddBlob("changing", &blobs[1]);
  return state;
}

std::array<std::string, 2> BytesOf(int64_t step) {
  return {RandomBytes(kMiB, 0), RandomBytes(5 * kMiB, step)};
}

class PowerCut : public testing::Test {
 protected:
  PowerCut() {
    std::filesystem::create_directory(folder_);
    server_ = Must(server::Server::Start(
        *disk_, {.data_directories = {folder_}, .listen = {"127.0.0.1", 0}, .lanes = 2}));
  }

  ckpt::Run Open() const {
    return Must(ckpt::Run::Open("ckpt://" + server_->address().ToString() + "/run",
                                {.keep_last = kKeepLast}));
  }

  const std::filesystem::path folder_ = std::filesystem::temp_directory_path() / "store";
  const std::unique_ptr<server::Disk> disk_ = server::NewPosixDisk(server::IoEngine::kUring);
  std::unique_ptr<server::Server> server_;
};

TEST_F(PowerCut, LosesNothingThatWasAcknowledged) {
  const int64_t acknowledged = std::stoll(std::getenv("CKPT_TEST_ACKNOWLEDGED"));
  ckpt::Run run = Open();
  const std::vector<int64_t> steps = Steps(run);
  ASSERT_GE(steps.size(), kKeepLast);
  EXPECT_GE(steps.back(), acknowledged);
  EXPECT_EQ(steps.back() - steps.end()[-kKeepLast], kKeepLast - 1);
  for (const int64_t step : steps) {
    std::array<std::string, 2> restored;
    ASSERT_OK(Must(run.Find(step)).Restore(Blobs(restored)));
    EXPECT_TRUE(restored == BytesOf(step)) << step;
  }
  ASSERT_OK(run.RemoveAll());
  EXPECT_TRUE(Eventually([&] { return std::filesystem::is_empty(folder_ / "packs"); }));
  EXPECT_TRUE(std::filesystem::is_empty(folder_ / "manifests"));
}

TEST_F(PowerCut, SavesUntilItComes) {
  ckpt::Run run = Open();
  for (int64_t step = 1; step < 10'000; ++step) {
    std::array<std::string, 2> bytes = BytesOf(step);
    ASSERT_OK(SaveState(run, step, Blobs(bytes)));
    std::cout << "acknowledged " << step << "\n" << std::flush;
  }
}

}  // namespace
}  // namespace ckptd::test
