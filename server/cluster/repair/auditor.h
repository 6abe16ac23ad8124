// Making this node's files and etcd's records of them agree.
#ifndef CKPTD_SERVER_CLUSTER_REPAIR_AUDITOR_H_
#define CKPTD_SERVER_CLUSTER_REPAIR_AUDITOR_H_

#include <atomic>
#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "common/status.h"
#include "server/cluster/node/cluster_manifests.h"

namespace ckptd::server {

// It deletes the copies that are leaving, frees the parts of stripes that no checkpoint uses any
// more, and records which copies are whole. Files that no record names are only counted, since it
// may be etcd that is wrong. Not thread-safe, but for `strays`.
class Auditor {
 public:
  Auditor(NodeContext& context, ClusterManifests& manifests)
      : context_(context), manifests_(manifests) {}

  // Returns whether every copy here has been judged.
  bool Pass();
  uint64_t strays() const { return strays_; }

 private:
  using Users = std::vector<const cluster::CheckpointRecord*>;
  struct Needed {
    uint64_t length;
    Ranges unused;
  };
  using Needs = std::map<Id, Needed>;
  enum class Verdict { kAbsent, kFailedACheck, kWhole, kAway };
  struct RunNotes {
    RunView done;
    std::map<std::string, std::string> audited;  // By stripe: what its last audit depended on.
    std::map<std::string, std::map<std::string, Needs>> needs;  // By checkpoint, and stripe.
  };

  // Each returns whether nothing is left to do.
  bool DeleteLeaving(const std::string& run);
  bool Audit(const RunView& view, RunNotes& notes);
  absl::StatusOr<Verdict> AuditManifest(const cluster::CheckpointRecord& record);
  absl::StatusOr<Verdict> AuditPacks(const std::string& stripe, const Users& users, bool narrow,
                                     RunNotes& notes);
  bool MayComeBack(const RunView& view, const std::string& stripe) const;
  void CountStrays(const ClusterView& view);

  NodeContext& context_;
  ClusterManifests& manifests_;
  std::map<std::string, RunNotes> runs_;
  uint64_t troubles_ = 0;
  std::atomic<uint64_t> strays_ = 0;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_REPAIR_AUDITOR_H_
