#include "common/parallel.h"

#include <algorithm>
#include <string>
#include <vector>

#include "gtest/gtest.h"

namespace ckptd {
namespace {

TEST(InParallel, VisitsEachNumberOnce) {
  for (const size_t count : {0, 1, 7, 8, 1000}) {
    std::vector<int> visits(count);
    const absl::Status status = InParallel(count, 7, [&](size_t begin, size_t end) {
      while (begin < end) ++visits[begin++];
      return absl::OkStatus();
    });
    EXPECT_TRUE(status.ok());
    EXPECT_EQ(std::ranges::count(visits, 1), count);
  }
}

TEST(InParallel, ReturnsTheFirstFailure) {
  const absl::Status status = InParallel(1000, 10, [](size_t begin, size_t /*end*/) {
    return begin < 500 ? absl::OkStatus() : absl::AbortedError(std::to_string(begin));
  });
  EXPECT_EQ(status.message(), "500");
}

}  // namespace
}  // namespace ckptd
