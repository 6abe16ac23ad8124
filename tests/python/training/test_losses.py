"""A Checkpointer outlives one lost save, and no other failure."""

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed as dist

import ckptd
from ckptd._native import abi
from ckptd.torch import Checkpointer
from support import Server, eventually, on_ranks, steps

IN_PLACE = {"gpu_budget": 0, "host_budget": 0}  # As for a model that is too large to copy.


def job(url, **options):
    torch.manual_seed(0)
    model = torch.nn.Embedding(1 << 10, 1 << 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    saver = Checkpointer(url, model=model, optimizer=optimizer, **IN_PLACE, **options)
    saver.resume()
    return saver, model.weight.detach(), optimizer


def hold_next_save(saver):
    """It is then never committed, so that a restart is sure to come between capture and commit."""

    def start(*arguments, **options):
        del saver._client.start_save
        return saver._client.start_save(*arguments, **options, hold=True)

    saver._client.start_save = start


def lose_to_a_restart(saver, optimizer, server, step):
    hold_next_save(saver)
    saver.save(step)
    optimizer.step()
    server.kill()
    server.start()


def save_and_write_early(saver, weight, step):
    """The save's thread stands still until the weights have changed."""
    client, written = saver._client, threading.Event()
    saver.progress = abi.ProgressFn(lambda *_: not written.wait(60))  # The saver keeps it alive.

    def options(*arguments):
        del client._save_options
        made = client._save_options(*arguments)
        made.progress = saver.progress
        return made

    client._save_options = options
    save = saver.save(step)
    weight.add_(1)
    written.set()
    return save


def losses(caplog):
    return [one.getMessage() for one in caplog.records if one.levelno == logging.WARNING]


def test_after_a_restart_one_save_blocks(server, caplog):
    url = f"{server.url}/run"
    saver, _, optimizer = job(url)
    with saver:
        for step in (1, 3):
            lose_to_a_restart(saver, optimizer, server, step)
            assert saver.save(step + 1).done()
    assert steps(url) == [2, 4]
    assert [line.split(",")[0] for line in losses(caplog)] == [
        f"{url}: step {step} was lost" for step in (1, 3)
    ]


def test_losing_the_last_save_raises(server):
    saver, _, optimizer = job(f"{server.url}/run")
    lose_to_a_restart(saver, optimizer, server, 1)
    with pytest.raises(ckptd.Unavailable, match="saving step 1"):
        saver.close()


def test_two_losses_in_a_row_raise(server):
    url = f"{server.url}/run"
    saver, _, optimizer = job(url, timeout=2)
    with saver:
        hold_next_save(saver)
        saver.save(1)
        optimizer.step()
        server.kill()
        with pytest.raises(ckptd.Unavailable, match="saving step 2"):
            saver.save(2)
        server.start()
        saver.save(3)
    assert steps(url) == [3]


def test_a_model_that_writes_its_weights_loses_one_save_only(url, caplog):
    saver, weight, _ = job(url)
    saved = {}
    with saver:
        save_and_write_early(saver, weight, 1)
        for step in range(2, 6):
            saved[step] = weight.clone()
            saver.save(step)
            weight.add_(1)
    (line,) = losses(caplog)
    assert '"model/weight" changed before it was captured' in line
    assert steps(url) == list(saved)
    with ckptd.open(url) as run:
        for step, wanted in saved.items():
            assert torch.equal(run.load(step, select="model/weight"), wanted)


def test_a_quota_is_no_loss(tmp_path, caplog):
    with Server(tmp_path / "store", "--quota", "run=64KiB") as server:
        saver, _, _ = job(f"{server.url}/run")
        with saver:
            saver.save(1)
            with pytest.raises(ckptd.Error, match="saving step 1: the quota") as raised:
                saver.save(2)
    assert raised.value.code == "no_space"
    assert losses(caplog) == []


def one_rank_writes_early(url):
    """Only rank 1's own part changes, so rank 0 learns of it through the server."""
    model = torch.nn.ModuleDict({f"stage{dist.get_rank()}": torch.nn.Embedding(1 << 10, 1 << 8)})
    weight = next(model.parameters()).detach().add_(dist.get_rank())
    optimizer = torch.optim.SGD(model.parameters())
    with Checkpointer(url, model=model, optimizer=optimizer, **IN_PLACE) as saver:
        saver.resume()
        if dist.get_rank() == 1:
            eventually(save_and_write_early(saver, weight, 1).done)
        dist.barrier()
        if dist.get_rank() == 0:  # It comes when the save has failed already.
            saver.save(1)
        return saver.save(2).done()


def test_ranks_decide_alike_when_one_writes_early(url):
    assert on_ranks(2, one_rank_writes_early, url) == [True, True]
    assert steps(url) == [2]


def one_rank_cannot_save(url):
    extra = {"odd": ckptd.PerRank(0)}
    saver, _, _ = job(url, extra=extra)
    extra["odd"].value = object() if dist.get_rank() else 0
    with pytest.raises((TypeError, ckptd.Error), match=r"is a builtins\.object") as raised:
        list(map(saver.save, (1, 2)))
    return "step 2" in str(raised.value)


def test_a_fault_of_another_rank_is_no_loss(url):
    assert on_ranks(2, one_rank_cannot_save, url) == [False, False]


def restart_under_ranks(url, folder):
    """Rank 0 has copied its state and could start over. Rank 1 has not."""
    rank = dist.get_rank()
    model = torch.nn.ModuleDict({f"stage{rank}": torch.nn.Linear(8, 8)})
    optimizer = torch.optim.SGD(model.parameters())
    with Checkpointer(url, model=model, optimizer=optimizer, **IN_PLACE if rank else {}) as saver:
        saver.resume()
        hold_next_save(saver)
        saver.save(1)
        optimizer.step()
        Path(folder, f"captured{rank}").touch()
        return saver.save(2).done()


def test_ranks_decide_alike_after_a_restart(server, tmp_path):
    url = f"{server.url}/run"

    def restart():
        eventually(lambda: len(list(tmp_path.glob("captured*"))) == 2)
        server.kill()
        server.start()

    with ThreadPoolExecutor() as threads:
        restarted = threads.submit(restart)
        assert on_ranks(2, restart_under_ranks, url, tmp_path) == [True, True]
        restarted.result()
    assert steps(url) == [2]
