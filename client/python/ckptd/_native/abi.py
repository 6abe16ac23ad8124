"""ckpt.h, for ctypes. Do not edit it: tools/python_abi.py writes it."""

import ctypes as c
from typing import Any, ClassVar


class Sized(c.Structure):
    """A struct that starts with its own size."""

    _fields_: ClassVar[Any] = (("struct_size", c.c_size_t),)

    def __init__(self, **fields: Any) -> None:
        super().__init__(struct_size=c.sizeof(self), **fields)


OK = 0
FAILED = 1
INVALID_ARGUMENT = 2
NOT_FOUND = 3
UNAVAILABLE = 4
MISMATCH = 5
CORRUPT = 6
CONFLICT = 7
NO_SPACE = 8
ABORTED = 9
CANCELLED = 10
OUTCOME_UNKNOWN = 11
PENDING = 12
DENIED = 13
DTYPE_UNKNOWN = 0
DTYPE_BOOL = 1
DTYPE_U8 = 2
DTYPE_I8 = 3
DTYPE_U16 = 4
DTYPE_I16 = 5
DTYPE_U32 = 6
DTYPE_I32 = 7
DTYPE_U64 = 8
DTYPE_I64 = 9
DTYPE_F16 = 10
DTYPE_BF16 = 11
DTYPE_F32 = 12
DTYPE_F64 = 13
DTYPE_C64 = 14
DTYPE_F8_E4M3 = 15
DTYPE_F8_E5M2 = 16
DTYPE_F8_E8M0 = 17
DTYPE_F8_E4M3FNUZ = 18
DTYPE_F8_E5M2FNUZ = 19
DTYPE_F6_E2M3 = 20
DTYPE_F6_E3M2 = 21
DTYPE_F4 = 22
VIEW_BLOB = 1
VIEW_PER_RANK = 2
VIEW_OF_RANK = 4
VIEW_MAY_DIFFER = 8
VIEW_COPY = 16
STEP_NEXT = -2
NO_BUDGET = -1
CAPTURED = 1
DURABLE = 2
STEP_LATEST = -1
ARENA_DISCARD = 1


class Id(c.Structure):
    _fields_ = (("bytes", c.c_uint8 * 16),)


ViewReleaseFn = c.CFUNCTYPE(None, c.c_void_p)


class View(Sized):
    _fields_ = (
        ("name", c.c_char_p),
        ("name_length", c.c_size_t),
        ("data", c.c_void_p),
        ("dtype", c.c_int),
        ("flags", c.c_uint32),
        ("ndim", c.c_size_t),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.POINTER(c.c_int64)),
        ("global_shape", c.POINTER(c.c_int64)),
        ("offset", c.POINTER(c.c_int64)),
        ("release", ViewReleaseFn),
        ("release_context", c.c_void_p),
        ("of_rank", c.c_int64),
    )


class RunOptions(Sized):
    _fields_ = (
        ("rank", c.c_int32),
        ("world_size", c.c_int32),
        ("attempt", Id),
        ("keep_last", c.c_int64),
        ("transport", c.c_char_p),
        ("timeout_ms", c.c_int64),
        ("full_saves", c.c_int64),
        ("token_file", c.c_char_p),
        ("tls_ca", c.c_char_p),
        ("tls_cert", c.c_char_p),
        ("tls_key", c.c_char_p),
        ("must_resume", c.c_int64),
        ("keep_every", c.c_int64),
        ("keep_best", c.c_int64),
        ("best_metric", c.c_char_p),
        ("best_is_highest", c.c_int64),
        ("compression", c.c_char_p),
        ("deltas", c.c_int64),
    )


class Name(c.Structure):
    _fields_ = (
        ("data", c.c_char_p),
        ("length", c.c_size_t),
    )


class Report(Sized):
    _fields_ = (
        ("step", c.c_int64),
        ("id", Id),
        ("bytes", c.c_uint64),
        ("bytes_sent", c.c_uint64),
        ("bytes_staged", c.c_uint64),
        ("seconds", c.c_double),
        ("seconds_to_capture", c.c_double),
        ("transport", c.c_char_p),
        ("registration", c.c_char_p),
        ("fallback", c.c_char_p),
        ("missing_count", c.c_size_t),
        ("missing", c.POINTER(Name)),
        ("unread_count", c.c_size_t),
        ("unread", c.POINTER(Name)),
        ("bytes_copied_on_gpu", c.c_uint64),
        ("bytes_copied_to_host", c.c_uint64),
        ("differing_count", c.c_size_t),
        ("differing", c.POINTER(Name)),
        ("bytes_discarded", c.c_uint64),
        ("bytes_outside", c.c_uint64),
        ("nics", c.c_char_p),
        ("bytes_on_link", c.c_uint64),
    )


ProgressFn = c.CFUNCTYPE(c.c_int, c.c_void_p, c.c_uint64, c.c_uint64)


class Metric(c.Structure):
    _fields_ = (
        ("name", c.c_char_p),
        ("value", c.c_double),
    )


class SaveOptions(Sized):
    _fields_ = (
        ("stream", c.c_void_p),
        ("progress", ProgressFn),
        ("progress_context", c.c_void_p),
        ("overwrite", c.c_int64),
        ("gpu_budget", c.c_int64),
        ("host_budget", c.c_int64),
        ("gpu_headroom", c.c_int64),
        ("hold", c.c_int64),
        ("standalone", c.c_int64),
        ("job", Id),
        ("restored", c.POINTER(Id)),
        ("restored_count", c.c_size_t),
        ("metrics", c.POINTER(Metric)),
        ("metric_count", c.c_size_t),
    )


class Info(Sized):
    _fields_ = (
        ("run", c.c_char_p),
        ("step", c.c_int64),
        ("id", Id),
        ("created_unix_ms", c.c_int64),
        ("bytes", c.c_uint64),
        ("stored_bytes", c.c_uint64),
        ("tensors", c.c_uint64),
        ("blobs", c.c_uint64),
        ("world_size", c.c_int32),
        ("pinned", c.c_int32),
        ("damage", c.c_char_p),
        ("suspect", c.c_int64),
        ("damaged", c.c_int64),
        ("writer", c.c_char_p),
        ("origin", c.c_char_p),
        ("metrics", c.POINTER(Metric)),
        ("metric_count", c.c_size_t),
        ("best", c.c_int64),
        ("archived", c.c_int32),
        ("only_archived", c.c_int32),
    )


class Entry(Sized):
    _fields_ = (
        ("name", c.c_char_p),
        ("name_length", c.c_size_t),
        ("dtype", c.c_int),
        ("flags", c.c_uint32),
        ("ndim", c.c_size_t),
        ("shape", c.POINTER(c.c_int64)),
        ("bytes", c.c_uint64),
        ("rank", c.c_int64),
    )


class Cursor(Sized):
    _fields_ = (
        ("step", c.c_int64),
        ("created_unix_ms", c.c_int64),
        ("missed_step", c.c_int64),
    )


CheckpointEntriesVisitFn = c.CFUNCTYPE(None, c.c_void_p, c.POINTER(Entry))


class RestoreOptions(Sized):
    _fields_ = (
        ("stream", c.c_void_p),
        ("progress", ProgressFn),
        ("progress_context", c.c_void_p),
        ("relaxed", c.c_int64),
        ("peek", c.c_int64),
        ("gpu_headroom", c.c_int64),
    )


InfoFn = c.CFUNCTYPE(None, c.c_void_p, c.POINTER(Info))


class ArenaOptions(Sized):
    _fields_ = (
        ("transport", c.c_char_p),
        ("timeout_ms", c.c_int64),
        ("progress", ProgressFn),
        ("progress_context", c.c_void_p),
        ("keep", c.c_int64),
        ("token_file", c.c_char_p),
        ("tls_ca", c.c_char_p),
        ("tls_cert", c.c_char_p),
        ("tls_key", c.c_char_p),
    )


# The result's type, and then the arguments' types.
FUNCTIONS: dict[str, list[Any]] = {
    "ckpt_version": [c.c_char_p],
    "ckpt_has_gpu_support": [c.c_int],
    "ckpt_error_code": [c.c_int, c.c_void_p],
    "ckpt_error_message": [c.c_char_p, c.c_void_p],
    "ckpt_error_free": [None, c.c_void_p],
    "ckpt_code_name": [c.c_char_p, c.c_int],
    "ckpt_dtype_name": [c.c_char_p, c.c_int],
    "ckpt_dtype_from_name": [c.c_int, c.c_char_p],
    "ckpt_dtype_bits": [c.c_uint32, c.c_int],
    "ckpt_new_attempt": [None, c.POINTER(Id)],
    "ckpt_state_new": [c.c_void_p],
    "ckpt_state_copy": [c.c_void_p, c.c_void_p],
    "ckpt_state_add": [c.c_void_p, c.c_void_p, c.POINTER(View)],
    "ckpt_state_free": [None, c.c_void_p],
    "ckpt_run_open": [c.c_void_p, c.c_char_p, c.POINTER(RunOptions), c.POINTER(c.c_void_p)],
    "ckpt_run_wait": [c.c_void_p, c.c_void_p],
    "ckpt_run_free": [None, c.c_void_p],
    "ckpt_report_free": [None, c.POINTER(Report)],
    "ckpt_save_start": [
        c.c_void_p,
        c.c_void_p,
        c.c_int64,
        c.c_void_p,
        c.POINTER(SaveOptions),
        c.POINTER(c.c_void_p),
    ],
    "ckpt_save_decline": [None, c.c_void_p, c.c_int64, c.c_char_p],
    "ckpt_save_step": [c.c_int64, c.c_void_p],
    "ckpt_save_id": [Id, c.c_void_p],
    "ckpt_save_wait_captured": [c.c_void_p, c.c_void_p, c.c_int64],
    "ckpt_save_wait_durable": [c.c_void_p, c.c_void_p, c.c_int64, c.POINTER(c.POINTER(Report))],
    "ckpt_save_reached": [c.c_int, c.c_void_p, c.c_int, c.c_int64],
    "ckpt_save_commit": [None, c.c_void_p],
    "ckpt_save_cancel": [None, c.c_void_p],
    "ckpt_save_free": [None, c.c_void_p],
    "ckpt_find": [c.c_void_p, c.c_void_p, c.c_int64, c.POINTER(c.c_void_p)],
    "ckpt_find_id": [c.c_void_p, c.c_void_p, c.POINTER(Id), c.POINTER(c.c_void_p)],
    "ckpt_follow": [c.c_void_p, c.c_void_p, c.POINTER(Cursor), c.c_int64, c.POINTER(c.c_void_p)],
    "ckpt_checkpoint_info": [c.POINTER(Info), c.c_void_p],
    "ckpt_checkpoint_entries": [c.c_void_p, c.c_void_p, CheckpointEntriesVisitFn, c.c_void_p],
    "ckpt_checkpoint_free": [None, c.c_void_p],
    "ckpt_checkpoint_restore": [
        c.c_void_p,
        c.c_void_p,
        c.c_void_p,
        c.POINTER(RestoreOptions),
        c.POINTER(c.POINTER(Report)),
    ],
    "ckpt_checkpoint_verify": [
        c.c_void_p,
        c.c_void_p,
        c.POINTER(RestoreOptions),
        c.POINTER(c.POINTER(Report)),
    ],
    "ckpt_checkpoint_fetch": [
        c.c_void_p,
        c.c_void_p,
        c.c_void_p,
        c.POINTER(RestoreOptions),
        c.POINTER(c.c_void_p),
    ],
    "ckpt_update_apply": [c.c_void_p, c.c_void_p, c.c_void_p, c.POINTER(c.POINTER(Report))],
    "ckpt_update_free": [None, c.c_void_p],
    "ckpt_run_list": [c.c_void_p, c.c_void_p, InfoFn, c.c_void_p],
    "ckpt_list": [c.c_void_p, c.c_char_p, c.POINTER(RunOptions), InfoFn, c.c_void_p],
    "ckpt_run_remove": [c.c_void_p, c.c_void_p, c.c_int64],
    "ckpt_run_remove_all": [c.c_void_p, c.c_void_p, c.POINTER(c.c_uint64)],
    "ckpt_run_rewind": [c.c_void_p, c.c_void_p, c.c_int64, c.POINTER(c.c_uint64)],
    "ckpt_run_set_pinned": [c.c_void_p, c.c_void_p, c.c_int64, c.c_int],
    "ckpt_arena_create": [c.c_void_p, c.c_int, c.POINTER(c.c_void_p)],
    "ckpt_arena_destroy": [None, c.c_void_p],
    "ckpt_arena_allocate": [c.c_void_p, c.c_void_p, c.c_size_t, c.c_uint32, c.POINTER(c.c_void_p)],
    "ckpt_arena_free": [c.c_void_p, c.c_void_p, c.c_void_p],
    "ckpt_arena_suspend": [
        c.c_void_p,
        c.c_void_p,
        c.c_char_p,
        c.POINTER(ArenaOptions),
        c.POINTER(c.POINTER(Report)),
    ],
    "ckpt_arena_resume": [
        c.c_void_p,
        c.c_void_p,
        c.POINTER(ArenaOptions),
        c.POINTER(c.POINTER(Report)),
    ],
    "ckpt_arena_suspended": [c.c_int, c.c_void_p],
    "ckpt_arena_pool_choose": [c.c_void_p, c.c_void_p, c.c_uint32],
    "ckpt_arena_pool_allocate": [c.c_void_p, c.c_size_t, c.c_int, c.c_void_p],
    "ckpt_arena_pool_free": [None, c.c_void_p, c.c_size_t, c.c_int, c.c_void_p],
}
