"""ckpt cp, and ckpt pull followed by ckpt push."""

import json
import math
import shutil
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import ckptd
from ckptd.torch import Checkpointer
from support import (
    CKPT,
    CKPTD,
    Server,
    assert_same,
    call,
    ckpt,
    eventually,
    full,
    must,
    on_ranks,
    steps,
)

FROZEN = np.random.default_rng(0).bytes(9 << 20)
FIELDS = ("step", "pinned", "best", "metrics", "world_size", "bytes", "stored_bytes")


def state_at(step):
    small = {f"s{at}": torch.full((at,), float(step)) for at in range(599)}
    noise = np.random.default_rng(step).integers(256, size=2400, dtype=np.uint8)
    small["s599"] = torch.from_numpy(noise)  # A pack holds it as it is.
    return {"frozen": np.frombuffer(FROZEN, np.uint8), "tied": [small["s9"]] * 2, **small}


def save(url, *wanted, shift=0):
    with ckptd.open(url, keep_last=9, keep_best=(1, "loss", "min")) as run:
        for step in wanted:
            metrics = {"loss": abs(step - 2), "odd": math.nan}
            run.save(state_at(step + shift), step, metrics=metrics)


def load(url, step=None):
    with ckptd.open(url) as run:
        return run.load(step)


def listed(url):
    return [{key: one[key] for key in FIELDS} for one in ckpt("ls", url)["checkpoints"]]


def fails(status, cause, *arguments):
    ended = call(*CKPT, *arguments)
    assert (ended.returncode, cause in ended.stderr) == (status, True), ended.stderr


def damage(folder, pattern):
    """Changes a byte in the middle of the first place that has the pattern."""
    for path in Path(folder).rglob("*.pack"):
        if (at := path.read_bytes().find(pattern)) >= 0:
            with path.open("r+b") as pack:
                pack.seek(at + len(pattern) // 2)
                pack.write(bytes([pattern[len(pattern) // 2] ^ 1]))
            return
    raise AssertionError("no pack has those bytes")


@pytest.mark.parametrize("transport", ["shm", full("tcp")])
def test_a_run_arrives_whole_and_a_second_copy_sends_only_what_is_new(url, transport):
    save(url, 1, 2, 3)
    ckpt("pin", f"{url}@1")
    first = ckpt("cp", url, "./backup", "--all", "--transport", transport)
    assert (first["copied"], first["present"], first["transport"]) == ([1, 2, 3], [], transport)
    assert len(FROZEN) < first["bytes_sent"] < 1.5 * len(FROZEN)

    save(url, 4)
    ckpt("pin", f"{url}@2")
    second = ckpt("cp", url, "./backup", "--all")
    assert (second["copied"], second["present"]) == ([4], [1, 2, 3])
    assert 0 < second["bytes_sent"] < len(FROZEN) / 8
    assert listed("./backup") == listed(url)
    for step in range(1, 5):
        assert_same(load("./backup", step), state_at(step))
    assert "0 copied, 4 there already" in must(*CKPT, "cp", "./backup", url, "--all")


def test_one_checkpoint_keeps_its_step_unless_another_is_given(url):
    save(url, 1, 5)
    assert ckpt("cp", url, f"{url}-b")["url"] == f"{url}-b@5"
    assert ckpt("cp", f"{url}@1", f"{url}-b@8")["copied"] == [8]
    assert_same(load(f"{url}-b"), state_at(1))
    assert ckpt("cp", url, url)["present"] == [5]
    fails(3, "no step 2", "cp", f"{url}@2", "./none")
    fails(3, "no checkpoints", "cp", f"{url}-none", "./none", "--all")
    fails(2, "neither URL may have a step", "cp", f"{url}@1", "./none", "--all")
    assert not Path("none").exists()


def test_a_conflict_copies_nothing_and_a_copy_removes_nothing(url):
    save(url, 1, 2, 3)
    save("./other", 1, shift=7)
    fails(1, "another step 1", "cp", url, "./other", "--all")
    save("./later", 9)
    fails(
        1,
        "nothing was copied: the destination cannot take steps 1, 2, 3",
        "cp",
        url,
        "./later",
        "--all",
    )
    assert (steps("./other"), steps("./later")) == ([1], [9])
    assert ckpt("cp", url, "./other", "--all", "--overwrite")["copied"] == [1, 2, 3]
    assert_same(load("./other", 1), state_at(1))

    with ckptd.open(url, keep_last=1) as run:
        run.save(state_at(4), 4)
    assert "none in common" in ckpt("cp", url, "./other", "--all")["notes"][0]
    assert (steps(url), steps("./other")) == ([4], [1, 2, 3, 4])


def test_damage_is_never_copied_and_stops_no_other_step(server, tmp_path):
    url = f"{server.url}/run"
    save(url, 1, 2, 3)
    damage(tmp_path / "store", state_at(2)["s599"].numpy().tobytes())
    for expected in ([1, 3], [1, 3, 4]):
        fails(1, "all was copied but step 2", "cp", url, "./backup", "--all")
        assert steps("./backup") == expected
        save(url, expected[-1] + 1)


def test_damaged_copies_are_made_again(url):
    save(url, 1, 2)
    ckpt("cp", url, "./backup", "--all")
    damage("backup", FROZEN[5000:5100])
    fails(1, "damaged", "verify", "./backup@1")
    again = ckpt("cp", url, "./backup", "--all")
    assert (again["copied"], len(again["notes"])) == ([1, 2], 2)
    for step in (1, 2):
        assert_same(load("./backup", step), state_at(step))


def test_a_gap_in_a_backup_does_not_stop_it(url):
    save(url, 1, 2, 3)
    ckpt("cp", url, "./backup", "--all")
    ckpt("rm", "./backup@1")
    damage("backup", state_at(2)["s599"].numpy().tobytes())
    fails(1, "damaged", "verify", "./backup@2")
    save(url, 4)
    fails(1, "cannot take steps 1, 2", "cp", url, "./backup", "--all")
    assert_same(load("./backup"), state_at(4))


@pytest.mark.parametrize("victim", ["cp", full("source"), full("destination")])
def test_a_copy_goes_on_after_an_interruption(tmp_path, victim):
    def state(step):
        return {"w": np.random.default_rng(step).integers(0, 1 << 62, 4 << 20)}

    with Server(tmp_path / "a") as source, Server(tmp_path / "b") as destination:
        a, b = f"{source.url}/run", f"{destination.url}/run"
        with ckptd.open(a) as run:
            for step in range(6):
                run.save(state(step), step)
        copying = subprocess.Popen([*CKPT, "cp", a, b, "--all"], stdout=subprocess.DEVNULL)
        eventually(lambda: len(list((tmp_path / "b").rglob("*.pack"))) > 1)
        copying.send_signal(signal.SIGSTOP)
        if victim == "cp":
            copying.kill()
            copying.wait()
            assert ckpt("cp", a, b, "--all")["present"][0] == 0
        else:
            server = source if victim == "source" else destination
            server.kill()
            server.start()
            copying.send_signal(signal.SIGCONT)
            assert copying.wait(120) == 0
        for step in range(6):
            assert_same(load(b, step), state(step))


def test_each_side_may_have_a_token_of_its_own(tmp_path, url):
    for side in "ab":
        token = must(*CKPTD, "token", "me", "--tokens", f"{side}.tokens", "--write", "/")
        Path(side).write_text(token)
    save(url, 1)
    with (
        Server(tmp_path / "one", "--tokens", "a.tokens") as one,
        Server(tmp_path / "two", "--tokens", "b.tokens") as two,
    ):
        a, b = f"{one.url}/run", f"{two.url}/run"
        ckpt("cp", url, a, "--to-token-file", "a")
        fails(1, "the destination: ", "cp", a, b, "--token-file", "a")
        ckpt("cp", a, b, "--token-file", "a", "--to-token-file", "b")
        ckpt("cp", b, "./back", "--from-token-file", "b")
    assert_same(load("./back"), state_at(1))


def train(url, seed):
    """Saves step 7 if the run is new, and returns the job's state."""
    torch.manual_seed(seed + dist.get_rank())
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 4))
    fully_shard(model, mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW(model.parameters(), 0.1 + seed)
    extra = {"own": ckptd.PerRank([torch.rand(2), b"x" * dist.get_rank()]), "../a": b"up"}
    with Checkpointer(url, model=model, optimizer=optimizer, extra=extra) as checkpointer:
        if (step := checkpointer.resume()) == 0:
            model(torch.randn(3, 4)).sum().backward()
            optimizer.step()
            checkpointer.save(step := 7, metrics={"loss": math.inf, "a": 0.1})
    tensors = [*model.state_dict().values(), *optimizer.state[model[0].weight].values()]
    local = [one.to_local() if hasattr(one, "to_local") else one for one in tensors]
    return step, local, optimizer.param_groups[0]["lr"], extra["own"].value, torch.rand(3)


@pytest.mark.full
def test_a_job_of_several_ranks_resumes_from_a_copy_and_from_its_pulled_files(url):
    wanted = on_ranks(2, train, url, 0)
    ckpt("cp", url, f"{url}-copy")
    ckpt("pull", url, "./files")
    Path("files/.DS_Store").write_bytes(b"\0")
    assert "stored as a plain file" in ckpt("push", "./files", f"{url}-pushed")["notes"][0]
    for other in ("copy", "pushed"):
        assert_same(on_ranks(2, train, f"{url}-{other}", 5), wanted)
        for key in ("step", "metrics", "world_size"):
            assert listed(f"{url}-{other}")[0][key] == listed(url)[0][key]


def test_any_names_and_values_come_back_from_pulled_files(url):
    state = {"__metadata__": torch.arange(6).view(2, 3), "model.safetensors": b"a", 3: None}
    with ckptd.open(url) as run:
        run.save(state | {"w": torch.ones(2)}, 4)
    ckpt("pull", url, "./files")
    record = Path("files/.ckpt/checkpoint.json")
    record.write_text(record.read_text().replace("\n", "\r\n"), "utf-16")
    save_file({"w": torch.zeros(2)}, "files/model.safetensors")
    assert ckpt("push", "./files", f"{url}@9")["step"] == 9
    assert_same(load(url), state | {"w": torch.zeros(2)})


def test_pulled_files_that_are_not_whole_are_refused(url):
    with ckptd.open(url) as run:
        run.save({"w": torch.ones(2), "v": torch.ones(1), "note": b"a"}, 4)
    ckpt("pull", url, "./files")
    with pytest.raises(ckptd.InvalidArgument, match="has the files of a pull"):
        ckptd.open("./files")
    record, target = Path("files/.ckpt/checkpoint.json"), f"{url}-b"
    text = record.read_text()
    for change, cause in (({"version": 2}, "newer ckpt"), ({"world_size": 0}, "out of range")):
        record.write_text(json.dumps(json.loads(text) | change))
        fails(1, cause, "push", "./files", target)
    record.write_text(text[:-9])
    fails(1, "malformed", "push", "./files", target)
    record.write_text(text)
    Path("files/note").write_bytes(b"")
    fails(1, "it has 0 bytes, and was a blob of 1", "push", "./files", target)
    Path("files/note").unlink()
    fails(1, 'note" is not as it was pulled: it is missing', "push", "./files", target)
    for dtype, cause in ((torch.half, '"w" is no longer F32 [2]'), (torch.float, 'it lacks "v"')):
        save_file({"w": torch.ones(2, dtype=dtype)}, "files/model.safetensors")
        fails(1, cause, "push", "./files", target)
    shutil.rmtree("files/.ckpt")
    assert ckpt("push", "./files", target)["step"] == 0
