"""Several ranks: resharding, replicas, per-rank values, and ranks that fail."""

import os
import signal
import warnings

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor

import ckptd
from support import assert_same, ckpt, full, on_ranks, steps

MESHES = {1: [(1,)], 2: [(2,), (1, 2)], 3: [(3,)], 4: [(4,), (2, 2)]}


def random_arrays(seed):
    rng = np.random.default_rng(seed)
    arrays = {}
    for at in range(60):
        ndim = rng.integers(1, 5)
        shape = rng.integers(1, [0, 200_000, 600, 70, 20][ndim] if at % 3 else 6, ndim)
        dtype = rng.choice(["u1", "i2", "f4", "f8", "c16"])
        arrays[f"t{at}"] = (rng.random(shape) * 200).astype(dtype)
    return arrays


def random_shards(arrays, seed, fill):
    """Each array on a random mesh, and this rank's part of it as NumPy cuts it."""
    rng = np.random.default_rng(seed)
    meshes = [init_device_mesh("cpu", shape) for shape in MESHES[dist.get_world_size()]]
    state, parts = {}, {}
    for name, part in arrays.items():
        whole = torch.from_numpy(part)
        mesh, placements = meshes[rng.integers(len(meshes))], []
        for count, place in zip(mesh.shape, mesh.get_coordinate(), strict=True):
            dim = int(rng.integers(-1, part.ndim))
            placements.append(Replicate() if dim < 0 else Shard(dim))
            if dim >= 0:
                chunk = -(-part.shape[dim] // count)
                part = part[(slice(None),) * dim + (slice(place * chunk, (place + 1) * chunk),)]
        local = torch.from_numpy(
            np.array(part if fill else np.zeros_like(part), order=rng.choice(["C", "F"]))
        )
        state[name] = DTensor.from_local(
            local, mesh, placements, shape=whole.shape, stride=whole.stride()
        )
        parts[name] = part
    return state, parts


def save_random(url, seed):
    with ckptd.open(url) as run:
        return run.save(random_shards(random_arrays(seed), seed + 1, fill=True)[0], 1).bytes_sent


def restore_random(url, seed):
    state, parts = random_shards(random_arrays(seed), seed + 2, fill=False)
    with ckptd.open(url) as run:
        report = run.restore(state)
    for name, part in parts.items():
        np.testing.assert_array_equal(state[name].to_local().numpy(), part, name)
    return report.bytes_sent / sum(part.nbytes for part in parts.values())


@pytest.mark.parametrize(
    ("seed", "savers", "readers"),
    [full(10, 4, 3), full(20, 3, 4), full(30, 4, 4), full(40, 1, 2), (40, 2, 2)],
)
def test_resharding_equals_numpy_slicing(url, seed, savers, readers):
    arrays = random_arrays(seed)
    sent = sum(on_ranks(savers, save_random, url, seed))
    assert sent < 1.01 * sum(array.nbytes for array in arrays.values())
    assert on_ranks(readers, restore_random, url, seed) == [1] * readers
    with ckptd.open(url) as run:
        assert_same(run.load(), {name: torch.from_numpy(array) for name, array in arrays.items()})


def save_stages(url):
    rank = dist.get_rank()
    state = {
        "layers": {rank: torch.full((4,), rank)},
        "shared": [torch.arange(10_000) + at for at in range(8)],
        "data": ckptd.PerRank({"position": rank, "buffer": np.arange(rank)}),
        "seed": ckptd.PerRank(100 + rank, on_resize="keep"),
    }
    with ckptd.open(url) as run:
        sent = run.save(state, step=1).bytes_sent
        state["data"].value["position"] = state["seed"].value = None
        run.restore(state)  # What only the other stage reads is not unread.
        assert (state["data"].value["position"], state["seed"].value) == (rank, 100 + rank)
        assert_same(run.load(select="data"), {"position": rank, "buffer": np.arange(rank)})
        del state["layers"]
        with pytest.raises(ckptd.Mismatch, match=r"the state lacks .layers/"):
            run.restore(state)
    return sent


def test_stages_replicas_and_per_rank_values(url):
    for sent in on_ranks(2, save_stages, url):
        assert 320_000 <= sent < 330_000
    with ckptd.open(url) as run:
        assert sorted(run.load(select="layers")) == [0, 1]
        with pytest.raises(
            ckptd.Mismatch, match='"data" is per-rank, and was saved by 2 ranks, not 1'
        ):
            run.load()
        seed = ckptd.PerRank(5, on_resize="keep")
        assert run.restore({"seed": seed}, strict=False).missing == []
        assert seed.value == 5


def disagree(url):
    rank, mesh = dist.get_rank(), init_device_mesh("cpu", (2,))
    with ckptd.open(url) as run:
        for step, value in enumerate([torch.tensor(rank), 10**rank, [rank], torch.ones(rank + 1)]):
            with pytest.raises(ckptd.Mismatch, match=r'"a/b" (differs between|is F32)'):
                run.save({"a": {"b": value}}, step=step)
        with pytest.raises(TypeError if rank else ckptd.Error, match=r'"x" is a builtins.object'):
            run.save({"x": object() if rank else 0}, step=4)
        with pytest.raises((TypeError, ckptd.Error), match="Partial"):
            run.save(DTensor.from_local(torch.ones(2), mesh, [Partial()]), step=5)

        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            run.save({"w": DTensor.from_local(torch.full((2,), rank), mesh, [Replicate()])}, step=6)
        target = {"w": distribute_tensor(torch.full((2,), 7), mesh, [Shard(0)])}
        with pytest.raises(ckptd.Mismatch, match=r"int64 .3. in the state"):
            run.restore({"w": torch.zeros(3, dtype=torch.int64)} if rank else target)
        assert target["w"].to_local() == 7
        run.restore(target)
        assert target["w"].to_local() == 0
        run.save({"0": {"a": 1}, "1": {"a": 2, "b": 3}}, step=7)
        assert run.load(select=str(rank))["a"] == rank + 1
        with pytest.raises(ckptd.Mismatch, match="rank 0 reads step 6, and rank 1 step 7"):
            run.load(6 + rank)
    with pytest.raises(ckptd.NotFound), ckptd.open(url + "-new") as run:
        run.load()
    return [str(warning.message) for warning in caught]


def test_ranks_that_disagree_all_hear_of_it(url):
    warned = [message for messages in on_ranks(2, disagree, url) for message in messages]
    assert warned == ["""step 6: the replicas of "w" differ; the lowest rank's are saved"""]
    assert steps(url) == [6, 7]


def lose_a_rank(url, fate):
    with ckptd.open(url, timeout=3) as run:
        state = {"w": ckptd.PerRank(np.random.default_rng().random(1 << 22))}
        if dist.get_rank() == 1:
            if fate != "never_comes":
                run._client.start_save(lambda: run._client.flatten(state), 1, copy=False, hold=True)
            os.kill(os.getpid(), signal.SIGKILL if fate == "dies" else signal.SIGSTOP)
        with pytest.raises(ckptd.Error) as failure:
            run.save(state, step=1)
    return str(failure.value)


@pytest.mark.parametrize("fate", ["dies", "hangs", "never_comes"])
def test_a_lost_rank_is_named_on_the_others(url, fate):
    first, _, last = on_ranks(3, lose_a_rank, url, fate, silent=[1])
    assert first == last
    assert first.startswith("saving step 1: rank 1 ")
    assert ckpt("ls", url)["checkpoints"] == []
