// The C functions of runs and their saves.

#include <algorithm>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"
#include "client/abi/boundary.h"
#include "common/log.h"
#include "common/status.h"

namespace ckptd::client {
namespace {

std::optional<uint64_t> UnlessDefault(int64_t bytes) {
  return bytes == 0 ? std::nullopt : std::optional<uint64_t>(std::max<int64_t>(bytes, 0));
}

absl::StatusOr<std::optional<v1::Parents>> JobHistory(const ckpt_save_options& options) {
  const auto bytes = [](const ckpt_id& id) { return std::string(id.bytes, std::end(id.bytes)); };
  if (bytes(options.job) == Id().Bytes()) return std::nullopt;
  if (options.restored_count > Lineage::kMostRemembered) {
    return Error(Code::kInvalidArgument, "restored_count is ", options.restored_count,
                 "; the most is ", Lineage::kMostRemembered);
  }
  if (options.restored_count > 0) RETURN_IF_ERROR(NotNull(options.restored));
  v1::Parents parents;
  parents.set_job(bytes(options.job));
  for (const ckpt_id& id : std::span(options.restored, options.restored_count))
    parents.add_ids(bytes(id));
  return parents;
}

absl::Status Visit(Context& context, bool under, ckpt_info_fn visit, void* visitor) {
  RETURN_IF_ERROR(NotNull(visit));
  return List(context, under,
              [&](const v1::Checkpoint& checkpoint) { visit(visitor, Info(checkpoint).get()); });
}

}  // namespace
}  // namespace ckptd::client

using namespace ckptd;          // NOLINT(google-build-using-namespace): C functions are global.
using namespace ckptd::client;  // NOLINT(google-build-using-namespace)

ckpt_error* ckpt_run_open(const char* url, const ckpt_run_options* options, ckpt_run** run) {
  return Guarded([&] {
    RETURN_IF_ERROR(NotNull(url, run));
    ASSIGN_OR_RETURN(RunOptions read, ReadOptions(options));
    ASSIGN_OR_RETURN(std::unique_ptr<Run> opened, Run::Open(url, std::move(read)));
    *run = new ckpt_run{{std::move(opened)}};
    return absl::OkStatus();
  });
}

ckpt_error* ckpt_run_wait(ckpt_run* run) {
  return Guarded([&] {
    RETURN_IF_ERROR(Usable(run));
    return run->value->Wait();
  });
}

void ckpt_run_free(ckpt_run* run) {
  if (IsOurs(run)) delete run;
}

ckpt_error* ckpt_save_start(ckpt_run* run, int64_t step, const ckpt_state* state,
                            const ckpt_save_options* options, ckpt_save** save) {
  return Guarded([&] {
    RETURN_IF_ERROR(Usable(run));
    RETURN_IF_ERROR(NotNull(state, save));
    if (step != CKPT_STEP_NEXT) RETURN_IF_ERROR(CheckStep(step));
    ASSIGN_OR_RETURN(const ckpt_save_options given, ReadSized(options));
    ASSIGN_OR_RETURN(std::optional<v1::Parents> history, JobHistory(given));
    SaveOptions read{.step = step == CKPT_STEP_NEXT ? std::nullopt : std::optional(step),
                     .overwrite = given.overwrite != 0,
                     .stream = given.stream,
                     .progress = ToProgress(given.progress, given.progress_context),
                     .capture = {UnlessDefault(given.gpu_budget), UnlessDefault(given.host_budget),
                                 UnlessDefault(given.gpu_headroom)},
                     .hold = given.hold != 0,
                     .standalone = given.standalone != 0,
                     .history = std::move(history)};
    if (given.metric_count > 0) RETURN_IF_ERROR(NotNull(given.metrics));
    for (const ckpt_metric& metric : std::span(given.metrics, given.metric_count))
      read.metrics.emplace_back(absl::NullSafeStringView(metric.name), metric.value);
    ASSIGN_OR_RETURN(std::shared_ptr<Save> started, run->value->StartSave(state->views, read));
    *save = new ckpt_save{{std::move(started)}};
    return absl::OkStatus();
  });
}

void ckpt_save_decline(ckpt_run* run, int64_t step, const char* reason) {
  ckpt_error_free(Guarded([&] {
    if (IsOurs(run)) run->value->Decline(step, absl::NullSafeStringView(reason));
    return absl::OkStatus();
  }));
}

int64_t ckpt_save_step(const ckpt_save* save) { return save == nullptr ? -1 : save->value->step(); }

ckpt_id ckpt_save_id(const ckpt_save* save) {
  return save == nullptr ? ckpt_id{} : ToId(save->value->id());
}

ckpt_error* ckpt_save_wait_captured(ckpt_save* save, int64_t wait_ms) {
  return Guarded([&] {
    RETURN_IF_ERROR(Usable(save));
    return save->value->AwaitCaptured(WaitLimit(wait_ms));
  });
}

ckpt_error* ckpt_save_wait_durable(ckpt_save* save, int64_t wait_ms, ckpt_report** report) {
  return Guarded([&] {
    RETURN_IF_ERROR(Usable(save));
    return GiveReport(save->value->AwaitDurable(WaitLimit(wait_ms)), report);
  });
}

int ckpt_save_reached(ckpt_save* save, ckpt_moment moment, int64_t wait_ms) {
  return !IsOurs(save) || save->value->Reaches(moment != CKPT_CAPTURED, WaitLimit(wait_ms)) ? 1 : 0;
}

void ckpt_save_commit(ckpt_save* save) {
  if (IsOurs(save)) save->value->Commit();
}

void ckpt_save_cancel(ckpt_save* save) {
  if (IsOurs(save)) save->value->Cancel();
}

void ckpt_save_free(ckpt_save* save) {
  if (!IsOurs(save)) return;
  if (save->value->held()) save->value->Cancel();
  const absl::Status failure = save->value->AwaitUnseenFailure();
  if (!failure.ok()) Log(Level::kError, "ckpt: ", failure.message());
  delete save;
}

ckpt_error* ckpt_run_list(ckpt_run* run, ckpt_info_fn visit, void* context) {
  return Guarded([&] {
    RETURN_IF_ERROR(Usable(run));
    return Visit(*run->value->context(), false, visit, context);
  });
}

ckpt_error* ckpt_list(const char* url, const ckpt_run_options* options, ckpt_info_fn visit,
                      void* context) {
  return Guarded([&] {
    RETURN_IF_ERROR(NotNull(url));
    ASSIGN_OR_RETURN(RunOptions read, ReadOptions(options));
    ASSIGN_OR_RETURN(const std::shared_ptr<Context> server, Connect(url, std::move(read)));
    return Visit(*server, true, visit, context);
  });
}

ckpt_error* ckpt_run_remove(ckpt_run* run, int64_t step) {
  return Guarded([&] {
    RETURN_IF_ERROR(Usable(run));
    RETURN_IF_ERROR(CheckStep(step));
    return run->value->Remove(step).status();
  });
}

ckpt_error* ckpt_run_remove_all(ckpt_run* run, uint64_t* removed) {
  return Guarded([&] {
    RETURN_IF_ERROR(Usable(run));
    ASSIGN_OR_RETURN(const uint64_t count, run->value->Remove(std::nullopt));
    if (removed != nullptr) *removed = count;
    return absl::OkStatus();
  });
}

ckpt_error* ckpt_run_rewind(ckpt_run* run, int64_t step, uint64_t* removed) {
  return Guarded([&] {
    RETURN_IF_ERROR(Usable(run));
    RETURN_IF_ERROR(CheckStep(step));
    ASSIGN_OR_RETURN(const uint64_t count, run->value->Rewind(step));
    if (removed != nullptr) *removed = count;
    return absl::OkStatus();
  });
}

ckpt_error* ckpt_run_set_pinned(ckpt_run* run, int64_t step, int pinned) {
  return Guarded([&] {
    RETURN_IF_ERROR(Usable(run));
    RETURN_IF_ERROR(CheckStep(step));
    return run->value->Pin(step, pinned != 0);
  });
}
