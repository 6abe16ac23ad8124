#include "common/layout/box.h"

#include <algorithm>
#include <array>
#include <cstdint>
#include <random>
#include <vector>

#include "gtest/gtest.h"
#include "tests/support/checks.h"

namespace ckptd {
namespace {

TEST(BoxTest, SizesCannotOverflowOrEndWithinAByte) {
  EXPECT_EQ(test::Must(TensorBytes(Shape{}, 32)), 4);
  EXPECT_EQ(test::Must(TensorBytes(Shape{INT64_MAX, INT64_MAX, 0}, 32)), 0);
  EXPECT_EQ(test::Must(TensorBytes(Shape{2, 2}, 6)), 3);
  EXPECT_FAILS(TensorBytes(Shape{3}, 4), Code::kInvalidArgument, "ends within a byte");
  EXPECT_FAILS(TensorBytes(Shape{1LL << 32, 1LL << 32}, 8), Code::kInvalidArgument, "limit");
  EXPECT_FAILS(TensorBytes(Shape{-1}, 8), Code::kInvalidArgument, "negative");
  EXPECT_FAILS(CheckBox({{INT64_MAX}, {2}}, {4}, 8), Code::kInvalidArgument, "does not lie within");
  EXPECT_FAILS(CheckBox({{1}, {2}}, {4}, 4), Code::kInvalidArgument, "byte boundaries");
}

TEST(BoxTest, CoverAgreesWithCountingEachElement) {
  std::mt19937 random(1);
  int exact = 0;
  for (int round = 0; round < 5000; ++round) {
    std::vector<Box> boxes(1 + random() % 3);
    std::array<int, 6> counts{};
    for (Box& box : boxes) {
      for (const int64_t length : {2, 3}) {
        box.offset.push_back(static_cast<int64_t>(random() % length));
        box.size.push_back(static_cast<int64_t>(1 + random() % (length - box.offset.back())));
      }
      for (int64_t i = 0; i < box.size[0] * box.size[1]; ++i) {
        ++counts[(box.offset[0] + i / box.size[1]) * 3 + box.offset[1] + i % box.size[1]];
      }
    }
    const bool covered = std::ranges::count(counts, 1) == 6;
    exact += covered ? 1 : 0;
    ASSERT_EQ(CheckCover(boxes, {2, 3}).ok(), covered) << round;
  }
  EXPECT_GT(exact, 50);
}

TEST(BoxTest, SplitsInRowMajorOrder) {
  for (const Shape& shape : {Shape{}, Shape{7}, Shape{1, 30}, Shape{3, 4, 5}, Shape{4, 0}}) {
    for (const uint64_t most : {1, 4, 7, 20, 41, 100}) {
      uint64_t next = 0;
      const std::vector<Box> boxes = SplitInOrder(shape, most);
      for (const Box& box : boxes) {
        uint64_t first = 0;
        for (size_t axis = 0; axis < shape.size(); ++axis)
          first = first * shape[axis] + box.offset[axis];
        EXPECT_EQ(first, next) << box.ToString();
        EXPECT_LE(box.Elements(), most);
        next += box.Elements();
      }
      EXPECT_OK(CheckCover(boxes, shape));
    }
  }
}

}  // namespace
}  // namespace ckptd
