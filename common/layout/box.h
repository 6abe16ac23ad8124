// The geometry of shards: boxes within a tensor.
#ifndef CKPTD_COMMON_LAYOUT_BOX_H_
#define CKPTD_COMMON_LAYOUT_BOX_H_

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "common/status.h"

namespace ckptd {

using Shape = absl::InlinedVector<int64_t, 4>;

// Such as "[512, 4096]".
std::string FormatShape(std::span<const int64_t> shape);

// The size of a dense tensor. Fails if that is past the limits, or is not a whole number of bytes.
absl::StatusOr<uint64_t> TensorBytes(std::span<const int64_t> shape, uint32_t bits);

struct Box {
  Shape offset;
  Shape size;

  static Box Whole(const Shape& shape) { return {Shape(shape.size(), 0), shape}; }

  uint64_t Elements() const;
  // Such as "[0:512, 0:4096]".
  std::string ToString() const;

  bool operator==(const Box&) const = default;
};

// The box must lie within a valid shape. With a sub-byte type, a box that is not the whole tensor
// must also have rows that start and end on byte boundaries. The functions below rely on this.
absl::Status CheckBox(const Box& box, const Shape& shape, uint32_t bits);

// Boxes of at most `most` elements that follow one another in row-major order, and cover the shape.
std::vector<Box> SplitInOrder(const Shape& shape, uint64_t most);

// Nothing, if they share no element.
std::optional<Box> Intersect(const Box& a, const Box& b);

// FailedPrecondition unless every element of the shape is in exactly one box.
absl::Status CheckCover(std::vector<Box> boxes, const Shape& shape);

}  // namespace ckptd

#endif  // CKPTD_COMMON_LAYOUT_BOX_H_
