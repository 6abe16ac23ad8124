// The cluster's records in etcd: reading them, changing them, and remembering what was last read.
//
// Every change to a run rewrites its head, and is conditional on that head and on the cluster's
// record being as they were read. So changes to a run are serial, whichever nodes make them.
#ifndef CKPTD_SERVER_CLUSTER_METADATA_METADATA_STORE_H_
#define CKPTD_SERVER_CLUSTER_METADATA_METADATA_STORE_H_

#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <utility>

#include "absl/synchronization/mutex.h"
#include "common/clock.h"
#include "common/status.h"
#include "server/cluster/metadata/etcd.h"
#include "server/cluster/metadata/state.h"

namespace ckptd::server {

// Reads are linearizable. A change that is Unknown may still take effect. Thread-safe.
class MetadataStore {
 public:
  // It may be called again, if another change came first. A failure changes nothing.
  using Change = std::function<absl::Status(RunState& run, const Members& members)>;

  MetadataStore(Etcd& etcd, std::string prefix) : etcd_(etcd), prefix_(std::move(prefix)) {}

  // Runs can be read from now on, and only while etcd has this cluster with this node in it.
  void Bind(const cluster::ClusterRecord& record, const std::string& node);
  // Empty until then.
  std::string cluster_id() const;

  // Without runs.
  absl::StatusOr<ClusterView> ReadMembers();
  absl::StatusOr<RunView> Read(const std::string& run);
  absl::StatusOr<ClusterView> ReadAll();

  // What was last read. None of these goes back in time.
  std::shared_ptr<const Members> CachedMembers() const;
  RunView Cached(const std::string& run) const;
  ClusterView CachedAll() const;
  absl::Duration silent_for() const;
  // How many transactions have changed the records. Unlike etcd's revision, nothing else raises it.
  int64_t changes() const;

  // Many changes take several transactions, in the order intents, holds, checkpoints, stripes. With
  // `charges`, it is also serial with all others that have it, whatever their runs.
  absl::Status Update(const std::string& run, const Change& change, bool charges = false);
  // For the records of the cluster and its nodes.
  absl::Status Amend(const std::function<absl::Status(Members& members)>& change);
  absl::Status Announce(const std::string& node, const cluster::Presence& presence, int64_t lease);
  // Stops the nodes that have seen too little to know that etcd has gone back in time.
  void MarkStale();

 private:
  struct Seen {
    std::shared_ptr<const RunState> run;
    int64_t revision;
  };

  // Adds a last get, of the members, to both branches. Takes it off the outcome, into the view.
  absl::StatusOr<etcd::Outcome> ReadWithMembers(etcd::Transaction transaction, ClusterView& view);
  absl::Status Validate(const Members& members, bool behind) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  void Remember(const std::string& key, std::shared_ptr<const RunState> run, int64_t revision);
  // For a change to the records as they were when the cluster's had this revision.
  etcd::Transaction NewChange(int64_t revision) const;
  // Returns false if another change came first.
  absl::StatusOr<bool> Write(const RunView& before, RunState after, bool charges);

  Etcd& etcd_;
  const std::string prefix_;
  mutable absl::Mutex mutex_;
  cluster::ClusterRecord bound_ ABSL_GUARDED_BY(mutex_);
  std::string node_ ABSL_GUARDED_BY(mutex_);
  absl::Status fenced_ ABSL_GUARDED_BY(mutex_);  // For good, once etcd is not what it was.
  absl::Time last_read_ ABSL_GUARDED_BY(mutex_) = SteadyNow();
  std::shared_ptr<const Members> members_ ABSL_GUARDED_BY(mutex_) = std::make_shared<Members>();
  std::string members_bytes_ ABSL_GUARDED_BY(mutex_);
  int64_t members_revision_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t changes_ ABSL_GUARDED_BY(mutex_) = 0;
  std::map<std::string, Seen> runs_ ABSL_GUARDED_BY(mutex_);
  int64_t runs_revision_ ABSL_GUARDED_BY(mutex_) = 0;  // Of the last ReadAll.
};

// For a change that may be repeated, or whose caller only needs to know that it is not sure.
absl::Status UnknownAsUnavailable(const absl::Status& status);

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CLUSTER_METADATA_METADATA_STORE_H_
