"""libckpt, loaded. Every call releases the GIL."""

from _ckptd_native import load_library

from .._errors import make_error
from . import abi

lib = load_library()
for _name, (_result, *_arguments) in abi.FUNCTIONS.items():
    _function = getattr(lib, _name)
    _function.restype, _function.argtypes = _result, _arguments

version: str = lib.ckpt_version().decode()


def check(error: int | None) -> None:
    """Raises the ckpt_error, if there is one."""
    if error:
        code = lib.ckpt_code_name(lib.ckpt_error_code(error)).decode()
        message = lib.ckpt_error_message(error).decode(errors="replace")
        lib.ckpt_error_free(error)
        raise make_error(code, message)
