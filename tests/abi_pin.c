/* The C ABI as programs have been built against it. Lines are only ever added here: if one stops
 * compiling, those programs have been broken. */
#include <stddef.h>

#include "ckpt/ckpt.h"

/* NOLINTBEGIN(bugprone-macro-parentheses, readability-redundant-declaration) */
#define VALUE(name, value) _Static_assert((name) == (value), #name)
#define FIELD(type, name, offset, field_type)                                                    \
  _Static_assert(                                                                                \
      offsetof(type, name) == (offset) && _Generic(((type*)0)->name, field_type: 1, default: 0), \
      #type "." #name)

VALUE(CKPT_OK, 0);
VALUE(CKPT_FAILED, 1);
VALUE(CKPT_INVALID_ARGUMENT, 2);
VALUE(CKPT_NOT_FOUND, 3);
VALUE(CKPT_UNAVAILABLE, 4);
VALUE(CKPT_MISMATCH, 5);
VALUE(CKPT_CORRUPT, 6);
VALUE(CKPT_CONFLICT, 7);
VALUE(CKPT_NO_SPACE, 8);
VALUE(CKPT_ABORTED, 9);
VALUE(CKPT_CANCELLED, 10);
VALUE(CKPT_OUTCOME_UNKNOWN, 11);
VALUE(CKPT_PENDING, 12);
VALUE(CKPT_DENIED, 13);
VALUE(CKPT_DTYPE_UNKNOWN, 0);
VALUE(CKPT_DTYPE_BOOL, 1);
VALUE(CKPT_DTYPE_U8, 2);
VALUE(CKPT_DTYPE_I8, 3);
VALUE(CKPT_DTYPE_U16, 4);
VALUE(CKPT_DTYPE_I16, 5);
VALUE(CKPT_DTYPE_U32, 6);
VALUE(CKPT_DTYPE_I32, 7);
VALUE(CKPT_DTYPE_U64, 8);
VALUE(CKPT_DTYPE_I64, 9);
VALUE(CKPT_DTYPE_F16, 10);
VALUE(CKPT_DTYPE_BF16, 11);
VALUE(CKPT_DTYPE_F32, 12);
VALUE(CKPT_DTYPE_F64, 13);
VALUE(CKPT_DTYPE_C64, 14);
VALUE(CKPT_DTYPE_F8_E4M3, 15);
VALUE(CKPT_DTYPE_F8_E5M2, 16);
VALUE(CKPT_DTYPE_F8_E8M0, 17);
VALUE(CKPT_DTYPE_F8_E4M3FNUZ, 18);
VALUE(CKPT_DTYPE_F8_E5M2FNUZ, 19);
VALUE(CKPT_DTYPE_F6_E2M3, 20);
VALUE(CKPT_DTYPE_F6_E3M2, 21);
VALUE(CKPT_DTYPE_F4, 22);
VALUE(CKPT_CAPTURED, 1);
VALUE(CKPT_DURABLE, 2);
VALUE(CKPT_VIEW_BLOB, 1);
VALUE(CKPT_VIEW_PER_RANK, 2);
VALUE(CKPT_VIEW_OF_RANK, 4);
VALUE(CKPT_VIEW_MAY_DIFFER, 8);
VALUE(CKPT_VIEW_COPY, 16);
VALUE(CKPT_STEP_NEXT, -2);
VALUE(CKPT_NO_BUDGET, -1);
VALUE(CKPT_STEP_LATEST, -1);
VALUE(CKPT_ARENA_DISCARD, 1);
VALUE(sizeof(ckpt_id), 16);

FIELD(ckpt_id, bytes, 0, uint8_t*);

FIELD(ckpt_view, struct_size, 0, size_t);
FIELD(ckpt_view, name, 8, const char*);
FIELD(ckpt_view, name_length, 16, size_t);
FIELD(ckpt_view, data, 24, void*);
FIELD(ckpt_view, dtype, 32, ckpt_dtype);
FIELD(ckpt_view, flags, 36, uint32_t);
FIELD(ckpt_view, ndim, 40, size_t);
FIELD(ckpt_view, shape, 48, const int64_t*);
FIELD(ckpt_view, strides, 56, const int64_t*);
FIELD(ckpt_view, global_shape, 64, const int64_t*);
FIELD(ckpt_view, offset, 72, const int64_t*);
FIELD(ckpt_view, release, 80, void (*)(void*));
FIELD(ckpt_view, release_context, 88, void*);
FIELD(ckpt_view, of_rank, 96, int64_t);

FIELD(ckpt_run_options, struct_size, 0, size_t);
FIELD(ckpt_run_options, rank, 8, int32_t);
FIELD(ckpt_run_options, world_size, 12, int32_t);
FIELD(ckpt_run_options, attempt, 16, ckpt_id);
FIELD(ckpt_run_options, keep_last, 32, int64_t);
FIELD(ckpt_run_options, transport, 40, const char*);
FIELD(ckpt_run_options, timeout_ms, 48, int64_t);
FIELD(ckpt_run_options, full_saves, 56, int64_t);
FIELD(ckpt_run_options, token_file, 64, const char*);
FIELD(ckpt_run_options, tls_ca, 72, const char*);
FIELD(ckpt_run_options, tls_cert, 80, const char*);
FIELD(ckpt_run_options, tls_key, 88, const char*);
FIELD(ckpt_run_options, must_resume, 96, int64_t);
FIELD(ckpt_run_options, keep_every, 104, int64_t);
FIELD(ckpt_run_options, keep_best, 112, int64_t);
FIELD(ckpt_run_options, best_metric, 120, const char*);
FIELD(ckpt_run_options, best_is_highest, 128, int64_t);
FIELD(ckpt_run_options, compression, 136, const char*);
FIELD(ckpt_run_options, deltas, 144, int64_t);

FIELD(ckpt_name, data, 0, const char*);
FIELD(ckpt_name, length, 8, size_t);

FIELD(ckpt_report, struct_size, 0, size_t);
FIELD(ckpt_report, step, 8, int64_t);
FIELD(ckpt_report, id, 16, ckpt_id);
FIELD(ckpt_report, bytes, 32, uint64_t);
FIELD(ckpt_report, bytes_sent, 40, uint64_t);
FIELD(ckpt_report, bytes_staged, 48, uint64_t);
FIELD(ckpt_report, seconds, 56, double);
FIELD(ckpt_report, seconds_to_capture, 64, double);
FIELD(ckpt_report, transport, 72, const char*);
FIELD(ckpt_report, registration, 80, const char*);
FIELD(ckpt_report, fallback, 88, const char*);
FIELD(ckpt_report, missing_count, 96, size_t);
FIELD(ckpt_report, missing, 104, const ckpt_name*);
FIELD(ckpt_report, unread_count, 112, size_t);
FIELD(ckpt_report, unread, 120, const ckpt_name*);
FIELD(ckpt_report, bytes_copied_on_gpu, 128, uint64_t);
FIELD(ckpt_report, bytes_copied_to_host, 136, uint64_t);
FIELD(ckpt_report, differing_count, 144, size_t);
FIELD(ckpt_report, differing, 152, const ckpt_name*);
FIELD(ckpt_report, bytes_discarded, 160, uint64_t);
FIELD(ckpt_report, bytes_outside, 168, uint64_t);
FIELD(ckpt_report, nics, 176, const char*);
FIELD(ckpt_report, bytes_on_link, 184, uint64_t);

FIELD(ckpt_save_options, struct_size, 0, size_t);
FIELD(ckpt_save_options, stream, 8, void*);
FIELD(ckpt_save_options, progress, 16, ckpt_progress_fn);
FIELD(ckpt_save_options, progress_context, 24, void*);
FIELD(ckpt_save_options, overwrite, 32, int64_t);
FIELD(ckpt_save_options, gpu_budget, 40, int64_t);
FIELD(ckpt_save_options, host_budget, 48, int64_t);
FIELD(ckpt_save_options, gpu_headroom, 56, int64_t);
FIELD(ckpt_save_options, hold, 64, int64_t);
FIELD(ckpt_save_options, standalone, 72, int64_t);
FIELD(ckpt_save_options, job, 80, ckpt_id);
FIELD(ckpt_save_options, restored, 96, const ckpt_id*);
FIELD(ckpt_save_options, restored_count, 104, size_t);
FIELD(ckpt_save_options, metrics, 112, const ckpt_metric*);
FIELD(ckpt_save_options, metric_count, 120, size_t);

FIELD(ckpt_info, struct_size, 0, size_t);
FIELD(ckpt_info, run, 8, const char*);
FIELD(ckpt_info, step, 16, int64_t);
FIELD(ckpt_info, id, 24, ckpt_id);
FIELD(ckpt_info, created_unix_ms, 40, int64_t);
FIELD(ckpt_info, bytes, 48, uint64_t);
FIELD(ckpt_info, stored_bytes, 56, uint64_t);
FIELD(ckpt_info, tensors, 64, uint64_t);
FIELD(ckpt_info, blobs, 72, uint64_t);
FIELD(ckpt_info, world_size, 80, int32_t);
FIELD(ckpt_info, pinned, 84, int32_t);
FIELD(ckpt_info, damage, 88, const char*);
FIELD(ckpt_info, suspect, 96, int64_t);
FIELD(ckpt_info, damaged, 104, int64_t);
FIELD(ckpt_info, writer, 112, const char*);
FIELD(ckpt_info, origin, 120, const char*);
FIELD(ckpt_info, metrics, 128, const ckpt_metric*);
FIELD(ckpt_info, metric_count, 136, size_t);
FIELD(ckpt_info, best, 144, int64_t);
FIELD(ckpt_info, archived, 152, int32_t);
FIELD(ckpt_info, only_archived, 156, int32_t);

FIELD(ckpt_metric, name, 0, const char*);
FIELD(ckpt_metric, value, 8, double);

FIELD(ckpt_cursor, struct_size, 0, size_t);
FIELD(ckpt_cursor, step, 8, int64_t);
FIELD(ckpt_cursor, created_unix_ms, 16, int64_t);
FIELD(ckpt_cursor, missed_step, 24, int64_t);

FIELD(ckpt_entry, struct_size, 0, size_t);
FIELD(ckpt_entry, name, 8, const char*);
FIELD(ckpt_entry, name_length, 16, size_t);
FIELD(ckpt_entry, dtype, 24, ckpt_dtype);
FIELD(ckpt_entry, flags, 28, uint32_t);
FIELD(ckpt_entry, ndim, 32, size_t);
FIELD(ckpt_entry, shape, 40, const int64_t*);
FIELD(ckpt_entry, bytes, 48, uint64_t);
FIELD(ckpt_entry, rank, 56, int64_t);

FIELD(ckpt_restore_options, struct_size, 0, size_t);
FIELD(ckpt_restore_options, stream, 8, void*);
FIELD(ckpt_restore_options, progress, 16, ckpt_progress_fn);
FIELD(ckpt_restore_options, progress_context, 24, void*);
FIELD(ckpt_restore_options, relaxed, 32, int64_t);
FIELD(ckpt_restore_options, peek, 40, int64_t);
FIELD(ckpt_restore_options, gpu_headroom, 48, int64_t);

FIELD(ckpt_arena_options, struct_size, 0, size_t);
FIELD(ckpt_arena_options, transport, 8, const char*);
FIELD(ckpt_arena_options, timeout_ms, 16, int64_t);
FIELD(ckpt_arena_options, progress, 24, ckpt_progress_fn);
FIELD(ckpt_arena_options, progress_context, 32, void*);
FIELD(ckpt_arena_options, keep, 40, int64_t);
FIELD(ckpt_arena_options, token_file, 48, const char*);
FIELD(ckpt_arena_options, tls_ca, 56, const char*);
FIELD(ckpt_arena_options, tls_cert, 64, const char*);
FIELD(ckpt_arena_options, tls_key, 72, const char*);

/* C refuses a declaration that differs from an earlier one. */
typedef int (*ckpt_progress_fn)(void* context, uint64_t bytes_done, uint64_t bytes_total);
typedef void (*ckpt_info_fn)(void* context, const ckpt_info* info);
const char* ckpt_version(void);
int ckpt_has_gpu_support(void);
ckpt_code ckpt_error_code(const ckpt_error* error);
const char* ckpt_error_message(const ckpt_error* error);
void ckpt_error_free(ckpt_error* error);
const char* ckpt_code_name(ckpt_code code);
const char* ckpt_dtype_name(ckpt_dtype dtype);
ckpt_dtype ckpt_dtype_from_name(const char* name);
uint32_t ckpt_dtype_bits(ckpt_dtype dtype);
void ckpt_new_attempt(ckpt_id* attempt);
ckpt_state* ckpt_state_new(void);
ckpt_state* ckpt_state_copy(const ckpt_state* state);
ckpt_error* ckpt_state_add(ckpt_state* state, const ckpt_view* view);
void ckpt_state_free(ckpt_state* state);
ckpt_error* ckpt_run_open(const char* url, const ckpt_run_options* options, ckpt_run** run);
ckpt_error* ckpt_run_wait(ckpt_run* run);
void ckpt_run_free(ckpt_run* run);
void ckpt_report_free(ckpt_report* report);
ckpt_error* ckpt_save_start(ckpt_run* run, int64_t step, const ckpt_state* state,
                            const ckpt_save_options* options, ckpt_save** save);
void ckpt_save_decline(ckpt_run* run, int64_t step, const char* reason);
int64_t ckpt_save_step(const ckpt_save* save);
ckpt_id ckpt_save_id(const ckpt_save* save);
ckpt_error* ckpt_save_wait_captured(ckpt_save* save, int64_t wait_ms);
ckpt_error* ckpt_save_wait_durable(ckpt_save* save, int64_t wait_ms, ckpt_report** report);
int ckpt_save_reached(ckpt_save* save, ckpt_moment moment, int64_t wait_ms);
void ckpt_save_commit(ckpt_save* save);
void ckpt_save_cancel(ckpt_save* save);
void ckpt_save_free(ckpt_save* save);
ckpt_error* ckpt_find(ckpt_run* run, int64_t step, ckpt_checkpoint** checkpoint);
ckpt_error* ckpt_find_id(ckpt_run* run, const ckpt_id* id, ckpt_checkpoint** checkpoint);
ckpt_error* ckpt_follow(ckpt_run* run, ckpt_cursor* cursor, int64_t wait_ms,
                        ckpt_checkpoint** checkpoint);
ckpt_error* ckpt_run_rewind(ckpt_run* run, int64_t step, uint64_t* removed);
const ckpt_info* ckpt_checkpoint_info(const ckpt_checkpoint* checkpoint);
ckpt_error* ckpt_checkpoint_entries(ckpt_checkpoint* checkpoint,
                                    void (*visit)(void* context, const ckpt_entry* entry),
                                    void* context);
void ckpt_checkpoint_free(ckpt_checkpoint* checkpoint);
ckpt_error* ckpt_checkpoint_restore(ckpt_checkpoint* checkpoint, const ckpt_state* state,
                                    const ckpt_restore_options* options, ckpt_report** report);
ckpt_error* ckpt_checkpoint_verify(ckpt_checkpoint* checkpoint, const ckpt_restore_options* options,
                                   ckpt_report** report);
ckpt_error* ckpt_checkpoint_fetch(ckpt_checkpoint* checkpoint, const ckpt_state* state,
                                  const ckpt_restore_options* options, ckpt_update** update);
ckpt_error* ckpt_update_apply(ckpt_update* update, void* stream, ckpt_report** report);
void ckpt_update_free(ckpt_update* update);
ckpt_error* ckpt_run_list(ckpt_run* run, ckpt_info_fn visit, void* context);
ckpt_error* ckpt_list(const char* url, const ckpt_run_options* options, ckpt_info_fn visit,
                      void* context);
ckpt_error* ckpt_run_remove(ckpt_run* run, int64_t step);
ckpt_error* ckpt_run_remove_all(ckpt_run* run, uint64_t* removed);
ckpt_error* ckpt_run_set_pinned(ckpt_run* run, int64_t step, int pinned);
ckpt_error* ckpt_arena_create(int device, ckpt_arena** arena);
void ckpt_arena_destroy(ckpt_arena* arena);
ckpt_error* ckpt_arena_allocate(ckpt_arena* arena, size_t bytes, uint32_t flags, void** data);
ckpt_error* ckpt_arena_free(ckpt_arena* arena, void* data);
ckpt_error* ckpt_arena_suspend(ckpt_arena* arena, const char* url,
                               const ckpt_arena_options* options, ckpt_report** report);
ckpt_error* ckpt_arena_resume(ckpt_arena* arena, const ckpt_arena_options* options,
                              ckpt_report** report);
int ckpt_arena_suspended(ckpt_arena* arena);
ckpt_error* ckpt_arena_pool_choose(ckpt_arena* arena, uint32_t flags);
void* ckpt_arena_pool_allocate(size_t bytes, int device, void* stream);
void ckpt_arena_pool_free(void* data, size_t bytes, int device, void* stream);
/* NOLINTEND(bugprone-macro-parentheses, readability-redundant-declaration) */
