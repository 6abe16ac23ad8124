#include "common/memory_limit.h"

#include "gtest/gtest.h"
#include "tests/support/checks.h"

namespace ckptd {
namespace {

TEST(MemoryLimitTest, IsTheLowestOfTheGroupAndThoseAboveIt) {
  const test::TempDir root;
  EXPECT_GT(MemoryLimit(root.path()), 3000);
  test::WriteFile(root / "proc/self/cgroup", "0::/slice/job\n");
  test::WriteFile(root / "sys/fs/cgroup/slice/job/memory.max", "max\n");
  test::WriteFile(root / "sys/fs/cgroup/slice/memory.max", "3000\n");
  EXPECT_EQ(MemoryLimit(root.path()), 3000);
  test::WriteFile(root / "proc/self/cgroup", "5:cpu:/\n4:memory:/docker/not-visible\n");
  test::WriteFile(root / "sys/fs/cgroup/memory/memory.limit_in_bytes", "2000\n");
  EXPECT_EQ(MemoryLimit(root.path()), 2000);
}

}  // namespace

}  // namespace ckptd
