// Moving one operation's batches to and from the nodes of a cluster.
//
// A put is given a stripe, and goes to that stripe's first node and then, with the spot that this
// answered, to the others. Any node that fails fails the save. A get goes to the least busy node
// that has its stripe, and to the next if that one fails or has it wrong. A check goes to all.
#ifndef CKPTD_CLIENT_TRANSFER_TRANSFER_H_
#define CKPTD_CLIENT_TRANSFER_TRANSFER_H_

#include <cstdint>
#include <deque>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "absl/synchronization/mutex.h"
#include "client/transfer/leg.h"
#include "client/transfer/mover.h"
#include "common/status.h"

namespace ckptd::client {

class Transfer final : public Mover {
 public:
  static absl::StatusOr<std::unique_ptr<Transfer>> Create(Context& context, Session& session,
                                                          MemoryRanges memory_ranges,
                                                          uint64_t total, Progress progress);
  ~Transfer() override { CloseLegs(); }

  std::vector<uint32_t> pack_stripes() const override;
  void CarryOver(BatchQueue::Totals totals) override { totals_ = std::move(totals); }
  BatchQueue::Totals Abandon() override;
  absl::Status Push(Batch batch) override;
  absl::Status Check() override { return Advance(absl::ZeroDuration()); }
  absl::Status Finish(Report& report) override;

 private:
  struct Node {
    std::unique_ptr<Leg> leg;
    size_t busy = 0;  // With this many batches.
    absl::Status failure;
  };
  struct Job {
    Batch batch;
    std::set<std::string> pending;  // By address.
    std::set<std::string> answered;
    std::optional<std::vector<uint32_t>> bad;  // The pieces that were so in every answer.
    std::string cause;
    uint64_t staged = 0;
  };
  // A batch that a node is done with, or else that node's failure.
  struct News {
    std::string node;
    absl::StatusOr<Batch> batch;
    uint64_t staged = 0;
    std::string why_staged;
  };

  Transfer(Context& context, Session& session, MemoryRanges memory_ranges, uint64_t total,
           Progress progress)
      : Mover(total, std::move(progress)),
        context_(context),
        session_(session),
        memory_ranges_(std::move(memory_ranges)) {}

  bool saving() const { return placement_.attach().has_rank(); }
  absl::StatusOr<v1::Placement> Locate();
  uint32_t NextStripe();
  absl::Status Send(Job& job, const std::string& address);
  // Sends it on, or ends it, once no node is at work on it.
  absl::Status Continue(size_t number);
  absl::Status ContinueRead(Job& job);
  absl::Status ConfirmDamage(const Job& job);
  // Takes the news, waiting up to `limit` for some.
  absl::Status Advance(absl::Duration limit);
  absl::Status Answered(const News& news);
  absl::Status Lost(const std::string& address, const absl::Status& why);
  void Note(const std::string& address, absl::string_view what);
  void CloseLegs();

  Context& context_;
  Session& session_;
  const MemoryRanges memory_ranges_;
  v1::Placement placement_;
  std::vector<double> turns_;  // When each stripe is next, in a save.
  uint32_t stripe_ = 0;
  size_t pushed_ = 0;
  std::map<size_t, Job> jobs_;
  BatchQueue::Totals totals_;
  std::map<std::string, std::string> notes_;  // By address.
  absl::Mutex mutex_;
  std::deque<News> news_ ABSL_GUARDED_BY(mutex_);
  std::map<std::string, Node> nodes_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_TRANSFER_TRANSFER_H_
