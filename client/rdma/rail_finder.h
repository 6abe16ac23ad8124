// Choosing the rails that one operation uses to one server, from those that answer.
#ifndef CKPTD_CLIENT_RDMA_RAIL_FINDER_H_
#define CKPTD_CLIENT_RDMA_RAIL_FINDER_H_

#include <cstdint>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "client/rdma/options.h"
#include "client/rdma/rails.h"
#include "common/status.h"
#include "common/wait.h"

namespace ckptd::client {

// Not thread-safe.
class RailFinder {
 public:
  struct Found {
    std::vector<Rail> rails;           // To use at once. It may be empty.
    std::vector<std::string> reasons;  // Why better ones were passed over.
    bool has_spares = false;           // One of the rails is not all that is left.
  };

  // `last_resort` says that no other transport may take rdma's place. `turn` is as for RankRails.
  RailFinder(std::vector<v1::Endpoint> endpoints, DeviceChoice devices, PciDevice gpu,
             uint64_t turn, bool last_resort)
      : endpoints_(std::move(endpoints)),
        devices_(std::move(devices)),
        gpu_(std::move(gpu)),
        turn_(turn),
        last_resort_(last_resort) {}
  RailFinder(const RailFinder&) = delete;
  RailFinder& operator=(const RailFinder&) = delete;
  ~RailFinder() { StopRetrying(); }

  // Returns as soon as the best rails have answered, and within 2.5 s however many are silent,
  // apart from the time that a subnet manager takes. Only
  // as a last resort does it wait longer, for a third of the timeout. A rail that is remembered as
  // silent is not waited for; it is tried again in the background, for later operations.
  absl::StatusOr<Found> Find(const WaitLimits& limits, const CancelCheck& cancel_check);
  // It has carried bytes, so it stays in use while it answers.
  void NoteWorking(const Rail& rail) { working_.insert(rail.Name()); }
  // For a rail that answers and still does not work. With `lasting`, later operations pass it over
  // too.
  void GiveUp(const Rail& rail, const absl::Status& why, bool lasting);

 private:
  // Why it was given up, by this operation or lastingly. OK if it was not.
  absl::Status Breakage(const Rail& rail) const;
  // Puts first the rails that share the fewest NICs with those that were given up. Once no one NIC
  // can be at fault for all of those, it leaves out the rails that have not been tried.
  void AvoidBrokenNics(std::vector<Rail>& rails) const;
  // Fills in the failures, and returns the rails to use.
  absl::StatusOr<std::vector<size_t>> Probe(const std::vector<Rail>& rails,
                                            std::vector<absl::Status>& failures,
                                            const WaitLimits& limits,
                                            const CancelCheck& cancel_check) const;
  void RetryInBackground(std::vector<Rail> rails);
  void StopRetrying();

  const std::vector<v1::Endpoint> endpoints_;
  const DeviceChoice devices_;
  const PciDevice gpu_;
  const uint64_t turn_;
  const bool last_resort_;
  std::map<std::string, absl::Status> given_up_;  // By the rail's name.
  std::set<std::string> working_;
  std::unique_ptr<Event> stop_;
  std::jthread retrying_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RDMA_RAIL_FINDER_H_
