"""The exceptions, and how messages name things."""

import contextlib
import json
from collections.abc import Iterator, Sequence


class Error(Exception):
    """A failure of ckptd. `code` is its name in the C ABI, such as "conflict" or "no_space"."""

    code = "failed"


class NotFound(Error):
    """The server answered that there is no such checkpoint. Only this means a new run."""

    code = "not_found"


class Unavailable(Error):
    """The server did not answer in time. Try again."""

    code = "unavailable"


class Mismatch(Error):
    """The state does not fit the checkpoint, or ranks disagree.

    Nothing was written, unless the message says so.
    """

    code = "mismatch"


class Corrupt(Error):
    """Stored or delivered bytes do not match their digests."""

    code = "corrupt"


class Denied(Error):
    """The token does not allow it, or the two ends disagree on TLS."""

    code = "denied"


class InvalidArgument(Error, ValueError):
    """A bad URL, name or option."""

    code = "invalid_argument"


class InvalidType(InvalidArgument, TypeError):
    """An argument, or a value in a state, is of a type that cannot be taken."""


_BY_CODE = {
    kind.code: kind for kind in (NotFound, Unavailable, Mismatch, Corrupt, Denied, InvalidArgument)
}


def make_error(code: str, message: str) -> Error:
    error = _BY_CODE.get(code, Error)(message)
    error.code = code
    return error


def quote(name: str) -> str:
    return json.dumps(name, ensure_ascii=not name.isprintable())


def list_some(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(quote, names[:most])) + more


def unsupported(path: str, what: str, remedy: str = "leave it out of the state") -> InvalidType:
    where = quote(path) if path else "the state"
    return InvalidType(f"{where} {what}, which ckptd cannot store; {remedy}")


@contextlib.contextmanager
def explained(kind: type[Error], what: str, remedy: str) -> Iterator[None]:
    """For a call of the user's own code. Running out of memory stays what it is."""
    try:
        yield
    except Exception as error:
        if isinstance(error, Error) or type(error).__name__.endswith("MemoryError"):
            raise
        raise kind(f"{what} raised {type(error).__name__}: {error}; {remedy}") from error
