// Moving one operation's batches over as many links as help, and replacing links that break.
#ifndef CKPTD_CLIENT_TRANSFER_NODE_TRANSFER_H_
#define CKPTD_CLIENT_TRANSFER_NODE_TRANSFER_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/control/context.h"
#include "client/control/session.h"
#include "client/plan/report.h"
#include "client/transfer/mover.h"
#include "client/transport/routes.h"
#include "common/wait.h"

namespace ckptd::client {

class Transfer final : public Mover {
 public:
  // For one of several, each with its own node.
  struct Relay {
    Backlog::Listener listener;
    size_t nodes;
  };

  static absl::StatusOr<std::unique_ptr<Transfer>> Create(Context& context, Session& session,
                                                          Footprint footprint, uint64_t total,
                                                          Progress progress,
                                                          Relay relay = {nullptr, 1});
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer() override;

  void CarryOver(Backlog::Totals totals) override { backlog_.CarryOver(std::move(totals)); }
  Backlog::Totals Abandon() override;
  absl::Status Push(Batch batch) override;
  absl::Status Tick() override;
  absl::Status Finish(Report& report) override;
  void DescribeRoutes(Report& report) const;

 private:
  Transfer(Context& context, Session& session, Footprint footprint, uint64_t total,
           Progress progress, Relay relay, std::unique_ptr<Event> stop);

  size_t LinksWanted() const;
  // A link that the server closed does not say why. The session does.
  absl::Status Explain(const absl::Status& failure);
  // Once every route has failed: whether to try them all again, after a pause.
  bool AwaitRoutes(const absl::Status& failure);
  void Work(size_t worker);
  absl::Status UseOneLink(Route& route, const Patience& patience);

  Context& context_;
  Session& session_;
  const size_t nodes_;
  Backlog backlog_;
  const Patience patience_;
  Routes routes_;
  size_t least_links_ = 1;
  std::atomic<size_t> links_wanted_ = 1;  // Known once there is a route.
  std::vector<std::jthread> workers_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_TRANSFER_NODE_TRANSFER_H_
