// One rank's save, from the call to the commit.
//
//  1. In the call: the state is checked, and the hashing started, on the caller's stream for a GPU.
//     Those digests define the checkpoint. Meanwhile the session is begun. Then what fits is
//     copied.
//  2. In the background: shards are declared as their digests come, and those that the server
//     needs are put. It checks every block, so memory that has changed fails the save.
//     Of what is read in place, a LateCopier may copy more.
//  3. When the copies are made and the rest is acknowledged, the state is captured.
//  4. The copies are put, the links close, and the rank seals.
//
// If the server becomes unavailable, it starts over from step 2 in a new session. For that it keeps
// the copies to the end, and the caller's memory until somebody has been told that it is captured.
#ifndef CKPTD_CLIENT_RUN_SAVE_H_
#define CKPTD_CLIENT_RUN_SAVE_H_

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/strings/string_view.h"
#include "absl/synchronization/mutex.h"
#include "absl/time/time.h"
#include "client/control/context.h"
#include "client/control/retry_policy.h"
#include "client/control/session.h"
#include "client/plan/report.h"
#include "client/plan/view.h"
#include "client/run/upload.h"
#include "common/clock.h"

namespace ckptd::client {

struct SaveOptions {
  std::optional<int64_t> step;  // None: one above the latest.
  bool overwrite = false;
  void* stream = nullptr;
  Progress progress;
  CaptureOptions capture;
  bool hold = false;                   // Seal only after Commit.
  bool standalone = false;             // It may follow any checkpoint.
  std::optional<v1::Parents> history;  // The job's, in place of the handle's.
  uint64_t reserve = 0;                // Bytes that the server is to set aside at the start.
  std::vector<std::pair<std::string, double>> metrics{};
  // These two are for a single rank that stores what a job once saved.
  int32_t ranks = 0;  // That job's. The state's per-rank views then have an of_rank.
  std::optional<v1::KeepRules> rules{};
  std::shared_ptr<References> references{};  // The handle's, if it saves differences.
};

// The destructor waits for the save. Thread-safe.
class Save {
 public:
  static absl::StatusOr<std::unique_ptr<Save>> Start(std::shared_ptr<Context> context,
                                                     uint64_t sequence, const State& state,
                                                     const SaveOptions& options);
  // Start in two steps, for a single rank whose state cannot be had until all else is ready.
  static absl::StatusOr<std::unique_ptr<Save>> Open(std::shared_ptr<Context> context,
                                                    const SaveOptions& options);
  absl::Status CheckOpen();  // Between the two.
  absl::Status Send(const State& state, const SaveOptions& options);
  void Send(std::shared_ptr<SaveSource> source);
  // Begins a save only to give it up, which tells the other ranks rather than keep them waiting.
  static void Decline(std::shared_ptr<Context> context, int64_t step, uint64_t sequence,
                      absl::string_view reason);

  int64_t step() const { return step_; }
  // It is new with each session, and empty before the first.
  std::string id();

  // Both are DeadlineExceeded if the limit comes first. A failure that they return has been seen.
  absl::Status AwaitCaptured(absl::Duration limit);
  absl::StatusOr<Report> AwaitDurable(absl::Duration limit);
  // Whether it is captured, or with `to_the_end` over, in time. A failure is over, and stays
  // unseen.
  bool Reaches(bool to_the_end, absl::Duration limit);
  void Cancel() { cancelled_ = true; }
  void Commit();
  bool held();

  // Waits for the end, and returns the failure unless it has been seen. It still has not been.
  absl::Status AwaitUnseenFailure();
  // As above, but now it has.
  absl::Status TakeUnseenFailure();

 private:
  Save(std::shared_ptr<Context> context, uint64_t sequence, const SaveOptions& options);

  absl::Status BeginOnce(const CancelCheck& cancel_check = {});
  absl::Status Begin(const CancelCheck& cancel_check = {});
  absl::Status Launch(const std::shared_ptr<Upload>& upload, const SaveOptions& options);
  void Run(std::shared_ptr<SaveSource> source);
  absl::Status TryUntilDone(SaveSource& source);
  absl::Status Try(SaveSource& source, const CancelCheck& cancel_check);
  // The present try no longer needs the caller's memory.
  void DoneWithState(SaveSource& source);
  // Returns whether another try can have it, if it needs it.
  bool TakeStateBack(SaveSource& source);
  void DropKeepAlives();
  absl::Status AwaitCommit();
  absl::Status Seal();
  bool KeepGoing(uint64_t done, uint64_t total);

  const std::shared_ptr<Context> context_;
  const Progress progress_;
  const absl::Time start_ = SteadyNow();
  Demand demand_{context_->pace};
  int64_t step_ = 0;
  // Once there is a background thread, these are its own until the end.
  v1::BeginSaveRequest request_;
  RetryPolicy retries_;
  std::unique_ptr<Session> session_;
  Report report_;
  std::atomic<bool> cancelled_ = false;

  absl::Mutex mutex_;
  std::string id_ ABSL_GUARDED_BY(mutex_);
  bool captured_ ABSL_GUARDED_BY(mutex_) = false;
  bool told_captured_ ABSL_GUARDED_BY(mutex_) = false;
  std::vector<std::shared_ptr<const void>> keep_alives_
      ABSL_GUARDED_BY(mutex_);  // Between those two.
  bool free_to_seal_ ABSL_GUARDED_BY(mutex_) = true;
  bool ended_ ABSL_GUARDED_BY(mutex_) = false;
  bool seen_ ABSL_GUARDED_BY(mutex_) = false;
  absl::Status outcome_ ABSL_GUARDED_BY(mutex_);
  std::jthread thread_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_SAVE_H_
