"""The rules of a run in one process: errors, signals, forks, exits and leaks."""

import contextlib
import ctypes
import gc
import os
import signal
import subprocess
import sys
import textwrap
import time
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch

import ckptd
from support import ckpt, needs_gpu, steps


@contextlib.contextmanager
def stopped(server):
    server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


def python(code, *arguments):
    prelude = "import ckptd, numpy as np, os, signal, sys\n"
    command = [sys.executable, "-c", prelude + textwrap.dedent(code), *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=50, check=False)


def test_errors_have_their_classes(server):
    with ckptd.open(f"{server.url}/run", keep_last=2, timeout=2) as run:
        with pytest.raises(ckptd.NotFound):
            run.load()
        for step in range(3):
            run.save({"w": np.full(1000, step)}, step=step)
        with pytest.raises(ckptd.Error, match="ask to overwrite") as conflict:
            run.save({}, step=2)
        assert conflict.value.code == "conflict"
        run.save({"w": np.arange(1000)}, step=2, overwrite=True)
        assert steps(run.url) == [1, 2]
        with pytest.raises(ValueError, match="the step is -1"):
            run.save({}, step=-1)
        with pytest.raises(TypeError, match="the step must be an int"):
            run.save({}, step=3.0)
        for pack in Path("store/packs").iterdir():
            pack.write_bytes(bytes(pack.stat().st_size))
        with pytest.raises(ckptd.Corrupt):
            run.load()
        with stopped(server), pytest.raises(ckptd.Unavailable):
            run.load()
    with pytest.raises(ckptd.Error, match="closed"):
        run.load()
    with pytest.raises(ValueError, match="expected ckpt://"):
        ckptd.open("s3://bucket")


def test_the_state_may_change_once_async_save_returns(url):
    weights = np.zeros(1 << 20)
    for step, budget in enumerate([None, 0]):
        with ckptd.open(url, host_budget=budget) as run:
            weights[:] = step
            save = run.async_save({"w": weights}, step=step)
            weights[:] = -1
            assert (save.wait().bytes_copied_to_host > 0) == (budget is None)
            assert save.done()
            assert (run.load()["w"] == step).all()


def test_a_save_finishes_while_another_thread_keeps_the_gil(url):
    with ckptd.open(url) as run:
        save = run.async_save({"w": np.random.default_rng(0).random(1 << 23)}, step=1)
        listed = f"{sys.executable} -c 'import _ckptd_native as b; b.ckpt()' show {url} >/dev/null"
        poll = f"for i in $(seq 100); do {listed} 2>&1 && exit; sleep 0.1; done; exit 1"
        assert ctypes.PyDLL(None).system(poll.encode()) == 0  # PyDLL does not release it.
        assert save.wait().step == 1


FAIL_UNSEEN = """
    run = ckptd.open(sys.argv[1])
    run.save({}, step=0)
    other = ckptd.open(sys.argv[1])
    save = run._client.start_save(lambda: run._client.flatten({}), 1, copy=False, hold=True)
    other.save({}, step=2)
    save.commit()
"""


@pytest.mark.parametrize("then", ["run.save({}, 3)", "run.wait()", "run.close()"])
def test_a_failure_that_nobody_saw_is_raised_once(server, then):
    code = f"""{FAIL_UNSEEN}
    try: {then}
    except ckptd.Error as error: print(error)
    run.close()
    """
    done = python(code, f"{server.url}/run")
    assert (done.returncode, done.stderr) == (0, "")
    assert "saving step 1" in done.stdout


def test_an_exit_waits_for_the_last_save_and_tells_of_its_failure(server):
    done = python(FAIL_UNSEEN, f"{server.url}/failed")
    assert done.returncode == 1
    assert "the last save failed: saving step 1" in done.stderr
    code = "ckptd.open(sys.argv[1]).async_save(np.arange(1 << 24), step=5)"
    assert python(code, f"{server.url}/run").returncode == 0
    assert steps(f"{server.url}/run") == [5]


@pytest.mark.parametrize(
    "call", ["ckptd.open(run.url)", "run.save(state, 2)", "run.restore(state)", "save.wait()"]
)
def test_ctrl_c_interrupts_a_wait(server, call):
    code = f"""
    import pathlib, threading
    signal.signal(signal.SIGINT, signal.default_int_handler)
    state = {{"w": np.ones(10)}}
    with ckptd.open(sys.argv[1], timeout=600) as run:
        run.save(state, 0)
        if "wait" in {call!r}:
            flat = run._client.flatten(state)
            save = ckptd.Save(run._client.start_save(lambda: flat, 1, copy=False, hold=True))
        os.kill(int(sys.argv[2]), signal.SIGSTOP)
        threads = pathlib.Path("/proc", sys.argv[2], "task")  # Each stops only once it runs.
        while not all("T (stopped)" in one.read_text() for one in threads.glob("*/status")):
            pass
        threading.Timer(0.3, os.kill, (os.getpid(), signal.SIGINT)).start()
        {call}
    """
    done = python(code, f"{server.url}/run", server.process.pid)
    assert done.returncode == -signal.SIGINT
    assert done.stderr.endswith("KeyboardInterrupt\n")


class Probe(torch.utils.data.Dataset):
    """Uses, and then drops, its parent's handles."""

    def __init__(self, run, save):
        self.run, self.save = run, save

    def __len__(self):
        return 2

    def __getitem__(self, index):
        self.save.cancel()
        with pytest.raises(ckptd.Error, match="forked"):
            self.save.wait()
        with pytest.raises(ckptd.Error, match="forked"):
            self.run.load()
        self.run.close()
        self.run = self.save = None
        gc.collect()
        return index


@pytest.mark.filterwarnings("ignore:.*fork.*:DeprecationWarning")
def test_forked_loader_workers_leave_a_save_alone(server):
    state = {"w": torch.randn(1 << 24)}
    with ckptd.open(f"{server.url}/run") as run:
        save = run.async_save(state, step=1)
        with stopped(server):
            assert not save.done()
            loader = torch.utils.data.DataLoader(
                Probe(run, save), num_workers=2, multiprocessing_context="fork"
            )
            assert [int(item) for item in loader] == [0, 1]
        save.wait()
        assert torch.equal(run.load()["w"], state["w"])


def usage(process):
    resident = int(Path(f"/proc/{process}/statm").read_text().split()[1]) * os.sysconf(
        "SC_PAGESIZE"
    )
    return [len(os.listdir(f"/proc/{process}/{what}")) for what in ("fd", "task")] + [
        resident >> 20
    ]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
def test_fifty_saves_leave_memory_descriptors_and_threads_flat(server, device):
    state = {str(at): torch.randn(1 << 17, device=device) for at in range(64)}
    with ckptd.open(f"{server.url}/run", keep_last=2) as run:

        def after(saves):
            for step in saves:
                for tensor in state.values():
                    tensor.add_(1)
                run.async_save(state, step=step)
                if step % 10 == 0:
                    run.restore(state)
            run.wait()
            time.sleep(0.3)  # The server closes its links in the background.
            free = torch.cuda.mem_get_info()[0] >> 20 if device == "cuda" else 0
            return np.array([*usage(os.getpid()), *usage(server.process.pid), -free])

        before = after(range(1, 11))
        growth = after(range(11, 61)) - before
    # A leak of one descriptor, thread or state a save would be 50, or 1,600 MiB. Lanes and staging
    # buffers that are first used late are 16 MiB each.
    assert (growth <= [2, 4, 128, 4, 4, 128, 32]).all(), growth
    assert ckpt("verify", run.url)["step"] == 60


def test_each_save_sees_how_the_state_has_changed_since_the_last(url):
    memory = torch.arange(16.0).reshape(4, 4)
    states = [
        {"w": memory, "n": 1},
        {"w": memory, "n": 2},
        {"w": memory, "n": b"2"},
        {"w": memory, "n": np.ones(3)},
        {"w": memory, "n": np.ones(4)},
        {"w": memory.t(), "n": 2},
        {"w": memory[:3], "n": 2},
        {"w": memory[1:], "n": 2},
        {"w": memory[1:].view(torch.int32), "n": 2},
        {"v": memory[1:].view(torch.int32), "n": 2},
        {"n": 2, "v": memory},
        {"n": [memory, 2]},
        {"n": (memory, 2)},
        {"n": (memory.view(torch.complex64), 2)},
        {"n": (memory.view(torch.complex64).conj(), 2)},
        {1: memory},
    ]
    with ckptd.open(url) as run:
        for step, state in enumerate(states):
            memory += 1
            run.save(state, step)
            assert repr(run.load()) == repr(state)
        run.save({True: memory}, 99)
        assert repr(run.load()) == repr({True: memory})
        run.save({"w": memory}, 100)
        run.save({"w": ckptd.PerRank(memory)}, 101)
        assert ckpt("show", url)["tensors"][0]["rank"] == 0
        storage = weakref.ref(memory.untyped_storage())
        del memory, states, state
        gc.collect()
        assert storage() is None
