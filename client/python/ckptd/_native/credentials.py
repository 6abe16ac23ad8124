"""The keyword arguments that name a token's file and those of TLS."""

import os
from collections.abc import Mapping

from .._errors import InvalidArgument

CREDENTIALS = ("token_file", "tls_ca", "tls_cert", "tls_key")
File = str | os.PathLike[str] | None


def c_paths(credentials: Mapping[str, File]) -> dict[str, bytes]:
    """Absolute, since a token's file is read again, and the process may have moved by then."""
    paths = {}
    for name, file in credentials.items():
        if name not in CREDENTIALS:
            raise TypeError(f"got an unexpected keyword argument {name!r}")
        if not isinstance(file, str | os.PathLike | None):
            raise TypeError(f"{name} must be a path, not {type(file).__name__}")
        if file is None:
            continue
        path = os.fsencode(file)
        if not path or b"\0" in path:
            raise InvalidArgument(f"{name} is empty, or has a NUL character")
        paths[name] = os.path.abspath(path) if os.path.exists(path) else path
    return paths
