#include "server/catalog/senders.h"

#include <algorithm>
#include <tuple>
#include <utility>

namespace ckptd::server {

void Senders::Offer(size_t content, uint64_t bytes, Holder holder, bool unchanged) {
  if (content >= contents_.size()) contents_.resize(content + 1);
  Content& offered = contents_[content];
  if (offered.sender || (!offered.holders.empty() && offered.holders.back().rank == holder.rank))
    return;
  if (offered.holders.empty()) offered_.push_back(content);
  offered.bytes = bytes;
  offered.unchanged = unchanged;
  offered.holders.push_back(holder);
}

uint64_t Senders::Assign(const std::function<bool(size_t content)>& wanted) {
  // Those with the least choice go first, and then the largest.
  std::ranges::stable_sort(offered_, {}, [&](size_t content) {
    return std::pair(contents_[content].holders.size(), ~contents_[content].bytes);
  });
  uint64_t total = 0;
  for (const size_t number : std::exchange(offered_, {})) {
    Content& content = contents_[number];
    const Holder chosen = std::ranges::min(
        content.holders, {}, [&](const Holder& one) { return ranks_[one.rank].load; });
    content.holders.clear();
    if (!wanted(number)) continue;
    content.sender = chosen.rank;
    Rank& rank = ranks_[chosen.rank];
    rank.load += content.bytes;
    rank.duties.push_back({chosen.index, chosen.layer, number});
    total += content.bytes;
  }
  return total;
}

std::vector<Senders::Duty> Senders::TakeDuties(int32_t rank) {
  std::vector<Duty> duties = std::exchange(ranks_[rank].duties, {});
  std::ranges::sort(duties, {}, [&](const Duty& duty) {
    return std::tuple(!contents_[duty.content].unchanged, duty.index, duty.layer);
  });
  return duties;
}

std::optional<int32_t> Senders::SenderOf(size_t content) const {
  return content < contents_.size() ? contents_[content].sender : std::nullopt;
}

}  // namespace ckptd::server
