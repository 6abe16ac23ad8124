"""Listing, metrics, retention, pins, rewinding and following, alone and in a cluster."""

import contextlib
import datetime
import math
import queue
import threading

import numpy as np
import pytest
import torch
import torch.distributed as dist

import ckptd
from ckptd.torch import Checkpointer
from support import CKPT, Server, call, ckpt, eventually, must, on_ranks
from watched import three_nodes


@pytest.fixture(scope="module", params=["alone", "cluster"])
def servers(request, tmp_path_factory):
    """Two URLs of one store."""
    folder, quota = tmp_path_factory.mktemp("life"), "--quota=team=64MiB"
    with contextlib.ExitStack() as stack:
        if request.param == "alone":
            yield [stack.enter_context(Server(folder, quota)).url] * 2
            return
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(folder)
            _, nodes = stack.enter_context(three_nodes(quota))
        yield [node.url for node in nodes[:2]]


@pytest.fixture
def urls(servers, request):
    return [f"{one}/{request.node.originalname}" for one in servers]


def save(run, *steps, **metrics):
    for step in steps:
        run.save({"w": np.full(9, step)}, step, metrics=metrics)


def steps(run):
    return [one.step for one in run.checkpoints()]


def test_a_checkpoint_is_kept_if_any_rule_keeps_it(urls):
    losses = [math.nan, 0.3, 0.9, 0.1, 0.3, math.nan, None, 0.8, 0.7, 0.6]
    with ckptd.open(urls[0], keep_last=2, keep_every=6, keep_best=(2, "loss", "min")) as run:
        assert (run.checkpoints(), run.latest()) == ([], None)
        for step, loss in enumerate(losses, start=1):
            save(run, step, **({} if loss is None else {"loss": torch.tensor(loss, dtype=float)}))
            if step == 1:
                with pytest.raises(ckptd.NotFound, match='no checkpoint has a number for "loss"'):
                    run.best()
            if step == 3:
                run.pin(3)
        assert (steps(run), run.latest(), run.best()) == ([2, 3, 4, 6, 9, 10], 10, 4)
    with ckptd.open(urls[1]) as reader:
        listed = reader.checkpoints()[1]
        assert (listed.pinned, listed.metrics, reader.best()) == (True, {"loss": 0.9}, 4)
        assert abs(datetime.datetime.now(datetime.timezone.utc) - listed.created).days == 0
    assert ckptd.open(urls[1], keep_best=(1, "loss", "max")).best() == 3
    shown = ckpt("ls", urls[1])["checkpoints"]
    assert [one["metrics"]["loss"] for one in shown[2:4]] == [0.1, "nan"]
    assert must(*CKPT, "ls", urls[1]).splitlines()[3].split()[-2:] == ["loss=0.1", "best"]


def test_the_latest_is_kept_whatever_the_rules(urls):
    with ckptd.open(urls[0], keep_every=2) as run:
        save(run, 1, 2, 3, 5)
        assert steps(run) == [2, 5]


def test_a_rewind_removes_all_later_steps_or_none(urls):
    with ckptd.open(urls[0]) as run:
        save(run, 1, 2, 3, 4)
        run.pin(3)
        with pytest.raises(ckptd.Error, match=r"step 3 .* is pinned"):
            run.rewind(1)
        assert call(*CKPT, "rewind", f"{urls[1]}@0").returncode == 3
        assert call(*CKPT, "rewind", urls[1]).returncode == 2
        assert steps(run) == [1, 2, 3, 4]
        run.unpin(3)
        run.rewind(2)
        save(run, 3, 4)
        run.remove(2)
        assert ckpt("rewind", f"{urls[1]}@1")["removed"] == 2
        assert steps(run) == [1]


def test_a_job_rolls_back(urls):
    model, extra = torch.nn.Linear(2, 2), {"seen": {}}
    with Checkpointer(urls[0], model=model, extra=extra) as job:
        for step in (1, 2, 3):
            extra["seen"][f"shard {step}"] = extra[f"loss {step}"] = step
            job.save(step).wait()
        ckptd.open(urls[1]).rewind(1)
        with pytest.raises(ckptd.Error, match="not the one that this job last"):
            job.save(4).wait()
        assert (job.resume(), extra) == (1, {"seen": {"shard 1": 1}, "loss 1": 1})
        job.save(2).wait()


def test_a_follower_holds_each_step_and_says_what_it_missed(urls, caplog):
    with ckptd.open(urls[0], keep_last=1) as run, ckptd.open(urls[1]) as reader:
        assert list(reader.follow(timeout=0)) == []
        save(run, 1, 2)
        seen = []
        for step in reader.follow(timeout=0.2):
            if step == 2:
                save(run, 3, 4, 5)
            if step == 5:
                run.save({"w": np.full(9, 5)}, 5, overwrite=True) if seen == [2] else None
            seen.append(reader.load(step)["w"][0])
    assert seen == [2, 5, 5]
    (missed,) = caplog.messages
    assert "missed step 4, and any others before it and after step 2" in missed


def test_a_follower_notices_steps_that_are_saved_again(urls, caplog):
    with ckptd.open(urls[0]) as run, ckptd.open(urls[1], keep_last=1) as again:
        save(run, 10, 50)
        following = run.follow(after=50, timeout=0)
        again.rewind(10)
        save(again, 11, 12)
        assert list(following) == [12]
    (missed,) = caplog.messages
    assert "missed step 11" in missed


def test_ls_shows_totals_and_quotas(servers):
    for name in ("team/a", "team/b"):
        ckptd.open(f"{servers[0]}/{name}", compression="off").save({"w": np.arange(1 << 17)}, 1)
    assert ckptd.runs(f"{servers[1]}/team") == ["team/a", "team/b"]
    listed = ckpt("ls", f"{servers[1]}/team")
    (quota,) = listed["quotas"]
    assert 2 << 20 < listed["total"]["bytes"] < quota["used_bytes"] < 3 << 20
    assert listed["total"]["disk_bytes"] == quota["used_bytes"]
    assert must(*CKPT, "ls", f"{servers[1]}/team/a").endswith("of 64 MiB used\n")
    assert ckpt("ls", f"{servers[1]}/other")["quotas"] == []


def test_a_follower_waits_through_a_restart(server):
    url, seen = f"{server.url}/run", queue.Queue()
    reader = ckptd.open(url)

    def follow():
        for step in reader.follow(after=0):
            seen.put(step)
            if step == 2:
                return

    follower = threading.Thread(target=follow, daemon=True)
    follower.start()
    save(ckptd.open(url), 0, 1)
    assert seen.get(timeout=60) == 1
    server.kill()
    server.start()
    save(ckptd.open(url), 2)
    assert seen.get(timeout=60) == 2
    eventually(lambda: not follower.is_alive())


def save_and_follow(url):
    with ckptd.open(url) as run:
        save(run, 1, 2, loss=dist.get_rank() + 1)
        return [run.load(step)["w"][0] for step in run.follow(timeout=0.1)]


def test_ranks_follow_together_and_rank_0_gives_the_metrics(url):
    assert on_ranks(2, save_and_follow, url) == [[1, 2]] * 2
    assert ckptd.open(url).checkpoints()[0].metrics == {"loss": 1}


@pytest.mark.parametrize(
    ("options", "metrics", "match"),
    [
        ({"keep_best": 3}, {}, "as in keep_best="),
        ({"keep_best": (3, "loss", "lowest")}, {}, '"min" or "max"'),
        ({"keep_best": (3, "", "min")}, {}, "keep_best: the metric's name"),
        ({"keep_every": -1}, {}, "keep_every is -1"),
        ({}, {"loss": "1.5"}, '"loss" must be one number'),
        ({}, {"loss": torch.ones(2)}, '"loss" must be one number'),
        ({}, {"a\nb": 1}, "no control character"),
        ({}, dict.fromkeys(map(str, range(65)), 1), "the most is 64"),
    ],
)
def test_bad_rules_and_metrics_are_named(url, options, metrics, match):
    with pytest.raises(ckptd.InvalidArgument, match=match):
        save(ckptd.open(url, **options), 1, **metrics)


def test_a_mistyped_metric_is_pointed_out_once(url, caplog):
    save(ckptd.open(url, keep_best=(1, "los", "min")), 1, 2, loss=1)
    (line,) = caplog.messages
    assert 'keep_best goes by "los", and this save has only "loss"' in line
