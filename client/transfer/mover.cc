#include "client/transfer/mover.h"

#include "absl/strings/str_join.h"
#include "client/transfer/node_transfer.h"
#include "client/transfer/transfer.h"
#include "common/clock.h"

namespace ckptd::client {

absl::StatusOr<std::unique_ptr<Mover>> Mover::Create(Context& context, Session& session,
                                                     MemoryRanges memory_ranges, uint64_t total,
                                                     Progress progress) {
  if (session.clustered()) {
    return Transfer::Create(context, session, std::move(memory_ranges), total, std::move(progress));
  }
  return NodeTransfer::Create(context, session, std::move(memory_ranges), total,
                              std::move(progress));
}

bool Mover::ReportIsDue() {
  if (SteadyNow() - last_report_ < kCheckInterval / 2) return false;
  last_report_ = SteadyNow();
  return true;
}

absl::Status Mover::ReportProgress(uint64_t moved) const {
  return Consult(progress_, skipped_ + moved, total_);
}

absl::Status Mover::Conclude(const BatchQueue::Totals& totals, Report& report) const {
  RETURN_IF_ERROR(ReportProgress(totals.bytes));
  report.bytes_sent += totals.bytes;
  report.bytes_staged += totals.staged;
  AddNew(report.fallbacks, totals.why_staged);
  if (totals.damaged.empty()) return absl::OkStatus();
  return Error(Code::kDataLoss, "damaged: ", absl::StrJoin(totals.damaged, ", "), ": ",
               totals.damage);
}

}  // namespace ckptd::client
