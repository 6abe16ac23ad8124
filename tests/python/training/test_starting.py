"""Warm starts, falling back from damage, and preemption."""

import os
import signal
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn

import ckptd
from ckptd.torch import Checkpointer
from support import assert_same, call, must, on_ranks, steps


def classifier(seed, classes):
    torch.manual_seed(seed)
    return nn.ModuleDict({"body": nn.Linear(4, 4), "head": nn.Linear(4, classes)})


@pytest.fixture
def base(url):
    model = classifier(0, 3)
    optimizer = torch.optim.AdamW(model.parameters())
    with Checkpointer(url + "-base", model=model, optimizer=optimizer, extra={"epoch": 9}) as saver:
        saver.save(500)
    return url + "-base"


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_warm_start_takes_only_the_weights_and_only_once(url, base, device, caplog):
    with torch.device(device):
        model = nn.ModuleDict({"backbone": classifier(1, 7).bfloat16()})
    model.backbone.head.to_empty(device="cpu").reset_parameters()
    head, extra = model.backbone.head.weight.clone(), {"epoch": 0}
    optimizer = torch.optim.SGD(model.parameters())
    how = {"weights": base, "rename": {"backbone.": ""}, "skip": ["backbone.head.*"]}
    with Checkpointer(url, model=model, optimizer=optimizer, extra=extra) as saver:
        assert (saver.resume(**how), extra) == (0, {"epoch": 0})
        assert (saver.report.missing, saver.report.unread) == ([], [])
        assert_same(model.backbone.body.weight, classifier(0, 3).body.weight.bfloat16())
        assert_same(model.backbone.head.weight, head)
        assert f'weights of {base}@500; left alone: "backbone.head.weight"' in caplog.messages[-1]
        saver.save(1)
        assert saver.resume(**how) == 1


def test_a_stored_head_can_be_skipped_by_its_own_name(url, base):
    model = nn.ModuleDict({"body": nn.Linear(4, 4)})
    assert Checkpointer(url, model=model).resume(weights=f"{base}@500", skip="head.*") == 0
    assert_same(model.body.weight, classifier(0, 3).body.weight)


@pytest.mark.parametrize(
    ("how", "error", "match"),
    [
        ({}, ckptd.Mismatch, r'"model/head.weight" is float32 \[3, 4\] in the checkpoint'),
        ({"skip": ["haed.*"]}, ckptd.InvalidArgument, 'skip has "haed.*", which matches no name'),
        ({"rename": {"x.": ""}}, ckptd.InvalidArgument, 'rename has "x.", which matches no name'),
        ({"rename": {"": "x."}}, ckptd.Mismatch, "has none of the weights"),
        ({"skip": ["*"]}, ckptd.Mismatch, "has none of the weights"),
        ({"init": "./other"}, ckptd.InvalidArgument, "give init= to fork a run, or weights="),
        ({"weights": None, "skip": ["a"]}, ckptd.InvalidArgument, "go with weights="),
        ({"weights": "./typo"}, ckptd.NotFound, "nothing has been saved"),
    ],
)
def test_a_warm_start_that_does_not_fit_writes_nothing(url, base, how, error, match):
    model = classifier(1, 7)
    with pytest.raises(error, match=match):
        Checkpointer(url, model=model).resume(**{"weights": base} | how)
    assert_same(model.state_dict(), classifier(1, 7).state_dict())


def marked(step, rank):
    """Noise, which a pack holds as it is."""
    generator = torch.Generator().manual_seed(10 * step + rank)
    return torch.randint(256, (4096,), dtype=torch.uint8, generator=generator)


def save_steps(url):
    extra = {"own": ckptd.PerRank(None)}
    with Checkpointer(url, extra=extra) as saver:
        for step in (1, 2, 3):
            extra["own"].value = marked(step, dist.get_rank())
            saver.save(step)


def fall_back(url):
    extra = {"own": ckptd.PerRank(marked(0, 0))}
    with Checkpointer(url, extra=extra) as saver:
        step = saver.resume(fallback=True)
        assert_same(extra["own"].value, marked(step, dist.get_rank()))
        saver.save(step + 1)
    return step


def damage(store, step, rank):
    wanted = marked(step, rank).numpy().tobytes()
    for pack in Path(store).glob("packs/*"):
        if (at := pack.read_bytes().find(wanted)) >= 0:
            with pack.open("r+b") as file:
                os.pwrite(file.fileno(), b"\xff", at)


def test_all_ranks_fall_back_to_the_newest_sound_step(server, tmp_path):
    url = f"{server.url}/run"
    on_ranks(2, save_steps, url)
    damage(tmp_path / "store", 3, rank=1)
    damage(tmp_path / "store", 2, rank=0)
    assert on_ranks(2, fall_back, url) == [1, 1]
    assert steps(url) == [1, 2]


def test_a_run_with_no_sound_step_is_no_new_run(server, tmp_path, caplog):
    extra = {"own": marked(1, 0)}
    with Checkpointer(f"{server.url}/run", extra=extra) as saver:
        saver.save(saver.resume(fallback=True) + 1)
        extra["own"] = marked(2, 0)
        saver.save(2).wait()
        damage(tmp_path / "store", 2, 0)
        for _ in ("found", "known"):
            assert saver.resume(fallback=True) == 1
            assert caplog.messages[-1].endswith("resumed step 1, since these are damaged: 2")
        damage(tmp_path / "store", 1, 0)
        for _ in ("found", "known"):
            with pytest.raises(ckptd.Corrupt):
                saver.resume(fallback=True)


def until_preempted(url, number):
    with Checkpointer(url, extra={"n": 0}) as saver:
        for step in range(1, 9):
            if step == 3 and dist.get_rank() == 1:
                os.kill(os.getpid(), number)
            if saver.preempted():
                saver.save(step)
                break
    return step, signal.getsignal(number) == signal.SIG_DFL


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1])
def test_a_signal_to_one_rank_stops_all_at_one_step(url, number):
    assert on_ranks(2, until_preempted, url, number) == [(3, True)] * 2
    assert steps(url) == [3]


LATE_SIGNAL = """
import signal, sys, ckptd.torch
with ckptd.torch.Checkpointer(sys.argv[1], extra={"n": 0}) as saver:
    assert not saver.preempted()
    saver.save(1)
    signal.raise_signal(signal.SIGTERM)
"""


def test_a_signal_that_nobody_asked_about_ends_the_job_after_its_save(url):
    assert call(sys.executable, "-c", LATE_SIGNAL, url).returncode == -signal.SIGTERM
    assert steps(url) == [1]


WITH_WORKERS = """
import os, sys, time, torch, ckptd.torch
os.setsid()
with ckptd.torch.Checkpointer(sys.argv[1], extra={"n": 0}) as saver:
    loader = torch.utils.data.DataLoader(range(99), num_workers=2, persistent_workers=True)
    for step, _ in enumerate(loader, start=1):
        if step == 3:
            os.system("trap '' TERM USR1; kill -TERM 0; kill -USR1 0")
            time.sleep(0.5)
        if saver.preempted() and step == 20:  # The workers go on working.
            saver.save(step)
            break
"""


@pytest.mark.full
def test_a_signal_to_the_whole_job_spares_the_loaders_workers(url):
    must(sys.executable, "-c", WITH_WORKERS, url)
    assert steps(url) == [20]


def fail_after_a_signal(url):
    with pytest.raises(ZeroDivisionError), Checkpointer(url, extra={"n": 0}) as saver:  # noqa: PT012
        saver.preempted()
        signal.raise_signal(signal.SIGTERM)
        raise ZeroDivisionError
    return "alive"


def test_a_late_signal_hides_no_exception(url):
    assert on_ranks(1, fail_after_a_signal, url, backend=None) == ["alive"]
