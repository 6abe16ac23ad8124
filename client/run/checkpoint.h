// A checkpoint that has been found: its entries, and restoring or verifying its bytes.
#ifndef CKPTD_CLIENT_RUN_CHECKPOINT_H_
#define CKPTD_CLIENT_RUN_CHECKPOINT_H_

#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <thread>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/synchronization/mutex.h"
#include "absl/synchronization/notification.h"
#include "ckptd/control.pb.h"
#include "ckptd/link.pb.h"
#include "client/control/context.h"
#include "client/control/retry_policy.h"
#include "client/control/session.h"
#include "client/plan/manifest_index.h"
#include "client/plan/report.h"
#include "client/plan/restore_plan.h"
#include "client/plan/view.h"
#include "client/transfer/transfer.h"

namespace ckptd::client {

struct RestoreOptions {
  void* stream = nullptr;
  bool strict = true;
  Progress progress;
  bool peek = false;                       // The job does not go on from it.
  bool scratch = false;                    // The state has nothing yet that a failure could spoil.
  std::optional<uint64_t> gpu_headroom{};  // For an update.
};

// Its session holds the checkpoint's bytes on the server. Thread-safe.
class Checkpoint {
 public:
  // Fills in the request's run.
  static absl::StatusOr<std::unique_ptr<Checkpoint>> Find(std::shared_ptr<Context> context,
                                                          v1::FindRequest request);

  // For a save to read from. It does not wait for a server or for an archive, and has no bearing on
  // the handle's history.
  static absl::StatusOr<std::unique_ptr<Checkpoint>> FindLatestOnce(
      std::shared_ptr<Context> context, const Progress& progress);

  ~Checkpoint() { closing_.Notify(); }

  const std::shared_ptr<Context>& context() const { return context_; }
  const v1::Checkpoint& info() const { return info_; }
  // One shard of each tensor and blob, by name and rank. Valid while the checkpoint lives.
  absl::StatusOr<const ManifestIndex*> Entries(const Progress& progress = {});

  absl::StatusOr<Report> Restore(const State& state, const RestoreOptions& options);
  absl::StatusOr<Report> Verify(const Progress& progress);

  // The two halves of a restore. The first reads the manifest, checks the views against it, and
  // describes the checkpoint and the state in the report.
  absl::StatusOr<RestorePlan> Plan(const State& views, const RestoreOptions& options,
                                   ManifestIndex& shards, Report& report);
  // Reads the bases, and applies the differences.
  absl::Status Fill(const RestorePlan& plan, const Progress& progress, Report& report);

  // These four are for a caller that plans its own gets. An empty request is for all shards.
  absl::Status ReadManifest(v1::ReadManifestRequest request, const Progress& progress,
                            ManifestIndex& shards);
  // For each shard, the digests of its base's blocks.
  absl::StatusOr<std::vector<std::string>> ReadDigests(
      std::span<const ManifestIndex::Stored* const> shards, const Progress& progress);
  // If it is only in the archive, waits until the server has the packs of these reads.
  absl::Status BringBack(const RestorePlan& plan, const Progress& progress);
  // Repeats the work, with a new transfer, while the server is unavailable. The progress counts to
  // the report's bytes.
  absl::Status Read(const RestorePlan& plan, const Progress& progress,
                    const std::function<absl::Status(Transfer&)>& work, Report& report,
                    Coverage* coverage = nullptr);

 private:
  Checkpoint(std::shared_ptr<Context> context, ServerStub& stub, const v1::FindReply& found)
      : context_(std::move(context)),
        info_(found.checkpoint()),
        session_(std::make_shared<Session>(stub, found.lease())) {}

  // Takes a new session after a restart, before retention takes the checkpoint.
  void KeepHolding();

  // The session, which is a new one if the last has ended.
  absl::StatusOr<std::shared_ptr<Session>> Hold(const CancelCheck& cancel_check);
  // Repeats the work, with a new session if need be, while the server is unavailable.
  absl::Status WithRetries(RetryPolicy& retries, const Progress& progress,
                           const std::function<absl::Status(Session&)>& work);
  // Tells the server of damage, so that it blocks no save, and adds which step is sound. Given OK,
  // after a check of every byte, it tells that there is none.
  absl::Status Assess(const absl::Status& outcome, const Progress& progress);
  absl::Status AwaitPacks(Session& session, const RestorePlan& plan, const Progress& progress,
                          RetryPolicy& retries);
  absl::Status ReadShardsOf(const State& state, const Progress& progress, ManifestIndex& shards);
  // Applies the differences of reads whose bases have landed, and checks the result.
  absl::Status PatchBases(Memory& memory, std::span<const ShardRead* const> reads,
                          const Progress& progress, Report& report);
  absl::Status Move(v1::Request::Kind kind, const RestorePlan& plan, const Progress& progress,
                    Report& report);

  const std::shared_ptr<Context> context_;
  const v1::Checkpoint info_;
  absl::Mutex session_mutex_;
  std::shared_ptr<Session> session_ ABSL_GUARDED_BY(session_mutex_);
  absl::Mutex mutex_;
  std::unique_ptr<ManifestIndex> entries_ ABSL_GUARDED_BY(mutex_);
  absl::Notification closing_;
  std::jthread keeper_{[this] { KeepHolding(); }};
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_RUN_CHECKPOINT_H_
