// Moving batches to or from one node, over as many links as help, and replacing links that break.
//
// Each link has a thread. The caller is never kept waiting for the node, so one that is silent
// holds up no other.
#ifndef CKPTD_CLIENT_TRANSFER_NODE_TRANSFER_H_
#define CKPTD_CLIENT_TRANSFER_NODE_TRANSFER_H_

#include <atomic>
#include <cstddef>
#include <deque>
#include <memory>
#include <optional>
#include <thread>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "client/control/context.h"
#include "client/control/session.h"
#include "client/plan/report.h"
#include "client/transfer/batch_queue.h"
#include "client/transport/routes.h"
#include "common/status.h"
#include "common/wait.h"

namespace ckptd::client {

// For one thread. `registrar` must outlive it.
class NodeTransfer {
 public:
  // To a single server, in the operation's own session.
  static absl::StatusOr<std::unique_ptr<NodeTransfer>> Open(Context& context, Session& session,
                                                            Registrar& registrar,
                                                            BatchQueue::Listener listener,
                                                            const CancelCheck& cancel_check);
  // To one of so many `nodes`, in a session that a thread of its own begins and ends.
  static absl::StatusOr<std::unique_ptr<NodeTransfer>> Attach(Context& context, ServerStub& node,
                                                              v1::AttachRequest request,
                                                              size_t nodes, Registrar& registrar,
                                                              BatchQueue::Listener listener);

  NodeTransfer(const NodeTransfer&) = delete;
  NodeTransfer& operator=(const NodeTransfer&) = delete;
  ~NodeTransfer() { AwaitClosed(); }

  void Push(Batch batch);
  size_t links() const { return links_wanted_; }
  // Tells the listener if the session is over, or the node has been short of something for too
  // long.
  void CheckDeadlines();
  // Starts to end it.
  void Close() { batches_.Stop(absl::OkStatus()); }
  // Ends it. Nothing is in flight afterwards.
  void AwaitClosed();

  // After an attached node's failure, which is reported only once nothing is in flight.
  std::deque<Batch> TakeUnanswered() { return batches_.TakeUnanswered(); }
  // After AwaitClosed: adds how the bytes moved.
  void Describe(Report& report) const;

 private:
  NodeTransfer(Context& context, size_t nodes, BatchQueue::Listener listener, bool sole,
               std::unique_ptr<Event> stop)
      : context_(context), nodes_(nodes), batches_(std::move(stop), sole, std::move(listener)) {}

  // Finds a first route. No link starts before that.
  absl::Status Connect(Session& session, Registrar& registrar,
                       const CancelCheck& cancel_check = {});
  void KeepAttached(ServerStub& node, const v1::AttachRequest& request, Registrar& registrar);
  void StartLinks();
  void JoinLinks();
  size_t LinksWanted() const;
  CancelCheck UntilStopped() const;
  // A link that the server closed does not say why. The session does.
  absl::Status Explain(const absl::Status& failure);
  // Once every route has failed: whether to try them all again, after a pause.
  bool AwaitRoutes(const absl::Status& failure);
  // Returns OK once the queue has stopped.
  absl::Status Work(size_t worker);
  absl::Status UseOneLink(Route& route, const WaitLimits& limits);

  Context& context_;
  const size_t nodes_;
  BatchQueue batches_;
  std::optional<Session> attached_;
  // These are set by the time that `connected_` is.
  Session* session_ = nullptr;
  WaitLimits limits_;
  std::optional<Routes> routes_;
  size_t least_links_ = 1;
  std::atomic<bool> connected_ = false;
  std::atomic<bool> decoding_ = false;  // On a GPU.
  std::atomic<size_t> links_wanted_ = 1;

  absl::Mutex mutex_;
  std::vector<std::jthread> workers_ ABSL_GUARDED_BY(mutex_);
  std::jthread attaching_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_TRANSFER_NODE_TRANSFER_H_
