"""`python -m ckptd`: the commands that need PyTorch. All others belong to `ckpt`."""

from __future__ import annotations

import argparse
import importlib.util
import sys
from pathlib import Path
from typing import cast

from ._errors import Error
from ._run.options import ConnectionOptions, Credentials
from ._run.urls import require_url, split_step

_URL = "ckpt://HOST[:PORT]/RUN[@STEP], or FOLDER[@STEP]"
_NOT_TORCH = ("/", ".safetensors")
# As those of `ckpt`.
_STATUSES = {"not_found": 3, "unavailable": 4, "aborted": 4, "outcome_unknown": 4}


def _parser() -> argparse.ArgumentParser:
    shared = argparse.ArgumentParser(add_help=False)
    shared.add_argument("--transport", help="auto, rdma, shm or tcp")
    shared.add_argument("--timeout", type=float, metavar="SECONDS", help="without any progress")
    for name in Credentials.__annotations__:
        shared.add_argument(f"--{name.replace('_', '-')}", metavar="FILE")
    parser = argparse.ArgumentParser(
        "python -m ckptd", description="Moves checkpoints between ckptd and PyTorch's files."
    )
    commands = parser.add_subparsers(dest="command", required=True)
    inward = commands.add_parser("import", parents=[shared], help="store a file as a checkpoint")
    inward.add_argument(
        "path", type=Path, metavar="PATH", help="a .pt, .pth, .bin or .ckpt file, or a DCP folder"
    )
    inward.add_argument("url", metavar="URL", help=_URL)
    inward.add_argument("--overwrite", action="store_true", help="replace the step if it exists")
    outward = commands.add_parser("export", parents=[shared], help="write a checkpoint as files")
    outward.add_argument("url", metavar="URL", help=_URL)
    outward.add_argument("path", metavar="PATH", help="a new file or folder")
    outward.add_argument(
        "--format",
        choices=("torch", "dcp", "hf"),
        default="torch",
        help="a file for torch.load (the default), a DCP folder, or a folder for from_pretrained",
    )
    outward.add_argument(
        "--config", type=Path, metavar="FOLDER", help="for hf: take the config and tokenizer here"
    )
    outward.add_argument(
        "--prefix", default="", help="for hf: only the weights whose names start so, without it"
    )
    return parser


def _carry_out(given: argparse.Namespace) -> str:
    if importlib.util.find_spec("torch") is None:
        raise Error(f"{given.command} needs PyTorch; install it with pip")
    from ._files.exporting import export
    from ._files.importing import import_path

    values = {name: getattr(given, name) for name in ConnectionOptions.__annotations__}
    options = cast(ConnectionOptions, {key: one for key, one in values.items() if one is not None})
    run = split_step(given.url)[0]
    if given.command == "import":
        step = import_path(given.path, given.url, given.overwrite, options)
        return f"imported {given.path} as {run}@{step}"
    step, notes = export(
        given.url, Path(given.path), given.format, given.config, given.prefix, options
    )
    return "\nnote: ".join([f"exported {run}@{step} to {given.path}", *notes])


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    given = parser.parse_args(arguments)
    if given.command == "export" and given.format != "hf" and (given.config or given.prefix):
        parser.error("--config and --prefix go with --format hf")
    if given.command == "export" and given.format == "torch" and given.path.endswith(_NOT_TORCH):
        parser.error(f"{given.path} is no name for a file of torch.save's; choose another --format")
    try:
        require_url(given.url)
    except Error as error:
        parser.error(str(error))
    try:
        print(_carry_out(given))
    except (Error, OSError) as error:
        print(f"ckptd: {error}", file=sys.stderr)
        return _STATUSES.get(getattr(error, "code", ""), 1)
    return 0


if __name__ == "__main__":
    sys.exit(main())
