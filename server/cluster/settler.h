// Keeping the records tidy: each node drops its own that are dead, and settles its share of the
// runs.
#ifndef CKPTD_SERVER_CLUSTER_SETTLER_H_
#define CKPTD_SERVER_CLUSTER_SETTLER_H_

#include <map>
#include <string>

#include "server/cluster/site.h"

namespace ckptd::server {

// Not thread-safe.
class Settler {
 public:
  explicit Settler(Site& site) : site_(site) {}

  void Pass(const ClusterView& view);

 private:
  bool IsDead(const std::string& id, const cluster::IntentRecord& intent) const;
  bool IsDead(const std::string& id, const cluster::HoldRecord& hold) const;

  Site& site_;
  std::map<std::string, RunView> settled_;
  std::map<std::string, absl::Time> orphaned_;  // Since when each hold's owner has been gone.
};

// So that the caller sees retention at work. If it fails, a pass makes up for it.
void SettleNow(Ledger& ledger, const std::string& run);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_SETTLER_H_
