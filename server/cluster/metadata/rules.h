// What is to happen to a run's records next. Plain values in, plain values out.
#ifndef CKPTD_SERVER_CLUSTER_METADATA_RULES_H_
#define CKPTD_SERVER_CLUSTER_METADATA_RULES_H_

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "server/catalog/audit_log.h"
#include "server/cluster/metadata/state.h"

namespace ckptd::server {

// Drops the intents of nodes that are gone and the holds that have `lapsed`, applies retention, and
// marks the copies that are not needed as leaving. A needed stripe loses a copy only while it has
// enough good ones on other nodes that are up. With too few nodes it does nothing. Returns the
// checkpoints that it removed.
std::vector<Removal> ApplyRules(RunState& run, const Members& members,
                                const std::function<bool(const std::string& hold)>& lapsed);

// It has enough good copies on nodes that keep them, in as many zones as it could.
bool IsWellPlaced(const RunState& run, const std::string& stripe, const Members& members);

struct Shortage {
  uint32_t copies = 0;  // That are good, or on their way.
  // Nodes that could take one. The first `missing` are to, and the others only if those do not.
  std::vector<std::string> candidates;
  uint32_t missing = 0;
};

// The copies on a node that is `awaited` still count.
Shortage ShortageOf(const RunState& run, const std::string& stripe, const Members& members,
                    const std::function<bool(const std::string& node)>& awaited);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_METADATA_RULES_H_
