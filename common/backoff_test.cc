#include "common/backoff.h"

#include <cstdint>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/support/checks.h"

namespace ckptd {
namespace {

TEST(BackoffTest, PausesDoubleUpToTheLongestAndStartOverAtAReset) {
  Backoff backoff({absl::Milliseconds(10), absl::Milliseconds(50)});
  std::vector<int64_t> pauses(6);
  for (int64_t& pause : pauses) pause = absl::ToInt64Milliseconds(backoff.Next());
  EXPECT_THAT(pauses, testing::ElementsAre(0, 10, 20, 40, 50, 50));
  backoff.Reset();
  EXPECT_EQ(backoff.Next(), absl::ZeroDuration());
}

TEST(BackoffTest, ACancelCheckEndsALongPause) {
  Backoff backoff({absl::Hours(1), absl::Hours(1)});
  backoff.Next();
  EXPECT_FAILS(backoff.Pause([] { return absl::CancelledError("enough"); }), Code::kCancelled,
               "enough");
}

TEST(BackoffTest, RetryEndsAtASuccessOrAtAFailureThatWillNotPass) {
  int tries = 0;
  const auto attempt = [&] {
    if (++tries % 3 != 0) return absl::UnavailableError("away");
    return tries == 3 ? absl::OkStatus() : absl::DataLossError("gone");
  };
  EXPECT_OK(Retry({}, attempt, absl::IsUnavailable));
  EXPECT_FAILS(Retry({}, attempt, absl::IsUnavailable), Code::kDataLoss, "gone");
  EXPECT_EQ(tries, 6);
}

}  // namespace

}  // namespace ckptd
