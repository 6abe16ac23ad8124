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

class NodeTransfer final : public Mover {
 public:
  // For one of several, each with its own node.
  struct Relay {
    BatchQueue::Listener listener;
    size_t nodes;
  };

  static absl::StatusOr<std::unique_ptr<NodeTransfer>> Create(Context& context, Session& session,
                                                              MemoryRanges memory_ranges,
                                                              uint64_t total, Progress progress,
                                                              Relay relay = {nullptr, 1});
  NodeTransfer(const NodeTransfer&) = delete;
  NodeTransfer& operator=(const NodeTransfer&) = delete;
  ~NodeTransfer() override;

  void CarryOver(BatchQueue::Totals totals) override { batches_.CarryOver(std::move(totals)); }
  BatchQueue::Totals Abandon() override;
  absl::Status Push(Batch batch) override;
  absl::Status Check() override;
  absl::Status Finish(Report& report) override;
  void DescribeRoutes(Report& report) const;

 private:
  NodeTransfer(Context& context, Session& session, MemoryRanges memory_ranges, uint64_t total,
               Progress progress, Relay relay, std::unique_ptr<Event> stop);

  size_t LinksWanted() const;
  // A link that the server closed does not say why. The session does.
  absl::Status Explain(const absl::Status& failure);
  // Once every route has failed: whether to try them all again, after a pause.
  bool AwaitRoutes(const absl::Status& failure);
  void Work(size_t worker);
  absl::Status UseOneLink(Route& route, const WaitLimits& limits);

  Context& context_;
  Session& session_;
  const size_t nodes_;
  BatchQueue batches_;
  const WaitLimits limits_;
  Routes routes_;
  size_t least_links_ = 1;
  std::atomic<size_t> links_wanted_ = 1;  // Known once there is a route.
  std::vector<std::jthread> workers_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_TRANSFER_NODE_TRANSFER_H_
