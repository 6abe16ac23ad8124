// The C functions that find and read checkpoints.

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "client/abi/boundary.h"
#include "client/run/follow.h"
#include "common/layout/dtype.h"
#include "common/layout/shard.h"
#include "common/status.h"

using namespace ckptd;          // NOLINT(google-build-using-namespace): C functions are global.
using namespace ckptd::client;  // NOLINT(google-build-using-namespace)

namespace {

absl::Status Find(ckpt_run* run, v1::FindRequest request, ckpt_checkpoint** checkpoint) {
  RETURN_IF_ERROR(Usable(run));
  RETURN_IF_ERROR(NotNull(checkpoint));
  ASSIGN_OR_RETURN(std::unique_ptr<Checkpoint> found,
                   Checkpoint::Find(run->value->context(), std::move(request)));
  *checkpoint = new ckpt_checkpoint{{std::move(found)}};
  return absl::OkStatus();
}

absl::StatusOr<RestoreOptions> ReadRestoreOptions(const ckpt_restore_options* options) {
  ASSIGN_OR_RETURN(const ckpt_restore_options given, ReadSized(options));
  RestoreOptions read{.stream = given.stream,
                      .strict = given.relaxed == 0,
                      .progress = ToProgress(given.progress, given.progress_context),
                      .peek = given.peek != 0};
  if (given.gpu_headroom > 0) read.gpu_headroom = given.gpu_headroom;
  return read;
}

ckpt_entry ToEntry(const v1::Shard& shard) {
  return {
      .struct_size = sizeof(ckpt_entry),
      .name = shard.name().c_str(),
      .name_length = shard.name().size(),
      .dtype = static_cast<ckpt_dtype>(DTypeIndex(shard.dtype())),
      .flags = (shard.blob() ? CKPT_VIEW_BLOB : 0) | (shard.has_rank() ? CKPT_VIEW_PER_RANK : 0),
      .ndim = static_cast<size_t>(shard.shape_size()),
      .shape = shard.shape().data(),
      .bytes = EntryBytes(shard),
      .rank = RankOf(shard)};
}

}  // namespace

ckpt_error* ckpt_find(ckpt_run* run, int64_t step, ckpt_checkpoint** checkpoint) {
  return Guarded([&] {
    v1::FindRequest request;
    if (step != CKPT_STEP_LATEST) {
      RETURN_IF_ERROR(CheckStep(step));
      request.set_step(step);
    }
    return Find(run, std::move(request), checkpoint);
  });
}

ckpt_error* ckpt_find_id(ckpt_run* run, const ckpt_id* id, ckpt_checkpoint** checkpoint) {
  return Guarded([&] {
    RETURN_IF_ERROR(NotNull(id));
    v1::FindRequest request;
    request.set_id(id->bytes, sizeof(id->bytes));
    return Find(run, std::move(request), checkpoint);
  });
}

ckpt_error* ckpt_follow(ckpt_run* run, ckpt_cursor* cursor, int64_t wait_ms,
                        ckpt_checkpoint** checkpoint) {
  return Guarded([&] {
    RETURN_IF_ERROR(Usable(run));
    RETURN_IF_ERROR(NotNull(cursor, checkpoint));
    ASSIGN_OR_RETURN(const ckpt_cursor given, ReadSized(cursor));
    if (given.struct_size < sizeof(given))
      return absl::InvalidArgumentError("the cursor's struct_size is too small");
    v1::Cursor after;
    after.set_step(given.step);
    if (given.created_unix_ms != 0) after.set_created_unix_ms(given.created_unix_ms);
    ASSIGN_OR_RETURN(std::unique_ptr<Checkpoint> found,
                     FindNext(run->value->context(), after, WaitLimit(wait_ms)));
    const v1::Summary& summary = found->info().summary();
    cursor->step = summary.step();
    cursor->created_unix_ms = std::max(given.created_unix_ms, summary.created_unix_ms());
    const v1::Previous& previous = summary.previous();
    const bool unseen =
        previous.step() > given.step ||
        (given.created_unix_ms != 0 && previous.created_unix_ms() > given.created_unix_ms);
    cursor->missed_step = summary.has_previous() && unseen ? previous.step() : -1;
    *checkpoint = new ckpt_checkpoint{{std::move(found)}};
    return absl::OkStatus();
  });
}

const ckpt_info* ckpt_checkpoint_info(const ckpt_checkpoint* checkpoint) {
  return checkpoint == nullptr ? nullptr : checkpoint->info.get();
}

ckpt_error* ckpt_checkpoint_entries(ckpt_checkpoint* checkpoint,
                                    void (*visit)(void* context, const ckpt_entry* entry),
                                    void* context) {
  return Guarded([&] {
    RETURN_IF_ERROR(Usable(checkpoint));
    RETURN_IF_ERROR(NotNull(visit));
    ASSIGN_OR_RETURN(const ManifestIndex* entries, checkpoint->value->Entries());
    for (const ManifestIndex::Stored& stored : entries->all()) {
      const ckpt_entry entry = ToEntry(stored.shard);
      visit(context, &entry);
    }
    return absl::OkStatus();
  });
}

void ckpt_checkpoint_free(ckpt_checkpoint* checkpoint) {
  if (IsOurs(checkpoint)) delete checkpoint;
}

ckpt_error* ckpt_checkpoint_restore(ckpt_checkpoint* checkpoint, const ckpt_state* state,
                                    const ckpt_restore_options* options, ckpt_report** report) {
  return Guarded([&] {
    RETURN_IF_ERROR(Usable(checkpoint));
    RETURN_IF_ERROR(NotNull(state));
    ASSIGN_OR_RETURN(const RestoreOptions read, ReadRestoreOptions(options));
    return GiveReport(checkpoint->value->Restore(state->views, read), report);
  });
}

ckpt_error* ckpt_checkpoint_fetch(ckpt_checkpoint* checkpoint, const ckpt_state* state,
                                  const ckpt_restore_options* options, ckpt_update** update) {
  return Guarded([&] {
    RETURN_IF_ERROR(Usable(checkpoint));
    RETURN_IF_ERROR(NotNull(state, update));
    ASSIGN_OR_RETURN(const RestoreOptions read, ReadRestoreOptions(options));
    ASSIGN_OR_RETURN(std::unique_ptr<Update> fetched,
                     Update::Fetch(*checkpoint->value, state->views, read));
    *update = new ckpt_update{{std::move(fetched)}};
    return absl::OkStatus();
  });
}

ckpt_error* ckpt_update_apply(ckpt_update* update, void* stream, ckpt_report** report) {
  return Guarded([&] {
    RETURN_IF_ERROR(Usable(update));
    return GiveReport(update->value->Apply(stream), report);
  });
}

void ckpt_update_free(ckpt_update* update) {
  if (IsOurs(update)) delete update;
}

ckpt_error* ckpt_checkpoint_verify(ckpt_checkpoint* checkpoint, const ckpt_restore_options* options,
                                   ckpt_report** report) {
  return Guarded([&] {
    RETURN_IF_ERROR(Usable(checkpoint));
    ASSIGN_OR_RETURN(const ckpt_restore_options given, ReadSized(options));
    return GiveReport(checkpoint->value->Verify(ToProgress(given.progress, given.progress_context)),
                      report);
  });
}
