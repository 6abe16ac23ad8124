"""The checkpoint engine in the real verl, which is too large for the default run. It needs no GPU.

pip install verl==0.9.1 fastapi uvicorn pytest dist/*.whl
pytest tests/python/training/check_verl.py
"""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from verl.checkpoint_engine import CheckpointEngineRegistry
from verl.utils.import_utils import import_external_libs
from verl.workers.config import CheckpointEngineConfig

import ckptd
from support import assert_same
from watched import Watched


def engines(count, url, actor=False, **options):
    """As verl's workers make theirs."""
    config = CheckpointEngineConfig(
        backend="ckptd",
        custom_backend_module="ckptd.verl",
        engine_kwargs={"ckptd": {"url": url, "keep_last": 2, **options}},
    )
    import_external_libs(config.custom_backend_module)
    return [
        CheckpointEngineRegistry.new(
            config.backend,
            bucket_size=config.update_weights_bucket_megabytes << 20,
            **({"is_master": rank == 0} if actor else {}),
            **config.engine_kwargs[config.backend],
        )
        for rank in range(count)
    ]


def connect(actors, rollouts):
    metadata = [engine.prepare() for engine in actors + rollouts]
    topology = type(actors[0]).build_topology(len(actors), len(rollouts), metadata)
    for group, arguments in zip((actors, rollouts), topology, strict=True):
        for rank, engine in enumerate(group):
            engine.init_process_group(**{key: values[rank] for key, values in arguments.items()})


async def receive(engine, step):
    return {name: tensor.clone() async for name, tensor in engine.receive_weights(step)}


def update(actors, rollouts, weights, step):
    def in_one_buffer():
        buffer = torch.empty(512, 512, dtype=torch.bfloat16)
        for name, tensor in weights.items():
            yield name, buffer.copy_(tensor)

    connect(actors, rollouts)
    calls = [receive(engine, step) for engine in rollouts]
    calls += [engine.send_weights(in_one_buffer(), step) for engine in actors]
    with ThreadPoolExecutor(len(calls)) as pool:
        results = list(pool.map(asyncio.run, calls))
    for engine in actors + rollouts:
        engine.finalize()
    for received in results[: len(rollouts)]:
        assert_same(dict(sorted(received.items())), weights)
    return sum(metrics["ckptd/bytes_on_link"] for metrics in results[len(rollouts) :])


@pytest.mark.parametrize("cache", [None, "cpu"])
def test_the_rollout_gets_each_update_though_verls_steps_repeat(cache):
    values = {f"layers.{at}.weight": torch.randn(512, 512) * 0.02 for at in range(5)}
    size = 5 * 512 * 512 * 2
    with Watched() as server:
        url = f"{server.url}/policy"
        actors, rollouts = engines(2, url, actor=True), engines(2, url, cache=cache)
        for count, step in enumerate([0, 1, 1, None, 0]):
            if count == 4:  # The job has started again.
                actors = engines(2, url, actor=True)
            for one in values.values():
                one += torch.randn_like(one) * 5e-7
            weights = {name: one.bfloat16() for name, one in values.items()}
            before = server.metric("link_bytes_total", operation="restore") if count else 0
            sent = update(actors, rollouts, weights, step)
            read = server.metric("link_bytes_total", operation="restore") - before
            assert (sent < size / 20) == (count > 0)
            assert (read < size / 10) == (cache is not None and 0 < count < 4)


def test_a_rollout_does_not_wait_for_ever(url):
    actors, rollouts = engines(1, url, actor=True), engines(1, url, wait=0.2)
    connect(actors, rollouts)
    with pytest.raises(ckptd.Unavailable, match="has not saved"):
        asyncio.run(receive(rollouts[0], 1))
