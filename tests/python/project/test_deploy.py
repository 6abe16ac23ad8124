"""The packages, and the files in deploy/."""

import os
import re
import runpy
import shutil
import signal
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import yaml
from torch.optim.optimizer import register_optimizer_step_post_hook

import ckptd
from support import CHECKOUT, CKPTD, Server, assert_same, call, must, on_ranks, steps

# In a mount namespace, where the package's files lie over /usr.
INSTALLED = 'mount -t overlay overlay -o "lowerdir=$0/usr:/usr" /usr && exec bash -ec "$1"'
BUILDS = {
    "cmake": "cmake -S . -B out && cmake --build out && cp out/job .",
    "bazel": """
        project=$PWD && cd "$CHECKOUT" && source tools/setup.sh && find_bazel && cd "$project"
        # Only so that it builds with no network.
        sed -n '/^# Bazel/,$p' "$CHECKOUT/WORKSPACE" | sed "s|tools/|$CHECKOUT/&|" >WORKSPACE
        "${bazel[@]}" --batch --output_base="$PWD/../out" build "${bazel_flags[@]}" //:job
        cp bazel-bin/job .
    """,
}


def unpack(name, folder):
    (package,) = (CHECKOUT / "dist").glob(f"{name}_*.deb")
    must("dpkg-deb", "--extract", package, folder)
    return package


@pytest.mark.full
@pytest.mark.parametrize("system", BUILDS)
def test_a_project_with_its_own_grpc_builds_against_the_library(system, server, tmp_path):
    unpack("libckpt", "root")
    shutil.copytree(CHECKOUT / "tests/consumer", "project")
    script = f"cd project\n{BUILDS[system]}\nldd ./job\n./job {server.address} run"
    printed = must(
        *[
            "unshare",
            "--map-root-user",
            "--mount",
            "sh",
            "-c",
            INSTALLED,
            tmp_path / "root",
            script,
        ],
        CHECKOUT=str(CHECKOUT),
        no_grpc_proxy="127.0.0.1",
    )
    assert re.search(r"\slibgrpc\+\+\.so.*\sckptd_libgrpc\+\+\.so", printed, re.DOTALL), printed
    assert steps(f"{server.url}/run") == [7]


@pytest.mark.full
def test_pkg_config_finds_the_library_wherever_it_is(tmp_path):
    unpack("libckpt", "root")
    (folder,) = tmp_path.glob("root/usr/lib/*/pkgconfig")
    flags = must("pkg-config", "--cflags", "--libs", "ckpt", PKG_CONFIG_PATH=str(folder)).split()
    Path("job.c").write_text(
        "#include <ckpt/ckpt.h>\n#include <stdio.h>\nint main(void) { puts(ckpt_version()); }"
    )
    must("gcc", "job.c", *flags)
    version = must("pkg-config", "--modversion", "ckpt", PKG_CONFIG_PATH=str(folder))
    assert must("./a.out", LD_LIBRARY_PATH=str(folder.parent)) == version


@pytest.mark.full
def test_a_program_that_asks_for_the_unversioned_library_runs(tmp_path):
    unpack("libckpt", "root")
    (packaged,) = tmp_path.glob("root/usr/lib/*/libckpt.so")
    dist = CHECKOUT / "dist"
    Path("main.c").write_text("#include <ckpt/ckpt.h>\nint main() { return !ckpt_version(); }")
    must("cc", "main.c", f"-I{dist}/include", f"-L{dist}/lib", "-lckpt")
    must("patchelf", "--replace-needed", "libckpt.so.1", "libckpt.so", "a.out")
    assert must("patchelf", "--print-needed", "a.out").split()[0] == "libckpt.so"
    for folder in (dist / "lib", packaged.parent):
        must("./a.out", LD_LIBRARY_PATH=str(folder))


@pytest.mark.full
def test_the_servers_package_has_programs_that_work_and_names_what_they_need():
    package = unpack("ckptd", "root")
    needs = must("dpkg-deb", "--field", package, "Depends")
    assert all(name in needs for name in ("libgrpc++", "liburing", "librdmacm1", "libc6"))
    unit = Path("root/lib/systemd/system/ckptd.service").read_text()
    program, *flags = re.search("^ExecStart=(.*)", unit, re.MULTILINE)[1].split()
    command = [f"root{word}" if word.startswith("/") else word for word in (program, *flags)]
    with Server(Path("store"), command=command) as server:
        assert "A save will take" in must("root/usr/bin/ckpt", "doctor", server.url)


@pytest.mark.full
@pytest.mark.skipif(
    not (CHECKOUT / "dist/lib/libckpt_run.so").exists(),
    reason="it was built without the CUDA Toolkit",
)
def test_ckpt_run_finds_its_library_in_the_other_package():
    unpack("ckptd", "root")
    command = "root/usr/bin/ckpt", "run", "cat", "/proc/self/maps"
    assert "it is in the package libckpt" in call(*command).stderr
    unpack("libckpt", "root")
    assert "root/usr/lib/ckptd/lib/libckpt_run.so" in must(*command)


def test_the_services_state_lies_outside_its_data():
    unit, settings = (
        (CHECKOUT / "deploy" / name).read_text() for name in ("ckptd.service", "ckptd.conf")
    )
    state = Path("/var/lib", re.search("^StateDirectory=(.*)", unit, re.MULTILINE)[1])
    assert not state.is_relative_to(re.search("^data-dir = (.*)", settings, re.MULTILINE)[1])


@pytest.mark.parametrize("name", ["one-node.yaml", "cluster.yaml"])
def test_a_kubernetes_manifest_is_valid_and_so_are_its_flags(name):
    path = CHECKOUT / "deploy/kubernetes" / name
    assert must("kubernetes-validate", "--strict", path).count("passed") == 2
    _, workload = yaml.safe_load_all(path.read_text())
    (container,) = workload["spec"]["template"]["spec"]["containers"]
    flags = [flag.replace("$(NODE_ADDRESS)", "192.0.2.1") for flag in container["args"]]
    mounts = tuple(mount["mountPath"] for mount in container["volumeMounts"])
    assert all(path.startswith(mounts) for path in re.findall("=(/\\S+)", " ".join(flags)))
    # The package has files there, and a folder cannot be mounted on one.
    assert not any(mount.startswith("/etc/ckptd") for mount in mounts)
    # Making a token reads all flags, and opens no socket.
    must(*CKPTD, *flags, "token", "a", "--tokens", "tokens", "--read", "/")


def slurm_job(url, preempted_after):
    if preempted_after and dist.get_rank() == 1:
        updates = []

        def count(*_):
            updates.append(None)
            if len(updates) == preempted_after:
                os.kill(os.getpid(), signal.SIGTERM)

        register_optimizer_step_post_hook(count)
    train = runpy.run_path(str(CHECKOUT / "deploy/slurm/train.py"))["train"]
    return train(url, 9, torch.device("cpu"))


def test_the_slurm_job_saves_on_a_signal_and_resumes_exactly(url):
    assert on_ranks(2, slurm_job, f"{url}/preempted", 4) == [4, 4]
    assert steps(f"{url}/preempted") == [4]
    for name in ("preempted", "undisturbed"):
        assert on_ranks(2, slurm_job, f"{url}/{name}", None) == [9, 9]
    with ckptd.open(f"{url}/preempted") as one, ckptd.open(f"{url}/undisturbed") as other:
        assert_same(one.load(select="model"), other.load(select="model"))
