// Moving one operation's batches, to or from one server or the nodes of a cluster.
#ifndef CKPTD_CLIENT_TRANSFER_MOVER_H_
#define CKPTD_CLIENT_TRANSFER_MOVER_H_

#include <algorithm>
#include <cstdint>
#include <memory>
#include <string>
#include <utility>
#include <vector>

#include "client/control/context.h"
#include "client/control/session.h"
#include "client/plan/report.h"
#include "client/transfer/batch_queue.h"
#include "client/transport/transport.h"
#include "common/status.h"

namespace ckptd::client {

// For one thread, which plans while the links work. Once the destructor has returned, nothing is in
// flight and nothing is registered.
class Mover {
 public:
  // `total` is how many bytes the progress counts to. The progress is called from this thread.
  static absl::StatusOr<std::unique_ptr<Mover>> Create(Context& context, Session& session,
                                                       MemoryRanges memory_ranges, uint64_t total,
                                                       Progress progress);
  virtual ~Mover() = default;

  // For a GetPlanner.
  virtual std::vector<uint32_t> pack_stripes() const { return {}; }
  // For one that takes over from one that was abandoned, and is pushed what that left undone.
  virtual void CarryOver(BatchQueue::Totals totals) = 0;
  virtual BatchQueue::Totals Abandon() = 0;

  // Waits while the links are far behind.
  virtual absl::Status Push(Batch batch) = 0;
  // Counts bytes that need not move as done.
  void Skip(uint64_t bytes) { skipped_ += bytes; }
  // Reports progress, and fails if the move has. Call it in every other wait.
  virtual absl::Status Check() = 0;
  // Waits for all batches, and adds them to the report.
  virtual absl::Status Finish(Report& report) = 0;

 protected:
  Mover(uint64_t total, Progress progress) : total_(total), progress_(std::move(progress)) {}

  // True a few times in each tick interval.
  bool ReportIsDue();
  absl::Status ReportProgress(uint64_t moved) const;
  // Also returns the damage that a check has found.
  absl::Status Conclude(const BatchQueue::Totals& totals, Report& report) const;

 private:
  const uint64_t total_;
  const Progress progress_;
  uint64_t skipped_ = 0;
  absl::Time last_report_ = absl::InfinitePast();
};

// Appends those that the list does not have.
void AddNew(std::vector<std::string>& list, const auto& items) {
  for (const std::string& item : items) {
    if (std::ranges::count(list, item) == 0) list.push_back(item);
  }
}

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_TRANSFER_MOVER_H_
