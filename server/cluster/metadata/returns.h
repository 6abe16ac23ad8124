// The records of a checkpoint that leaves the nodes for the archive, and comes back.
//
// A stripe that it shares with other checkpoints has stayed, but perhaps with holes where only it
// had bytes. So each return has a number, and a copy counts only once its node has checked it for
// that number.
#ifndef CKPTD_SERVER_CLUSTER_METADATA_RETURNS_H_
#define CKPTD_SERVER_CLUSTER_METADATA_RETURNS_H_

#include <cstdint>
#include <string>

#include "server/cluster/metadata/state.h"

namespace ckptd::server {

void LeaveToArchive(cluster::CheckpointRecord& record);

// The latest return among the stripe's users, or 0.
int64_t LatestReturn(const std::vector<const cluster::CheckpointRecord*>& users);
// Has the copies that were not checked for it be lacking.
void MarkUnchecked(RunState& run);

// Takes the next step for a reader that waits. `whole` has all of the checkpoint's stripes. Returns
// how many bytes are still to come, or why none are coming.
absl::StatusOr<uint64_t> AdvanceReturn(RunState& run, const Members& members,
                                       cluster::CheckpointRecord& record,
                                       const cluster::CheckpointRecord& whole);

// No node that is up has it, and the archive has a checkpoint that uses it.
bool ComesFromArchive(const RunState& run, const std::string& stripe, const Members& members);
// One node fetches it from there, and the others from that one.
bool IsFetchedByAnother(const RunState& run, const std::string& stripe, const Members& members,
                        const std::string& node);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_METADATA_RETURNS_H_
