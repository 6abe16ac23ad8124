#include "server/store/packs/budget.h"

#include "common/status.h"
#include "gtest/gtest.h"
#include "server/memory_limit.h"
#include "tests/support/checks.h"

namespace ckptd::server {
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

TEST(BudgetTest, ARefusalPassesOnlyIfOthersHoldWhatIsNeeded) {
  Budget budget("the budget", 100, "raise it");
  Charge other({&budget});
  Charge own({&budget});
  ASSERT_OK(other.Add(60));
  EXPECT_FAILS(own.Add(50), Code::kResourceExhausted, "raise it");
  budget.SetContended(true);
  EXPECT_FAILS(own.Add(50), Code::kUnavailable, "raise it");
  EXPECT_FAILS(own.Add(101), Code::kResourceExhausted, "raise it");
}

}  // namespace
}  // namespace ckptd::server
