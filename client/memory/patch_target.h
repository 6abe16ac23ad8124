// Where the bytes of a stored shard are in the caller's memory. Kernels include this file too.
#ifndef CKPTD_CLIENT_MEMORY_PATCH_TARGET_H_
#define CKPTD_CLIENT_MEMORY_PATCH_TARGET_H_

#include <cstdint>

namespace ckptd::client {

// Runs of bytes along some axes, as in a Pattern. An axis has a `count` and a `stride`.
template <typename Axis>
struct Runs {
  uint64_t start;
  uint64_t run;
  const Axis* axes;  // Innermost first.
  uint32_t axis_count;
};

// The bytes at `from` in the shard are at the addresses `to`, in order. Returns the address of the
// shard's byte at `position`, or 0 if it is not among them.
template <typename Axis>
constexpr uint64_t AddressInTarget(const Runs<Axis>& from, const Runs<Axis>& to,
                                   uint64_t position) {
  if (position < from.start) return 0;
  position -= from.start;
  uint64_t runs = 0;
  for (uint32_t axis = from.axis_count; axis-- > 0;) {
    const uint64_t index = position / from.axes[axis].stride;
    if (index >= from.axes[axis].count) return 0;
    position -= index * from.axes[axis].stride;
    runs = runs * from.axes[axis].count + index;
  }
  if (position >= from.run) return 0;
  position += runs * from.run;
  if (to.axis_count == 0) return to.start + position;
  uint64_t address = to.start + position % to.run;
  runs = position / to.run;
  for (uint32_t axis = 0; axis < to.axis_count; ++axis) {
    address += runs % to.axes[axis].count * to.axes[axis].stride;
    runs /= to.axes[axis].count;
  }
  return address;
}

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_MEMORY_PATCH_TARGET_H_
