// The sessions of savers and readers, with their leases and tickets.
#ifndef CKPTD_SERVER_CONTROL_SESSIONS_H_
#define CKPTD_SERVER_CONTROL_SESSIONS_H_

#include <cstdint>
#include <future>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <tuple>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "ckptd/control.pb.h"
#include "common/clock.h"
#include "server/catalog/catalog.h"
#include "server/control/save.h"
#include "server/data/grant.h"
#include "server/data/lanes.h"

namespace ckptd::server {

// A session that is not renewed within the lease ends, and takes its open save with it.
// Thread-safe.
class Sessions {
 public:
  Sessions(Catalog& catalog, Packs& packs, const Lanes& lanes, Clock clock, absl::Duration lease)
      : catalog_(catalog), packs_(packs), lanes_(lanes), clock_(std::move(clock)), lease_(lease) {}

  // What leases offer from now on.
  void Offer(const std::vector<v1::Endpoint>& endpoints);

  absl::Status BeginSave(const v1::BeginSaveRequest& request, v1::BeginSaveReply& reply);
  absl::Status Declare(const v1::DeclareRequest& request, v1::DeclareReply& reply);
  // Returns at once. The waiter is called when the save has ended, and must not call back.
  void Seal(const v1::SealRequest& request, const Save::Waiter& waiter);

  absl::Status Find(const v1::FindRequest& request, v1::FindReply& reply);
  absl::Status List(const v1::ListRequest& request, v1::ListReply& reply);
  absl::Status ReadManifest(const v1::ReadManifestRequest& request, v1::ReadManifestReply& reply);

  void BeginProbe(v1::Lease& lease);

  absl::Status Renew(const v1::RenewRequest& request, v1::RenewReply& reply);
  void End(const v1::EndRequest& request);
  absl::StatusOr<std::weak_ptr<const Grant>> Admit(const v1::Hello& hello);

  // Enforces leases and deadlines. Call it several times a second.
  void Tick();
  // Fails the open saves, refuses new ones, and waits for those that are committing.
  void Close();

 private:
  struct Session {
    absl::Time expires;
    std::shared_ptr<const Grant> grant;  // Null once its save has closed.
    std::shared_ptr<Save> save;          // Null unless it is a saver's.
    int32_t rank = 0;
    uint64_t progress = 0;
  };
  // Run, attempt, step and sequence.
  using SaveKey = std::tuple<std::string, std::string, std::optional<int64_t>, uint64_t>;

  // These need `mutex_`.
  void Open(Session session, v1::Lease& lease);
  // Renews its lease. Fails if it has ended, or its save has failed.
  absl::StatusOr<Session*> Use(const std::string& id);
  void Commit(const std::shared_ptr<Save>& save);

  // Fails while a commit to the run is going on whose ranks were told that its outcome is unknown.
  absl::Status CheckSettled(const std::string& run);
  // How a save ended whose session is gone.
  absl::Status Recall(const v1::SealRequest& request);

  Catalog& catalog_;
  Packs& packs_;
  const Lanes& lanes_;
  const Clock clock_;
  const absl::Duration lease_;

  absl::Mutex mutex_;
  bool closed_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<v1::Endpoint> endpoints_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Session> sessions_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, std::weak_ptr<const Grant>> tickets_ ABSL_GUARDED_BY(mutex_);
  std::map<SaveKey, std::shared_ptr<Save>> saves_ ABSL_GUARDED_BY(mutex_);
  std::list<std::future<void>> commits_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CONTROL_SESSIONS_H_
