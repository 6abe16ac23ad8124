"""An arena under PyTorch, and the real driver's checkpoint of what is left."""

import gc
import json
import subprocess
import sys

import pytest
import torch

import ckptd
from support import ckpt, needs_gpu, on_ranks

MIB = 1 << 20


@pytest.mark.skipif(torch.cuda.is_available(), reason="this machine has a GPU")
def test_without_a_gpu_there_is_no_arena():
    with pytest.raises(ckptd.Unavailable, match="needs a GPU"):
        ckptd.Arena()


def replay_across_a_suspend(url):
    arena = ckptd.Arena()
    with arena.use():
        model = torch.nn.Linear(4096, 4096, bias=False, device="cuda").requires_grad_(False)
        with arena.use(discard=True):
            cache = torch.ones(128 * MIB, dtype=torch.uint8, device="cuda")
        scale = torch.full((1,), 3.0, device="cuda")
        with pytest.raises(ckptd.Error, match="leave `use`"):
            arena.suspend(url)
    given = torch.randn(8, 4096, device="cuda")
    wanted = model(given) * scale
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = model(given) * scale

    free = torch.cuda.mem_get_info()[0]
    first = arena.suspend(url)
    assert torch.cuda.mem_get_info()[0] >= free + 180 * MIB
    assert (first.bytes, first.bytes_discarded) == (66 * MIB, 128 * MIB)
    assert first.bytes_outside > 0
    with pytest.raises(ckptd.Error, match="is suspended"), arena.use():
        pass
    assert arena.resume().id == first.id
    assert arena.suspend(url).bytes_sent == 0
    arena.resume()
    graph.replay()
    assert torch.equal(result, wanted)
    assert not cache.any()

    del arena
    gc.collect()
    assert torch.equal(model(given) * scale, wanted)
    free = torch.cuda.mem_get_info()[0]
    del model, cache
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info()[0] - free


@needs_gpu
@pytest.mark.parametrize("expandable", [False, True])
def test_tensors_and_graphs_outlive_a_suspend(url, expandable):
    environment = {"PYTORCH_CUDA_ALLOC_CONF": f"expandable_segments:{expandable}"}
    [freed] = on_ranks(1, replay_across_a_suspend, url, backend=None, environment=environment)
    assert freed >= 192 * MIB


SERVER = """
import sys, torch, ckptd
arena = ckptd.Arena()
with arena.use():
    inside = torch.arange(1 << 20, device="cuda")
outside = inside + 1
arena.suspend(sys.argv[1])
print(flush=True)
input()
arena.resume()
print(torch.equal(inside + 1, outside))
arena.suspend(sys.argv[1])
"""


@needs_gpu
def test_the_driver_checkpoints_what_is_left(url, shared_server):
    command = [sys.executable, "-c", SERVER, url]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            process.stdout.readline()
            pid = str(process.pid)
            plain = str(shared_server.process.pid)
            for *words, cause in ("resume", pid, "not suspended"), ("suspend", plain, "use CUDA"):
                with pytest.raises(subprocess.CalledProcessError) as failed:
                    ckpt(*words)
                assert cause in json.loads(failed.value.stdout)["error"]["message"]
            assert ckpt("suspend", pid)["pid"] == process.pid
            ckpt("resume", pid)
            assert process.communicate(b"\n", 60)[0] == b"True\n"
            assert process.returncode == 0
        finally:
            process.kill()
