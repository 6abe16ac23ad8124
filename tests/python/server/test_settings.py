"""ckptd's config file."""

import json
import re
import socket
from pathlib import Path

import pytest

from support import CHECKOUT, CKPTD, Server, call, channel_to
from wire import Message

CLEAN = "# Réglages.\ndata-dir = {first}\ndata-dir = {second}\nlanes = 3\nlog-format = json\n"
SAVED = {
    "clean": str.encode,
    "notepad": lambda text: text.replace("\n", "\r\n").rstrip().encode("utf-8-sig"),
    "powershell": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "spaces": lambda text: text.replace(" = ", "\t=\u00a0 ").replace("\n", "  \n\n  ").encode(),
    "remarks": lambda text: re.sub(r" = (.*)", r'="\1"  # Why = not.', text).encode(),
    "as flags": lambda text: text.replace("\nl", "\n--L").replace("a-d", "a_d").encode(),
}


def settings_of(*flags):
    with Server([], "--config", "ckptd.conf", *flags) as server, channel_to(server) as channel:
        reply = Message(channel.unary_unary("/ckptd.v1.Control/Inspect")(b"", timeout=60))
    return sorted(Path(disk.get(1).decode()).name for disk in reply.messages(2)), reply.get(7)


@pytest.fixture
def clean(tmp_path):
    first, second = tmp_path / "disk#1", tmp_path / "second disque é"
    first.mkdir()
    second.mkdir()
    return CLEAN.format(first=first, second=second)


@pytest.mark.parametrize("saved", SAVED)
def test_a_file_reads_the_same_however_it_was_saved(clean, saved):
    Path("ckptd.conf").write_bytes(SAVED[saved](clean))
    assert settings_of() == (["disk#1", "second disque é"], 3)


def test_the_command_line_comes_first(clean):
    Path("ckptd.conf").write_text(clean)
    Path("other").mkdir()
    assert settings_of("--lanes=5", "--data-dir", "other") == (["other"], 5)


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("lnaes = 4", 'there is no setting "lnaes"'),
        ("lanes = 4", "lanes is set twice"),
        ("scrub-rate = fast", '--scrub-rate: "fast" is not a size'),
        ("data-port = 70000", "--data-port"),
        ("quota = team", '"team" is not PREFIX=SIZE'),
        ("insecure = maybe", "--insecure"),
        ("replicas = 3", "--replicas requires --etcd"),
        ("tokens =", "tokens has no value"),
        ("tokens = absent", '--tokens: cannot read "absent": No such file'),
        ("tls-client-ca = absent", "--tls-client-ca: cannot read"),
        ("listen = 7470", '--listen: "7470" is a number, not a host'),
        ("metrics-listen = 7471", '--metrics-listen: "7471" is a number'),
        ("metadata-memory = 8", "--metadata-memory: it must be at least 1 MiB"),
        ("data-dir = a, a", "--data-dir: a is listed twice"),
        ('tokens = "a', "its quote is not closed"),
        ("[server]", "is not NAME = VALUE"),
    ],
)
def test_a_bad_setting_stops_start_up_and_is_named(clean, line, why):
    Path("ckptd.conf").write_text(clean + line)
    refused = call(*CKPTD, "--config", "ckptd.conf")
    assert refused.returncode == 2
    assert re.search(f"ckptd.conf, line 6: .*{re.escape(why)}", refused.stderr), refused.stderr
    assert not list(Path("disk#1").iterdir())


@pytest.mark.parametrize(
    ("line", "why"),
    [
        ("listen = 127.0.0.1:{taken}", "--listen: cannot listen.*in use"),
        ("listen = 127.0.0.1:0\ndata-port = {taken}", "--data-port: cannot listen.*in use"),
        ("listen = 127.0.0.1:0\nmetrics-listen = 192.0.2.9", "--metrics-listen: .*no such address"),
        ("listen = 127.0.0.1:0\ndata-dir = unmounted", "--data-dir: .*unmounted: No such file"),
    ],
)
def test_what_may_pass_is_named_and_leaves_no_store(clean, line, why):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        Path("ckptd.conf").write_text(clean + line.format(taken=taken.getsockname()[1]))
        refused = call(*CKPTD, "--config", "ckptd.conf")
    last = json.loads(refused.stderr.splitlines()[-1])
    assert (refused.returncode, last["level"]) == (1, "error")
    assert re.match(why, last["message"]), last
    assert not list(Path("disk#1").iterdir())


def test_insecure_can_be_turned_off(clean):
    Path("ckptd.conf").write_text(clean + "listen = 0.0.0.0:0\ninsecure = false")
    assert "or pass --insecure" in call(*CKPTD, "--config", "ckptd.conf").stderr


def test_every_setting_in_the_packaged_file_is_valid():
    text = (CHECKOUT / "deploy/ckptd.conf").read_text()
    text, count = re.subn(r"^#(?=[a-z-]+ = )", "", text, flags=re.MULTILINE)
    assert count > 10
    Path("ckptd.conf").write_text(text)
    # Making a token reads all settings, and opens no socket.
    made = call(*CKPTD, "--config", "ckptd.conf", "token", "a", "--tokens", "tokens", "--read", "/")
    assert made.returncode == 0, made.stderr
