// What the process has learned about rails, so that no later operation has to wait for the same. It
// holds only plain values, and so keeps no device open.
#ifndef CKPTD_CLIENT_RDMA_RAIL_MEMORY_H_
#define CKPTD_CLIENT_RDMA_RAIL_MEMORY_H_

#include <infiniband/sa.h>
#include <map>
#include <optional>
#include <string>

#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/rdma/rails.h"
#include "common/status.h"

namespace ckptd::client {

// A rail includes the server's RDMA port number, which is new at each start of ckptd. Thread-safe.
class RailMemory {
 public:
  static RailMemory& OfThisProcess();

  void NoteSilence(const Rail& rail, const absl::Status& why);
  void NoteAnswer(const Rail& rail);
  // OK unless it was silent when it was last tried.
  absl::Status silence(const Rail& rail) const;
  // Whether a silent rail is due for another try. The longer it has been silent, the more seldom.
  bool TakeRetry(const Rail& rail);

  // It answers probes, and its links have carried nothing. No probe can show that this has passed,
  // so it holds for a while, which is longer each time.
  void NoteBroken(const Rail& rail, const absl::Status& why);
  absl::Status breakage(const Rail& rail) const;

  // What InfiniBand's subnet manager answered.
  std::optional<ibv_sa_path_rec> path(const Rail& rail) const;
  void SetPath(const Rail& rail, const std::optional<ibv_sa_path_rec>& path);

 private:
  struct Silent {
    absl::Status why;
    absl::Time since;
    absl::Time next_try;
  };

  struct Broken {
    absl::Status why;
    absl::Duration pause = absl::Minutes(5);
    absl::Time until;
  };

  mutable absl::Mutex mutex_;
  std::map<std::string, Broken> broken_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Silent> silent_ ABSL_GUARDED_BY(mutex_);  // By the rail's name.
  std::map<std::string, ibv_sa_path_rec> paths_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RDMA_RAIL_MEMORY_H_
