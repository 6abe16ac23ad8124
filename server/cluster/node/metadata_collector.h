// Keeping the records tidy: each node drops its own that are dead, and applies the rules to its
// share of the runs.
#ifndef CKPTD_SERVER_CLUSTER_NODE_METADATA_COLLECTOR_H_
#define CKPTD_SERVER_CLUSTER_NODE_METADATA_COLLECTOR_H_

#include <functional>
#include <map>
#include <set>
#include <string>
#include <vector>

#include "server/catalog/audit_log.h"
#include "server/cluster/node/node_context.h"

namespace ckptd::server {

// Not thread-safe.
class MetadataCollector {
 public:
  explicit MetadataCollector(NodeContext& context) : context_(context) {}

  void Pass(const ClusterView& view);

 private:
  bool IsDead(const std::string& id, const cluster::IntentRecord& intent) const;
  bool IsDead(const std::string& id, const cluster::HoldRecord& hold) const;
  void LogWithheld(const RunState& run);

  NodeContext& context_;
  std::map<std::string, RunView> collected_;
  std::map<std::string, absl::Time> orphaned_;  // Since when each hold's owner has been gone.
  std::set<std::string> withheld_;              // The checkpoints that have been logged as such.
};

// Returns the checkpoints that it removes.
using RemovingChange =
    std::function<absl::StatusOr<std::vector<Removal>>(RunState& run, const Members& members)>;
// Logs them once the change is made.
absl::Status UpdateAndLog(MetadataStore& metadata, const std::string& run,
                          const RemovingChange& change);

// So that the caller sees retention at work. If it fails, a pass makes up for it.
void CollectNow(MetadataStore& metadata, const std::string& run);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_NODE_METADATA_COLLECTOR_H_
