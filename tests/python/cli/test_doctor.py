"""ckpt doctor on a host without RDMA. tests/guest/doctor.sh has the one with."""

import json
import os
from pathlib import Path

import numpy as np
import pytest

import ckptd
from support import CKPT, CKPTD, Server, call, ckpt, must


def doctor(*arguments, status=0):
    ended = call(*CKPT, "doctor", *arguments, "--json")
    assert ended.returncode == status, ended.stdout
    report = json.loads(ended.stdout)
    found = {(one["part"], one["check"]): one for one in report["findings"]}
    assert all(one["fix"] for one in found.values() if one["verdict"] in ("warning", "problem"))
    return report, found


def test_it_tries_each_transport_and_names_the_one_that_a_save_takes(server):
    report, found = doctor(server.url)
    verdicts = {name: found["trials", name]["verdict"] for name in ("shm", "tcp", "save")}
    assert set(verdicts.values()) == {"ok"}
    assert "does not offer it" in found["trials", "rdma"]["text"]
    assert "store is on " in found["server", "disk"]["text"]
    assert ckpt("ls", server.url)["runs"] == []
    with ckptd.open(f"{server.url}/run") as run:
        assert run.save({"w": np.arange(9)}, 1).transport == report["transport"] == "shm"
    last = must(*CKPT, "doctor", server.url, "--transport", "tcp").splitlines()[-1]
    assert last.startswith("A save will take tcp, from ")


def test_with_no_url_it_checks_the_host():
    report, found = doctor()
    assert {part for part, _ in found} == {"host"}
    assert found.keys() >= {("host", name) for name in ("gpu", "rdma", "memlock", "io_uring")}
    assert "give a URL" in report["conclusion"]


def test_a_server_that_is_down_is_unavailable(server):
    server.kill()
    report, found = doctor(server.url, status=4)
    assert "refused" in found["server", "server"]["text"]
    assert (report["healthy"], report["conclusion"]) == (False, "No save can be made.")


@pytest.mark.parametrize(("right", "verdict"), [("--write", "ok"), ("--read", "note")])
def test_it_does_what_its_token_allows(right, verdict):
    Path("token").write_text(must(*CKPTD, "token", "t", "--tokens", "tokens", right, "team"))
    with Server(Path("store"), "--tokens", "tokens") as server:
        assert "--token-file" in doctor(server.url, status=1)[1]["server", "server"]["fix"]
        report, found = doctor(f"{server.url}/team", "--token-file", "token")
    assert (found["trials", "save"]["verdict"], report["transport"]) == (verdict, "shm")


def test_a_full_quota_is_not_blamed_on_the_path():
    with Server(Path("store"), "--quota", "team=1MiB") as server:
        _, found = doctor(f"{server.url}/team", status=1)
    assert found["trials", "tcp"]["verdict"] == "ok"
    assert "--quota" in found["trials", "save"]["fix"]


def test_a_server_without_tls_is_not_blamed_on_the_token(server):
    must(
        *["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=ca"],
        *["-keyout", "ca.key", "-out", "ca.pem"],
    )
    _, found = doctor(server.url, "--tls-ca", "ca.pem", status=1)
    assert found["server", "server"]["fix"].startswith("give --tls-ca if and only if")


def test_known_damage_is_a_problem(server):
    with ckptd.open(f"{server.url}/run") as run:
        run.save({"w": np.arange(9)}, 4)
    for pack in Path("store/packs").iterdir():
        os.truncate(pack, 0)
    assert call(*CKPT, "verify", f"{server.url}/run").returncode == 1
    report, found = doctor(server.url, "--only", "store", status=1)
    assert report["lacking"] == [{"run": "run", "step": 4, "copies": 0}]
    assert found["store", "copies"]["verdict"] == "problem"
    assert ckpt("ls", server.url)["runs"][0]["suspect_count"] == 1
    assert must(*CKPT, "ls", server.url).endswith("run  1 suspect\n")
