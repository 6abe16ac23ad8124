#include "server/rpc/peer_labels.h"

#include <utility>

#include "absl/strings/str_replace.h"

namespace ckptd::server {

void PeerLabels::Add(int fd, const HostPort& peer, std::string label) {
  const absl::MutexLock lock(&mutex_);
  const auto earlier = by_peer_.find(std::exchange(peer_of_[fd], peer.ToString()));
  if (earlier != by_peer_.end() && earlier->second.fd == fd) by_peer_.erase(earlier);
  by_peer_[peer.ToString()] = {fd, std::move(label)};
}

std::string PeerLabels::Find(absl::string_view peer) const {
  const std::string address =
      absl::StrReplaceAll(peer.substr(peer.find(':') + 1), {{"%5B", "["}, {"%5D", "]"}});
  const absl::MutexLock lock(&mutex_);
  const auto found = by_peer_.find(address);
  return found == by_peer_.end() ? address.substr(0, address.rfind(':')) : found->second.text;
}

}  // namespace ckptd::server
