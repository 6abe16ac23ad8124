// Finding out, for many rails side by side, whether the server can be heard over them.
//
// A rail into the wrong fabric, or through a firewall, does not fail: its look-ups succeed, and its
// request is sent again for over a minute. So a probe asks for a link with no ticket. The server
// refuses that at once, however busy its lanes are, and the refusal is the answer.
#ifndef CKPTD_CLIENT_RDMA_RAIL_PROBES_H_
#define CKPTD_CLIENT_RDMA_RAIL_PROBES_H_

#include <cstddef>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

#include "absl/time/time.h"
#include "client/rdma/rails.h"
#include "common/rdma/verbs.h"
#include "common/status.h"
#include "common/wait.h"

namespace ckptd::client {

// Not thread-safe.
class RailProbes {
 public:
  // `rails` must outlive it.
  static absl::StatusOr<std::unique_ptr<RailProbes>> Create(const std::vector<Rail>& rails);

  // Sends a probe over a rail that has no outcome yet, unless the last was sent only just now.
  void Send(size_t rail);
  // Takes the events that come within the limit.
  absl::Status Advance(const WaitLimits& limits);

  // OK if it has answered, and nothing while it is silent.
  const std::optional<absl::Status>& outcome(size_t rail) const { return states_[rail].outcome; }
  // Whether its path is being asked for, on one of the first few tries.
  bool AwaitsSubnetManager(size_t rail) const;
  bool sent(size_t rail) const { return states_[rail].tries > 0; }

 private:
  struct State {
    std::optional<absl::Status> outcome;
    int tries = 0;
    int path_timeouts = 0;
    absl::Time next_try = absl::InfinitePast();
  };
  struct Probe {
    ~Probe();
    size_t rail;
    CmId id;
    bool at_manager = false;
  };

  RailProbes(const std::vector<Rail>& rails, EventChannel channel)
      : rails_(rails), channel_(std::move(channel)), states_(rails.size()) {}

  // Returns whether the rail has answered.
  absl::StatusOr<bool> Handle(Probe& probe, const CmEvent& event);
  absl::Status Connect(rdma_cm_id* id);
  void End(size_t rail, const absl::Status& outcome);

  const std::vector<Rail>& rails_;
  const EventChannel channel_;
  std::vector<State> states_;
  std::map<ibv_context*, Owned<ibv_cq, ibv_destroy_cq>> queues_;
  std::list<Probe> probes_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RDMA_RAIL_PROBES_H_
