"""The URLs of runs and checkpoints."""

from .._errors import InvalidArgument, quote
from .._native.arguments import c_string


def split_step(url: str) -> tuple[str, int | None]:
    """The run and the step of ckpt://HOST/RUN[@STEP]."""
    c_string(url, "the URL")
    run, at, step = url.strip().partition("@")
    if at and not (step.isascii() and step.isdigit()):
        raise InvalidArgument(f"the step in {quote(url)} is not a number")
    return run, int(step) if at else None


def run_name(url: str) -> str:
    """The RUN of ckpt://HOST/RUN, which is the same however the host is spelled."""
    return split_step(url)[0].partition("://")[2].partition("/")[2].strip("/")
