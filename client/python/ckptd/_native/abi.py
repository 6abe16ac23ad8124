"""ckpt.h, for ctypes. Every call releases the GIL."""

import ctypes
from ctypes import (
    CFUNCTYPE,
    POINTER,
    c_char_p,
    c_double,
    c_int,
    c_int32,
    c_int64,
    c_size_t,
    c_uint8,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any, ClassVar

from _ckptd_native import load_library

from .._errors import make_error

BLOB, PER_RANK, MAY_DIFFER, COPY = 1, 2, 8, 16
CAPTURED, DURABLE = 1, 2
ARENA_DISCARD = 1
LATEST = -1
NO_BUDGET = -1

Id = c_uint8 * 16
Progress = CFUNCTYPE(c_int, c_void_p, c_uint64, c_uint64)
CREDENTIALS = ("token_file", "tls_ca", "tls_cert", "tls_key")


class Sized(ctypes.Structure):
    _fields_: ClassVar[Any] = (("struct_size", c_size_t),)

    def __init__(self, **fields: Any) -> None:
        super().__init__(struct_size=ctypes.sizeof(self), **fields)


class View(Sized):
    _fields_ = (
        ("name", c_char_p),
        ("name_length", c_size_t),
        ("data", c_void_p),
        ("dtype", c_int),
        ("flags", c_uint32),
        ("ndim", c_size_t),
        ("shape", c_void_p),
        ("strides", c_void_p),
        ("global_shape", c_void_p),
        ("offset", c_void_p),
    )


class RunOptions(Sized):
    _fields_ = (
        ("rank", c_int32),
        ("world_size", c_int32),
        ("attempt", Id),
        ("keep_last", c_int64),
        ("transport", c_char_p),
        ("timeout_ms", c_int64),
        ("full_saves", c_int64),
        *((name, c_char_p) for name in CREDENTIALS),
        ("must_resume", c_int64),
    )


class SaveOptions(Sized):
    _fields_ = (
        ("stream", c_void_p),
        ("progress", Progress),
        ("progress_context", c_void_p),
        ("overwrite", c_int64),
        ("gpu_budget", c_int64),
        ("host_budget", c_int64),
        ("gpu_headroom", c_int64),
        ("hold", c_int64),
        ("standalone", c_int64),
    )


class RestoreOptions(Sized):
    _fields_ = (
        ("stream", c_void_p),
        ("progress", Progress),
        ("progress_context", c_void_p),
        ("relaxed", c_int64),
        ("peek", c_int64),
    )


class ArenaOptions(Sized):
    _fields_ = (
        ("transport", c_char_p),
        ("timeout_ms", c_int64),
        ("progress", Progress),
        ("progress_context", c_void_p),
        ("keep", c_int64),
        *((name, c_char_p) for name in CREDENTIALS),
    )


class Name(ctypes.Structure):
    _fields_ = (("data", c_void_p), ("length", c_size_t))


class Report(Sized):
    _fields_ = (
        ("step", c_int64),
        ("id", Id),
        ("bytes", c_uint64),
        ("bytes_sent", c_uint64),
        ("bytes_staged", c_uint64),
        ("seconds", c_double),
        ("seconds_to_capture", c_double),
        ("transport", c_char_p),
        ("registration", c_char_p),
        ("fallback", c_char_p),
        ("missing_count", c_size_t),
        ("missing", POINTER(Name)),
        ("unread_count", c_size_t),
        ("unread", POINTER(Name)),
        ("bytes_copied_on_gpu", c_uint64),
        ("bytes_copied_to_host", c_uint64),
        ("differing_count", c_size_t),
        ("differing", POINTER(Name)),
        ("bytes_discarded", c_uint64),
        ("bytes_outside", c_uint64),
    )


class Info(Sized):
    _fields_ = (
        ("run", c_char_p),
        ("step", c_int64),
        ("id", Id),
        ("created_unix_ms", c_int64),
        ("bytes", c_uint64),
        ("stored_bytes", c_uint64),
        ("tensors", c_uint64),
        ("blobs", c_uint64),
        ("world_size", c_int32),
    )


class Entry(Sized):
    _fields_ = (
        ("name", Name),
        ("dtype", c_int),
        ("flags", c_uint32),
        ("ndim", c_size_t),
        ("shape", POINTER(c_int64)),
        ("bytes", c_uint64),
        ("rank", c_int64),
    )


VisitEntry = CFUNCTYPE(None, c_void_p, POINTER(Entry))

_P = c_void_p
_PROTOTYPES: dict[str, tuple[Any, ...]] = {  # The result, then the arguments.
    "version": (c_char_p,),
    "error_code": (c_int, _P),
    "error_message": (c_char_p, _P),
    "error_free": (None, _P),
    "code_name": (c_char_p, c_int),
    "dtype_name": (c_char_p, c_int),
    "dtype_from_name": (c_int, c_char_p),
    "dtype_bits": (c_uint32, c_int),
    "state_new": (_P,),
    "state_copy": (_P, _P),
    "state_add": (_P, _P, _P),
    "state_free": (None, _P),
    "run_open": (_P, c_char_p, _P, _P),
    "run_free": (None, _P),
    "report_free": (None, _P),
    "save_start": (_P, _P, c_int64, _P, _P, _P),
    "save_decline": (None, _P, c_int64, c_char_p),
    "save_reached": (c_int, _P, c_int, c_int64),
    "save_wait_captured": (_P, _P, c_int64),
    "save_wait_durable": (_P, _P, c_int64, _P),
    "save_commit": (None, _P),
    "save_cancel": (None, _P),
    "save_free": (None, _P),
    "find": (_P, _P, c_int64, _P),
    "find_id": (_P, _P, _P, _P),
    "checkpoint_info": (POINTER(Info), _P),
    "checkpoint_entries": (_P, _P, VisitEntry, _P),
    "checkpoint_restore": (_P, _P, _P, _P, _P),
    "checkpoint_free": (None, _P),
    "arena_create": (_P, c_int, _P),
    "arena_destroy": (None, _P),
    "arena_suspend": (_P, _P, c_char_p, _P, _P),
    "arena_resume": (_P, _P, _P, _P),
    "arena_suspended": (c_int, _P),
    "arena_pool_choose": (_P, _P, c_uint32),
}

lib = load_library()
for _name, (_result, *_arguments) in _PROTOTYPES.items():
    _function = getattr(lib, f"ckpt_{_name}")
    _function.restype, _function.argtypes = _result, _arguments

version: str = lib.ckpt_version().decode()


def check(error: int | None) -> None:
    """Raises the ckpt_error, if there is one."""
    if error:
        code = lib.ckpt_code_name(lib.ckpt_error_code(error)).decode()
        message = lib.ckpt_error_message(error).decode(errors="replace")
        lib.ckpt_error_free(error)
        raise make_error(code, message)
