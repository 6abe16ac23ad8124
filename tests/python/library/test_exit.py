"""However a process ends normally, it waits for its last save, and tells of a failure."""

import subprocess
import sys
from pathlib import Path

import pytest

from support import Server, full, steps

# A save takes a moment to fail or to finish, so a process that did not wait would show neither.
# Each job runs once on a run that has room, and once on one whose quota is too small.
PROGRAM = """
import atexit, concurrent.futures, ctypes, multiprocessing, sys, threading, warnings
import numpy as np
import ckptd

def with_run(url):
    ckptd.open(url).async_save({"w": np.arange(1 << 22)}, 1)

def with_checkpointer(url):
    import torch
    model = torch.nn.Embedding(1 << 13, 1 << 10)
    optimizer = torch.optim.SGD(model.parameters())
    ckptd.torch.Checkpointer(url, model=model, optimizer=optimizer).save(1)

def preloaded(job):
    import torch._dynamo, torch.distributed.checkpoint  # Once, and not in each forked worker.
    return job

def with_dcp(url, **options):
    import torch, torch.distributed.checkpoint as dcp
    warnings.simplefilter("ignore")
    writer = ckptd.dcp.Writer(url, 1)
    return dcp.async_save({"w": torch.arange(1 << 22)}, storage_writer=writer, **options)

def dropping_the_future(url):
    with_dcp(url)

def in_a_thread(url):
    thread = threading.Thread(target=with_run, args=(url,))
    thread.start()
    thread.join()

def in_a_late_thread(url):
    threading.Thread(target=lambda: (threading.main_thread().join(), with_run(url))).start()

def then_sys_exit(url):
    with_run(url)
    sys.exit(0)

def then_raising(url):
    with_run(url)
    raise KeyError("the job's own fault")

def worker(method, job, url):
    process = multiprocessing.get_context(method).Process(target=job, args=(url,))
    process.start()
    process.join()
    return process.exitcode

def pool(method, job, url):
    with multiprocessing.get_context(method).Pool(1) as workers:
        workers.apply(job, (url,))

def executor(method, job, url):
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context(method)) as workers:
        workers.submit(job, url).result()

if __name__ == "__main__":
    for url in sys.argv[2:]:
        print(eval(sys.argv[1]), flush=True)
"""


@pytest.fixture(scope="module")
def small_quota(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("store"), "--quota", "full=1MiB") as server:
        yield server


@pytest.fixture
def urls(small_quota, tmp_path):
    return [f"{small_quota.url}/{kind}/{tmp_path.name}" for kind in ("free", "full")]


def program(expression, *urls):
    Path("job.py").write_text(PROGRAM)
    command = [sys.executable, "job.py", expression, *urls]
    return subprocess.run(command, capture_output=True, text=True, timeout=200, check=False)


@pytest.mark.parametrize(
    ("method", "job"),
    [
        *[(method, "with_run") for method in ("fork", "forkserver", "spawn")],
        *[("fork", job) for job in ("in_a_late_thread", "then_sys_exit")],
        full("fork", "preloaded(with_checkpointer)"),
        full("fork", "preloaded(dropping_the_future)"),
    ],
)
def test_a_worker_waits_and_its_status_tells(urls, method, job):
    done = program(f"worker({method!r}, {job}, url)", *urls)
    assert done.stdout.split() == ["0", "1"], done.stderr
    assert 'the quota of "full"' in done.stderr
    assert steps(urls[0]) == [1]


def test_a_worker_that_raises_keeps_its_traceback(urls):
    done = program("worker('fork', then_raising, url)", urls[1])
    assert "the job's own fault" in done.stderr
    assert "the last save failed" in done.stderr


@pytest.mark.parametrize(
    "call",
    [
        "pool('fork', with_run, url)",
        full("pool('spawn', with_run, url)"),
        "pool('fork', in_a_thread, url)",
        full("pool('fork', preloaded(dropping_the_future), url)"),
        "executor('fork', with_run, url)",
    ],
)
def test_a_pools_worker_waits_and_logs(urls, call):
    done = program(call, *urls)
    assert done.returncode == 0, done.stderr
    assert 'the quota of "full"' in done.stderr
    assert steps(urls[0]) == [1]


def test_a_failed_exit_still_runs_the_programs_own_handlers(urls):
    handler = "atexit.register(lambda: atexit.file.write('kept'))"
    done = program(f"setattr(atexit, 'file', open('log', 'w')), {handler}, with_run(url)", urls[1])
    assert done.returncode == 1
    assert done.stderr.count('the quota of "full"') == 1
    assert Path("log").read_text() == "kept"


STAGER = (
    "(staging := __import__('torch.distributed.checkpoint.staging', fromlist=['']))"
    ".DefaultStager(staging.StagingOptions(False, False, False, False))"
)


@pytest.mark.parametrize("options", ["", full(f"async_stager={STAGER}")], ids=["writer", "stager"])
def test_a_dcp_future_that_nobody_asked_fails_the_exit(urls, options):
    done = program(f"with_dcp(url, {options}).done()", *reversed(urls))
    assert done.returncode == 1
    assert done.stderr.count("nobody looked at its future") == 1
    assert steps(urls[0]) == [1]


@pytest.mark.full
def test_a_dcp_failure_that_was_seen_leaves_the_status_alone(urls):
    done = program("type(with_dcp(url).exception()).__name__", *urls)
    assert (done.returncode, done.stdout.split()) == (0, ["NoneType", "CheckpointException"])


# These leave through C, past all of Python's handlers, as a C program does.
QUICK_EXIT = "with_run(url), ctypes.CDLL(None).quick_exit(0)"
IN_AN_EXIT_HANDLER = """(
    handler := ctypes.CFUNCTYPE(None, ctypes.c_void_p)(lambda _, url=url: with_run(url)),
    run := ckptd.open(url),
    ctypes.CDLL(None)["__cxa_atexit"](handler, None, None),
    run.save({}, 0),
    ctypes.CDLL(None).exit(0),
)"""


@pytest.mark.parametrize("ending", [QUICK_EXIT, IN_AN_EXIT_HANDLER], ids=["quick", "handler"])
def test_the_library_waits_by_itself(urls, ending):
    assert [program(ending, url).returncode for url in urls] == [0, 1]
    assert steps(urls[0])[-1:] == [1]
