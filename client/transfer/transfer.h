// Moving one operation's batches to and from the nodes of its placement. A single server is a
// placement of one stripe on one node.
//
// A put is given a stripe, and goes to that stripe's first node and then, with the spot that this
// answered, to the others. Any node that fails fails the save. A get goes to the least busy node
// that has its stripe, and to the next if that one fails or has it wrong. A check goes to all.
#ifndef CKPTD_CLIENT_TRANSFER_TRANSFER_H_
#define CKPTD_CLIENT_TRANSFER_TRANSFER_H_

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "client/control/context.h"
#include "client/control/session.h"
#include "client/plan/coverage.h"
#include "client/plan/report.h"
#include "client/transfer/node_transfer.h"
#include "common/status.h"

namespace ckptd::client {

// For one thread, which plans while the links work. Once the destructor has returned, nothing is in
// flight and nothing is registered.
class Transfer {
 public:
  // What has been done so far. It can go from one try of an operation to the next.
  struct Totals {
    uint64_t bytes = 0;
    uint64_t link_bytes = 0;
    uint64_t staged = 0;
    std::set<std::string> why_staged;
    std::set<std::string> damaged;  // What a CHECK found, by name.
    std::string damage;
    Coverage* coverage = nullptr;  // If set, it is told of every batch that is done.
  };

  // `total` is how many bytes the progress counts to. The progress is called from this thread.
  static absl::StatusOr<std::unique_ptr<Transfer>> Create(Context& context, Session& session,
                                                          MemoryRanges memory_ranges,
                                                          uint64_t total, Progress progress);
  // To the session's own server alone, even if that is a node of a cluster.
  static absl::StatusOr<std::unique_ptr<Transfer>> ToOneServer(Context& context, Session& session,
                                                               MemoryRanges memory_ranges,
                                                               uint64_t total, Progress progress);

  Transfer(const Transfer&) = delete;
  Transfer& operator=(const Transfer&) = delete;
  ~Transfer() { CloseNodes(); }

  // For a GetPlanner.
  std::vector<uint32_t> pack_stripes() const;
  // For a transfer that takes over from an abandoned one, and is pushed what that left undone.
  void CarryOver(Totals totals) { totals_ = std::move(totals); }
  Totals Abandon();

  // Waits while the links are far behind.
  absl::Status Push(Batch batch);
  // Whether a push would wait.
  bool full() const;
  // How many it may use, with all nodes. At least 1.
  size_t links() const;
  // Counts bytes that need not move as done.
  void Skip(uint64_t bytes) { skipped_ += bytes; }
  // It is given each batch that is done, within a call to this transfer.
  void OnDone(std::function<void(const Batch&)> done) { on_done_ = std::move(done); }
  // Reports progress, and fails if the transfer has. Call it in every other wait. It waits up to
  // `limit` for answers.
  absl::Status Check(absl::Duration limit = absl::ZeroDuration()) { return Advance(limit); }
  // Waits for all batches, and adds them to the report. Also returns the damage that a check has
  // found.
  absl::Status Finish(Report& report);

 private:
  struct Node {
    std::unique_ptr<NodeTransfer> transfer;
    size_t busy = 0;  // With this many batches.
    absl::Status failure;
  };
  struct Job {
    Batch batch;                    // It is away while any node is pending.
    std::set<std::string> pending;  // By address.
    std::set<std::string> answered;
    std::optional<std::vector<uint32_t>> bad;  // The pieces that were so in every answer.
    std::string cause;
    uint64_t staged = 0;
    Registrar::Token expected;
  };
  // From a node, by its address.
  using NodeEvent = std::pair<std::string, absl::StatusOr<BatchQueue::Answered>>;

  Transfer(Context& context, Session& session, MemoryRanges memory_ranges, uint64_t total,
           Progress progress)
      : context_(context),
        session_(session),
        registrar_(std::move(memory_ranges), context.options.rdma),
        may_use_rdma_(MayUseRdma(session.endpoints(), context.options.transport)),
        total_(total),
        progress_(std::move(progress)) {}

  // Only then are there sessions on other nodes, and copies to turn to.
  bool clustered() const { return placement_.has_attach(); }
  bool saving_to_cluster() const { return placement_.attach().has_rank(); }
  absl::StatusOr<v1::Placement> Locate();
  void UsePlacement(v1::Placement placement);
  BatchQueue::Listener ListenerFor(const std::string& address);
  uint32_t NextStripe();

  // Sends it on, or ends it, once no node is at work on it.
  absl::Status Continue(size_t number);
  // The nodes that are to get it next. With none, it is done.
  std::vector<std::string> NextForPut(const Job& job) const;
  absl::StatusOr<std::vector<std::string>> NextForRead(const Job& job);
  absl::Status ConfirmDamage(const Job& job);
  absl::Status Send(Batch batch, const std::string& address);

  // Takes the events, waiting up to `limit` for some.
  absl::Status Advance(absl::Duration limit);
  absl::Status TakeEvents(absl::Duration limit);
  // The progress, the deadlines and the sessions, a few times in each check interval.
  absl::Status CheckIfDue();
  absl::Status Answered(const std::string& address, BatchQueue::Answered answer);
  absl::Status Lost(const std::string& address, const absl::Status& why);
  void Note(const std::string& address, absl::string_view what);
  absl::Status ReportProgress() const;
  void CloseNodes();

  Context& context_;
  Session& session_;
  Registrar registrar_;
  const bool may_use_rdma_;
  const uint64_t total_;
  const Progress progress_;
  std::function<void(const Batch&)> on_done_;
  v1::Placement placement_;
  std::vector<double> turns_;  // When each stripe is next, in a save.
  uint32_t stripe_ = 0;
  size_t pushed_ = 0;
  std::map<size_t, Job> jobs_;
  Totals totals_;
  absl::Status
      failure_;  // It stays, since a call that succeeds drops the failure of its cancel check.
  uint64_t skipped_ = 0;
  absl::Time last_check_ = absl::InfinitePast();
  std::map<std::string, std::string> notes_;  // By address.

  absl::Mutex mutex_;
  std::deque<NodeEvent> events_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Node> nodes_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_TRANSFER_TRANSFER_H_
