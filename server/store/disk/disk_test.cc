// The Disk conformance suite.

#include "server/store/disk/disk.h"

#include <poll.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "common/limits.h"
#include "common/pages.h"
#include "common/wait.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "server/store/disk/posix_disk.h"
#include "server/store/disk/uring_queue.h"
#include "tests/support/checks.h"
#include "tests/support/fake_disk.h"

namespace ckptd::server {
namespace {

using test::Must;

class DiskSuite : public testing::TestWithParam<std::string> {
 protected:
  DiskSuite() {
    if (GetParam() == "fake") {
      root_ = "/root";
      disk_ = std::make_unique<test::FakeDisk>(std::vector{root_});
    } else {
      disk_ = NewPosixDisk(GetParam() == "io_uring" ? IoEngine::kUring : IoEngine::kThreads);
    }
  }

  test::TempDir directory_;
  std::string root_ = directory_.path();
  std::unique_ptr<Disk> disk_;
};

std::map<uint64_t, absl::Status> Collect(IoQueue& queue, size_t count) {
  std::map<uint64_t, absl::Status> outcomes;
  while (outcomes.size() < count && Await(queue.fd(), POLLIN, {absl::Minutes(1)}).ok()) {
    for (const IoQueue::Completion& done : queue.Reap()) outcomes[done.tag] = done.status;
  }
  return outcomes;
}

TEST_P(DiskSuite, NamesComeAndGoWhileFilesStayReadable) {
  const std::string a = root_ + "/a";
  const std::string b = root_ + "/b";
  ASSERT_OK(WriteString(*Must(disk_->Create(a, Disk::Mode::kBuffered)), 2, "text"));
  EXPECT_FAILS(disk_->Create(a, Disk::Mode::kBuffered), Code::kInternal, "exists");
  ASSERT_OK(disk_->Create(b, Disk::Mode::kBuffered));
  ASSERT_OK(disk_->Rename(a, b));
  ASSERT_OK(disk_->SyncDirectory(root_));
  EXPECT_THAT(Must(disk_->List(root_)), testing::ElementsAre("b"));
  const std::shared_ptr<File> file = Must(disk_->Open(b, Disk::Mode::kBuffered));
  for (int i = 0; i < 2; ++i) ASSERT_OK(disk_->Remove(b));
  EXPECT_EQ(Must(ReadString(*file, 1, 5)), std::string("\0text", 5));
  EXPECT_FAILS(ReadString(*file, 2, 5), Code::kDataLoss, "shorter");
  EXPECT_FAILS(disk_->Open(b, Disk::Mode::kBuffered), Code::kInternal, "No such file");
}

TEST_P(DiskSuite, ADirectoryHasOneLock) {
  auto lock = Must(disk_->LockDirectory(root_));
  EXPECT_FAILS(disk_->LockDirectory(root_), Code::kInternal, "in use");
  lock.reset();
  EXPECT_OK(disk_->LockDirectory(root_));
}

TEST_P(DiskSuite, AQueueCompletesMoreRequestsThanItsDepth) {
  if (GetParam() == "io_uring" && !NewUringQueue().ok()) {
    // The guest's kernel has it, and its tests all go through it.
    EXPECT_FAILS(disk_->NewQueue(), Code::kInternal, "io_uring");
    return;
  }
  constexpr size_t kCount = 200;
  constexpr size_t kSize = 2 * kDiskAlignment;
  const std::string bytes = test::RandomBytes(kCount * kSize, 1);
  const Pages pages = Must(Pages::Allocate(bytes.size()));
  std::memcpy(pages.bytes().data(), bytes.data(), bytes.size());
  const std::shared_ptr<File> file = Must(disk_->Create(root_ + "/pack", Disk::Mode::kDirect));
  ASSERT_OK(file->Allocate(2 * bytes.size()));
  const std::unique_ptr<IoQueue> queue = Must(disk_->NewQueue());
  for (const bool write : {true, false}) {
    for (size_t i = 0; i < kCount; ++i) {
      queue->Submit({write, file, i * kSize, pages.bytes().subspan(i * kSize, kSize), i});
    }
    const auto outcomes = Collect(*queue, kCount);
    ASSERT_EQ(outcomes.size(), kCount);
    for (const auto& [tag, outcome] : outcomes) EXPECT_OK(outcome);
    EXPECT_EQ(std::memcmp(pages.bytes().data(), bytes.data(), bytes.size()), 0);
    std::ranges::fill(pages.bytes(), std::byte{0});
  }
  ASSERT_OK(file->Truncate(kSize));
  queue->Submit({false, file, 0, pages.bytes(), 7});
  EXPECT_FAILS(Collect(*queue, 1).at(7), Code::kDataLoss, "shorter");
}

INSTANTIATE_TEST_SUITE_P(All, DiskSuite, testing::Values("io_uring", "threads", "fake"));

}  // namespace
}  // namespace ckptd::server
