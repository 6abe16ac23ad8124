"""Who gets in, as an operator sets it up, through the wheel's own OpenSSL."""

import contextlib
import hashlib
import re
import resource
import select
import shutil
import socket
import subprocess
import threading
from pathlib import Path

import grpc
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.numpy import save_file

import ckptd
from support import (
    CHECKOUT,
    CKPT,
    CKPTD,
    ISOLATED,
    Server,
    assert_same,
    call,
    channel_to,
    ckpt,
    eventually,
    must,
    needs_root,
)
from watched import Watched
from wire import encode


def make_token(tmp_path, name, *rights):
    made = call(*CKPTD, "token", name, "--tokens", "tokens", *rights)
    assert made.returncode == 0, made.stderr
    (tmp_path / name).write_text(made.stdout)
    return made.stdout.strip()


def test_a_server_with_tokens_and_tls(tmp_path):
    issued = call(
        *["openssl", "req", "-x509", "-newkey", "rsa:2048", "-nodes", "-subj", "/CN=store"],
        *["-addext", "subjectAltName=IP:127.0.0.1"],
        *["-keyout", "store.key", "-out", "store.pem"],
    )
    assert issued.returncode == 0, issued.stderr
    tokens = [make_token(tmp_path, "trainer", "--write", "team/", "--read", "models")]
    flags = ["--tokens", "tokens", "--tls-cert", "store.pem", "--tls-key", "store.key"]
    with (
        open("log", "w") as log,
        Server(tmp_path / "store", *flags, "--quota", "team=64MiB", log=log) as server,
    ):
        url, files = (
            f"{server.url}/team/a",
            {"token_file": tmp_path / "trainer", "tls_ca": "store.pem"},
        )
        state = {"w": np.arange(2_000_000)}
        with ckptd.open(url, transport="tcp", **files) as run:
            run.save(state, 1)
            assert_same(run.load(), state)
            with pytest.raises(ckptd.Error, match='quota of "team" is 64 MiB'):
                run.save({"w": np.arange(9_000_000)}, 2)
        with pytest.raises(ckptd.Denied, match="wants a token"):
            ckptd.open(url, tls_ca="store.pem")
        with pytest.raises(TypeError, match="tokn_file"):
            ckptd.open(url, tokn_file="trainer")
        with ckptd.torch.Checkpointer(f"{url}2", model=torch.nn.Linear(2, 2), **files) as saver:
            saver.save(1)
        dcp.save(
            {"w": torch.ones(2)},
            storage_writer=ckptd.dcp.Writer(f"{url}3", 1, **files),
            no_dist=True,
        )
        assert ckptd.dcp.Reader(f"{url}3", **files).step == 1

        tokens.append(make_token(tmp_path, "reader", "--read", "/"))
        reader = {"CKPT_TOKEN_FILE": "reader", "CKPT_TLS_CA": "store.pem"}
        assert call(*CKPT, "verify", url, **reader).returncode == 0
        said = [
            call(*CKPT, "rm", f"{url}@1", "--json", **reader),
            call(*CKPT, "ls", url, "--token-file", tokens[0]),
            call(*CKPT, "ls", url, "--json", "--token", tokens[0]),
            call(*CKPT, "ls", url.replace("//", f"//{tokens[0]}@"), "--json"),
        ]
        assert (said[0].returncode, '"code":"denied"' in said[0].stdout) == (1, True)
        assert "a token was given where" in said[1].stderr
        bench = ckpt(
            "bench", url, "--size", "1MiB", "--token-file", "trainer", "--tls-ca", "store.pem"
        )
        assert "the whole store" in bench["disks_not_measured"]

        with open("tokens", "a") as file:
            file.write(f"oops {tokens[0]} read=/\n")
        said.append(call(*CKPTD, "--data-dir", ".", "--tokens", "tokens"))
        assert (said[-1].returncode, "line 4" in said[-1].stderr) == (2, True)
    written = [(tmp_path / "log").read_text(), *(one.stdout + one.stderr for one in said)]
    assert not any(token[20:36] in text for token in tokens for text in written)


@pytest.mark.parametrize(
    ("flags", "why"),
    [
        (["--listen", "0.0.0.0:0"], "give --tokens or --tls-client-ca, or pass --insecure"),
        (["--tokens", ""], "--tokens"),
        (["--tokens", "missing"], '"missing": No such file'),
        (["--tls-client-ca", __file__], "the server's own certificate"),
        (["--quota", "team"], "PREFIX=SIZE"),
        (["--quota", "team=-1"], "not a size"),
        (["--quota", "team=99999999999999999999TiB"], '--quota: "team=99999999999999999999TiB": '),
        (["--quota", "team=1G", "--quota", "team/=2G"], "second quota"),
        (["--scrub-interval", "soon"], "--scrub-interval"),
        (["--lanes", "0"], "--lanes"),
        (["--rdma-tos", "256"], "--rdma-tos"),
        (["--rdma-devices", "^mlx5_0"], "is not a device"),
        (["--rdma-devices", " , "], "names no device"),
        (["token", "nobody", "--tokens", "tokens"], "--read or --write"),
        (["token", "a", "--tokens", "missing/tokens", "--read", "/"], "No such file"),
    ],
)
def test_a_setting_that_is_wrong_or_unsafe_stops_start_up(tmp_path, flags, why):
    refused = call(*CKPTD, "--data-dir", tmp_path, *flags)
    assert (refused.returncode, why in refused.stderr) == (2, True), refused.stderr
    assert not list(tmp_path.iterdir())


def as_user(user, group):
    """It may still open any file, since the programs may lie in root's home."""
    ids = [f"--reuid={user}", f"--regid={group}", "--clear-groups"]
    return ["setpriv", *ids, "--inh-caps=+dac_override", "--ambient-caps=+dac_override"]


def with_accounts(group_name):
    """For a server that is to see these users: 4001 to 4004, of whom 4004 is not in the group."""
    users = {"service": 4001, "listed": 4002, "primary": 4003, "outsider": 4004}
    Path("passwd").write_text(
        "".join(
            f"{name}:x:{user}:{4001 if user % 2 else user}::/:/bin/sh\n"
            for name, user in users.items()
        )
    )
    Path("group").write_text(f"{group_name}:x:4001:listed\n")
    script = 'mount --bind passwd /etc/passwd && mount --bind group /etc/group && exec "$@"'
    return ["unshare", "--mount", "sh", "-c", script, "sh"]


@needs_root
@pytest.mark.parametrize(
    ("group", "flags", "admitted"),
    [
        ("users", [], [0, 4001]),
        ("ckptd", [], [0, 4001, 4002, 4003]),
        ("users", ["--insecure"], [0, 4001, 4002, 4003, 4004]),
    ],
)
def test_which_local_users_get_in_without_tokens(group, flags, admitted):
    command = [*with_accounts(group), *as_user(4001, 4001), *CKPTD]
    with Server(Path("store"), *flags, command=command) as server:
        tried = {
            user: call(
                "env", "CKPT_SERVER_USER=4001", *as_user(user, user), *CKPT, "ls", server.url
            )
            for user in (0, 4001, 4002, 4003, 4004)
        }
    assert [user for user, ended in tried.items() if ended.returncode == 0] == admitted
    if not flags:
        told = tried[4004].stderr
        assert re.search('only the user "service".*not "outsider".*--tokens.*--insecure', told)
        assert ("adduser" in told) == (group == "ckptd")


@needs_root
@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_client_sends_nothing_to_another_users_server_unless_it_names_the_user(host):
    Path("folder").mkdir()
    save_file({"w": np.arange(9)}, "folder/model.safetensors")
    accounts = with_accounts("ckptd")
    with Server(Path("store"), "--insecure", command=[*as_user(4004, 4004), *CKPTD]) as server:
        url = f"{server.url.replace('127.0.0.1', host)}/run"

        def as_client(user, *setting, command=("push", "folder", url)):
            return call(*accounts, "env", *setting, *as_user(user, user), *CKPT, *command)

        for setting in ([], ["CKPT_SERVER_USER=listed"]):
            assert 'belongs to another user, "outsider"' in as_client(4002, *setting).stderr
            assert 'belongs to another user, "outsider"' in as_client(0, *setting).stderr
        assert as_client(4002, "SUDO_UID=4004").returncode != 0
        assert not list(Path("store").rglob("*.pack"))
        for name in ("outsider", "4004", "*"):
            assert as_client(4002, f"CKPT_SERVER_USER={name}").returncode == 0
        assert as_client(4004).returncode == 0
        assert as_client(0, "SUDO_UID=4004").returncode == 0
        Path("passwd").write_text("ckptd:x:4004:4004::/:/bin/sh\n")
        assert as_client(4002).returncode == 0
    gone = as_client(4002, command=("ls", url))
    assert (gone.returncode, "Connection refused" in gone.stderr) == (4, True), gone.stderr


@needs_root
def test_users_that_a_namespace_cannot_tell_apart_do_not_get_in():
    Path("store").mkdir()
    refused = call("unshare", "--user", *CKPTD, "--data-dir", "store", "--listen", "127.0.0.1:0")
    assert (refused.returncode, "give --tokens" in refused.stderr) == (2, True), refused.stderr
    assert not list(Path("store").iterdir())


@contextlib.contextmanager
def relay_to(server):
    """Gives a URL, and all the bytes that pass."""
    seen, stop = bytearray(), threading.Event()

    def carry(listener):
        other = {}
        while not stop.is_set():
            for ready in select.select([listener, *other], [], [], 0.05)[0][:1]:
                if ready is listener:
                    near, far = listener.accept()[0], connect_to(server.address)
                    other |= {near: far, far: near}
                    continue
                with contextlib.suppress(ConnectionError):
                    if data := ready.recv(65536):
                        seen.extend(data)
                        other[ready].sendall(data)
                        continue
                other.pop(other[ready]).close()
                other.pop(ready).close()
        for end in other:
            end.close()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=carry, args=[listener])
        thread.start()
        try:
            yield f"ckpt://localhost:{listener.getsockname()[1]}/run", seen
        finally:
            stop.set()
            thread.join()


def connect_to(address):
    return socket.create_connection(("127.0.0.1", int(address.split(":")[-1])), 60)


def test_tokens_alone_give_tls_under_any_name(tmp_path):
    token = make_token(tmp_path, "trainer", "--write", "/")
    written = Path("tokens").read_bytes()
    assert Path("tokens").stat().st_mode & 0o077 == 0
    state = {"w": np.arange(9)}
    with (
        Server(Path("store"), "--tokens", "tokens") as server,
        relay_to(server) as (url, seen),
        ckptd.open(url, token_file="trainer", transport="tcp") as run,
    ):
        run.save(state, 1)
        server.kill()
        server.start()
        assert_same(run.load(), state)
        with pytest.raises(ckptd.Denied, match="wants a token"):
            ckptd.open(server.url + "/run")
    assert len(seen) > 1000
    assert token[12:44].encode() not in seen
    assert Path("tokens").read_bytes() == written


def test_a_token_without_a_fingerprint_is_never_sent_and_a_new_one_needs_no_restart(tmp_path):
    old = "ckptd_token_" + "5a" * 32
    Path("old").write_text(old)
    Path("tokens").write_text(f"old sha256:{hashlib.sha256(old.encode()).hexdigest()} write=/\n")
    Path("tokens").chmod(0o644)
    with Server(Path("plain")) as server, relay_to(server) as (url, seen):
        must(*CKPT, "ls", url, "--token-file", "old")
    assert b"Ping" in seen
    assert b"authorization" not in seen
    with Watched("--tokens", "tokens") as server:
        assert any("ckptd token" in line["message"] for line in server.log())
        with pytest.raises(ckptd.Denied, match=r'was not sent.*make a new one with "ckptd token"'):
            ckptd.open(server.url + "/run", token_file="old")
        make_token(tmp_path, "new", "--write", "/")
        must(*CKPT, "ls", server.url, "--token-file", "new")
    assert Path("tokens").stat().st_mode & 0o777 == 0o640


def test_a_job_follows_a_new_key_by_its_token_file(tmp_path):
    make_token(tmp_path, "job", "--write", "/")
    with (
        Server(Path("store"), "--tokens", "tokens") as server,
        ckptd.open(server.url + "/run", token_file="job", transport="tcp") as run,
    ):
        run.save({"w": np.ones(1)}, 1)
        shutil.copy("job", "stale")
        Path("tokens").unlink()
        make_token(tmp_path, "job", "--write", "/")
        run.save({"w": np.zeros(1)}, 2)
        with pytest.raises(ckptd.Denied, match="not the one that the token was made for"):
            ckptd.open(server.url + "/run", token_file="stale")


CLUSTER = """
set -e
source "$CHECKOUT/tools/server.sh"
ip link set lo up
ckptd token trainer --tokens tokens --write / >trainer.token
ckptd token other --tokens other-tokens --write / >other.token
export CKPT_TOKEN_FILE=trainer.token
start_etcd .
start_server ckptd a 127.0.0.1 --tokens tokens --etcd "$etcd_address"
first=$server_pid
start_server ckptd b 127.0.0.1 --tokens tokens --etcd "$etcd_address"
second=$server_url
ckpt push model "$second/model" --transport tcp
start_server ckptd c 127.0.0.1 --tokens other-tokens --etcd "$etcd_address"
ckpt pull "$server_url/model" stolen --token-file other.token --timeout 1s || true
kill_now first server_pid
ckpt pull "$second/model" copy --transport tcp
"""


def test_nodes_know_each_other_by_the_key_of_their_tokens():
    Path("model").mkdir()
    Path("model/notes.txt").write_text("kept on two nodes")
    save_file({"w": np.arange(9)}, "model/model.safetensors")
    must(*ISOLATED, "bash", "-c", CLUSTER, CHECKOUT=str(CHECKOUT))
    assert Path("copy/notes.txt").read_text() == "kept on two nodes"
    assert not Path("stolen").exists()


@pytest.mark.parametrize("port", ["control", "tcp", "metrics"])
def test_every_listener_outlasts_a_shortage_of_descriptors(port):
    with Watched() as server:
        log = Path("store.log").read_text()
        address = {
            "control": server.address,
            "tcp": re.search(r"tcp links on \S+ port (\d+)", log)[1],
            "metrics": re.search(r"http://(\S+)/metrics", log)[1],
        }[port]
        limit = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (8, limit[1]))
        with connect_to(address):
            assert call(*CKPT, "ls", server.url, "--timeout", "300ms").returncode == 4
            waiting = subprocess.Popen([*CKPT, "ls", server.url], stdout=subprocess.DEVNULL)
            eventually(lambda: "must wait" in Path("store.log").read_text())
            resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, limit)
            assert waiting.wait(60) == 0
        for transport in ("tcp", "shm"):
            with ckptd.open(f"{server.url}/{transport}", transport=transport) as run:
                run.save({"w": np.ones(1)}, 1)
        assert server.metric("checkpoints") == 2


def test_a_new_token_is_not_called_bad_while_the_file_cannot_be_read(tmp_path):
    make_token(tmp_path, "first", "--write", "/")
    with Server(Path("store"), "--tokens", "tokens") as server, channel_to(server) as channel:

        def ping(name):
            token = [("authorization", "Bearer " + Path(name).read_text().strip())]
            answer = channel.unary_unary("/ckptd.v1.Control/Ping").future(encode((1, 2)), 60, token)
            return answer.code()

        assert ping("first") == grpc.StatusCode.OK
        limit = resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE)
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, (0, limit[1]))
        make_token(tmp_path, "second", "--write", "/")
        assert (ping("first"), ping("second")) == (grpc.StatusCode.OK, grpc.StatusCode.UNAVAILABLE)
        resource.prlimit(server.process.pid, resource.RLIMIT_NOFILE, limit)
        assert ping("second") == grpc.StatusCode.OK


def test_too_few_descriptors_to_start_is_temporary():
    Path("store").mkdir()
    flags = ["--data-dir", "store", "--listen", "127.0.0.1:0", "--lanes", "1"]
    for limit in (10, 16, 32):
        ended = call("prlimit", f"--nofile={limit}", *CKPTD, *flags)
        assert ended.returncode == 1, ended.stderr
