// Choosing among the server's endpoints, fastest first, and saying why one was passed over.
#ifndef CKPTD_CLIENT_TRANSPORT_ROUTES_H_
#define CKPTD_CLIENT_TRANSPORT_ROUTES_H_

#include <deque>
#include <memory>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "client/transport/transport.h"
#include "common/wait.h"

namespace ckptd::client {

inline constexpr char kAuto[] = "auto";

// "auto", or the name of a transport.
absl::Status CheckTransportName(absl::string_view name);

bool MayUseRdma(const std::vector<v1::Endpoint>& offered, const std::string& wanted);

// Thread-safe.
class Routes {
 public:
  // A transport that is asked for by name is the only one tried.
  Routes(const std::vector<v1::Endpoint>& offered, const std::string& wanted, Footprint footprint);

  // Fails once no endpoint is left. Transports live as long as the routes.
  absl::StatusOr<Transport*> Current(const Patience& patience);
  // Moves on from a transport that does not work, unless that has been done already.
  void Abandon(const Transport* transport, const absl::Status& why);

  // Of the transport in use, or of the one that would be tried first.
  std::string name() const;
  std::set<std::string> registrations() const;
  // Why the faster ones are not in use.
  std::vector<std::string> reasons() const;

 private:
  void Skip(const absl::Status& why) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  const Footprint footprint_;
  bool offered_;  // If not, trying again will not help.
  mutable absl::Mutex mutex_;
  std::deque<v1::Endpoint> left_ ABSL_GUARDED_BY(mutex_);  // The first is the current one's.
  Transport* current_ ABSL_GUARDED_BY(mutex_) = nullptr;
  std::vector<std::unique_ptr<Transport>> made_ ABSL_GUARDED_BY(mutex_);
  std::vector<std::string> reasons_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_TRANSPORT_ROUTES_H_
