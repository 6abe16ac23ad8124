"""Real processes that are killed, stopped and cut off."""

import contextlib
import os
import random
import select
import signal
import socket
import subprocess
import sys
import threading
import time

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckptd
from ckptd._run.client import RunClient
from support import Server, assert_same, ckpt, eventually, full, on_ranks, steps

STATE = """
import numpy as np
def state(step):
    words = np.random.default_rng(step).integers(0, 2**63, 700_000)
    return {"frozen": np.arange(100_000), "w": words, "step": step}
"""
exec(STATE, shared := {})
state = shared["state"]

SAVE_FOREVER = """
import sys, ckptd
with ckptd.open(sys.argv[1]) as run:
    try:
        step = run.load(select="step")
    except ckptd.NotFound:
        step = 0
    for step in range(step + 1, step + 100_000):
        run.async_save(state(step), step).wait()
        print(step, flush=True)
"""

# It stops itself with the save under way, which is held so that it cannot have ended.
SAVE_AND_STOP = """
import os, signal, sys, ckptd
from ckptd._run.client import RunClient
url, rank, size = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
client = RunClient(url, {}, rank, size, bytes(range(16)))
save = client.start_save(lambda: client.flatten(state(1)), 1, copy=True, hold=True)
if rank == 0:
    os.kill(os.getpid(), signal.SIGSTOP)
save.commit()
try:
    print("durable:", save.result().fallback)
except ckptd.Error as error:
    print(error)
"""


@pytest.fixture
def start():
    started = []

    def start(script, *arguments):
        command = [sys.executable, "-c", STATE + script, *map(str, arguments)]
        started.append(subprocess.Popen(command, stdout=subprocess.PIPE, bufsize=0))
        return started[-1]

    yield start
    for process in started:
        process.kill()
        process.communicate()


def await_stop(process):
    assert os.WIFSTOPPED(os.waitpid(process.pid, os.WUNTRACED)[1])


def output(process):
    return process.communicate(timeout=120)[0].decode()


def acknowledgements(writer):
    """Waits for one, and takes all that have come."""
    lines = []
    while select.select([writer.stdout], [], [], 0 if lines else 120)[0]:
        lines.append(writer.stdout.readline())
        assert lines[-1], "the writer has failed"
    assert lines, "the writer hangs"
    return set(map(int, lines))


def random_victims(kills):
    return random.Random(kills).choices(["server", "writer", "both"], [2, 1, 1], k=kills)


@pytest.mark.parametrize(
    "victims",
    [
        ["server", "writer", "both"],
        full(random_victims(int(os.environ.get("CKPT_TEST_KILLS", 12)))),
    ],
    ids=["one-of-each", "many"],
)
def test_random_kills_lose_no_acknowledged_checkpoint(server, start, tmp_path, victims):
    chance, url = random.Random(len(victims)), f"{server.url}/run"
    writer, acknowledged, total = start(SAVE_FOREVER, url), set(), 0
    with ckptd.open(url) as run:
        for victim in victims:
            acknowledged |= acknowledgements(writer)
            time.sleep(chance.uniform(0, 0.1))
            if victim != "writer":
                server.kill()
            if victim != "server":
                writer.kill()
                acknowledged |= set(map(int, output(writer).split()))
            else:
                writer.send_signal(signal.SIGSTOP)  # Or it would save faster than this checks.
                await_stop(writer)
                if select.select([writer.stdout], [], [], 0)[0]:
                    acknowledged |= acknowledgements(writer)
            if victim != "writer":
                server.start()
            listed = steps(url)
            assert acknowledged <= set(listed)
            for step in listed:
                assert_same(run.load(step), state(step))
            for step in listed[:-2]:
                ckpt("rm", f"{url}@{step}")
            total += len(acknowledged - set(listed[-2:]))
            acknowledged &= set(listed[-2:])
            if victim == "server":
                writer.send_signal(signal.SIGCONT)
            else:
                writer = start(SAVE_FOREVER, url)
    writer.kill()
    writer.wait()
    server.kill()
    server.start()
    ckpt("rm", url, "--all")
    eventually(lambda: not list(tmp_path.glob("store/*/*")))
    print({victim: victims.count(victim) for victim in set(victims)}, total, "acknowledged")


def test_a_restore_rides_out_kills(server):
    saved = {"w": np.random.default_rng(0).integers(0, 2**63, 16_000_000)}
    reports, target = [], {"w": np.zeros_like(saved["w"])}

    def kill_once_it_is_under_way():
        eventually(lambda: target["w"][:100].any())
        server.kill()
        server.start()

    with ckptd.open(f"{server.url}/run") as run:
        run.save(saved, 1)
        while not any("tried again" in report.fallback for report in reports):
            assert len(reports) < 20, "every restore was over before the kill"
            target["w"][:] = 0
            killer = threading.Thread(target=kill_once_it_is_under_way)
            killer.start()
            reports.append(run.restore(target))
            killer.join()
            assert_same(target, saved)


def test_dcp_rides_out_a_restart_between_its_saves(server):
    def save(step):
        writer = ckptd.dcp.Writer(f"{server.url}/run", step)
        with pytest.warns(UserWarning, match="single process"):
            dcp.save({"w": torch.ones(2)}, storage_writer=writer, no_dist=True)

    save(1)
    server.kill()
    restart = threading.Timer(1, server.start)
    restart.start()
    save(2)
    restart.join()
    assert steps(f"{server.url}/run") == [1, 2]


def test_a_client_that_wakes_after_its_lease_harms_nobody(start, tmp_path):
    with (
        open(tmp_path / "log", "w") as log,
        Server(tmp_path / "store", "--lanes", "1", log=log) as server,
    ):
        alone = start(SAVE_AND_STOP, f"{server.url}/alone", 0, 1)
        replaced = start(SAVE_AND_STOP, f"{server.url}/replaced", 0, 1)
        stopped, waiting = (start(SAVE_AND_STOP, f"{server.url}/pair", rank, 2) for rank in (0, 1))
        for process in (alone, replaced, stopped):
            await_stop(process)
        assert "rank 0 was lost" in output(waiting)
        eventually(lambda: (tmp_path / "log").read_text().count("was lost") == 3)
        with ckptd.open(f"{server.url}/replaced") as run:
            run.save(state(2), 1)
            for process in (alone, replaced, stopped):
                process.send_signal(signal.SIGCONT)
            assert "rank 0 was lost" in output(stopped)
            assert "exists" in output(replaced)
            assert_same(run.load(), state(2))
        assert "durable: it was tried again" in output(alone)
        with ckptd.open(f"{server.url}/alone") as run:
            assert_same(run.load(), state(1))
        assert steps(f"{server.url}/pair") == []


@pytest.mark.parametrize("signals", [1, 2])
def test_sigterm_waits_for_a_save_unless_it_comes_twice(start, tmp_path, signals):
    with open(tmp_path / "log", "w") as log, Server(tmp_path / "store", log=log) as server:
        saver = start(SAVE_AND_STOP, f"{server.url}/run", 0, 1)
        await_stop(saver)
        server.process.terminate()
        eventually(lambda: "draining" in (tmp_path / "log").read_text())
        server.process.terminate() if signals == 2 else saver.send_signal(signal.SIGCONT)
        assert server.process.wait(60) == 0
        server.kill()
        server.start()
        saver.send_signal(signal.SIGCONT)
        assert ("tried again" in output(saver)) == (signals == 2)
        assert steps(f"{server.url}/run") == [1]


@contextlib.contextmanager
def losing_replies(address, lost):
    """A proxy that now and then ends a connection rather than pass the server's answer on."""
    host, port = address.split(":")
    chance, stop, peers, servers = random.Random(0), threading.Event(), {}, set()

    def forward(listener):
        while not stop.is_set():
            for ready in select.select([listener, *peers], [], [], 0.1)[0][:1]:
                if ready is listener:
                    near, far = listener.accept()[0], socket.create_connection((host, int(port)))
                    peers.update({near: far, far: near})
                    servers.add(far)
                    continue
                with contextlib.suppress(OSError):
                    data = ready.recv(1 << 20)
                    if data and ready in servers and lost and chance.random() < 0.04:
                        lost.append(data)
                    elif data:
                        peers[ready].sendall(data)
                        continue
                for end in (peers.pop(peers[ready]), peers.pop(ready)):
                    end.close()

    with socket.create_server((host, 0)) as listener:
        thread = threading.Thread(target=forward, args=(listener,))
        thread.start()
        try:
            yield f"ckpt://{host}:{listener.getsockname()[1]}"
        finally:
            stop.set()
            thread.join()
            for end in peers:
                end.close()


def test_ranks_whose_replies_are_lost_save_each_step_once(server):
    lost = []
    with losing_replies(server.address, lost) as url:
        runs = [
            ckptd.Run(RunClient(f"{url}/run", {}, rank, 2, bytes(range(16)))) for rank in (0, 1)
        ]
        lost.append(b"from now on")
        for step in range(1, 31):
            saves = [run.async_save({"w": np.arange(step)}, step) for run in runs]
            assert len({save.wait().id for save in saves}) == 1
            assert_same(runs[0].load(), {"w": np.arange(step)})
    assert len(lost) > 5
    assert steps(f"{server.url}/run") == list(range(1, 31))


def restore_as_a_commit_lands(url):
    with ckptd.open(url) as run:
        look_up = run._client.look_up

        def look_up_and_commit(which):
            found = look_up(which)
            with ckptd.open(url, group=None, keep_last=1) as other:
                other.save(state(2), 2)
            return found

        if run.rank == 0:
            run._client.look_up = look_up_and_commit
        return run.load()["step"]


def test_a_commit_between_two_look_ups_does_not_split_the_ranks(url):
    with ckptd.open(url) as run:
        run.save(state(1), 1)
    assert on_ranks(2, restore_as_a_commit_lands, url) == [1, 1]
    assert steps(url)[-1] == 2


def restore_what_is_gone(url):
    with ckptd.open(url) as run, pytest.raises(ckptd.Corrupt) as raised:
        run.restore({"w": np.zeros(700_000, np.int64)} if run.rank else {}, strict=False)
    return str(raised.value)


def test_a_pack_that_vanishes_is_corruption_on_every_rank(server, tmp_path):
    with ckptd.open(f"{server.url}/run") as run:
        run.save({"w": state(1)["w"]}, 1)
        first = set(tmp_path.glob("store/packs/*"))
        run.save({"w": state(1)["w"], "step": 2}, 2)
    for pack in first:
        pack.unlink()
    for message in on_ranks(2, restore_what_is_gone, f"{server.url}/run"):
        assert "may be partly overwritten" in message
