"""Jobs of every kind are killed, and must go on as if they had not been."""

import os
import random

import pytest

import ckptd
from jobs import Job, train
from support import full, needs_gpu, on_ranks

LAST = 6
FIRST_SEED = int(os.environ.get("CKPT_JOB_SEED", "0"))
SEEDS = range(FIRST_SEED, FIRST_SEED + int(os.environ.get("CKPT_JOB_COUNT", "24")))


def straight_and_then_killed(job, url, folder, kill_at):
    losses = train(job, url, LAST)
    with ckptd.open(url + "-losses") as run:
        run.save({"losses": ckptd.PerRank(losses)}, 1)
    train(job, folder, LAST, kill_at)


def resumed_and_straight(job, url, folder):
    return train(job, folder, LAST, seed=1), ckptd.open(url + "-losses").load(select="losses")


def check(job, url, folder, kill_at, ranks=2):
    print(job, kill_at)
    on_gpu = job.device == "cuda"
    size = 1 if job.way == "alone" or on_gpu else ranks
    how = {
        "backend": None if job.way == "alone" else "nccl" if on_gpu else "gloo",
        "environment": {"XDG_STATE_HOME": os.environ["XDG_STATE_HOME"]},
    }
    assert (
        on_ranks(size, straight_and_then_killed, job, url, folder, kill_at, **how) == [None] * size
    )
    for resumed, straight in on_ranks(size, resumed_and_straight, job, url, folder, **how):
        assert min(resumed) in (kill_at, kill_at + 1)
        assert resumed == {step: straight[step] for step in resumed}


@pytest.mark.parametrize("seed", [one if at < 3 else full(one) for at, one in enumerate(SEEDS)])
def test_a_random_job(url, tmp_path, seed):
    check(Job.random(seed), url, tmp_path / "run", random.Random(seed).randint(2, LAST - 1))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])
@pytest.mark.parametrize("way", ["alone", full("fsdp2")])
def test_float8_weights_and_8_bit_adam(url, tmp_path, way, device):
    check(Job(way, ("float8", "norm"), "8bit", "meta", device), url, tmp_path / "run", 3)


@pytest.mark.parametrize("way", ["fsdp1", "fsdp1, original parameters"])
def test_fsdp1_on_one_rank_shards_nothing(url, tmp_path, way):
    check(Job(way, ("norm", "tied"), "adamw", "evaluated"), url, tmp_path / "run", 3, ranks=1)


@pytest.mark.full
def test_8_bit_adam_under_fsdp1(url, tmp_path):
    check(Job("fsdp1", (), "8bit"), url, tmp_path / "run", 3)


@needs_gpu
@pytest.mark.parametrize(("way", "optimizer"), [("fsdp1", "adamw"), ("ddp", "zero")])
def test_on_a_gpu(url, tmp_path, way, optimizer):
    check(Job(way, ("norm", "tied"), optimizer, "evaluated", "cuda"), url, tmp_path / "run", 3)
