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

TEST(MemoryLimitTest, WhatIsFreeIsTheLeastOfTheHostAndTheGroupsWithoutTheirCache) {
  const test::TempDir root;
  test::WriteFile(root / "proc/meminfo", "MemFree: 1 kB\nMemAvailable: 8 kB\n");
  EXPECT_EQ(FreeMemory(root.path()), 8192);
  test::WriteFile(root / "proc/self/cgroup", "0::/job\n");
  test::WriteFile(root / "sys/fs/cgroup/job/memory.max", "3000\n");
  test::WriteFile(root / "sys/fs/cgroup/job/memory.current", "2500\n");
  test::WriteFile(root / "sys/fs/cgroup/job/memory.stat", "anon 2000\ninactive_file 400\n");
  EXPECT_EQ(FreeMemory(root.path()), 900);
  test::WriteFile(root / "proc/self/cgroup", "4:memory:/\n");
  test::WriteFile(root / "sys/fs/cgroup/memory/memory.limit_in_bytes", "2000\n");
  test::WriteFile(root / "sys/fs/cgroup/memory/memory.usage_in_bytes", "2100\n");
  EXPECT_EQ(FreeMemory(root.path()), 0);
}

}  // namespace

}  // namespace ckptd
