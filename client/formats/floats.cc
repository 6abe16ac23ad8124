#include "client/formats/floats.h"

#include <bit>
#include <cmath>
#include <cstring>

#include "absl/strings/ascii.h"

namespace ckptd::client {
namespace {

constexpr uint32_t kInfinity = 0x7F800000;

uint32_t ShiftToEven(uint32_t value, int bits) {
  return (value + (1U << (bits - 1)) - 1 + (value >> bits & 1)) >> bits;
}

struct BFloat {
  uint16_t bits;

  static BFloat From(float value) {
    const uint32_t rounded = ShiftToEven(std::bit_cast<uint32_t>(value), 16);
    return {static_cast<uint16_t>(std::isnan(value) ? 0x7FC0 : rounded)};
  }
  float value() const { return std::bit_cast<float>(uint32_t{bits} << 16); }
};

struct Half {
  // Between the two exponents' biases, in a float's bits.
  static constexpr uint32_t kRebias = (127 - 15) << 23;
  static constexpr uint32_t kInfinite = 0x7C00;
  uint16_t bits;

  static Half From(float value) {
    const float size = std::fabs(value);
    uint32_t rounded = 0;
    if (!(size < 65520.0F)) {
      rounded = std::isnan(value) ? 0x7E00 : kInfinite;
    } else if (size < 0x1p-14F) {
      // From 0.5 up, floats are as far apart as subnormal halves are, so the sum rounds it.
      rounded = std::bit_cast<uint32_t>(size + 0.5F) - std::bit_cast<uint32_t>(0.5F);
    } else {
      rounded = ShiftToEven(std::bit_cast<uint32_t>(size) - kRebias, 13);
    }
    return {static_cast<uint16_t>(rounded | (std::signbit(value) ? 0x8000 : 0))};
  }

  float value() const {
    const uint32_t size = bits & 0x7FFFU;
    const float plain = size < 0x400
                            ? static_cast<float>(size) * 0x1p-24F
                            : std::bit_cast<float>(size >= kInfinite ? size << 13 | kInfinity
                                                                     : (size << 13) + kRebias);
    return size == bits ? plain : -plain;
  }
};

template <typename Number>
struct Native {
  Number number;

  static Native From(float value) { return {value}; }
  Number value() const { return number; }
};

template <typename From, typename To>
uint64_t Convert(std::span<const std::byte> bytes, std::byte* out) {
  uint64_t overflows = 0;
  for (size_t at = 0; at < bytes.size() / sizeof(From); ++at) {
    From from{};
    std::memcpy(&from, &bytes[at * sizeof(From)], sizeof(From));
    const To to = To::From(static_cast<float>(from.value()));
    std::memcpy(out + at * sizeof(To), &to, sizeof(To));
    overflows += std::isinf(to.value()) && !std::isinf(from.value()) ? 1 : 0;
  }
  return overflows;
}

template <typename From>
uint64_t ConvertFrom(std::span<const std::byte> bytes, absl::string_view to, std::byte* out) {
  if (to == "F16") return Convert<From, Half>(bytes, out);
  return to == "BF16" ? Convert<From, BFloat>(bytes, out)
                      : Convert<From, Native<float>>(bytes, out);
}

}  // namespace

std::string ParseFloatType(absl::string_view text) {
  const std::string name = absl::AsciiStrToLower(text);
  if (name == "bf16" || name == "bfloat16") return "BF16";
  if (name == "f16" || name == "fp16" || name == "float16" || name == "half") return "F16";
  return name == "f32" || name == "fp32" || name == "float32" ? "F32" : "";
}

bool IsConvertible(absl::string_view dtype) {
  return dtype == "F64" || dtype == "F32" || dtype == "F16" || dtype == "BF16";
}

uint64_t ConvertFloats(absl::string_view from, std::span<const std::byte> bytes,
                       absl::string_view to, std::byte* out) {
  if (from == "F64") return ConvertFrom<Native<double>>(bytes, to, out);
  if (from == "F32") return ConvertFrom<Native<float>>(bytes, to, out);
  return from == "F16" ? ConvertFrom<Half>(bytes, to, out) : ConvertFrom<BFloat>(bytes, to, out);
}

}  // namespace ckptd::client
