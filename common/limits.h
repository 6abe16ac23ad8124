// Sizes that the format and the protocol fix, and the limits on what users may bring.
#ifndef CKPTD_COMMON_LIMITS_H_
#define CKPTD_COMMON_LIMITS_H_

#include <cstddef>
#include <cstdint>

namespace ckptd {

inline constexpr char kVersion[] = "0.1.0";
inline constexpr uint32_t kProtocolVersion = 2;
// The details of every failed call that ckptd itself answers.
inline constexpr char kAnsweredByServer[] = "ckptd";
inline constexpr char kControlService[] = "ckptd.v1.Control";
// A client of a cluster sends its id in this header, and any other store refuses the call.
inline constexpr char kClusterHeader[] = "ckptd-cluster";
inline constexpr uint16_t kDefaultPort = 7470;

inline constexpr uint64_t kKiB = uint64_t{1} << 10;
inline constexpr uint64_t kMiB = uint64_t{1} << 20;
inline constexpr uint64_t kGiB = uint64_t{1} << 30;

// Each block of a shard, counted from the shard's start, has one digest.
inline constexpr uint64_t kBlockBytes = 64 * kKiB;
// Disk reads and writes start and end on multiples of this, as O_DIRECT needs.
inline constexpr uint64_t kDiskAlignment = 4 * kKiB;
// Pieces that share a slot start on multiples of this.
inline constexpr uint64_t kPieceAlignment = 64;

inline constexpr uint64_t kSlotBytes = 4 * kMiB;
inline constexpr uint32_t kSlotsPerLane = 4;
inline constexpr uint64_t kLaneBytes = kSlotsPerLane * kSlotBytes;
inline constexpr size_t kMaxPiecesPerSlot = 512;
// Raw pieces can have no more. Encoded ones are held to it.
inline constexpr size_t kMaxBlocksPerSlot = kSlotBytes / kBlockBytes + kMaxPiecesPerSlot;
inline constexpr size_t kMaxDirectPieces = 64;  // In a request for places in files.
inline constexpr size_t kMaxLinkMessageBytes = 48 * kKiB;
inline constexpr int kMaxRequestBytes = 2 * kMiB;
inline constexpr int kMaxReplyBytes = 64 * kMiB;
inline constexpr int kMaxLinksPerSession = 256;
// A page of a manifest or a listing is closed once it has this many bytes.
inline constexpr size_t kPageBytes = 1 * kMiB;

inline constexpr size_t kMaxRunNameBytes = 512;
inline constexpr size_t kMaxNameBytes = 16 * kKiB;
inline constexpr size_t kMaxDimensions = 64;
inline constexpr size_t kMaxMetrics = 64;
inline constexpr size_t kMaxMetricNameBytes = 128;
inline constexpr int32_t kMaxWorldSize = 1 << 20;
inline constexpr uint32_t kMaxReplicas = 16;
inline constexpr uint64_t kMaxTensorBytes = uint64_t{1} << 50;
// The sizes of a larger shard's blocks might not fit one part of a manifest.
inline constexpr uint64_t kMaxEncodedShardBytes = 256 * kGiB;
// A larger shard is sent whole whenever it has changed, for the same reason.
inline constexpr uint64_t kMaxPatchedShardBytes = 64 * kGiB;

constexpr uint64_t RoundDown(uint64_t value, uint64_t unit) { return value / unit * unit; }
constexpr uint64_t RoundUp(uint64_t value, uint64_t unit) {
  return RoundDown(value + unit - 1, unit);
}
constexpr uint64_t BlockCount(uint64_t bytes) { return (bytes + kBlockBytes - 1) / kBlockBytes; }

}  // namespace ckptd

#endif  // CKPTD_COMMON_LIMITS_H_
