"""The ckptd program with an archive: in a directory, and in a real S3 server on loopback."""

import os
import random
import shutil
import socket
import subprocess
import threading
import time
from pathlib import Path

import numpy as np
import pytest

import ckptd
from support import CKPT, CKPTD, Server, assert_same, call, ckpt, eventually, must

QUICK = ["--archive-poll", "100ms"]


@pytest.fixture(autouse=True)
def rclone_knows_nothing_else(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("AWS_", "RCLONE_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    monkeypatch.setenv("RCLONE_CONFIG", "/dev/null")
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")


class Minio:
    """The remote `s3:`."""

    def __init__(self, folder, monkeypatch):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self.address = probe.getsockname()
        self.folder = folder
        where = "{}:{}".format(*self.address)
        self.command = ["minio", "server", "--address", where, "--certs-dir", folder / "no", folder]
        remote = {"type": "s3", "provider": "Minio", "env_auth": "false", "region": "us-east-1"}
        remote |= {"endpoint": f"http://{where}", "access_key_id": "tester"}
        for name, value in (remote | {"secret_access_key": "a test's secret"}).items():
            monkeypatch.setenv(f"RCLONE_CONFIG_S3_{name.upper()}", value)
        own = {"ROOT_USER": "tester", "ROOT_PASSWORD": "a test's secret"}
        for name, value in (own | {"UPDATE": "off", "BROWSER": "off"}).items():
            monkeypatch.setenv(f"MINIO_{name}", value)
        self.start()

    def start(self):
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(self.command, **quiet)
        eventually(lambda: call("rclone", "mkdir", "s3:bucket", "--retries=1").returncode == 0)

    def kill(self):
        self.process.kill()
        self.process.wait()


@pytest.fixture
def minio(tmp_path, monkeypatch):
    started = Minio(tmp_path / "minio", monkeypatch)
    yield started
    started.kill()


def state(step):
    def noise(seed, size):
        return np.frombuffer(np.random.default_rng(seed).bytes(size), np.uint8).copy()

    return {"frozen": noise(0, 6 << 20), "changing": noise(step, 7 << 20), "step": step}


def caught_up(url):
    archive = ckpt("ls", url)["archive"]
    return archive["waiting_count"] == 0 and not archive["trouble"]


def restored_by_an_empty_store(folder, archive):
    server = Server(folder, "--archive", archive, *QUICK)
    with server, ckptd.open(f"{server.url}/run") as run:
        listed = run.checkpoints()
        for one in listed:
            assert one.only_archived
            assert_same(run.load(one.step), state(one.step))
    shutil.rmtree(folder)
    return [one.step for one in listed]


def test_ls_doctor_and_cp_know_the_archive(tmp_path):
    archive = tmp_path / "archive"
    archive.mkdir()
    with Server(tmp_path / "store", "--archive", archive, *QUICK) as server:
        url = f"{server.url}/run"
        with ckptd.open(url) as run:
            run.save(state(1), 1)
            eventually(lambda: caught_up(url))
            assert must(*CKPT, "ls", url).endswith(f"the archive {archive} has 1 of 1\n")
            assert "can be read and written" in must(*CKPT, "doctor", "--only", "store", url)
            archive.rename("away")
            run.save(state(2), 2)
        eventually(lambda: ckpt("ls", url)["archive"]["trouble"])
        assert "has 1 of 2, and is " in must(*CKPT, "ls", url)
        ended = call(*CKPT, "doctor", "--only", "store", url)
        assert (ended.returncode, "fix: make the archive's" in ended.stdout) == (1, True)
        Path("away").rename(archive)
        eventually(lambda: caught_up(url))
    with Server(tmp_path / "empty", "--archive", archive, *QUICK) as server:
        assert must(*CKPT, "ls", f"{server.url}/run").count("only archived") == 2
        assert ckpt("cp", f"{server.url}/run", "./copy", "--all")["copied"] == [1, 2]
    with ckptd.open("./copy") as run:
        assert_same(run.load(1), state(1))


def test_only_the_flag_needs_rclone(tmp_path):
    ended = call(*CKPTD, "--data-dir", tmp_path, "--archive", "s3:x", PATH="/none")
    assert (ended.returncode, os.listdir(tmp_path)) == (2, [])
    assert "--archive: it needs the program rclone" in ended.stderr


@pytest.mark.full
def test_kills_of_either_server_never_leave_a_partial_checkpoint(tmp_path, minio):
    luck, done, saved = random.Random(os.environ.get("CKPT_FAULT_SEED", 0)), threading.Event(), []
    flags = ["--archive", "s3:bucket/a path", *QUICK]
    with Server(tmp_path / "store", *flags) as server:
        url = f"{server.url}/run"

        def job():
            with ckptd.open(url, keep_last=2, keep_every=40, timeout=120) as run:
                while not done.wait(0.3):
                    saved.append(run.save(state(len(saved) + 1), len(saved) + 1).step)

        writer = threading.Thread(target=job)
        writer.start()
        newest = []
        try:
            eventually(lambda: ckpt("ls", url)["archive"]["archived_count"])
            for _ in range(int(os.environ.get("CKPT_TEST_KILLS", 8))):
                time.sleep(luck.uniform(1, 5))
                if luck.random() < 0.5:
                    minio.kill()
                    before = len(saved)
                    eventually(lambda before=before: len(saved) > before + 1)
                    server.kill()
                    minio.start()
                else:
                    server.kill()
                # This is what a store would find if the disks were wiped now.
                must("rclone", "sync", "s3:bucket/a path", "snapshot")
                server.start()
                newest.append(restored_by_an_empty_store(tmp_path / "probe", "./snapshot")[-1])
        finally:
            done.set()
            writer.join()
        assert newest == sorted(newest)
        assert newest[0] < newest[-1]
        wanted = [step for step in saved if step % 40 == 0 or step in saved[-2:]]

        def archived(folder):
            return must("rclone", "lsf", f"s3:bucket/a path/{folder}").split()

        def on_disk():  # The packs of removed checkpoints leave it in the background.
            return sorted(path.name for path in tmp_path.glob("store/packs/*"))

        eventually(lambda: caught_up(url) and len(archived("manifests")) == 2 * len(wanted))
        eventually(lambda: archived("packs") == on_disk())
    assert restored_by_an_empty_store(tmp_path / "wiped", "s3:bucket/a path") == wanted
    print(f"{len(saved)} saves; the newest in the archive at each kill: {newest}")


@pytest.mark.full
def test_a_bucket_that_is_down_or_refuses_the_key_is_never_empty(tmp_path, minio, monkeypatch):
    def failure(*flags):
        with Server(tmp_path / "store", *flags) as server:
            ended = call(*CKPT, "show", f"{server.url}/run", "--timeout", "8s")
        assert ended.returncode == 4
        return ended.stderr

    refused = failure("--archive", "s3,secret_access_key=hushhush:bucket", *QUICK)
    assert "SignatureDoesNotMatch" in refused
    assert "hushhush" not in refused
    minio.kill()
    assert "connection refused" in failure("--archive", "s3:bucket", *QUICK)
