#include "client/transfer/leg.h"

#include <cstdint>
#include <memory>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/match.h"

namespace ckptd::client {

Leg::Leg(Context& context, ServerStub& node, v1::AttachRequest attach,
         const MemoryRanges& memory_ranges, NodeTransfer::Relay relay, Failed failed)
    : context_(context) {
  thread_ = std::jthread([this, &node, attach = std::move(attach), &memory_ranges,
                          relay = std::move(relay), failed = std::move(failed)] {
    v1::Lease lease;
    const absl::Status attached = node.Call(
        attach, lease, [this] { return closed_ ? absl::CancelledError() : absl::OkStatus(); });
    if (!attached.ok()) return failed(attached);
    Session session(node, std::move(lease));
    if (const absl::Status served = Serve(session, memory_ranges, relay); !served.ok())
      failed(served);
  });
}

absl::Status Leg::Serve(Session& session, const MemoryRanges& memory_ranges,
                        NodeTransfer::Relay relay) {
  const Progress going_on = [this](uint64_t /*done*/, uint64_t /*total*/) { return !closed_; };
  ASSIGN_OR_RETURN(
      const std::unique_ptr<NodeTransfer> transfer,
      NodeTransfer::Create(context_, session, memory_ranges, 0, going_on, std::move(relay)));
  const absl::Cleanup describe = [&] { transfer->DescribeRoutes(report_); };
  while (!closed_) {
    std::deque<Batch> batches;
    {
      const auto called = [this] { return closed_ || !waiting_.empty(); };
      const absl::MutexLock lock(&mutex_);
      mutex_.AwaitWithTimeout(absl::Condition(&called), kCheckInterval);
      batches.swap(waiting_);
    }
    for (Batch& batch : batches) RETURN_IF_ERROR(transfer->Push(std::move(batch)));
    if (!closed_) RETURN_IF_ERROR(transfer->Check());
  }
  return absl::OkStatus();
}

void Leg::Push(Batch batch) {
  const absl::MutexLock lock(&mutex_);
  waiting_.push_back(std::move(batch));
}

void Leg::Close() {
  const absl::MutexLock lock(&mutex_);
  closed_ = true;
}

void Leg::Describe(Report& report) {
  thread_.join();
  if (!report_.transport.empty() && !absl::StrContains(report.transport, report_.transport)) {
    absl::StrAppend(&report.transport, report.transport.empty() ? "" : "+", report_.transport);
  }
  report.registrations.merge(report_.registrations);
  AddNew(report.fallbacks, report_.fallbacks);
}

}  // namespace ckptd::client
