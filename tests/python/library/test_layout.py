"""The package's layers import one way, and users see only its public names."""

import ast
import graphlib
import importlib.metadata
import importlib.util
import pickle
import sys
import typing
from pathlib import Path

import pytest

import ckptd
from support import must

PACKAGE = Path(ckptd.__file__).parent
# From the bottom up. Each may import those on the lines before its own.
LAYERS = [
    ["_errors", "_log"],
    ["_group", "_native"],
    ["_leaves"],
    ["_state"],
    ["_run"],
    ["_arena", "_training"],
    ["_trainers"],
    ["_adapters", "_files"],
    ["dcp", "hf", "lightning", "torch", "torchtitan", "verl", "__main__"],
    ["__init__"],
]


def imports_of(module, source, modules):
    """Those inside functions count too."""
    package = ".".join(["ckptd", *module[:-1]])
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            names = [f"{base}.{alias.name}" for alias in node.names]
        else:
            continue
        for top, *parts in (name.split(".") for name in names):
            if top == "ckptd":
                choices = tuple(parts), tuple(parts[:-1]), (*parts, "__init__")
                yield next((one for one in choices if one in modules), (*parts[:-1], "__init__"))


def faults(sources):
    graph = {module: set(imports_of(module, text, sources)) for module, text in sources.items()}
    height = {name: at for at, layer in enumerate(LAYERS) for name in layer}
    found = [f"{module[0]} is not in LAYERS" for module in graph if module[0] not in height]
    for module, imported in () if found else graph.items():
        own = 2 if module[0] == "_adapters" else 1  # No adapter imports another.
        found += [
            f"{'.'.join(module)} imports {'.'.join(other)}"
            for other in imported
            if other[:own] != module[:own] and height[other[0]] >= height[module[0]]
        ]
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        found.append(f"a cycle: {error.args[1]}")
    return found


@pytest.fixture
def sources():
    files = PACKAGE.rglob("*.py")
    return {file.relative_to(PACKAGE).with_suffix("").parts: file.read_text() for file in files}


def test_imports_point_one_way(sources):
    assert faults(sources) == []


@pytest.mark.parametrize(
    ("module", "line", "fault"),
    [
        ("_native.report", "from .._leaves import values", "imports _leaves.values"),
        ("_errors", "import ckptd", "imports __init__"),
        (
            "_adapters.vllm.loader",
            "from ..dcp.reader import Reader",
            "imports _adapters.dcp.reader",
        ),
        ("_leaves.tensors", "def late(): from . import arrays", "a cycle"),
        ("new", "", "new is not in LAYERS"),
    ],
)
def test_an_import_the_wrong_way_is_noticed(sources, module, line, fault):
    sources[tuple(module.split("."))] = line
    assert fault in "\n".join(faults(sources))


def test_a_state_with_no_tensors_does_not_import_pytorch(url):
    script = """
import sys, numpy, ckptd
with ckptd.open(sys.argv[1]) as run:
    run.async_save({"w": numpy.ones(2), "n": ckptd.PerRank(1)}, 1)
    run.restore({"w": run.load()["w"], "n": ckptd.PerRank(0)})
    list(run.tensors())
print("torch" in sys.modules)
"""
    assert must(sys.executable, "-c", script, url) == "False\n"


def test_public_classes_go_by_their_public_names():
    for module in (ckptd, ckptd.torch, ckptd.dcp):
        for name in module.__all__:
            if isinstance(public := getattr(module, name), type):
                assert repr(public) == f"<class '{module.__name__}.{name}'>"
                assert pickle.loads(pickle.dumps(public)) is public
    assert repr(ckptd.Arena) == "<class 'ckptd.Arena'>"
    assert all(map(typing.get_type_hints, (ckptd.PerRank, ckptd.Report)))


def test_the_entry_point_for_vllm_names_a_function():
    """It cannot be imported without vLLM. check_vllm.py runs it."""
    (entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="ckptd")
    assert f"\ndef {entry.attr}(" in Path(importlib.util.find_spec(entry.module).origin).read_text()
