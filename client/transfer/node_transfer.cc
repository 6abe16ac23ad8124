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

// In a row, with no batch done over the route meanwhile. The last is made with the batches staged.
constexpr int kTriesPerRoute = 3;
// Links that break in turn leave one up at all times, so their route needs a limit of its own.
constexpr size_t kBreaksPerLink = 6;

}  // namespace

absl::StatusOr<std::unique_ptr<NodeTransfer>> NodeTransfer::Create(Context& context,
                                                                   Session& session,
                                                                   MemoryRanges memory_ranges,
                                                                   uint64_t total,
                                                                   Progress progress, Relay relay) {
  ASSIGN_OR_RETURN(std::unique_ptr<Event> stop, Event::Create());
  std::unique_ptr<NodeTransfer> transfer(
      new NodeTransfer(context, session, std::move(memory_ranges), total, std::move(progress),
                       std::move(relay), std::move(stop)));
  RETURN_IF_ERROR(transfer->Explain(transfer->routes_.Current(transfer->limits_).status()));
  transfer->least_links_ = transfer->routes_.in_use();
  transfer->links_wanted_ = transfer->LinksWanted();
  return transfer;
}

NodeTransfer::NodeTransfer(Context& context, Session& session, MemoryRanges memory_ranges,
                           uint64_t total, Progress progress, Relay relay,
                           std::unique_ptr<Event> stop)
    : Mover(total, std::move(progress)),
      context_(context),
      session_(session),
      nodes_(relay.nodes),
      batches_(std::move(stop), std::move(relay.listener)),
      limits_{context.options.timeout, &batches_.stop(), &session.queue_moves()},
      routes_(session.endpoints(), context.options.transport, session.stub().tls(),
              std::move(memory_ranges), context.memories,
              uint64_t{context.options.attempt.bytes[0]} + context.options.rank) {}

NodeTransfer::~NodeTransfer() { batches_.Stop(absl::CancelledError("the transfer was given up")); }

// Twice its even share, since the work does not come evenly.
size_t NodeTransfer::LinksWanted() const {
  const size_t links = routes_.links();
  return std::min(links, (2 * links + nodes_ - 1) / nodes_);
}

BatchQueue::Totals NodeTransfer::Abandon() {
  batches_.Stop(absl::CancelledError("the transfer was given up"));
  workers_.clear();
  return batches_.totals();
}

absl::Status NodeTransfer::Explain(const absl::Status& failure) {
  if (!absl::IsUnavailable(failure) && !absl::IsAborted(failure)) return failure;
  if (session_.contact().ok()) RETURN_IF_ERROR(session_.Renew());
  return session_.answering() ? Final(failure) : failure;
}

absl::Status NodeTransfer::Check() {
  RETURN_IF_ERROR(Explain(batches_.outcome()));
  if (!ReportIsDue()) return absl::OkStatus();
  // Before the server gives a save up for its lack of progress, which would hide the cause.
  RETURN_IF_ERROR(Explain(batches_.CheckDeferred(limits_.timeout * 0.8)));
  RETURN_IF_ERROR(ReportProgress(batches_.bytes_done()));
  return session_.Check();
}

absl::Status NodeTransfer::Push(Batch batch) {
  do {
    RETURN_IF_ERROR(Check());
  } while (!batches_.AwaitRoom(kCheckInterval));
  const size_t open = batches_.Push(std::move(batch));
  // Each route gets a link at once, in case the first is silent.
  while (workers_.size() < least_links_ ||
         (open > workers_.size() * kSlotsPerLane / 2 && workers_.size() < links_wanted_)) {
    workers_.emplace_back([this, worker = workers_.size()] { Work(worker); });
  }
  return absl::OkStatus();
}

absl::Status NodeTransfer::Finish(Report& report) {
  while (!batches_.AwaitAllDone(kCheckInterval)) RETURN_IF_ERROR(Check());
  batches_.Stop(absl::OkStatus());
  workers_.clear();
  DescribeRoutes(report);
  return Conclude(batches_.totals(), report);
}

void NodeTransfer::DescribeRoutes(Report& report) const {
  report.transport = routes_.name();
  report.registrations.merge(routes_.registrations());
  AddNew(report.fallbacks, routes_.reasons());
}

absl::Status NodeTransfer::UseOneLink(Route& route, const WaitLimits& limits) {
  const uint64_t moves = session_.queue_moves();
  absl::StatusOr<std::unique_ptr<Link>> link = route.transport->Connect(limits);
  // librdmacm gives up by itself on a link that waits long for its lane.
  if (absl::IsUnavailable(link.status()) && session_.queue_moves() != moves)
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
  const CancelCheck stopped = [this] {
    return batches_.stop().is_set() ? absl::CancelledError("") : absl::OkStatus();
  };
  if (!session_.Renew(stopped).ok() || !session_.answering()) return false;
  Poll({}, {5 * kCheckInterval, limits_.cancel}).IgnoreError();
  routes_.StartOver();
  return true;
}

void NodeTransfer::Work(size_t worker) {
  int tries = 0;
  const Route* tried = nullptr;
  absl::Time moved_at;
  while (batches_.AwaitWork(absl::InfiniteDuration())) {
    const absl::StatusOr<Route*> current = routes_.Current(limits_, worker);
    if (!current.ok() && AwaitRoutes(current.status())) continue;
    if (!current.ok()) return batches_.Stop(current.status());
    Route& route = **current;
    links_wanted_ = LinksWanted();
    if (std::exchange(tried, &route) != &route) tries = 0;
    if (tries == 0) moved_at = SteadyNow();

    const uint64_t before = route.batches_done;
    WaitLimits limits = limits_;
    if (route.replaceable) limits.timeout /= 3;
    const absl::Status status = UseOneLink(route, limits);
    if (!status.ok() && !absl::IsUnavailable(status)) return batches_.Stop(status);
    tries = status.ok() || route.batches_done != before ? 0 : tries + 1;
    if (status.ok()) continue;
    // With a link up, the route may work and have no room for one more.
    const bool tried_out =
        tries >= kTriesPerRoute || (tries > 0 && SteadyNow() - moved_at >= limits.timeout);
    const bool hopeless =
        (tried_out && route.links_up == 0) || route.links_broken >= kBreaksPerLink * links_wanted_;
    routes_.Failed(route, status, hopeless);
    if (!hopeless) Poll({}, {kCheckInterval, limits_.cancel}).IgnoreError();
  }
}

}  // namespace ckptd::client
