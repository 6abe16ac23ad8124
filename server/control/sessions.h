// The sessions of savers and readers, with their leases.
#ifndef CKPTD_SERVER_CONTROL_SESSIONS_H_
#define CKPTD_SERVER_CONTROL_SESSIONS_H_

#include <future>
#include <list>
#include <map>
#include <memory>
#include <string>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "ckptd/control.pb.h"
#include "common/clock.h"
#include "common/limits.h"
#include "server/catalog/catalog.h"
#include "server/control/caller.h"
#include "server/control/open_saves.h"
#include "server/control/tickets.h"
#include "server/control/tokens.h"
#include "server/data/grant.h"
#include "server/store/packs/budget.h"

namespace ckptd::server {

// A session that is not renewed within the lease ends, and takes its open save with it. Every call
// checks the caller's rights anew, so a revoked token cannot keep one. Thread-safe.
class Sessions {
 public:
  struct Options {
    Clock clock;
    absl::Duration lease;
    std::function<uint64_t()> lane_turns;  // How many links have had a lane.
    Events& events = Events::None();
  };

  // `memory` is for the sessions, and the manifests of their saves. It must outlive the lanes.
  Sessions(Catalog& catalog, Budget& memory, Options options)
      : catalog_(catalog), options_(std::move(options)), memory_(memory) {}

  // What leases offer from now on.
  void Offer(const std::vector<v1::Endpoint>& endpoints);
  Tickets& tickets() { return tickets_; }

  absl::Status BeginSave(const Caller& caller, const v1::BeginSaveRequest& request,
                         v1::BeginSaveReply& reply);
  absl::Status Declare(const Caller& caller, const v1::DeclareRequest& request,
                       v1::DeclareReply& reply);
  // Returns at once. The waiter is called when the save has ended, and must not call back.
  void Seal(const Caller& caller, const v1::SealRequest& request,
            const SaveCoordinator::Waiter& waiter);
  absl::Status Find(const Caller& caller, const v1::FindRequest& request, v1::FindReply& reply);
  absl::Status List(const Caller& caller, const v1::ListRequest& request, v1::ListReply& reply);
  absl::Status ReadManifest(const Caller& caller, const v1::ReadManifestRequest& request,
                            v1::ReadManifestReply& reply);
  absl::Status BringBack(const Caller& caller, const v1::BringBackRequest& request,
                         v1::BringBackReply& reply);
  absl::Status Assess(const Caller& caller, const v1::AssessRequest& request,
                      v1::AssessReply& reply);
  absl::Status Locate(const Caller& caller, const v1::LocateRequest& request, v1::Placement& reply);
  absl::Status Attach(const Caller& caller, const v1::AttachRequest& request, v1::Lease& lease);
  absl::Status BeginProbe(const Caller& caller, const v1::BeginProbeRequest& request,
                          v1::Lease& lease);
  absl::Status Renew(const Caller& caller, const v1::RenewRequest& request, v1::RenewReply& reply);
  absl::Status End(const Caller& caller, const v1::EndRequest& request, v1::Empty& reply);

  absl::Status Overview(const Caller& caller, const v1::OverviewRequest& request,
                        v1::OverviewReply& reply);
  // Its endpoints, sessions, saves and memory.
  void Describe(v1::InspectReply& reply);

  // Enforces leases and deadlines. Call it several times a second.
  void CheckDeadlines();
  // Frees what the saves that have ended leave behind. That is slow for large ones, so no call does
  // it. Call it as often, from another thread.
  void FreeEnded();
  // Sessions whose tokens have lost their rights end soon, unless another token takes them over.
  void Review(Tokens& tokens);
  // From now on, only the ranks of saves and restores that are under way get sessions. Returns
  // whether none is.
  bool Drain();
  // Fails the open saves, refuses new ones, and waits for those that are committing.
  void Close();

 private:
  struct Session {
    std::string run;  // Empty for a probe.
    bool writes = false;
    Charge memory;
    std::shared_ptr<const Grant> grant;     // Null once its save has closed.
    std::shared_ptr<SaveCoordinator> save;  // Null unless it is a saver's.
    int32_t rank = 0;
    Catalog::Assessor assess;
    Catalog::Locator locate;
    Catalog::Retriever bring_back{};
    uint64_t progress = 0;
    absl::Time expires;
    TokenHash token{};  // Of its last call.
    bool revoked = false;
    uint64_t uses = 0;  // Of its grant, when `last_used` was set.
    absl::Time last_used;

    bool reading() const { return grant != nullptr && grant->reader != nullptr; }
    absl::Status CheckRights(const Caller& caller) const;
    void NoteUse(absl::Time now);
  };

  // With its tickets; and for a reader, its open files.
  static constexpr uint64_t kBytesPerSession = 32 * kKiB;
  static uint64_t BytesFor(const CheckpointReader* reader);
  static absl::Status ShuttingDown() {
    return absl::UnavailableError("the server is shutting down");
  }
  // Names have no spaces.
  static std::string OwnerOf(const Caller& caller, const std::string& run) {
    return caller.name + " " + run;
  }

  // Unavailable if there is no room, since sessions end by themselves.
  absl::StatusOr<Charge> TakeMemory(uint64_t bytes);
  absl::Status CheckSettled(const std::string& run);
  // How a save ended whose session is gone.
  absl::Status Recall(const v1::SealRequest& request);

  bool IsBeingRead(const std::string& id) const ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Open(const Caller& caller, Session session, v1::Lease& lease)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Renews its lease. Fails if it has ended, or its save has failed.
  absl::StatusOr<Session*> Use(const Caller& caller, const std::string& id)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  void Commit(const std::shared_ptr<SaveCoordinator>& save) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);
  // Tells the budget whether more than one job is using it.
  void NoteContention() ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_);

  Catalog& catalog_;
  const Options options_;
  Budget& memory_;
  Tickets tickets_;

  absl::Mutex mutex_;
  bool draining_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<v1::Endpoint> endpoints_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Session> sessions_ ABSL_GUARDED_BY(mutex_);
  std::list<std::shared_ptr<SaveTransaction>> transactions_
      ABSL_GUARDED_BY(mutex_);  // Until FreeEnded.
  OpenSaves saves_ ABSL_GUARDED_BY(mutex_);
  std::list<std::future<void>> commits_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CONTROL_SESSIONS_H_
