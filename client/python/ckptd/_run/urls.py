"""The URLs of runs and checkpoints, which may be folders."""

import hashlib
import os
import re
import socket
from pathlib import Path

from .._errors import InvalidArgument, InvalidType, quote
from .._native.arguments import c_string, is_folder

Url = str | os.PathLike[str]


def url_text(url: Url) -> str:
    """A folder's path is made absolute, since the process may move."""
    if isinstance(url, os.PathLike):
        path = os.fsdecode(url)
        if path.startswith("ckpt:"):
            raise InvalidArgument(f"{quote(path)} is a path; give a server's URL as a str")
        path += "/" * (path != path.rstrip())
    elif not isinstance(url, str):
        raise InvalidType(f"the URL must be a str or a path, not {type(url).__name__}")
    elif not is_folder(path := url.strip()):
        return url
    c_string(path, "the folder")
    folder, step = _split_folder(path)
    if (folder := os.path.expanduser(folder)).startswith("~") and isinstance(url, str):
        raise InvalidArgument(f"{quote(path)} starts with a user who has no home directory")
    whole = str(Path(folder).absolute())
    # The slash says that it is all the folder's name.
    needs_slash = re.search(r"(@([0-9]+|latest|best)|\s)$", whole)
    whole += "/" * bool(needs_slash and not folder.endswith(("@latest", "@best")))
    return whole if step is None else f"{whole}@{step}"


def _split_folder(path: str) -> tuple[str, int | None]:
    found = re.fullmatch(r"(.*)@([0-9]{1,19})", path, re.DOTALL)
    return (found[1], int(found[2])) if found else (path, None)


def split_step(url: Url) -> tuple[str, int | None]:
    """The run and the step of URL[@STEP]."""
    text = url_text(url)
    if is_folder(text):
        return _split_folder(text)
    c_string(text, "the URL")
    run, at, step = text.strip().partition("@")
    if at and not (step.isascii() and step.isdigit()):
        raise InvalidArgument(f"the step in {quote(text)} is not a number")
    return run, int(step) if at else None


def require_url(text: str) -> None:
    """For a caller that opens the run only later."""
    if not (is_folder(text := text.strip()) or text.startswith("ckpt://")):
        raise InvalidArgument(
            f'{quote(text)} is neither ckpt://HOST/RUN nor a folder such as "./checkpoints"'
        )


def run_name(url: Url) -> str:
    """It is the same however the host or the folder is spelled."""
    run = split_step(url)[0]
    if is_folder(run):
        return os.path.realpath(run)
    return run.partition("://")[2].partition("/")[2].strip("/")


def place_of(url: str) -> bytes:
    """16 bytes that are equal on the ranks that can share a server for the URL."""
    if not is_folder(url):
        return bytes(16)
    boot, network = Path("/proc/sys/kernel/random/boot_id"), Path("/proc/self/ns/net")
    host = boot.read_text() if boot.exists() else socket.gethostname()
    facts = host, network.exists() and network.stat().st_ino, os.geteuid(), run_name(url)
    return hashlib.sha256(ascii(facts).encode()).digest()[:16]


def elsewhere(url: str, rank: int) -> InvalidArgument:
    return InvalidArgument(
        f"a folder serves the ranks of one host, and rank {rank} is on another host or in another "
        f"container than rank 0, or has another folder than {quote(url)}; start ckptd on a host "
        "that all ranks can reach, and give ckpt://HOST/RUN"
    )
