#include "client/transfer/node_transfer.h"

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "absl/cleanup/cleanup.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "absl/time/time.h"
#include "client/control/retry_policy.h"
#include "client/transfer/link_driver.h"
#include "common/clock.h"
#include "common/limits.h"
#include "common/status.h"
#include "common/wait.h"

namespace ckptd::client {
namespace {

// In a row, with no batch done over the route meanwhile. If the NIC could not reach the
// memory, the last is made with the batches staged.
constexpr int kTriesPerRoute = 3;
// Links that break in turn leave one up at all times, so their route needs a limit of its own.
constexpr size_t kBreaksPerLink = 6;

}  // namespace

absl::StatusOr<std::unique_ptr<NodeTransfer>> NodeTransfer::Open(Context& context, Session& session,
                                                                 Registrar& registrar,
                                                                 BatchQueue::Listener listener,
                                                                 const CancelCheck& cancel_check) {
  ASSIGN_OR_RETURN(std::unique_ptr<Event> stop, Event::Create());
  std::unique_ptr<NodeTransfer> transfer(
      new NodeTransfer(context, 1, std::move(listener), /*sole=*/true, std::move(stop)));
  RETURN_IF_ERROR(transfer->Connect(session, registrar, cancel_check));
  return transfer;
}

absl::StatusOr<std::unique_ptr<NodeTransfer>> NodeTransfer::Attach(
    Context& context, ServerStub& node, v1::AttachRequest request, size_t nodes,
    Registrar& registrar, BatchQueue::Listener listener) {
  ASSIGN_OR_RETURN(std::unique_ptr<Event> stop, Event::Create());
  std::unique_ptr<NodeTransfer> transfer(
      new NodeTransfer(context, nodes, std::move(listener), /*sole=*/false, std::move(stop)));
  transfer->attaching_ = std::jthread(&NodeTransfer::KeepAttached, transfer.get(), std::ref(node),
                                      std::move(request), std::ref(registrar));
  return transfer;
}

void NodeTransfer::KeepAttached(ServerStub& node, const v1::AttachRequest& request,
                                Registrar& registrar) {
  v1::Lease lease;
  absl::Status status = node.Call(request, lease, UntilStopped());
  if (status.ok()) status = Connect(attached_.emplace(node, std::move(lease)), registrar);
  if (!status.ok()) batches_.Stop(status);
  StartLinks();
  while (!batches_.stop().is_set()) Poll({}, limits_).IgnoreError();
  JoinLinks();
  batches_.ReportFailure();
  if (attached_) attached_->End(absl::CancelledError("its handle was closed"));
}

absl::Status NodeTransfer::Connect(Session& session, Registrar& registrar,
                                   const CancelCheck& cancel_check) {
  const RunOptions& options = context_.options;
  session_ = &session;
  limits_ = {options.timeout, &batches_.stop(), &session.queue_moves()};
  routes_.emplace(session.endpoints(), options.transport, session.stub().tls(), registrar,
                  context_.memories, uint64_t{options.attempt.bytes[0]} + options.rank);
  RETURN_IF_ERROR(Explain(routes_->Current(limits_, 0, cancel_check).status()));
  session.Progressed();
  least_links_ = routes_->in_use();
  links_wanted_ = LinksWanted();
  connected_ = true;
  return absl::OkStatus();
}

void NodeTransfer::Push(Batch batch) {
  batch.broke_on.clear();
  batch.must_stage = false;
  batch.reply.Clear();
  if (batch.request.kind() == v1::Request::GET && batch.needs_codec() && !batch.memory->on_host() &&
      !decoding_.exchange(true) && connected_) {
    links_wanted_ = LinksWanted();
  }
  batches_.Push(std::move(batch));
  StartLinks();
}

void NodeTransfer::StartLinks() {
  // JoinLinks holds the lock for as long as that takes.
  if (!connected_ || batches_.stop().is_set()) return;
  const absl::MutexLock lock(&mutex_);
  const size_t open = batches_.stop().is_set() ? 0 : batches_.open();
  // Each route gets a link at once, in case the first is silent.
  while (open > 0 &&
         (workers_.size() < least_links_ ||
          (open > workers_.size() * kSlotsPerLane / 2 && workers_.size() < links_wanted_))) {
    workers_.emplace_back(
        [this, worker = workers_.size()] { batches_.Stop(Explain(Work(worker))); });
  }
}

void NodeTransfer::JoinLinks() {
  const absl::MutexLock lock(&mutex_);
  workers_.clear();
}

void NodeTransfer::AwaitClosed() {
  Close();
  JoinLinks();
}

// Twice its even share, since the work does not come evenly.
size_t NodeTransfer::LinksWanted() const {
  const size_t links =
      std::min(routes_->links(), decoding_ ? routes_->links_while_decoding() : SIZE_MAX);
  return std::min(links, (2 * links + nodes_ - 1) / nodes_);
}

CancelCheck NodeTransfer::UntilStopped() const {
  return [this] {
    return batches_.stop().is_set() ? absl::CancelledError("the transfer has ended")
                                    : absl::OkStatus();
  };
}

absl::Status NodeTransfer::Explain(const absl::Status& failure) {
  if (!absl::IsUnavailable(failure) && !absl::IsAborted(failure)) return failure;
  if (batches_.stop().is_set()) return failure;  // Nobody will hear of it.
  if (session_->contact().ok()) RETURN_IF_ERROR(session_->Renew(UntilStopped()));
  return session_->answering() ? Final(failure) : failure;
}

void NodeTransfer::CheckDeadlines() {
  if (!connected_) return;
  // Before the server gives a save up for its lack of progress, which would hide the cause.
  absl::Status status = Explain(batches_.CheckDeferred(limits_.timeout * 0.8));
  status.Update(session_->Check());
  if (!status.ok()) batches_.Stop(status);
}

void NodeTransfer::Describe(Report& report) const {
  if (!connected_) return;
  if (const std::string name = routes_->name(); !absl::StrContains(report.transport, name)) {
    absl::StrAppend(&report.transport, report.transport.empty() ? "" : "+", name);
  }
  report.registrations.merge(routes_->registrations());
  report.nics.merge(routes_->nics());
  AddNew(report.fallbacks, routes_->reasons());
}

absl::Status NodeTransfer::UseOneLink(Route& route, const WaitLimits& limits) {
  const uint64_t moves = session_->queue_moves();
  absl::StatusOr<std::unique_ptr<Link>> link = route.transport->Connect(limits);
  // librdmacm gives up by itself on a link that waits long for its lane.
  if (absl::IsUnavailable(link.status()) && session_->queue_moves() != moves)
    return absl::OkStatus();
  RETURN_IF_ERROR(link.status());
  ++route.links_up;
  const absl::Cleanup down = [&route] { --route.links_up; };
  absl::Status driven = LinkDriver(*std::move(link), route, batches_, context_.memories).Run();
  if (!driven.ok()) ++route.links_broken;
  return driven;
}

bool NodeTransfer::AwaitRoutes(const absl::Status& failure) {
  // Routes that have worked may be down for a moment. Those that never did will not do better.
  if (!absl::IsUnavailable(failure) || SteadyNow() - batches_.last_done() > limits_.timeout)
    return false;
  if (!session_->Renew(UntilStopped()).ok() || !session_->answering()) return false;
  Poll({}, {5 * kCheckInterval, limits_.cancel}).IgnoreError();
  routes_->StartOver();
  return true;
}

absl::Status NodeTransfer::Work(size_t worker) {
  int tries = 0;
  std::optional<const Route*> tried;
  absl::Time moved_at;
  while (batches_.AwaitWork(absl::InfiniteDuration())) {
    const absl::StatusOr<Route*> current = routes_->Current(limits_, worker);
    if (!current.ok() && AwaitRoutes(current.status())) continue;
    if (!current.ok()) return current.status();
    Route& route = **current;
    links_wanted_ = LinksWanted();
    if (std::exchange(tried, &route) != &route) {
      tries = 0;
      session_->Progressed();  // The server is not to give a save up while there are routes to try.
    }
    if (tries == 0) moved_at = SteadyNow();

    const uint64_t before = route.batches_done;
    WaitLimits limits = limits_;
    if (route.replaceable) limits.timeout /= 3;
    absl::Status status = UseOneLink(route, limits);
    if (!status.ok() && !absl::IsUnavailable(status)) return status;
    tries = status.ok() || route.batches_done != before ? 0 : tries + 1;
    if (status.ok()) continue;
    // With a link up, the route may work and have no room for one more.
    const bool tried_out =
        tries >= kTriesPerRoute || (tries > 0 && SteadyNow() - moved_at >= limits.timeout);
    const bool hopeless =
        (tried_out && route.links_up == 0) || route.links_broken >= kBreaksPerLink * links_wanted_;
    routes_->Failed(route, status, hopeless);
    if (!hopeless) Poll({}, {kCheckInterval, limits_.cancel}).IgnoreError();
  }
  return absl::OkStatus();
}

}  // namespace ckptd::client
