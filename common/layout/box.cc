#include "common/layout/box.h"

#include <algorithm>

#include "absl/strings/str_join.h"
#include "common/limits.h"
#include "common/text.h"

namespace ckptd {
namespace {

// The axis on which the boxes are thinnest, so that a sweep along it compares the fewest pairs.
size_t SweepAxis(const std::vector<Box>& boxes, const Shape& shape) {
  std::vector<double> depth(shape.size());
  for (const Box& box : boxes) {
    for (size_t axis = 0; axis < shape.size(); ++axis) {
      depth[axis] += static_cast<double>(box.size[axis]) / static_cast<double>(shape[axis]);
    }
  }
  return std::ranges::min_element(depth) - depth.begin();
}

absl::Status CheckDisjoint(std::vector<Box>& boxes, const Shape& shape) {
  if (boxes.size() < 2) return absl::OkStatus();
  if (shape.empty()) return absl::FailedPreconditionError("a scalar has several shards");
  const size_t axis = SweepAxis(boxes, shape);
  std::ranges::sort(boxes, {}, [&](const Box& box) { return box.offset[axis]; });
  for (auto a = boxes.begin(); a != boxes.end(); ++a) {
    const int64_t end = a->offset[axis] + a->size[axis];
    for (auto b = a + 1; b != boxes.end() && b->offset[axis] < end; ++b) {
      if (Intersect(*a, *b)) {
        return Error(Code::kFailedPrecondition, "the shards ", a->ToString(), " and ",
                     b->ToString(), " overlap");
      }
    }
  }
  return absl::OkStatus();
}

}  // namespace

std::string FormatShape(std::span<const int64_t> shape) {
  return absl::StrCat("[", absl::StrJoin(shape, ", "), "]");
}

absl::StatusOr<uint64_t> TensorBytes(std::span<const int64_t> shape, uint32_t bits) {
  if (shape.size() > kMaxDimensions) {
    return Error(Code::kInvalidArgument, "it has ", shape.size(), " dimensions; the limit is ",
                 kMaxDimensions);
  }
  const auto bad = [&](absl::string_view why) {
    return Error(Code::kInvalidArgument, "the shape ", FormatShape(shape), " ", why);
  };
  if (std::ranges::any_of(shape, [](int64_t size) { return size < 0; })) {
    return bad("has a negative size");
  }
  if (std::ranges::count(shape, 0) > 0) return 0;
  uint64_t total = bits;
  for (const int64_t size : shape) {
    if (__builtin_mul_overflow(total, size, &total) || total / 8 > kMaxTensorBytes) {
      return bad(absl::StrCat("is larger than the limit of ", FormatBytes(kMaxTensorBytes)));
    }
  }
  if (total % 8 != 0) return bad(absl::StrCat("of ", bits, "-bit elements ends within a byte"));
  return total / 8;
}

uint64_t Box::Elements() const {
  uint64_t count = 1;
  for (const int64_t length : size) count *= length;
  return count;
}

std::string Box::ToString() const {
  std::string text = "[";
  for (size_t axis = 0; axis < size.size(); ++axis) {
    absl::StrAppend(&text, axis == 0 ? "" : ", ", offset[axis], ":", offset[axis] + size[axis]);
  }
  return text + "]";
}

absl::Status CheckBox(const Box& box, const Shape& shape, uint32_t bits) {
  RETURN_IF_ERROR(TensorBytes(shape, bits).status());
  bool inside = box.offset.size() == shape.size() && box.size.size() == shape.size();
  for (size_t axis = 0; inside && axis < shape.size(); ++axis) {
    inside = box.offset[axis] >= 0 && box.size[axis] >= 0 &&
             box.offset[axis] <= shape[axis] - box.size[axis];
  }
  if (!inside) {
    return Error(Code::kInvalidArgument, "a part of shape ", FormatShape(box.size), " at ",
                 FormatShape(box.offset), " does not lie within ", FormatShape(shape));
  }
  if (box.size == shape || box.Elements() == 0) return absl::OkStatus();
  for (const int64_t elements : {box.offset.back(), box.size.back(), shape.back()}) {
    if (elements * bits % 8 != 0) {
      return Error(Code::kInvalidArgument, "the rows of the part ", box.ToString(), " of ", bits,
                   "-bit elements do not start and end on byte boundaries");
    }
  }
  return absl::OkStatus();
}

std::vector<Box> SplitInOrder(const Shape& shape, uint64_t most) {
  std::vector<Box> boxes = {Box::Whole(shape)};
  if (boxes[0].Elements() == 0) return {};
  for (size_t axis = 0; boxes[0].Elements() > most; ++axis) {
    const auto rows =
        std::max<int64_t>(1, static_cast<int64_t>(most / (boxes[0].Elements() / shape[axis])));
    for (Box box : std::exchange(boxes, {})) {
      for (int64_t& at = box.offset[axis]; at < shape[axis]; at += rows) {
        box.size[axis] = std::min(rows, shape[axis] - at);
        boxes.push_back(box);
      }
    }
  }
  return boxes;
}

std::optional<Box> Intersect(const Box& a, const Box& b) {
  Box both;
  for (size_t axis = 0; axis < a.size.size(); ++axis) {
    const int64_t begin = std::max(a.offset[axis], b.offset[axis]);
    const int64_t end = std::min(a.offset[axis] + a.size[axis], b.offset[axis] + b.size[axis]);
    if (end <= begin) return std::nullopt;
    both.offset.push_back(begin);
    both.size.push_back(end - begin);
  }
  return both;
}

absl::Status CheckCover(std::vector<Box> boxes, const Shape& shape) {
  std::erase_if(boxes, [](const Box& box) { return box.Elements() == 0; });
  RETURN_IF_ERROR(CheckDisjoint(boxes, shape));
  uint64_t covered = 0;
  for (const Box& box : boxes) covered += box.Elements();
  const uint64_t all = Box::Whole(shape).Elements();
  if (covered == all) return absl::OkStatus();
  return Error(Code::kFailedPrecondition, "the shards leave a gap: they hold ", covered, " of the ",
               all, " elements of ", FormatShape(shape));
}

}  // namespace ckptd
