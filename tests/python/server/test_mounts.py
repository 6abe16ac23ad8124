"""What ckptd does with a data directory whose disk comes and goes."""

import shlex

from support import CHECKOUT, CKPTD, ISOLATED, call, must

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
