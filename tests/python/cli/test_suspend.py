"""`ckpt run` as the wheel has it, on the fake driver. tests/preload has the other cases."""

import contextlib
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import _ckptd_native
from support import CHECKOUT, CKPT, Server, call, ckpt, eventually, must, needs_root

NATIVE = Path(_ckptd_native.__file__).parent
JOB = CHECKOUT / "bazel-bin/tests/preload/job"

pytestmark = pytest.mark.skipif(
    not (NATIVE / "lib/libckpt_run.so").exists(), reason="it was built without the CUDA Toolkit"
)

# It loads the package only after its first suspend.
LATE_IMPORT = """
import ctypes, sys
cuda, context, address = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p(), ctypes.c_void_p()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
assert cuda.cuCtxPushCurrent_v2(context) == cuda.cuMemAlloc_v2(ctypes.byref(address), 1 << 22) == 0
ctypes.memmove(address, b"kept", 4)
print(flush=True)
while input() == "save":
    import ckptd
    with ckptd.open(sys.argv[1]) as run:
        run.save({"text": ctypes.string_at(address, 4)}, 1)
        print(run.load()["text"].decode(), flush=True)
"""


@pytest.fixture
def fake_driver(tmp_path, monkeypatch):
    (tmp_path / "fake").mkdir()
    monkeypatch.setenv("FAKE_CUDA", str(tmp_path / "fake"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(CHECKOUT / "bazel-bin/tests/support/cuda"))


@contextlib.contextmanager
def started(*command):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, **pipes) as process:
        try:
            yield process
        finally:
            process.kill()


def await_rounds(job):
    path = Path(f"fake/{job.pid}/rounds0")
    eventually(path.exists)
    before = path.stat().st_size
    eventually(lambda: path.stat().st_size > before + 1)


def test_the_program_takes_the_process_over_as_it_was():
    script = """{
        echo $$; env; ulimit -n; grep ^Sig[BI] /proc/self/status
        set -- "$@" /proc/$$/task/*; echo $#; printf '<%s>' "$1" "$2" "$3" "$4"
    } >$0; exit 7"""
    words = ["--json", "--", "a b", ""]
    seen = {}
    for name, prefix in {"plain": [], "run": [NATIVE / "bin/ckpt", "run", "--"]}.items():
        with started(*prefix, "sh", "-c", script, name, *words) as process:
            assert process.wait() == 7
        pid, *seen[name] = Path(name).read_text().splitlines()
        assert pid == str(process.pid)
    seen["run"].remove(f"LD_PRELOAD={NATIVE}/lib/libckpt_run.so")
    assert seen["run"] == seen["plain"]
    assert must(*CKPT, "run", "printenv", "-0", "LD_PRELOAD", LD_PRELOAD="libm.so.6").endswith(
        "libckpt_run.so:libm.so.6\0"
    )


def test_there_is_no_driver_where_there_was_none():
    script = "import ctypes; print(hasattr(ctypes.CDLL(None), 'cuInit'))"
    assert must(*CKPT, "run", "--", sys.executable, "-c", script) == "False\n"


@pytest.mark.parametrize(
    ("words", "status", "text"),
    [
        (["run"], 2, "COMMAND"),
        (["run", "--"], 2, "COMMAND"),
        (["--json", "run", "true"], 2, "run takes no options"),
        (["run", "--", "no-such-program"], 127, 'cannot run "no-such-program"'),
        (["run", "--", "/dev/null"], 126, "Permission denied"),
    ],
)
def test_a_wrong_command_is_named(words, status, text):
    ended = call(*CKPT, *words)
    assert (ended.returncode, text in ended.stderr) == (status, True), ended.stderr


@pytest.mark.usefixtures("fake_driver")
def test_a_copy_in_any_folder_suspends_a_program_that_imports_the_package_later(url):
    shutil.copytree(NATIVE, "with a space")
    command = ["with a space/bin/ckpt", "run", sys.executable, "-c", LATE_IMPORT, f"{url}-own"]
    with started(*command) as job:
        job.stdout.readline()
        assert ckpt("suspend", str(job.pid), url)["bytes"] == 1 << 22
        ckpt("resume", str(job.pid))
        print("save", file=job.stdin, flush=True)
        assert job.stdout.readline() == "kept\n"


@pytest.mark.usefixtures("fake_driver")
def test_the_process_takes_the_commands_token(tmp_path):
    Path("elsewhere").mkdir()
    Path("token").write_text(
        must(NATIVE / "bin/ckptd", "token", "job", "--tokens=tokens", "--write=/")
    )
    with (
        Server(tmp_path / "store", "--tokens", "tokens") as server,
        started(*CKPT, "run", "env", "-C", "elsewhere", JOB) as job,
    ):
        await_rounds(job)
        suspend = [*CKPT, "suspend", str(job.pid), f"{server.url}/run"]
        piped = call("bash", "-c", '"$@" --token-file <(cat token)', "bash", *suspend)
        assert "must be a file, since the process reads it" in piped.stderr
        must(*suspend, CKPT_TOKEN_FILE="token")
        assert "stays suspended" in call(*CKPT, "resume", str(job.pid)).stderr
        ckpt("resume", str(job.pid), "--token-file", "token")
        await_rounds(job)


@needs_root
@pytest.mark.usefixtures("fake_driver")
def test_another_user_cannot_ask_even_if_it_finds_the_socket(tmp_path):
    nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
    nobody += [f"--{kind}-caps=+dac_read_search,+sys_ptrace" for kind in ("inh", "ambient")]
    with Server(tmp_path / "store", "--insecure") as server, started(*CKPT, "run", JOB) as job:
        await_rounds(job)
        ended = call(*nobody, NATIVE / "bin/ckpt", "suspend", str(job.pid), f"{server.url}/run")
        assert "only its own user, or root" in ended.stderr
        assert "libckpt.so" not in Path(f"/proc/{job.pid}/maps").read_text()
        assert not os.path.exists(f"fake/{job.pid}/calls")
