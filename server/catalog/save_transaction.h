// The storing side of one save.
#ifndef CKPTD_SERVER_CATALOG_SAVE_TRANSACTION_H_
#define CKPTD_SERVER_CATALOG_SAVE_TRANSACTION_H_

#include <cstdint>
#include <optional>

#include "ckptd/control.pb.h"
#include "ckptd/link.pb.h"
#include "common/status.h"
#include "server/catalog/pending_checkpoint.h"
#include "server/store/packs/pack_writer.h"

namespace ckptd::server {

inline absl::Status NoCluster() {
  return absl::InvalidArgumentError("this ckptd is not a node of a cluster");
}

// Where the puts of a link go. Thread-safe.
class PutTarget {
 public:
  virtual ~PutTarget() = default;

  // Checks the put, and finds room for a slot of `bytes`.
  virtual absl::StatusOr<PackLocation> FindRoom(int32_t rank, const v1::Request& put,
                                                uint64_t bytes) = 0;
  // The put was written to its place. It may land twice, when a link broke before its reply.
  virtual void Landed(int32_t rank, const v1::Request& put, const PackLocation& location,
                      v1::Reply& reply) = 0;
  // Returns what the client is to be told.
  virtual absl::Status WriteFailed(const PackLocation& /*location*/, const absl::Status& why) {
    return why;
  }
};

// Dropping it frees what was stored, unless that was committed. Thread-safe.
class SaveTransaction : public PutTarget {
 public:
  // Every rank calls it before all else. It may be slow, the first time.
  virtual absl::Status Open() = 0;
  virtual PendingCheckpoint& pending() = 0;
  // The pending checkpoint has given more bytes to the ranks to send.
  virtual absl::Status Assigned() { return absl::OkStatus(); }
  // Which nodes take the puts, in a cluster.
  virtual absl::Status Locate(v1::Placement& /*placement*/) { return NoCluster(); }
  // `header` has the retention, and the summary's run, step, id, time, world size and writer.
  // Unknown if it may yet turn out committed.
  virtual absl::Status Commit(const v1::Root& header,
                              const std::optional<v1::Parents>& parents) = 0;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CATALOG_SAVE_TRANSACTION_H_
