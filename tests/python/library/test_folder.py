"""A folder as a URL, with no server to start."""

import gc
import os
import shutil
import signal
import subprocess
import sys
import threading
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.numpy import save_file

import ckptd
import ckptd.dcp
from ckptd.torch import Checkpointer
from support import (
    CKPT,
    Server,
    assert_same,
    call,
    ckpt,
    eventually,
    must,
    needs_root,
    on_ranks,
    steps,
)

STATE = {"w": np.arange(1 << 16)}


def servers_of(folder):
    flag = f"--folder={Path(folder).absolute()}"
    return [one for one in psutil.process_iter(["cmdline"]) if flag in (one.info["cmdline"] or ())]


def save(url, step=1, **options):
    with ckptd.open(url, **options) as run:
        return run.save(STATE, step)


def test_the_first_save_makes_it_and_reading_makes_nothing(monkeypatch):
    monkeypatch.setenv("CKPT_TOKEN_FILE", "/for/another/server")
    with ckptd.open("./a/b") as run:
        assert (run.checkpoints(), list(run.follow(timeout=0.1))) == ([], [])
        with pytest.raises(ckptd.NotFound, match="nothing has been saved to the folder"):
            run.load()
        assert call(*CKPT, "ls", "./a/b").returncode == 3
        assert os.listdir() == []
        os.chdir("/")
        assert run.save(STATE, 1).transport == "shm"
        assert_same(run.load(), STATE)
    assert ckptd.runs(run.url) == ["default"]
    assert "is durable" in Path(run.url, "ckptd.log").read_text()


def test_it_is_an_ordinary_store_whose_server_exits(tmp_path):
    for step in (1, 2, 3):
        save("./run", step, keep_last=1)
        eventually(lambda: not servers_of("run")) if step == 1 else None
    eventually(lambda: not servers_of("run"))
    with Server(tmp_path / "run") as server:
        assert steps(f"{server.url}/default") == [3]
        with pytest.raises(ckptd.Error, match="one that was started by hand"):
            ckptd.open("./run")


@pytest.mark.parametrize("name", ["a b,c", "é\udcff", "lr@5/", "me@host", "a@best/", "-x"])
def test_any_name_will_do(name, monkeypatch, tmp_path):
    monkeypatch.setenv("HOME", str(tmp_path))
    save(f"./{name}", 7)
    assert Path(name, "ckptd.json").exists()
    assert ckpt("show", f"~/{name}@7")["step"] == 7
    assert ckptd.open(f"../{tmp_path.name}/{name}\n").latest() == 7


def test_paths_links_and_the_command_line():
    save_file(STATE, "model.safetensors")
    Path("empty").mkdir()
    Path("empty/.gitkeep").touch()
    Path("link").symlink_to("empty")
    with ckptd.open(Path("empty")) as run:
        ckpt("push", "model.safetensors", "./link@4")
        assert run.latest() == 4
        assert len(servers_of("empty") + servers_of("link")) == 1
    ckpt("pull", "./empty@4", "out")
    assert Path("out/model.safetensors").read_bytes() == Path("model.safetensors").read_bytes()
    assert ckpt("doctor", "./empty")["healthy"]
    assert steps("./empty") == [4]


@pytest.mark.parametrize(
    ("url", "match"),
    [
        ("./old", 'neither empty nor part of a store: it holds "packs"'),
        ("./new@latest", "a step is a number"),
        ("./old/model.pt", "Not a directory"),
        ("old", "a folder's path that starts with /, ./"),
        (Path("ckpt://store/run"), "give a server's URL as a str"),
        ("./new@5", "end it with a slash"),
    ],
)
def test_what_cannot_be_a_store_is_refused_at_once(url, match):
    Path("old/packs/x.pack").mkdir(parents=True)
    Path("old/model.pt").touch()
    with pytest.raises(ckptd.InvalidArgument, match=match):
        ckptd.open(url)
    assert [os.listdir(), sorted(os.listdir("old"))] == [["old"], ["model.pt", "packs"]]


def test_it_may_hold_the_jobs_other_files_and_a_closed_job_lets_go_of_it():
    Path("run").mkdir()
    Path("run/config.json").touch()
    with pytest.raises(ckptd.NotFound, match='store them with "ckpt push"'):
        ckptd.open("./run").load()
    gc.disable()
    try:
        with Checkpointer("./run", extra={"n": 1}) as job:
            job.save(job.resume() + 1)
        eventually(lambda: not servers_of("run"))
    finally:
        gc.enable()
    assert steps("./run") == [1]


def test_a_link_that_leads_nowhere_is_no_new_run():
    Path("scratch").symlink_to("/not/mounted")
    with pytest.raises(ckptd.Unavailable, match='is a link to "/not/mounted"'):
        ckptd.open("./scratch/run")


def test_a_copy_that_lacks_manifests_says_so(capfd):
    with ckptd.open("./run", incremental=False) as run:
        for step in (1, 2):
            run.save(STATE, step)
    shutil.copytree("run", "some", ignore=shutil.ignore_patterns("*-2-*"))
    shutil.copytree("run", "none", ignore=shutil.ignore_patterns("*.manifest"))
    assert ckptd.open("./some").latest() == 1
    assert "whose manifests are missing" in capfd.readouterr().err
    with pytest.raises(ckptd.Corrupt, match="whose manifests are missing"):
        ckptd.open("./none")
    shutil.copytree("run/manifests", "none/manifests", dirs_exist_ok=True)
    assert_same(ckptd.open("./none").load(2), STATE)


def test_a_server_that_is_killed_comes_back_and_a_scheduler_cannot_end_it():
    with ckptd.open("./run") as run:
        run.save(STATE, 1)
        (first,) = servers_of("run")
        for number in (signal.SIGTERM, signal.SIGUSR1):
            first.send_signal(number)
        run.save(STATE, 2)
        assert servers_of("run") == [first]
        first.kill()
        run.save(STATE, 3)
        assert steps("./run") == [1, 2, 3]


JOB = """
import numpy, ckptd
run = ckptd.open("./run", keep_last=2)
for step in range((run.latest() or 0) + 1, 10_000):
    run.async_save({"w": numpy.full(1 << 20, step)}, step)
    print(step, flush=True)
"""


@pytest.mark.parametrize("with_its_server", [False, True])
def test_a_killed_job_blocks_nothing(with_its_server):
    with subprocess.Popen([sys.executable, "-c", JOB], stdout=subprocess.PIPE, text=True) as job:
        next(line for line in job.stdout if line == "3\n")
        for process in [job, *(servers_of("run") if with_its_server else ())]:
            process.kill()
        job.stdout.read()  # The server does not keep the job's output open.
    with ckptd.open("./run") as run:
        step = run.latest()
        assert (run.load(step)["w"] == step).all()
        run.save(STATE, step + 50)


@pytest.mark.parametrize("change", ["remove", "empty", "move"])
def test_a_folder_may_change_as_soon_as_its_job_has_ended(change):
    save("./run", 5)
    if change == "move":
        os.rename("run", "moved")
        assert_same(ckptd.open("./moved").load(), STATE)
    else:
        must("sh", "-c", "rm -r run" + "/*" * (change == "empty"))
    assert ckptd.open("./run").latest() is None
    save("./run", 1)
    shutil.copytree("run", "copy")
    assert steps("./run") == steps("./copy") == [1]


def test_a_follower_may_come_first():
    with ckptd.open("./run") as reader:
        writer = threading.Timer(0.1, save, ["./run"])
        writer.start()
        assert next(reader.follow(timeout=60)) == 1
        writer.join()


def on_a_rank(folder):
    os.chdir(folder)
    with Checkpointer("./run", extra={"rank": ckptd.PerRank(dist.get_rank())}) as job:
        job.save(job.resume() + 1).wait()
        count = len(servers_of("run"))
    os.chdir("/" if dist.get_rank() else folder)
    with pytest.raises(ckptd.InvalidArgument, match=r"rank [12] is on another host"):
        ckptd.open("./run")
    with pytest.raises(dcp.CheckpointException, match=r"rank [12] is on another host"):
        dcp.save({"w": torch.ones(2)}, storage_writer=ckptd.dcp.Writer("./run", 2))
    return count


def test_ranks_share_one_server_and_must_share_the_folder(tmp_path):
    state = {"XDG_STATE_HOME": os.environ["XDG_STATE_HOME"]}
    assert on_ranks(3, on_a_rank, str(tmp_path), environment=state) == [1] * 3


@needs_root
def test_another_user_cannot_reach_its_server():
    with ckptd.open("./run") as run:
        run.save(STATE, 1)
        url = ckpt("doctor", "--only=store", "./run")["url"]
        program = Path(servers_of("run")[0].exe()).with_name("ckpt")
        nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
        nobody += ["--inh-caps=+dac_read_search", "--ambient-caps=+dac_read_search"]
        assert "the server lets in only root" in call(*nobody, program, "ls", url).stderr


UNMOUNTED = """
mount -t tmpfs none disk
"$@" push model.safetensors ./disk/run
while ! umount disk 2>/dev/null; do sleep 0.1; done
"$@" ls ./disk/run
"""


def test_a_disk_that_is_not_mounted_is_no_new_run():
    Path("disk").mkdir()
    save_file(STATE, "model.safetensors")
    ended = call("unshare", "-rm", "sh", "-ec", UNMOUNTED, "sh", *CKPT)
    assert (ended.returncode, "is not mounted there now" in ended.stderr) == (4, True), ended.stderr
    assert os.listdir("disk") == []
