"""Writing a file or a folder so that it appears whole, and replaces nothing."""

from __future__ import annotations

import contextlib
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from .._errors import Error, quote


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


@contextlib.contextmanager
def _published_in(folder: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(prefix=".partial-", dir=folder) as name:
        partial = Path(name)
        yield partial
        for path in partial.rglob("*"):
            _sync(path)
        # What a reader looks for first comes last.
        for path in sorted(partial.iterdir(), key=lambda one: one.suffix in ("", ".json")):
            if os.path.lexists(folder / path.name):
                raise Error(f"{quote(str(folder / path.name))} has appeared meanwhile")
            path.rename(folder / path.name)
    _sync(folder)


@contextlib.contextmanager
def new_file(path: Path) -> Iterator[Path]:
    """Gives the path to write to."""
    if os.path.lexists(path):
        raise Error(f"{quote(str(path))} exists; name a new file")
    path.parent.mkdir(parents=True, exist_ok=True)
    with _published_in(path.parent) as partial:
        yield partial / path.name


@contextlib.contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Gives the folder to write into."""
    existed = os.path.lexists(path)
    if existed and (not path.is_dir() or any(path.iterdir())):
        raise Error(f"{quote(str(path))} exists, and is no empty folder; name a new one")
    path.mkdir(parents=True, exist_ok=True)
    try:
        with _published_in(path) as partial:
            yield partial
    except BaseException:
        if not existed and not any(path.iterdir()):
            path.rmdir()
        raise
    _sync(path.absolute().parent)
