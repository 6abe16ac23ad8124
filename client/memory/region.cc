#include "client/memory/region.h"

#include <cmath>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "common/layout/box.h"
#include "common/limits.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

Shape DenseStrides(const Shape& shape) {
  Shape strides(shape.size(), 1);
  for (size_t axis = shape.size(); axis > 1; --axis) {
    strides[axis - 2] = strides[axis - 1] * shape[axis - 1];
  }
  return strides;
}

}  // namespace

absl::Status CheckStrides(const Shape& shape, const Shape& strides, uint32_t bits) {
  if (strides.empty() || Box::Whole(shape).Elements() == 0) return absl::OkStatus();
  const Shape dense = DenseStrides(shape);
  double reach = 0;
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    if (bits % 8 != 0 && strides[axis] != dense[axis]) {
      return Error(Code::kInvalidArgument, "a view of ", bits, "-bit elements must be dense");
    }
    reach += std::fabs(static_cast<double>(strides[axis])) * static_cast<double>(shape[axis]);
  }
  if (reach * bits / 8 <= static_cast<double>(kMaxTensorBytes * kMaxDimensions)) {
    return absl::OkStatus();
  }
  return Error(Code::kInvalidArgument, "the strides ", FormatShape(strides),
               " reach beyond any memory");
}

Pattern Pattern::Of(const Box& box, const Shape& shape, const Shape& strides, uint32_t bits) {
  if (box.Elements() == 0) return {};
  // In bits until the end, since the elements of a row may share bytes.
  const Shape steps = strides.empty() ? DenseStrides(shape) : strides;
  Pattern pattern{.run = bits};
  for (size_t axis = shape.size(); axis-- > 0;) {
    if (shape[axis] == 1) continue;
    const int64_t stride = steps[axis] * bits;
    const auto count = static_cast<uint64_t>(box.size[axis]);
    pattern.start += box.offset[axis] * stride;
    if (count == 1) continue;
    Axis* inner = pattern.dense() ? nullptr : &pattern.axes.back();
    if (inner == nullptr && std::cmp_equal(stride, pattern.run)) {
      pattern.run *= count;
    } else if (inner != nullptr && stride == inner->stride * static_cast<int64_t>(inner->count)) {
      inner->count *= count;
    } else {
      pattern.axes.push_back({count, stride});
    }
  }
  pattern.start /= 8;
  pattern.run /= 8;
  for (Axis& axis : pattern.axes) axis.stride /= 8;
  return pattern;
}

uint64_t Pattern::bytes() const {
  uint64_t total = run;
  for (const Axis& axis : axes) total *= axis.count;
  return total;
}

int64_t Pattern::OffsetOf(uint64_t position) const {
  if (dense()) return start + static_cast<int64_t>(position);
  int64_t offset = start + static_cast<int64_t>(position % run);
  uint64_t index = position / run;
  for (const Axis& axis : axes) {
    offset += static_cast<int64_t>(index % axis.count) * axis.stride;
    index /= axis.count;
  }
  return offset;
}

Range Region::Addresses() const {
  const auto first = reinterpret_cast<uint64_t>(At(0));
  Range range{first, first + pattern.run};
  for (const Pattern::Axis& axis : pattern.axes)
    (axis.stride < 0 ? range.begin : range.end) += (axis.count - 1) * axis.stride;
  return range;
}

uint64_t CountBlocks(std::span<const Span> spans) {
  uint64_t blocks = 0;
  for (const Span& span : spans) blocks += BlockCount(span.length);
  return blocks;
}

std::vector<uint64_t> SnapshotOffsets(std::span<const Span> spans) {
  std::vector<uint64_t> offsets = {0};
  for (const Span& span : spans) {
    offsets.push_back(RoundUp(offsets.back() + span.length, kPieceAlignment));
  }
  return offsets;
}

}  // namespace ckptd::client
