"""A ckptd to test against, jobs of several ranks, and comparing states."""

import gc
import io
import json
import multiprocessing
import os
import socket
import ssl
import subprocess
import sys
import tempfile
import time
import traceback
from datetime import timedelta
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch
import torch.distributed as dist

CHECKOUT = Path(__file__).parents[2]
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="this machine has no GPU")
needs_root = pytest.mark.skipif(os.geteuid() != 0, reason="only root can act as other users")

# These import torchao, which starts CUDA if there is a GPU, and then no forked child could.
_MODELS = ["transformers.models.gpt2.modeling_gpt2", "transformers.models.llama.modeling_llama"]
# Each rank is a new process, forked from one that has only imported these.
_processes = multiprocessing.get_context("forkserver")
_processes.set_forkserver_preload(
    [
        "torch._dynamo",
        "torch.distributed.checkpoint",
        "torch.distributed.fsdp",
        *([] if torch.cuda.is_available() else _MODELS),
        "ckptd.dcp",
        "ckptd.torch",
        "grpc",
        "pytest",
    ]
)


# With a network and process ids of its own, so that all that it has started ends with it.
ISOLATED = ["unshare", "--map-root-user", "--net", "--pid", "--kill-child", "--mount-proc"]
CKPTD = [sys.executable, "-c", "import _ckptd_native as b; b.ckptd()"]
CKPT = [sys.executable, "-c", "import _ckptd_native as b; b.ckpt()"]


class Server:
    def __init__(self, folders, *flags, command=CKPTD, log=subprocess.DEVNULL):
        folders = folders if isinstance(folders, list) else [folders]
        for folder in folders:
            folder.mkdir(exist_ok=True)
        data = ["--data-dir", ",".join(map(str, folders))] if folders else []
        self._command = [*command, *data, *flags]
        self.has_tokens = "--tokens" in flags
        self._log, self.address = log, "127.0.0.1:0"
        self.start()

    def start(self):
        """On the same port as before. An outgoing connection may have that for a moment."""
        for _ in range(100):
            command = [*self._command, "--listen", self.address]
            self.process = subprocess.Popen(
                command, stdout=subprocess.PIPE, stderr=self._log, text=True
            )
            if ready := self.process.stdout.readline():
                self.address = ready.split()[-1]
                self.url = "ckpt://" + self.address
                return
            self.kill()
        raise RuntimeError("ckptd does not start")

    def kill(self):
        self.process.kill()
        self.process.wait()
        self.process.stdout.close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.kill()


def call(*command, **environment):
    return subprocess.run(
        command, capture_output=True, text=True, timeout=240, env=os.environ | environment
    )


def must(*command, **environment):
    """Returns what it printed."""
    ended = call(*command, **environment)
    assert ended.returncode == 0, ended.stdout + ended.stderr
    return ended.stdout


def channel_to(server):
    options = [("grpc.enable_http_proxy", 0)]
    if not server.has_tokens:
        return grpc.insecure_channel(server.address, options)
    host, port = server.address.rsplit(":", 1)
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT)
    context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
    context.set_alpn_protocols(["h2"])
    with context.wrap_socket(socket.create_connection((host, int(port)), 60)) as connection:
        shown = ssl.DER_cert_to_PEM_cert(connection.getpeercert(binary_form=True))
    options.append(("grpc.ssl_target_name_override", "self-signed.ckptd"))
    trusted = grpc.ssl_channel_credentials(shown.encode())
    return grpc.secure_channel(server.address, trusted, options)


def full(*values):
    """A parameter case that only `./dev test --full` runs."""
    return pytest.param(*values, marks=pytest.mark.full)


def ckpt(*arguments):
    command = [*CKPT, *arguments, "--json"]
    return json.loads(subprocess.run(command, capture_output=True, check=True, timeout=120).stdout)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def steps(url):
    return [one["step"] for one in ckpt("ls", url)["checkpoints"]]


def _rank_main(function, arguments, rank, size, folder, backend, environment):
    gc.freeze()  # Or a collection would copy most of the memory that was inherited.
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo", NCCL_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    try:
        if backend:
            store = f"file://{folder}/store"
            dist.init_process_group(backend, store, timedelta(seconds=120), size, rank)
        result = True, function(*arguments)
    except BaseException:
        result = False, traceback.format_exc()
    data = io.BytesIO()
    torch.save(result, data)
    Path(folder, f"{rank}.tmp").write_bytes(data.getvalue())
    Path(folder, f"{rank}.tmp").rename(Path(folder, str(rank)))
    time.sleep(600)  # Others may still be reading from its sockets.


def on_ranks(size, function, *arguments, backend="gloo", environment=(), silent=()):
    """Returns each rank's result, or None for one that died. `silent` ranks are not waited for."""
    with tempfile.TemporaryDirectory() as folder:
        ranks = [
            _processes.Process(
                target=_rank_main,
                args=(function, arguments, rank, size, folder, backend, dict(environment)),
            )
            for rank in range(size)
        ]
        results = dict.fromkeys(silent)
        deadline = time.monotonic() + 300
        try:
            for process in ranks:
                process.start()
            while len(results) < size:
                assert time.monotonic() < deadline, "the ranks did not finish"
                time.sleep(0.02)
                for rank in set(range(size)) - set(results):
                    if (path := Path(folder, str(rank))).exists():
                        ok, results[rank] = torch.load(path, weights_only=False)
                        assert ok, f"rank {rank}: {results[rank]}"
                    elif not ranks[rank].is_alive():
                        results[rank] = None
        finally:
            for process in ranks:
                process.kill()
                process.join()
        return [results[rank] for rank in range(size)]


def bits(tensor):
    dense = torch.empty(tensor.shape, dtype=tensor.dtype)
    if tensor.element_size() == 1:  # Some of these have no copy kernel.
        dense.view(torch.uint8).copy_(tensor.detach().view(torch.uint8))
    elif tensor.dtype == torch.bits16:
        dense.view(torch.int16).copy_(tensor.view(torch.int16))
    else:
        dense.copy_(tensor.detach())
    return dense.reshape(-1).view(torch.uint8).numpy().tobytes()


def assert_same(got, wanted, path=""):
    """Bit for bit, with the same types and order."""
    if isinstance(wanted, torch.Tensor):
        assert (got.dtype, got.shape, got.layout) == (wanted.dtype, wanted.shape, wanted.layout), (
            path
        )
        if wanted.is_quantized:
            got, wanted = got.dequantize(), wanted.dequantize()
        assert bits(got.to_dense()) == bits(wanted.to_dense()), path
        return
    assert type(got) is type(wanted), path
    if isinstance(wanted, np.ndarray | np.generic):
        assert (got.dtype, got.shape, got.tobytes()) == (
            wanted.dtype,
            wanted.shape,
            wanted.tobytes(),
        ), path
    elif isinstance(wanted, dict):
        assert_same(list(got), list(wanted), path)
        for key, item in wanted.items():
            assert_same(got[key], item, f"{path}/{key}")
    elif isinstance(wanted, list | tuple):
        assert len(got) == len(wanted), path
        for at, item in enumerate(wanted):
            assert_same(got[at], item, f"{path}/{at}")
    elif isinstance(wanted, float):
        assert repr(got) == repr(wanted), path
    else:
        assert got == wanted, path
