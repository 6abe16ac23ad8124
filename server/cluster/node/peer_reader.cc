#include "server/cluster/node/peer_reader.h"

#include <algorithm>
#include <map>
#include <set>
#include <utility>

#include "common/limits.h"
#include "common/log.h"
#include "common/net/link_messages.h"
#include "common/pages.h"
#include "server/cluster/node/remote_file.h"

namespace ckptd::server {
namespace {

// A link may have to wait for a lane, and a call never does.
constexpr uint64_t kMostByCalls = kMiB;

class PeerReading {
 public:
  PeerReading(const cluster::ReadRequest& which, std::span<const Range> ranges,
              const TakeRange& take, Pages buffer)
      : which_(which), ranges_(ranges), take_(take), buffer_(std::move(buffer)) {
    for (size_t index = 0; index < ranges.size(); ++index) left_.insert(left_.end(), index);
  }

  bool done() const { return left_.empty() || !outcome_.ok(); }
  // Of the file and the taker, and not of a link.
  const absl::Status& outcome() const { return outcome_; }

  // Until it is done, or the other node wants its lane back.
  absl::Status OverLink(Socket& link, const WaitLimits& limits) {
    std::map<uint32_t, size_t> asked;  // By slot.
    auto next = left_.begin();
    for (bool yield = false; outcome_.ok();) {
      for (uint32_t slot = 0; slot < kSlotsPerLane && next != left_.end() && !yield; ++slot) {
        if (asked.try_emplace(slot, *next).second)
          RETURN_IF_ERROR(Ask(link, slot, *next++, limits));
      }
      if (asked.empty()) break;
      ASSIGN_OR_RETURN(const std::string message, link.ReceiveMessage(limits));
      ASSIGN_OR_RETURN(const v1::Reply reply, ParseLinkMessage<v1::Reply>(message));
      if (outcome_ = ToStatus(reply.failure()); !outcome_.ok()) break;
      const auto answered = asked.extract(reply.slot());
      if (answered.empty()) return absl::InternalError("a reply for a slot that is not in use");
      RETURN_IF_ERROR(link.ReceivePayload({BytesFor(answered.mapped())}, limits));
      Take(answered.mapped());
      yield = yield || reply.yield();
    }
    return absl::OkStatus();
  }

  void ByCalls(File& file) {
    while (!done()) {
      const size_t index = *left_.begin();
      outcome_ = file.Read(ranges_[index].begin, BytesFor(index));
      if (outcome_.ok()) Take(index);
    }
  }

 private:
  std::span<std::byte> BytesFor(size_t index) const {
    return buffer_.bytes().first(ranges_[index].length());
  }

  absl::Status Ask(Socket& link, uint32_t slot, size_t index, const WaitLimits& limits) const {
    v1::Request request;
    request.set_kind(v1::Request::FILE);
    request.set_slot(slot);
    request.set_file(which_.SerializeAsString());
    v1::Piece& piece = *request.add_pieces();
    piece.set_offset(ranges_[index].begin);
    piece.set_length(ranges_[index].length());
    return link.Send(request.SerializeAsString(), {}, limits);
  }

  void Take(size_t index) {
    outcome_ = take_(index, BytesFor(index));
    left_.erase(index);
  }

  const cluster::ReadRequest& which_;
  const std::span<const Range> ranges_;
  const TakeRange& take_;
  const Pages buffer_;
  std::set<size_t> left_;
  absl::Status outcome_;
};

}  // namespace

absl::Status ReadFromPeer(Peers& peers, const std::string& node, const cluster::ReadRequest& which,
                          std::span<const Range> ranges, const TakeRange& take) {
  uint64_t total = 0;
  for (const Range& range : ranges) total += range.length();
  if (total == 0) return absl::OkStatus();
  ASSIGN_OR_RETURN(Pages buffer,
                   Pages::Allocate(RoundUp(std::min(total, kSlotBytes), kDiskAlignment)));
  PeerReading reading(which, ranges, take, std::move(buffer));
  absl::Status linked;
  while (total > kMostByCalls && linked.ok() && !reading.done()) {
    absl::StatusOr<Socket> link = peers.OpenLink(node);
    linked = link.ok() ? reading.OverLink(*link, peers.link_limits()) : link.status();
  }
  reading.ByCalls(*OpenRemoteFile(peers, node, which));
  if (!linked.ok() && reading.outcome().ok())
    Log(Level::kWarning, "copied slowly, since a link to another node failed: ", linked.message());
  return reading.outcome();
}

Ranges InSlots(uint64_t bytes) {
  Ranges ranges;
  for (uint64_t at = 0; at < bytes; at += kSlotBytes)
    ranges.push_back({at, std::min(at + kSlotBytes, bytes)});
  return ranges;
}

}  // namespace ckptd::server
