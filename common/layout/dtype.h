// The data types that a tensor can have.
#ifndef CKPTD_COMMON_LAYOUT_DTYPE_H_
#define CKPTD_COMMON_LAYOUT_DTYPE_H_

#include <array>
#include <cstdint>
#include <string_view>

namespace ckptd {

struct DType {
  std::string_view name;  // As safetensors has it, and as it is stored.
  uint32_t bits;
};

// An entry's index is its ckpt_dtype, so the table only grows at the end.
inline constexpr auto kDTypes = std::to_array<DType>({
    {"", 0},        {"BOOL", 8},    {"U8", 8},      {"I8", 8},          {"U16", 16},
    {"I16", 16},    {"U32", 32},    {"I32", 32},    {"U64", 64},        {"I64", 64},
    {"F16", 16},    {"BF16", 16},   {"F32", 32},    {"F64", 64},        {"C64", 64},
    {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E8M0", 8}, {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8},
    {"F6_E2M3", 6}, {"F6_E3M2", 6}, {"F4", 4},
});

// 0 for an unknown name.
constexpr size_t DTypeIndex(std::string_view name) {
  for (size_t i = 1; i < kDTypes.size(); ++i) {
    if (kDTypes[i].name == name) return i;
  }
  return 0;
}

constexpr uint32_t DTypeBits(std::string_view name) { return kDTypes[DTypeIndex(name)].bits; }

}  // namespace ckptd

#endif  // CKPTD_COMMON_LAYOUT_DTYPE_H_
