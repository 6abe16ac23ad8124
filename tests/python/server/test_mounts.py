"""What ckptd does with a data directory whose disk comes and goes."""

import shlex

from support import CHECKOUT, CKPT, CKPTD, ISOLATED, call, must

STARTS = f"""
set -e
source {shlex.quote(str(CHECKOUT))}/tools/server.sh
ip link set lo up
starts() {{
  {shlex.join(CKPTD)} --data-dir data "$@" >log 2>&1 &
  pid=$!
  if await_line '^listening on' log $pid; then kill $pid; echo -n "started "; fi
  wait $pid && echo "0" || echo "$? and left '$(ls data)'"
  rm log
}}
mkdir data
"""
UNMOUNTED = """
mount -t tmpfs disk data
starts
rm -r data/*
starts
umount data
starts
mount -t tmpfs another data
starts
umount data
starts --new-store
starts
"""


def test_an_unmounted_disk_gets_no_new_store():
    refused = "1 and left ''"
    assert must(*ISOLATED, "bash", "-c", STARTS + UNMOUNTED).splitlines() == [
        *["started 0", "started 0"],  # Empty at first, and then emptied where it is.
        *[refused, refused],
        *["started 0", "started 0"],
    ]


ONE_OF_TWO = f"""
ckpt() {{ {shlex.join(CKPT)} "$@" --timeout 2s; }}
url=ckpt://127.0.0.1
comes_to() {{
  for _ in $(seq 100); do ckpt disks $url | grep -q "second *$1" && return || sleep 0.1; done
  false
}}
status() {{ ckpt "$@" >/dev/null 2>&1 && echo 0 || echo $?; }}
mkdir second disk model
mount -t tmpfs disk disk
mount --bind disk second
{shlex.join(CKPTD)} --data-dir data,second >log 2>&1 &
await_line '^listening on' log $!
printf '\\2\\0\\0\\0\\0\\0\\0\\0{{}}' >model/model.safetensors
head -c 9M /dev/urandom >model/file
ckpt push model $url/run@1 >/dev/null
umount --lazy second
comes_to away
status verify $url/run@1
status push model $url/run@2
status verify $url/run@2
ls second
mount --bind disk second
comes_to "in use"
status verify $url/run@1
status disks $url --forget "$PWD/second"
"""


def test_a_disk_that_is_unmounted_under_a_server_is_waited_for_and_not_written_over():
    assert must(*ISOLATED, "bash", "-c", STARTS + ONE_OF_TWO).split() == ["4", "0", "0", "0", "1"]


READ_ONLY_STATE = """
export XDG_STATE_HOME=$PWD/state
mkdir state
mount -t tmpfs -o ro state state
mount -t tmpfs disk data
starts
mount -o remount,rw state
starts
mount -o remount,ro state
starts
"""


def test_a_disk_is_served_only_once_it_is_remembered():
    ends = must(*ISOLATED, "bash", "-c", STARTS + READ_ONLY_STATE).splitlines()
    assert ends[0].startswith("2 and left")
    assert ends[-2:] == ["started 0", "started 0"]


def test_new_store_cannot_stand_in_the_config_file(tmp_path):
    (tmp_path / "conf").write_text("data-dir = .\nnew-store = true\n")
    ended = call(*CKPTD, "--config", "conf")
    assert ended.returncode == 2
    assert "on the command line" in ended.stderr
