"""Hatch's build hook: puts libckpt, ckptd, ckpt and the libraries that they need into the wheel.

The libraries get private file names and private symbol names. A training process may have loaded
another gRPC, protobuf or OpenSSL, and the loader would otherwise mix the two. rdma-core is the
exception: the machine's own is needed for its NICs, so the wheel's copy is only a spare.
"""

import os
import platform
import re
import shutil
import subprocess
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface

PREFIX = "ckptd_"
SYSTEM = re.compile(r"lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+)\.so")
RDMA = re.compile(r"lib(ibverbs|nl-3|nl-route-3)\.so")
OWN = ("bin/ckpt", "bin/ckptd", "lib/libckpt.so.1")
PRELOADED = "lib/libckpt_run.so"
# The oldest manylinux whose libstdc++ is that of GCC 12.
OLDEST_GLIBC = 35


def output(*command: str | Path) -> str:
    return subprocess.run(command, check=True, text=True, stdout=subprocess.PIPE).stdout


def defined_symbols(files: Iterable[Path]) -> set[str]:
    listing = output("nm", "--dynamic", "--defined-only", *files)
    return set(re.findall(r"^\w+ [^A] ([^@\s]+)", listing, re.MULTILINE))


def copy(source: Path, target: Path) -> Path:
    target.parent.mkdir(parents=True, exist_ok=True)
    shutil.copyfile(source, target)
    target.chmod(0o755)
    return target


def copy_licenses(libraries: Iterable[Path], folder: Path) -> None:
    if shutil.which("dpkg-query") is None:
        return
    folder.mkdir()
    owners = output("dpkg-query", "--search", *(f"*/{path.resolve().name}" for path in libraries))
    for package in {line.partition(":")[0] for line in owners.splitlines()}:
        if (text := Path("/usr/share/doc", package, "copyright")).exists():
            shutil.copyfile(text, folder / package)


def bundle(dist: Path, native: Path) -> None:
    listing = output("ldd", *(dist / name for name in OWN))
    needed = {name: Path(path) for name, path in re.findall(r"(\S+) => (/\S+)", listing)}
    system = {name: path for name, path in needed.items() if SYSTEM.match(name)}
    spare = {name: path for name, path in needed.items() if RDMA.match(name)}
    private = {name: needed[name] for name in needed.keys() - system.keys() - spare.keys()}
    for name, path in spare.items():
        copy(path, native / "spare" / name)
    copy_licenses([*spare.values(), *private.values()], native / "licenses")

    files = [copy(dist / name, native / name) for name in OWN]
    output("strip", *files)
    if (dist / PRELOADED).exists():  # Only with GPU support. It needs none of the others.
        output("strip", copy(dist / PRELOADED, native / PRELOADED))
    for name, path in private.items():
        files.append(copy(path, native / "lib" / (PREFIX + name)))
        output("patchelf", "--set-soname", PREFIX + name, files[-1])
    symbols = defined_symbols(private.values()) - defined_symbols(system.values())
    renames = native.parent / "renames"
    renames.write_text("".join(f"{symbol} {PREFIX}{symbol}\n" for symbol in sorted(symbols)))
    replacements = [word for name in private for word in ("--replace-needed", name, PREFIX + name)]
    output("patchelf", "--rename-dynamic-symbols", renames, *files)
    output("patchelf", *replacements, *files)
    output("patchelf", "--set-rpath", "$ORIGIN/../lib", *files)


def platform_tag(native: Path) -> str:
    files = [path for folder in ("bin", "lib", "spare") for path in (native / folder).iterdir()]
    minors = re.findall(r"GLIBC_2\.(\d+)", output("objdump", "--private-headers", *files))
    return f"manylinux_2_{max(OLDEST_GLIBC, *map(int, minors))}_{platform.machine()}"


class Hook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        if version == "editable":
            raise RuntimeError("ckptd has no editable install; run `pip install .` again instead")
        self._scratch = tempfile.TemporaryDirectory()
        scratch, root = Path(self._scratch.name), Path(self.root)
        if "CKPT_ALREADY_BUILT" not in os.environ:
            environment = {**os.environ, "CKPT_OUTPUT_BASE": str(scratch / "bazel")}
            subprocess.run([root / "dev", "build"], check=True, env=environment)
        bundle(root / "dist", scratch / "native")
        build_data["force_include"][str(scratch / "native")] = "_ckptd_native"
        build_data["pure_python"] = False
        build_data["tag"] = f"py3-none-{platform_tag(scratch / 'native')}"

    def finalize(self, version: str, build_data: dict[str, Any], artifact_path: str) -> None:
        self._scratch.cleanup()
