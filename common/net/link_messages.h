// Helpers for the messages of link.proto.
#ifndef CKPTD_COMMON_NET_LINK_MESSAGES_H_
#define CKPTD_COMMON_NET_LINK_MESSAGES_H_

#include <array>
#include <cstdint>
#include <numeric>
#include <span>
#include <string>

#include "ckptd/link.pb.h"
#include "common/status.h"

namespace ckptd {

inline constexpr char kGds[] = "gds";
inline constexpr char kShm[] = "shm";
inline constexpr char kRdma[] = "rdma";
inline constexpr char kTcp[] = "tcp";
// Fastest first.
inline constexpr std::array<const char*, 4> kTransports = {kGds, kShm, kRdma, kTcp};

template <typename Message>
absl::StatusOr<Message> ParseLinkMessage(const std::string& bytes) {
  Message message;
  if (!message.ParseFromString(bytes)) return absl::InternalError("a malformed link message");
  return message;
}

// The default leaves room for the rest of any message.
inline void SetFailure(const absl::Status& status, v1::Failure& failure, size_t longest = 8192) {
  failure.set_code(static_cast<int32_t>(status.code()));
  failure.set_message(std::string(status.message().substr(0, longest)));
}

// OK for a Failure that was never set.
inline absl::Status ToStatus(const v1::Failure& failure) {
  return {static_cast<Code>(failure.code()), failure.message()};
}

// The bytes of a piece, its runs joined.
inline uint64_t PieceBytes(const v1::Piece& piece) {
  return (uint64_t{piece.repeats()} + 1) * piece.length();
}

inline std::span<const uint32_t> BlockSizesOf(const v1::Piece& piece) {
  return {piece.block_sizes().data(), static_cast<size_t>(piece.block_sizes_size())};
}

// What it takes on the link, and in a put also in the slot and the pack.
inline uint64_t LinkBytes(const v1::Piece& piece) {
  const std::span<const uint32_t> sizes = BlockSizesOf(piece);
  return sizes.empty() ? PieceBytes(piece)
                       : std::accumulate(sizes.begin(), sizes.end(), uint64_t{0});
}

}  // namespace ckptd

#endif  // CKPTD_COMMON_NET_LINK_MESSAGES_H_
