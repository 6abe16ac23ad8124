#include "server/store/packs/budget.h"

#include "common/status.h"
#include "gtest/gtest.h"
#include "tests/support/checks.h"

namespace ckptd::server {
namespace {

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
