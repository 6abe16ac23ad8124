"""A run has one history, and the server says who changed it."""

import json
import os
import pickle
import pwd

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckptd
from ckptd.dcp import Reader, Writer
from ckptd.torch import Checkpointer
from support import CKPT, Server, call, ckpt, must, on_ranks, steps


def conflict():
    return pytest.raises(ckptd.Error, check=lambda error: error.code == "conflict")


def save_one(url, step, **options):
    with ckptd.open(url, **options) as run:
        run.save({"w": np.full(4, step)}, step)


def test_a_checkpointer_saves_only_on_top_of_what_it_resumed(url):
    with Checkpointer(url, model=torch.nn.Linear(4, 4)) as first:
        first.save(1)
        first.save(2)
    with Checkpointer(url, model=torch.nn.Linear(4, 5), keep_last=1) as other_model:
        with conflict():
            other_model.save(3).wait()
        with pytest.raises(ckptd.Mismatch):
            other_model.resume()
        with conflict():
            other_model.save(3).wait()
    with Checkpointer(url, model=torch.nn.Linear(4, 4), keep_last=1) as job:
        assert job.resume(1) == 1
        with conflict():
            job.save(3).wait()
        assert steps(url) == [1, 2]
        ckpt("rm", f"{url}@2")
        job.save(3).wait()
    assert steps(url) == [3]


def test_handles_for_one_save_add_to_any_run_and_a_loop_notices_them(url):
    save_one(url, 1)
    with ckptd.open(url) as loop:
        loop.save({"w": np.zeros(4)}, 2)
        loop.load(1)
        loop.save({"w": np.zeros(4)}, 3)
        save_one(url, 4)
        with conflict():
            loop.save({"w": np.zeros(4)}, 5)
        loop.load()
        loop.save({"w": np.zeros(4)}, 5)


def test_going_back_within_a_job_needs_the_later_steps_gone_too(url):
    model = torch.nn.Linear(4, 4)
    with Checkpointer(url, model=model, optimizer=torch.optim.SGD(model.parameters())) as job:
        job.save(1)
        job.save(2)
        job.resume(1)
        with conflict():
            job.save(3).wait()
    with Checkpointer(url, model=model, optimizer=torch.optim.Adam(model.parameters())) as job:
        with pytest.raises(ckptd.Mismatch):
            job.resume()
        with conflict():
            job.save(3).wait()


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
def test_a_dcp_job_may_mix_its_ways_of_saving(url):
    state = {"w": torch.ones(2)}
    dcp.async_save(state, storage_writer=Writer(url, 1)).result()
    dcp.save(state, storage_writer=Writer(url, 2))
    dcp.async_save(state, storage_writer=Writer(url, 3)).result()
    assert steps(url) == [1, 2, 3]


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("begins", ["saving", "loading", "restoring", "in another process"])
def test_a_dcp_job_does_not_follow_another_jobs_checkpoint(url, begins):
    state = {"w": torch.ones(2)}

    def save(step):
        writer = Writer(url, step, keep_last=1)
        if begins == "in another process":
            writer = pickle.loads(pickle.dumps(writer))
        dcp.save(state, storage_writer=writer)

    if begins in ("loading", "restoring"):
        with ckptd.open(url) as other:
            other.save(state, 1)
            other.load(select="w")  # That is no resume.
        with pytest.raises(dcp.CheckpointException, match="is step 1, saved by"):
            save(2)
        assert steps(url) == [1]
    if begins == "loading":
        dcp.load(state, storage_reader=Reader(url.replace("127.0.0.1", "localhost") + "/"))
    elif begins == "restoring":
        with ckptd.open(url) as run:
            run.restore(state)
    save(2)
    save(3)
    with ckptd.open(url, keep_last=1) as other:
        other.save(state, 4)
    with pytest.raises((ckptd.Error, dcp.CheckpointException), match="is step 4, saved by"):
        save(5)
    with pytest.raises((ckptd.Error, dcp.CheckpointException), match="is step 4, saved by"):
        dcp.async_save(state, storage_writer=Writer(url, 5)).result()
    assert steps(url) == [4]
    dcp.load(state, storage_reader=Reader(url))
    save(5)
    assert steps(url) == [5]


def _save_and_then_resume(url):
    torch.manual_seed(0)
    with Checkpointer(url, model=torch.nn.Linear(4, 4)) as job:
        with conflict():
            job.save(2).wait()
        job.save(job.resume() + 2).wait()


def test_every_rank_gets_the_conflict(url):
    with Checkpointer(url, model=torch.nn.Linear(4, 4)) as first:
        first.save(1)
    on_ranks(2, _save_and_then_resume, url)
    assert steps(url) == [1, 3]


def test_saves_pins_and_removals_are_logged_with_who_and_why(tmp_path):
    me = pwd.getpwuid(os.getuid()).pw_name
    path = tmp_path / "log"
    with path.open("w") as log, Server(tmp_path / "store", "--log-format=json", log=log) as server:
        url = server.url + "/run"
        for step in (1, 2):
            save_one(url, step, keep_last=1)
        with ckptd.open(url) as run:
            run.save({"w": np.ones(1)}, 2, overwrite=True)
        shown = ckpt("show", url)
        assert shown["writer"] == me
        assert shown["origin"].endswith(f"process {os.getpid()}")
        assert me in must(*CKPT, "ls", url).splitlines()[1].split()
        assert ckpt("ls", server.url)["runs"][0]["writer"] == me
        for command in ("pin", "unpin", "rm"):
            ckpt(command, url + "@2")
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [one["who"].split()[0] for one in lines if one.get("outcome") == "durable"] == [me] * 3
    events = [one for one in lines if "event" in one]
    assert {one["who"].split()[0] for one in events} == {me}
    assert [(one["event"], one["step"], one["why"]) for one in events] == [
        ("removed", 1, "retention, since step 2 has keep_last=1"),
        ("removed", 2, "it was overwritten"),
        ("pinned", 2, "on request"),
        ("unpinned", 2, "on request"),
        ("removed", 2, "on request"),
    ]


def test_ls_shows_the_id_that_removes_a_run_whose_name_is_lost(server, tmp_path):
    save_one(server.url + "/run", 1)
    server.kill()
    (manifest,) = tmp_path.glob("store/manifests/*.manifest")
    manifest.write_bytes(b"")
    server.start()
    (lost,) = ckpt("ls", server.url)["runs"][0]["checkpoints"]
    assert lost["id"] in must(*CKPT, "ls", server.url)
    assert call(*CKPT, "rm", server.url, "--id", "12").returncode == 2
    assert ckpt("rm", server.url, "--id", lost["id"])["removed"] == 1
    assert call(*CKPT, "rm", server.url, "--id", lost["id"]).returncode == 3
    assert not list(tmp_path.glob("store/*/*"))
