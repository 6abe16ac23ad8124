// Moving one operation's batches over as many links as help, and replacing links that break.
#ifndef CKPTD_CLIENT_CORE_TRANSFER_H_
#define CKPTD_CLIENT_CORE_TRANSFER_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/core/backlog.h"
#include "client/core/context.h"
#include "client/core/report.h"
#include "client/core/session.h"
#include "client/transport/routes.h"
#include "common/wait.h"

namespace ckptd::client {

// For one thread, which plans while the links work. Once the destructor has returned, nothing is in
// flight and nothing is registered.
class Transfer {
 public:
  // `total` is how many bytes the progress counts to. The progress is called from this thread.
  static absl::StatusOr<std::unique_ptr<Transfer>> Create(Context& context, Session& session,
                                                          Footprint footprint, uint64_t total,
                                                          Progress progress);
  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer();

  // For a transfer that takes over from one that was abandoned, and is pushed the same batches.
  void CarryOver(Backlog::Totals totals) { backlog_.CarryOver(std::move(totals)); }
  Backlog::Totals Abandon();

  // Waits while the links are far behind.
  absl::Status Push(Batch batch);
  // Counts bytes that need not move as done.
  void Skip(uint64_t bytes) { skipped_ += bytes; }
  // Reports progress, and fails if the transfer has. Call it in every other wait.
  absl::Status Tick();
  // Waits for all batches, and adds them to the report.
  absl::Status Finish(Report& report);

 private:
  Transfer(Context& context, Session& session, Footprint footprint, uint64_t total,
           Progress progress, std::unique_ptr<Event> stop);

  // A link that the server closed does not say why. The session does.
  absl::Status Explain(const absl::Status& failure);
  // Once every route has failed: whether to try them all again, after a pause.
  bool AwaitRoutes(const absl::Status& failure);
  void Work(size_t worker);
  absl::Status UseOneLink(Route& route, const Patience& patience);

  Context& context_;
  Session& session_;
  const uint64_t total_;
  const Progress progress_;
  uint64_t skipped_ = 0;
  absl::Time last_report_ = absl::InfinitePast();
  Backlog backlog_;
  const Patience patience_;
  Routes routes_;
  size_t least_links_ = 1;
  std::atomic<size_t> links_wanted_ = 1;  // Known once there is a route.
  std::vector<std::jthread> workers_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_CORE_TRANSFER_H_
