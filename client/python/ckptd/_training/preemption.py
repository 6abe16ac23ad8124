"""Noticing that a scheduler is about to end the job, so that it can save first."""

from __future__ import annotations

import os
import signal
import threading
import traceback
import weakref
from types import FrameType
from typing import Any

from .._errors import InvalidArgument
from .._group import Group

_SIGNALS = (signal.SIGTERM, signal.SIGUSR1)

_open: weakref.WeakSet[Preemption] = weakref.WeakSet()


def _shield_loader_worker() -> None:
    """A scheduler signals a DataLoader's workers too, and the death of one would end the job in
    mid-step. So they obey only their parent. They notice by themselves when it has ended."""
    modules = (frame.f_globals.get("__name__") for frame, _ in traceback.walk_stack(None))
    if not _open or not any(
        str(one).endswith(("data.dataloader", "stateful_dataloader")) for one in modules
    ):
        return
    _open.clear()

    def obey_parent() -> None:
        while True:
            received = signal.sigwaitinfo(_SIGNALS)
            if (received.si_signo, received.si_pid) == (signal.SIGTERM, os.getppid()):
                os._exit(0)  # As PyTorch's own handler does.

    signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
    threading.Thread(target=obey_parent, name="ckptd signals", daemon=True).start()


os.register_at_fork(after_in_child=_shield_loader_worker)


class Preemption:
    """It handles the signals from the first question on, so a job that never asks is still ended
    by them."""

    def __init__(self, group: Group) -> None:
        self._group = group
        self._process = os.getpid()
        self._earlier: dict[int, Any] = {}  # The handlers, by signal.
        self._received: int | None = None
        self._told = False
        _open.add(self)

    def ask(self) -> bool:
        """Collective, until it has once been true."""
        if not self._earlier:
            if threading.current_thread() is not threading.main_thread():
                raise InvalidArgument(
                    "call preempted() from the main thread, which gets the signals"
                )
            self._earlier = {one: signal.signal(one, self._on_signal) for one in _SIGNALS}
        self._told = self._told or bool(self._group.any_of([self._received is not None])[0])
        return self._told

    def close(self, pass_on: bool) -> None:
        """With `pass_on`, a signal that came after the last question takes its usual course now."""
        _open.discard(self)
        if not self._earlier or threading.current_thread() is not threading.main_thread():
            return
        earlier, self._earlier = self._earlier, {}
        for number, handler in earlier.items():
            if signal.getsignal(number) == self._on_signal:
                signal.signal(number, signal.SIG_DFL if handler is None else handler)
        if pass_on and self._received and not self._told and not callable(earlier[self._received]):
            signal.raise_signal(self._received)

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        self._received = number
        if callable(earlier := self._earlier.get(number)):
            earlier(number, frame)
        elif (
            number == signal.SIGTERM and os.getpid() != self._process
        ):  # A pool ends its workers so.
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
