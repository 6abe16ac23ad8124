"""Tokens and TLS as an operator sets them up, through the wheel's own OpenSSL."""

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp

import ckptd
from support import CKPT, CKPTD, Server, assert_same, call, ckpt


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
        assert (said[-1].returncode, "line 3" in said[-1].stderr) == (2, True)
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
        (["token", "nobody", "--tokens", "tokens"], "--read or --write"),
    ],
)
def test_a_setting_that_is_wrong_or_unsafe_stops_start_up(tmp_path, flags, why):
    refused = call(*CKPTD, "--data-dir", tmp_path, *flags)
    assert (refused.returncode, why in refused.stderr) == (2, True), refused.stderr
    assert not list(tmp_path.iterdir())
