"""A handle on a run: saving, restoring and loading nested states."""

from __future__ import annotations

import contextlib
from collections.abc import Generator
from types import TracebackType
from typing import TYPE_CHECKING, Any

from .._native.report import Report
from .._state.read_ahead import read_tensors
from .._state.restore_plan import RestorePlan
from . import exit_hooks
from .client import RunClient
from .options import OpenOptions
from .save import Save
from .save_task import SaveTask

if TYPE_CHECKING:
    from typing_extensions import Unpack


class Run:
    """One rank's handle on a named series of checkpoints. `ckptd.open` makes it."""

    def __init__(self, client: RunClient) -> None:
        self.url, self.rank, self.world_size = client.url, client.rank, client.world_size
        self._client = client
        self._group = client.group

    def save(self, state: object, step: int, *, overwrite: bool = False) -> Report:
        """Saves the state, and returns once the checkpoint, from all ranks, is durable."""
        return self._start(state, step, overwrite, copy=False).wait_durable()

    def async_save(self, state: object, step: int, *, overwrite: bool = False) -> Save:
        """Returns once the state is captured, and may change again."""
        task = self._start(state, step, overwrite, copy=True)
        if exit_hooks.may_be_cut_short():
            task.wait_durable()
        task.wait_captured()
        return Save(task)

    def restore(
        self,
        state: object,
        step: int | None = None,
        *,
        select: str | None = None,
        strict: bool = True,
    ) -> Report:
        """Fills the state in place from a step, or from the latest, however that was sharded.

        Collective. With strict=False, keys that only one side has go into the report, but it is
        still a Mismatch if the checkpoint has none of the state's tensors.
        """
        with self._client.find(step) as stored:
            with self._group.together():
                root = stored.root.select(select)
                plan = RestorePlan(stored, root)
                change = plan.fill(state, root, root.path)
                if change and not isinstance(state, dict | list | set):
                    raise TypeError(
                        f"a {type(state).__name__} cannot be changed in place; put it in a dict"
                    )
            plan.require_some_of_each_part(self._group)
            report = plan.carry_out(self._group, strict)
            if change and change() is not state:
                raise TypeError("the stored value is of another type than the state; use load()")
            return report

    def load(
        self, step: int | None = None, *, device: Any = "cpu", select: str | None = None
    ) -> Any:
        """Returns a new state, with whole tensors on `device`. Collective."""
        with self._client.find(step) as stored:
            with self._group.together():
                root = stored.root.select(select)
                plan = RestorePlan(stored, root)
                value = plan.load(root, device)
            plan.carry_out(self._group, strict=False)
            return value()

    def tensors(
        self, step: int | None = None, *, select: str | None = None, device: Any = "cpu"
    ) -> Generator[tuple[str, Any], None, None]:
        """Yields each name with its whole tensor, which is the caller's to keep.

        It reads ahead, and holds at most 1 GiB, or two tensors if they are larger. The call is
        collective, and the iteration is not. Plain values and blobs are left out.
        """
        with contextlib.ExitStack() as stack:
            stored = stack.enter_context(self._client.find(step))
            with self._group.together():
                return read_tensors(stored, stored.root.select(select), device, stack.pop_all())

    def wait(self) -> None:
        """Waits for the last save, and raises its failure if nobody has seen that yet."""
        self._client.wait()

    def close(self) -> None:
        """As `wait`, but a save whose wait was interrupted by Ctrl-C is cancelled."""
        self._client.close()

    def __enter__(self) -> Run:
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        self.close()

    def _start(self, state: object, step: int, overwrite: bool, copy: bool) -> SaveTask:
        client = self._client
        return client.start_save(
            lambda: client.flatten(state), step, copy=copy, overwrite=overwrite
        )


def open(url: str, **options: Unpack[OpenOptions]) -> Run:
    """Opens ckpt://HOST[:PORT]/RUN. The run need not exist. Collective over `group`.

    Args:
        keep_last: after each save, remove all but this many checkpoints. By default all are kept.
        group: a process group; by default the world, if there is one; None to work alone.
        transport: by default "auto"; or "rdma", "shm", "tcp" or "gds", which never falls back.
        timeout: the seconds that anything may go without progress. By default 60.
        gpu_budget: the most bytes of each GPU that a background save may copy the state into. By
            default, what training has left spare. 0 for none.
        host_budget: likewise, of pinned host memory. By default 256 MiB.
        incremental: refer to the shards that the latest checkpoint has, rather than send them.
            By default True.
        token_file, tls_ca, tls_cert, tls_key: paths. Each that is not given is taken from the
            environment: CKPT_TOKEN_FILE, CKPT_TLS_CA and so on.
    """
    return Run(RunClient.open(url, options))
