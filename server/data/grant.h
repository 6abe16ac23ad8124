// What a ticket lets a data link do.
#ifndef CKPTD_SERVER_DATA_GRANT_H_
#define CKPTD_SERVER_DATA_GRANT_H_

#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "ckptd/link.pb.h"
#include "server/catalog/checkpoint_reader.h"
#include "server/catalog/save_transaction.h"

namespace ckptd::server {

struct PeerFile {
  std::shared_ptr<File> file;
  bool direct = false;  // It is the disk's own, so a queue can read it.
  PackHold hold;
};
using OpenForPeer = std::function<absl::StatusOr<PeerFile>(const std::string& file)>;

// Has a target to put into, a reader to get from, or files for another node. With none of these it
// is a probe's.
struct Grant {
  std::shared_ptr<PutTarget> put_target;
  int32_t rank = 0;
  std::shared_ptr<CheckpointReader> reader;
  OpenForPeer open_for_peer;
  // Who it is, and on which run. Nobody else may see what its links leave in a lane's slots.
  std::string owner;
  mutable std::atomic<int> waiting_links = 0;
  mutable std::atomic<int> lanes = 0;
  mutable std::atomic<uint64_t> uses = 0;  // Links, and pages of the manifest.

  bool probe() const { return put_target == nullptr && reader == nullptr && !open_for_peer; }
};

// The session owns its grant, and revokes it by letting go.
using Admit = std::function<absl::StatusOr<std::weak_ptr<const Grant>>(const v1::Hello& hello)>;

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_DATA_GRANT_H_
