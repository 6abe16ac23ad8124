"""Metrics, alerts, the dashboard, health, logs, and what ckpt ls shows."""

import json
import os
import re
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest

import ckptd
from support import CHECKOUT, CKPT, CKPTD, Server, call, channel_to, ckpt, eventually, must
from watched import Watched, begin
from wire import Message, encode

MONITORING = CHECKOUT / "deploy/monitoring"
MIB = 1 << 20


def save(url, step=1, **options):
    with ckptd.open(url, compression="off", **options) as run:
        return run.save({"w": np.arange(MIB // 8)}, step)


def test_metrics_count_what_happened():
    with Watched("--quota", "small=1KiB", "--scrub-interval", "100ms") as server:
        sent = save(f"{server.url}/a", transport="tcp").bytes_on_link
        with ckptd.open(f"{server.url}/a", transport="shm") as run:
            run.load()
        with pytest.raises(ckptd.Error, match="quota"):
            save(f"{server.url}/small")

        assert server.metric("link_bytes_total", transport="tcp", operation="save") == sent
        assert server.metric("link_bytes_total", transport="shm", operation="restore") >= MIB
        assert server.metric("link_bytes_total", transport="rdma") == 0
        assert server.metric("slot_duration_seconds_sum", transport="tcp") > 0
        assert server.metric("save_duration_seconds_count") == 1
        assert server.metric("failures_total", stage="save", cause="no_space") == 1
        assert server.metric("checkpoints") == server.metric("runs") == 1
        assert 0 < server.metric("run_checkpoint_age_seconds", run="a") < 600
        assert MIB <= server.metric("run_disk_bytes", run="a") < 2 * MIB
        assert 0 < server.metric("disk_free_bytes") < server.metric("disk_size_bytes")
        assert server.metric("lanes") == 16
        eventually(lambda: server.metric("scrub_bytes_total") >= MIB)

        assert server.metric("failures_total", cause="corrupt") == 0
        with max(Path("store/packs").iterdir(), key=os.path.getsize).open("r+b") as pack:
            pack.seek(MIB // 2)
            pack.write(b"rot")
        eventually(lambda: server.metric("failures_total", stage="scrub", cause="corrupt") > 0)
        eventually(lambda: server.metric("checkpoints_lacking_copies") == 1)
        for idle in ("lanes_busy", "links_waiting", "disk_requests", "saves_in_flight"):
            eventually(lambda idle=idle: server.metric(idle) == 0)


@pytest.mark.full
def test_only_the_latest_runs_get_labels():
    with Watched() as server:
        for index in range(203):
            with ckptd.open(f"{server.url}/{index}", transport="tcp") as run:
                run.save({}, 1)
        labelled = re.findall(r'age_seconds\{run="(\d+)"', server.page())
        assert (len(labelled), server.metric("runs")) == (200, 203)
        assert "202" in labelled
        assert "0" not in labelled


def test_promtool_accepts_the_metrics_the_alerts_and_the_dashboard():
    Path("archive").mkdir()
    with Watched("--archive", "archive") as server:
        save(f'{server.url}/"é"')
        eventually(lambda: server.metric("checkpoints_archived") == 1)
        assert (server.metric("archive_up"), server.metric("archive_lag_seconds")) == (1, 0)
        page = server.page()
    subprocess.run(["promtool", "check", "metrics"], input=page, text=True, check=True)
    must("promtool", "check", "rules", MONITORING / "alerts.yml")
    must("promtool", "test", "rules", Path(__file__).with_name("alerts_test.yml"))

    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]
    rules = [
        {"record": f"panel{index}", "expr": query.replace("$__rate_interval", "5m")}
        for index, query in enumerate(queries)
    ]
    Path("rules").write_text(json.dumps({"groups": [{"name": "panels", "rules": rules}]}))
    must("promtool", "check", "rules", "rules")

    served = set(re.findall(r"^ckptd_\w+", page, re.MULTILINE))
    used = "".join([*queries, (MONITORING / "alerts.yml").read_text()])
    assert set(re.findall(r"ckptd_\w+", used)) <= served
    manual = (CHECKOUT / "docs/monitoring.md").read_text()
    names = re.findall(r"^# TYPE ckptd_(\w+)", page, re.MULTILINE)
    assert [name for name in names if f"`{name}`" not in manual] == []


def test_health_and_reflection_need_no_token():
    must(*CKPTD, "token", "nobody", "--tokens", "tokens", "--read", "/")
    with Server(Path("store"), "--tokens", "tokens") as server, channel_to(server) as channel:
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        assert Message(check(b"", timeout=60)).get(1) == 1
        reflect = channel.stream_stream(
            "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo"
        )
        listed, described = reflect(iter([encode((7, "")), encode((4, "ckptd.v1.Control"))]))
        assert b"ckptd.v1.Control" in listed
        assert b"BeginSaveRequest" in described


def test_a_server_that_drains_is_not_serving(server):
    with channel_to(server) as channel:
        begin(channel, "run", 1)
        server.process.send_signal(signal.SIGTERM)
        check = channel.unary_unary("/grpc.health.v1.Health/Check")
        eventually(lambda: Message(check(b"", timeout=60)).get(1) == 2)


def test_a_saves_lines_have_its_id():
    with Watched() as server:
        report = save(f'{server.url}/"é"', step=5)
        lines = [line for line in server.log() if line.get("save") == report.id]
    assert [(line["outcome"], line["run"], line["step"]) for line in lines] == [
        ("begun", '"é"', 5),
        ("durable", '"é"', 5),
    ]
    assert all(line.keys() >= {"time", "level", "message"} for line in server.log())


def test_a_metrics_port_in_use_stops_start_up(server):
    Path("empty").mkdir()
    refused = call(
        *CKPTD, "--data-dir", "empty", "--listen=127.0.0.1:0", "--metrics-listen", server.address
    )
    assert refused.returncode == 1
    assert "--metrics-listen: cannot listen" in refused.stderr


def test_ls_shows_sizes_pins_and_saves_in_flight(server):
    url = f"{server.url}/run"
    for step in (1, 2):
        save(url, step)
    ckpt("pin", f"{url}@1")
    with channel_to(server) as channel:
        session = begin(channel, "run", 3)
        text, runs = must(*CKPT, "ls", url), must(*CKPT, "ls", server.url)
        listed = ckpt("ls", url)
        channel.unary_unary("/ckptd.v1.Control/End")(encode((1, session)), timeout=60)
    assert re.search(r"^1 +\d+ s +1(\.0+)? MiB .* pinned", text, re.MULTILINE), text
    assert re.search(r"^3 +\d+ s +2 +saving", text, re.MULTILINE), text
    assert re.search(r"2(\.0+)? MiB of checkpoints take 1(\.\d+)? MiB on disk", text), text
    assert re.search(r"^2 +1 +2 +\d+ s .* 3 +run$", runs, re.MULTILINE), runs
    assert [(one["step"], one["world_size"]) for one in listed["saves"]] == [(3, 2)]
    assert ckpt("ls", url)["saves"] == []
