// One save across its ranks: who has joined and sealed, and how it ended.
#ifndef CKPTD_SERVER_CONTROL_SAVE_COORDINATOR_H_
#define CKPTD_SERVER_CONTROL_SAVE_COORDINATOR_H_

#include <algorithm>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/time/clock.h"
#include "ckptd/control.pb.h"
#include "common/id.h"
#include "common/log.h"
#include "server/catalog/catalog.h"
#include "server/metrics/events.h"

namespace ckptd::server {

// A save is open, then either fails or starts to commit. From then on only the commit can end it,
// so committing and aborting exclude each other. Not thread-safe.
class SaveCoordinator {
 public:
  using Waiter = std::function<void(const absl::Status&)>;

  // `memory` is for the save itself, which may outlast its transaction.
  SaveCoordinator(v1::BeginSaveRequest first, const std::string& writer, SaveTarget target,
                  const Id& id, std::shared_ptr<SaveTransaction> transaction, Charge memory,
                  absl::Time now, Events& events);

  const Id& id() const { return id_; }
  int64_t step() const { return target_.step; }
  // For how many ranks, from its own on, each rank may declare values.
  int32_t ranks_each() const { return std::max(first_.stands_for(), 1); }
  const std::string& replaces() const { return target_.replaces; }
  const std::shared_ptr<SaveTransaction>& transaction() const {
    return transaction_;
  }  // Null unless open.
  const std::optional<absl::Status>& outcome() const { return outcome_; }
  bool committing() const { return transaction_ == nullptr && !outcome_; }

  void Describe(v1::OverviewReply& reply) const;

  // Still committing, after its ranks were told that the outcome is unknown.
  bool overdue() const { return overdue_ && committing(); }

  // A rank that disagrees with the first, or comes twice, fails the save.
  absl::Status Join(const v1::BeginSaveRequest& request, absl::Time now);
  size_t joined() const { return joined_.size(); }
  bool Has(int32_t rank) const { return joined_.contains(rank); }
  bool RetriedBy(int32_t rank) const { return retried_.contains(rank); }
  // A rank of this job has come for `next` instead. Ranks have one save in flight, so this one is
  // lost. So is `next`, unless the rank was here first: the ranks are out of step.
  void Overtake(SaveCoordinator& next, const v1::BeginSaveRequest& request);
  void Progressed(absl::Time now);
  // Returns whether the rank, after this declaration, is to be given its share of the bytes. That
  // waits for all ranks to have declared everything, though not for long.
  bool Declared(int32_t rank, bool last, absl::Time now);
  // The waiter is called once, with the outcome, or if the rank seals again. Returns whether all
  // ranks have now sealed.
  bool Seal(int32_t rank, Waiter waiter);
  // Does nothing unless the save is open.
  void Abort(const absl::Status& why);
  // Aborts it for the other ranks. What is counted is the rank's own cause.
  void GiveUp(int32_t rank, const absl::Status& why);
  // Aborts it, such that the ranks begin it anew.
  void StartOver(int32_t rank);
  // The rank's lease has lapsed.
  void Lose(int32_t rank, absl::Duration lease, absl::Time now);
  void CheckDeadlines(absl::Time now);
  // Whether a rank may yet come, and would need to be told how the save ended.
  bool Expects(absl::Time now) const;

  // Closes the save. The result does the slow work, on any thread; give what it returns to Finish.
  std::function<absl::Status()> StartCommit(absl::Time now);
  void Finish(const absl::Status& outcome) { Finish(outcome, outcome.code()); }

 private:
  absl::Status Check(const v1::BeginSaveRequest& request) const;
  // Such as "ranks 2, 3".
  std::string RanksNotIn(const std::set<int32_t>& ranks) const;
  void Tell(const absl::Status& status);
  void Finish(const absl::Status& outcome, absl::StatusCode cause);
  void Note(const char* outcome, Level level, absl::string_view words) const;

  const v1::BeginSaveRequest first_;
  const SaveTarget target_;
  v1::Summary summary_;                 // As far as it is known before the commit.
  std::optional<v1::Parents> parents_;  // Once rank 0 has joined.
  const Id id_;
  const absl::Duration timeout_;
  const Charge memory_;
  Events& events_;
  const absl::Time started_ = absl::Now();
  std::shared_ptr<SaveTransaction> transaction_;
  std::optional<absl::Status> outcome_;
  std::set<int32_t> joined_;
  std::set<int32_t> declared_;
  std::set<int32_t> sealed_;
  std::set<int32_t> lost_;  // And not told yet.
  std::map<int32_t, Waiter> waiters_;
  absl::Time last_join_;
  absl::Time last_progress_;
  absl::Time first_declared_ = absl::InfiniteFuture();
  uint64_t activity_ = 0;
  bool overdue_ = false;
  std::set<int32_t> retried_;
};

}  // namespace ckptd::server

#endif  // CKPTD_SERVER_CONTROL_SAVE_COORDINATOR_H_
