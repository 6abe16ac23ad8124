#include "client/rdma/windows.h"

#include <array>
#include <cstddef>
#include <span>
#include <utility>
#include <vector>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace ckptd::client {
namespace {

TEST(CutIntoWindowsTest, JoinsOverlapsAndCutsAtTheLimit) {
  std::array<std::byte, 100> memory{};
  const std::span<std::byte> all(memory);
  const auto plan = [&](bool join_neighbours) {
    std::vector<std::pair<ptrdiff_t, size_t>> windows;
    for (const auto window : CutIntoWindows(
             {all.subspan(50, 10), all.subspan(5, 25), all.subspan(0, 10), all.subspan(30, 5)}, 20,
             join_neighbours)) {
      windows.emplace_back(window.data() - all.data(), window.size());
    }
    return windows;
  };
  using testing::ElementsAre;
  using testing::Pair;
  EXPECT_THAT(plan(false), ElementsAre(Pair(0, 20), Pair(20, 10), Pair(30, 5), Pair(50, 10)));
  EXPECT_THAT(plan(true), ElementsAre(Pair(0, 20), Pair(20, 15), Pair(50, 10)));
}

}  // namespace

}  // namespace ckptd::client
