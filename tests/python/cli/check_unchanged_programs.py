"""Real programs under `ckpt run`, which are suspended at random moments. It needs a GPU to itself.

pip install jax[cuda13] cupy-cuda13x && pytest tests/python/cli/check_unchanged_programs.py
"""

import contextlib
import itertools
import json
import os
import random
import signal
import subprocess
import sys
import threading
import time
import urllib.request
from pathlib import Path

import pytest
import torch
from transformers import AutoModelForCausalLM, LlamaConfig

from support import CHECKOUT, CKPT, call, eventually, must

PROGRAMS = CHECKOUT / "tests/python/cuda_programs"
REPEATABLE = {
    "CUBLAS_WORKSPACE_CONFIG": ":4096:8",
    "XLA_FLAGS": "--xla_gpu_deterministic_ops=true --xla_gpu_autotune_level=0",
}


def ckpt(*words):
    said = must(*CKPT, *words, "--json")
    print(said, end="")
    return json.loads(said)


def python(name, *words):
    return [sys.executable, PROGRAMS / name, *words]


def printed(process):
    return process.stdout


def answers(process):
    address = process.stdout.readline().strip()
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError):  # It is killed in the end.
        for token in itertools.count():
            with direct.open(f"{address}/?prompt={token % 1000}&tokens=8", timeout=120) as reply:
                yield reply.read()


@contextlib.contextmanager
def running(command, environment, results_of=printed):
    """Yields its id, and a list of its results that keeps growing."""
    results = []
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True}
    with subprocess.Popen(command, env=os.environ | REPEATABLE | environment, **options) as process:
        reader = threading.Thread(target=lambda: [results.append(x) for x in results_of(process)])
        reader.start()
        try:
            eventually(lambda: results or process.poll() is not None)
            yield process.pid, results
            assert process.poll() is None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            reader.join()


def await_more(results):
    before = len(results)
    eventually(lambda: len(results) > before + 2)


def assert_as_a_plain_run(results, command, environment, results_of=printed):
    wanted = results[:-1]  # The last may have been cut short.
    with running(command, environment, results_of) as (_, plain):
        eventually(lambda: len(plain) > len(wanted))
    assert len(set(wanted)) > 1
    assert plain[: len(wanted)] == wanted


def listed_by_nvidia_smi():
    """Not by id, since in a container it shows the host's."""
    return len(must("nvidia-smi", "--query-compute-apps=pid", "--format=csv,noheader").split())


def check(url, command, environment=None, results_of=printed, least_bytes=1 << 26, cycles=10):
    environment, chance = environment or {}, random.Random(url)
    others = listed_by_nvidia_smi()
    with running([*CKPT, "run", "--", *command], environment, results_of) as (pid, results):
        for _ in range(cycles):
            time.sleep(chance.uniform(0, 0.3))
            assert ckpt("suspend", str(pid), url)["bytes"] >= least_bytes
            assert listed_by_nvidia_smi() <= others
            ckpt("resume", str(pid), url)
        await_more(results)
    assert_as_a_plain_run(results, command, environment, results_of)


def test_cuda_cpp(url):
    must("nvcc", "-O2", "-arch=native", PROGRAMS / "plain.cu", "-lcuda", "-o", "plain")
    check(url, [Path("plain").resolve()])


@pytest.mark.parametrize("expandable", [False, True])
def test_pytorch_with_graphs(url, expandable):
    allocator = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
    check(url, python("torch_training.py"), allocator)


@pytest.fixture
def model_server():
    # As in large models, the size of each matrix is a multiple of 2 MiB.
    config = LlamaConfig(
        vocab_size=32768, hidden_size=1024, intermediate_size=4096, num_hidden_layers=4
    )
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained("model")
    return [sys.executable, CHECKOUT / "bench/serve.py", "model"]


def test_a_transformers_server(url, model_server):
    check(url, model_server, results_of=answers)


def test_replicas_share_their_weights(url, model_server):
    command = [*CKPT, "run", "--", *model_server]
    with running(command, {}, answers) as first, running(command, {}, answers) as second:
        reports = [ckpt("suspend", str(pid), url) for pid, _ in (first, second)]
        for pid, results in (first, second):
            ckpt("resume", str(pid))
            await_more(results)
    assert reports[1]["bytes_sent"] < reports[0]["bytes_sent"] / 4
    count = len(second[1])
    assert first[1][:count] == second[1][: len(first[1])]


def test_a_tree_of_two(url):
    both = '"$@" >/dev/null & "$@"; wait'
    check(url, ["sh", "-c", both, "sh", *python("cupy_arrays.py")], cycles=3)


def test_jax(url):
    check(url, python("jax_training.py"), {"XLA_PYTHON_CLIENT_MEM_FRACTION": "0.05"})


def test_cupy(url):
    check(url, python("cupy_arrays.py"))


def test_pytorch_whose_memory_is_in_a_pool(url):
    allocator = {"PYTORCH_CUDA_ALLOC_CONF": "backend:cudaMallocAsync"}
    check(url, python("torch_training.py", "eager"), allocator, least_bytes=0, cycles=2)


@pytest.mark.parametrize("word", ["workers", "nccl"])
def test_pytorch_with(url, word):
    check(url, python("torch_training.py", "eager", word), {"NCCL_SOCKET_IFNAME": "lo"}, cycles=2)


@pytest.mark.parametrize(
    ("command", "reason"),
    [
        (python("torch_sharing.py"), "it has exported GPU memory"),
        (python("cupy_arrays.py", "managed"), "it has managed memory"),
    ],
    ids=["shared", "managed"],
)
def test_what_is_refused_runs_right(url, command, reason):
    with running([*CKPT, "run", "--", *command], {}) as (pid, results):
        assert reason in call(*CKPT, "suspend", str(pid), url).stderr
        await_more(results)
    assert_as_a_plain_run(results, command, {})


@pytest.mark.parametrize("verb", ["suspend", "resume"])
def test_the_command_is_killed_at_random_moments(url, verb):
    command, chance = python("cupy_arrays.py"), random.Random(verb)
    with running([*CKPT, "run", "--", *command], {}) as (pid, results):
        for _ in range(6):
            if verb == "resume":
                ckpt("suspend", str(pid), url)
            with subprocess.Popen([*CKPT, verb, str(pid), url]) as doomed:
                time.sleep(chance.uniform(0.1, 1))
                doomed.kill()
            ended = call(*CKPT, "resume", str(pid))
            assert ended.returncode == 0 or "is not suspended" in ended.stderr, ended.stderr
            await_more(results)
    assert_as_a_plain_run(results, command, {})
