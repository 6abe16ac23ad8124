// Checkpoints that hold the only copy of some GPU memory. Each is pinned for as long as it does.
#ifndef CKPTD_CLIENT_PROCESS_SUSPEND_STORE_H_
#define CKPTD_CLIENT_PROCESS_SUSPEND_STORE_H_

#include <cstddef>
#include <cstdint>
#include <memory>
#include <span>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/run/checkpoint.h"
#include "client/run/run.h"
#include "common/limits.h"
#include "common/names.h"

namespace ckptd::client {

struct SuspendOptions {
  RunOptions run;
  Progress progress;
  bool keep = false;  // After a resume, the checkpoint stays pinned.
};

// Adds the bytes as a tensor, in shards that are each left out of a save if they are unchanged.
void AddBytes(State& state, const std::string& name, std::span<std::byte> bytes,
              uint64_t shard_bytes = 32 * kMiB);

// A connection to one run, which is closed with it.
class SuspendStore {
 public:
  static absl::StatusOr<SuspendStore> Open(Url url, const SuspendOptions& options);

  Context& context() const { return *run_->context(); }
  Url UrlAt(int64_t step) const;
  absl::StatusOr<int64_t> NextStep() const;
  // Of the URL's step, or else the next. The server sets `reserve` bytes aside.
  absl::StatusOr<std::unique_ptr<Save>> OpenSave(uint64_t reserve) const;
  // Returns once the state is durable, and pinned.
  absl::StatusOr<Report> SaveAndPin(Save& save, const State& state) const;
  // The same in two steps, for one of several ranks, which need the URL to have a step.
  // Only one needs to pin.
  absl::StatusOr<Report> SaveWithOthers(const State& state) const;
  absl::Status Pin(const Report& saved) const;
  // Of the state's bytes as they are now.
  absl::StatusOr<std::string> Fingerprint(const State& state) const;

  // The URL's step, or else the latest.
  absl::StatusOr<std::unique_ptr<Checkpoint>> Find() const;
  absl::StatusOr<std::unique_ptr<Checkpoint>> Find(const std::string& id) const;
  absl::StatusOr<int64_t> StepOf(const std::string& id) const;
  // Tidying up: the memory is safe either way, so a failure is only logged.
  void Unpin(int64_t step) const;
  void Unpin(const std::string& id) const;
  void RemoveUnlessPinned(const std::string& id) const;

 private:
  SuspendStore(std::unique_ptr<Run> run, std::optional<int64_t> step, Progress progress);

  std::unique_ptr<Run> run_;
  SaveOptions options_;
};

}  // namespace ckptd::client

#endif  // CKPTD_CLIENT_PROCESS_SUSPEND_STORE_H_
