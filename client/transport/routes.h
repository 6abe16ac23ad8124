// Choosing among the server's endpoints, fastest first, and saying why one was passed over.
#ifndef CKPTD_CLIENT_TRANSPORT_ROUTES_H_
#define CKPTD_CLIENT_TRANSPORT_ROUTES_H_

#include <atomic>
#include <cstdint>
#include <deque>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "client/rdma/rail_finder.h"
#include "client/rdma/registrar.h"
#include "client/transport/transport.h"
#include "common/clock.h"
#include "common/wait.h"

namespace ckptd::client {

inline constexpr char kAuto[] = "auto";

// "auto", or the name of a transport.
absl::Status CheckTransportName(absl::string_view name);

bool MayUseRdma(const std::vector<v1::Endpoint>& offered, const std::string& wanted);

struct Route {
  std::string name;          // For messages.
  std::optional<Rail> rail;  // If it is rdma.
  std::unique_ptr<Transport> transport;
  // It is rdma, and another route could take its place. A fabric can drop packets without a word,
  // so it must be given up well before the operation's own deadline.
  bool replaceable;
  absl::Time made = SteadyNow();
  std::atomic<int> links_up = 0;
  std::atomic<uint64_t> batches_done = 0;
  std::atomic<size_t> links_broken = 0;  // Since a batch was last done.
  // These two are guarded by the Routes.
  bool explained = false;
  std::string last_failure{};  // Of a link, unless that is explained.
};

// Several routes are in use at once where rdma is striped over several NICs. Thread-safe.
class Routes {
 public:
  // A transport that is asked for by name is the only one tried. `turn` is as for RankRails.
  // `registrar` must outlive it.
  Routes(std::vector<v1::Endpoint> offered, const std::string& wanted,
         std::shared_ptr<const Tls> tls, Registrar& registrar, MemoryMap& memories, uint64_t turn);

  // The one for this worker. Fails once no endpoint is left. Routes live as long as this does.
  absl::StatusOr<Route*> Current(const WaitLimits& limits, size_t worker = 0,
                                 const CancelCheck& cancel_check = {});
  // A link of the route has failed. If it is `hopeless`, the next takes its place. So it does
  // if the route is a rail that no longer answers.
  void Failed(Route& route, const absl::Status& why, bool hopeless);
  // If no endpoint is left, all are tried again.
  void StartOver();

  size_t in_use() const;
  // How many it takes to fill the routes that are in use.
  size_t links() const;
  size_t links_while_decoding() const;

  // Of the transport in use.
  std::string name() const;
  std::set<std::string> registrations() const;
  // Of the rails that have moved bytes, such as "mlx5_0 to mlx5_2".
  std::set<std::string> nics() const;
  // Why faster ones are not in use.
  std::vector<std::string> reasons() const;

 private:
  void TurnToNextKind() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Each fills `in_use_`, or notes why it cannot.
  absl::Status TakeRails(const WaitLimits& limits, const CancelCheck& cancel_check)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void TakeNextEndpoint() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  absl::StatusOr<std::unique_ptr<Transport>> Make(const v1::Endpoint& endpoint)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void NoteFallback(std::string reason) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const std::vector<v1::Endpoint> offered_;
  const bool automatic_;
  const std::shared_ptr<const Tls> tls_;
  Registrar& registrar_;
  MemoryMap& memories_;
  const uint64_t turn_;
  const std::deque<std::string> all_kinds_;
  mutable absl::Mutex mutex_;
  std::deque<std::string> kinds_ ABSL_GUARDED_BY(mutex_) = all_kinds_;  // Those yet to be tried.
  std::string kind_ ABSL_GUARDED_BY(mutex_);
  std::deque<v1::Endpoint> left_ ABSL_GUARDED_BY(mutex_);  // Of this kind, unless it is rdma.
  std::optional<RailFinder> rails_ ABSL_GUARDED_BY(mutex_);
  bool find_rails_ ABSL_GUARDED_BY(mutex_) = false;  // At first, and after a link has failed.
  bool any_tried_ ABSL_GUARDED_BY(mutex_) = false;   // If not, trying again will not help.
  std::deque<Route> made_ ABSL_GUARDED_BY(mutex_);
  std::vector<Route*> in_use_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::string> reasons_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_TRANSPORT_ROUTES_H_
