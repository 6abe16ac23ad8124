// Converting between F64, F32, F16 and BF16. It rounds as PyTorch does: to the nearest, ties to
// even.
#ifndef CKPTD_CLIENT_FORMATS_FLOATS_H_
#define CKPTD_CLIENT_FORMATS_FLOATS_H_

#include <cstddef>
#include <cstdint>
#include <span>
#include <string>

#include "absl/strings/string_view.h"

namespace ckptd::client {

// "F16", "BF16" or "F32", from any of their usual names; or else empty.
std::string ParseFloatType(absl::string_view text);

bool IsConvertible(absl::string_view dtype);

// `to` is one that ParseFloatType gives. Neither end need be aligned. Returns how many finite
// values became infinite.
uint64_t ConvertFloats(absl::string_view from, std::span<const std::byte> bytes,
                       absl::string_view to, std::byte* out);

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_FORMATS_FLOATS_H_
