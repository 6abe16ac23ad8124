"""An update that has been fetched, and waits to be applied."""

from __future__ import annotations

from collections.abc import Callable

from .._errors import Corrupt, Error, InvalidArgument
from .._group import Group
from .._native.report import Report


class Update:
    """What a state lacks of the checkpoint `step`. `Run.fetch` makes it."""

    def __init__(self, step: int, apply: Callable[[], Report], group: Group) -> None:
        self.step = step
        self._apply: Callable[[], Report] | None = apply
        self._group = group

    def apply(self) -> Report:
        """Changes the state in place, and checks the result. Collective. It needs no server.

        Nothing may use the state meanwhile. Corrupt means that the state is now a mixture of
        steps, until another update succeeds. After any other Error, nothing was written.
        """
        apply, self._apply = self._apply, None
        if apply is None:
            raise InvalidArgument("the update has been used; fetch another")
        try:
            with self._group.together():
                return apply()
        except Error as error:
            if self._group.size == 1:
                raise
            raise Corrupt(
                f"the ranks may now hold different steps, until another update succeeds: {error}"
            ) from error
