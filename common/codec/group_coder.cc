#include "common/codec/group_coder.h"

#include <cstring>

#include "common/codec/group.h"

namespace ckptd {
namespace {

template <typename Byte>
struct HostBytes {
  Byte* start;

  Quad Load(uint32_t at) const {
    Quad quad;
    std::memcpy(quad.data(), start + at, sizeof(quad));
    return quad;
  }
  void Store(uint32_t at, const Quad& quad) const {
    std::memcpy(start + at, quad.data(), sizeof(quad));
  }
};

uint32_t EncodePortably(BlockKind kind, uint32_t base, BlockSections sections, const std::byte* raw,
                        std::byte* stored, uint8_t* escapes) {
  return WithKind(kind, [&]<BlockKind Kind>() {
    uint32_t count = 0;
    for (uint32_t group = 0; group < sections.groups; ++group) {
      const SplitGroup split = Split<Kind>(HostBytes<const std::byte>{raw}, group, base, sections,
                                           HostBytes<std::byte>{stored});
      std::memcpy(stored + sections.codes + group * sizeof(CodePlanes), split.planes.data(),
                  sizeof(CodePlanes));
      split.ForEachEscape([&](uint32_t exponent) { escapes[count++] = exponent; });
    }
    return count;
  });
}

uint32_t DecodePortably(BlockKind kind, uint32_t base, BlockSections sections,
                        const std::byte* stored, const uint8_t* escapes, std::byte* raw) {
  return WithKind(kind, [&]<BlockKind Kind>() {
    uint32_t count = 0;
    for (uint32_t group = 0; group < sections.groups; ++group) {
      CodePlanes planes;
      std::memcpy(planes.data(), stored + sections.codes + group * sizeof(planes), sizeof(planes));
      Join<Kind>(HostBytes<const std::byte>{stored}, sections, group,
                 ExponentsOf(planes, base, [&]() -> uint32_t { return escapes[count++]; }),
                 HostBytes<std::byte>{raw});
    }
    return count;
  });
}

}  // namespace

const GroupCoder& PortableCoder() {
  static constexpr GroupCoder kCoder = {EncodePortably, DecodePortably};
  return kCoder;
}

const GroupCoder& FastestCoder() {
  static const GroupCoder* const avx2 = Avx2Coder();
  return avx2 != nullptr ? *avx2 : PortableCoder();
}

}  // namespace ckptd
