"""Whatever a state can hold comes back, and whatever it cannot is refused by its path."""

import collections
import enum
import pickle
import re
import shutil
import sys

import numpy as np
import pytest
import torch

import ckptd
from support import assert_same, ckpt, needs_gpu, steps

DEVICES = ["cpu", pytest.param("cuda", marks=needs_gpu)]
QUANTIZED = {torch.qint8, torch.quint8, torch.qint32, torch.quint4x2, torch.quint2x4}


@pytest.fixture
def run(url, monkeypatch):
    for name in ("dumps", "loads", "Pickler", "Unpickler"):
        monkeypatch.setattr(pickle, name, None)
    with ckptd.open(url) as run:
        yield run
    monkeypatch.undo()


def random_bytes(*shape, device="cpu"):
    return torch.randint(0, 256, shape, dtype=torch.uint8).to(device)


@pytest.mark.parametrize("device", DEVICES)
def test_every_torch_dtype(run, device):
    dtypes = {value for value in vars(torch).values() if isinstance(value, torch.dtype)} - QUANTIZED

    def make():
        state = {}
        for dtype in sorted(dtypes, key=str):
            raw = random_bytes(5, 6 * dtype.itemsize, device=device)
            matrix = (raw % 2 if dtype == torch.bool else raw).view(dtype)
            state[str(dtype)] = [matrix[:2], matrix[2:4].t(), matrix[4, 2], matrix[:0]]
        return state

    state, target = make(), make()
    run.async_save(state, step=1).wait()
    assert_same(run.load(device=device), state)
    run.restore(target)
    assert_same(target, state)


@pytest.mark.parametrize("device", DEVICES)
def test_any_view_stores_only_its_own_elements(run, device):
    def views():
        def base(dtype=torch.float32):
            return torch.randn(6, 8, 10, 12, dtype=dtype, device=device)

        return {
            "slice": base()[1:3, ::2, 5],
            "permuted": base().permute(3, 0, 2, 1),
            "channels_last": base().contiguous(memory_format=torch.channels_last),
            "diagonal": base().diagonal(),
            "conjugate": base(torch.complex64)[0].conj(),
            "negative": base(torch.complex128)[0].conj().imag,
            "parameter": torch.nn.Parameter(base()[0, 0]),
            "many_dimensions": base()[0, 0, 0, :2].reshape((1,) * 20 + (2,)),
        }

    state, target = views(), views()
    state["expanded"] = torch.randn(3, 1, device=device).expand(3, 50)
    target["expanded"] = torch.empty(3, 50, device=device)
    run.async_save(state, step=1).wait()
    stored = sum(tensor["bytes"] for tensor in ckpt("show", run.url)["tensors"])
    assert stored == sum(tensor.numel() * tensor.element_size() for tensor in state.values())
    addresses = [tensor.data_ptr() for tensor in target.values()]
    run.restore(target)
    assert_same(target, state)
    assert addresses == [tensor.data_ptr() for tensor in target.values()]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_sparse_and_quantized_tensors(run):
    def make():
        dense = torch.randn(6, 8).relu()
        scales, zeros = torch.rand(6) + 0.1, torch.arange(6)
        return {
            "coo": dense.to_sparse(),
            "csr": dense.to_sparse_csr(),
            "bsc": dense.to_sparse_bsc((2, 2)),
            "per_tensor": torch.quantize_per_tensor(dense, scales[0].item(), 3, torch.qint8),
            "per_channel": torch.quantize_per_channel(dense, scales, zeros, 0, torch.quint8),
        }

    state, target = make(), make()
    run.save(state, step=1)
    assert_same(run.load(), state)
    run.restore(target)
    assert_same(target, state)


def test_every_kind_of_numpy_array(run):
    def make(seed):
        rng = np.random.default_rng(seed)
        numbers = rng.integers(0, 100, (4, 6))
        kinds = [
            "?",
            "i1",
            "u8",
            "f2",
            "g",
            "c8",
            "c16",
            ">f4",
            ">i2",
            "M8[ns]",
            "m8[s]",
            "S3",
            "U2",
        ]
        state = {kind: numbers.astype(kind) for kind in kinds}
        records = np.zeros(5, [("a", "u1"), ("b", ">f8", (2,))])
        records["b"] = rng.random((5, 2))
        return state | {
            "records": records,
            "field": records.copy()["b"],
            "reversed": numbers.copy()[::-1, ::-2],
            "fortran": np.asfortranarray(numbers),
            "scalar": np.array(rng.random()),
            "empty": np.zeros((3, 0, 2)),
        }

    state, target = make(1), make(2)
    run.save(state, step=1)
    assert_same(run.load(), state)
    run.restore(target)
    assert_same(target, state)


PLAIN = {
    "none": None,
    "bools": [True, False, 1, 0],
    "ints": (-(2**63), 2**64, -(7**9000)),
    "floats": [float("inf"), float("-inf"), float("nan"), -0.0, 5e-324, 0.1, 1.0],
    "text": "z\u00e9\n\0\ud800\U0001f600",
    "bytes": bytes(range(256)),
    "nested_bytes": [b"", b"\xff"],
    "no_bytes": b"",
    "sets": [{1, "a", (2, 3)}, frozenset({b"x"}), set()],
    "int_keys": {3: "c", 1: "a", "1": "text"},
    "ordered": collections.OrderedDict(b=1, a={"deep": [{}]}),
    "counter": collections.Counter({30: 1, 80: 2}),
    "numpy": [np.float32(0.1), np.float64(2), np.int64(-3), np.bool_(True), np.str_("x")],
    "looks_tagged": [{"int": "0x1"}],
    "empty": {"dict": {}, "list": [], "tuple": ()},
}


def test_plain_values(run):
    run.save(PLAIN, step=1)
    assert_same(run.load(), PLAIN)
    target = dict.fromkeys(PLAIN) | {
        "bools": (history := [1]),
        "int_keys": {},
        "ordered": collections.OrderedDict(b=0, a={"deep": 0}),
        "empty": {"dict": {}, "list": [1], "tuple": 0},
    }
    run.restore(target)
    assert_same(target, PLAIN)
    assert target["bools"] is history


def test_keys_stay_apart(run):
    keys = ["a/b", "a%2Fb", "", "%", ".ckpt", "1", 1, -1, "\ud800", "\0", ".."]
    state = {key: torch.tensor(at) for at, key in enumerate(keys)}
    state["a"] = {"b": (torch.ones(1), "text", [np.ones(2), 5])}
    run.save(state, step=1)
    assert_same(run.load(), state)
    names = {tensor["name"] for tensor in ckpt("show", run.url)["tensors"]}
    assert {"a%2Fb", "a/b/0", "a/b/2/0"} < names
    target = {"b": (torch.zeros(1), "", [np.zeros(2), 0])}
    run.restore(target, select="a")
    assert_same(target, state["a"])
    assert run.load(select="a%2Fb") == 0


def looped():
    value = []
    value.append(value)
    return value


@pytest.mark.parametrize(
    ("value", "path"),
    [
        (object(), "a/b"),
        ([1, {"c": print}], "a/b/1/c"),
        ([torch.ones(1), enum.IntEnum("Unnamed", "RED").RED], "a/b/1"),
        (np.array([None]), "a/b"),
        (np.ma.array([1]), "a/b"),
        (torch.ones(1, device="meta"), "a/b"),
        ({torch.ones(1): torch.ones(1)}, "a/b"),
        (looped(), "a/b"),
    ],
    ids=lambda value: type(value).__name__,
)
def test_anything_else_is_a_type_error_with_its_path(run, value, path):
    with pytest.raises(
        TypeError, match=f'^"{path}" ', check=lambda one: isinstance(one, ckptd.Error)
    ):
        run.async_save({"a": {"b": value}}, step=1)
    assert steps(run.url) == []


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"b": torch.zeros(3)},
            '"b" is float32 [2] in the checkpoint and float32 [3] in the state',
        ),
        ({"b": torch.zeros(2).half()}, "and float16 [2] in the state"),
        ({"b": 0}, '"b" is a tensor in the checkpoint and a int'),
        ({"n": torch.zeros(1)}, '"n" is a plain value in the checkpoint'),
        ({"n": ckptd.PerRank(0)}, "and per-rank in the state"),
        ({"new": {"x": 1}}, 'the checkpoint lacks "new/x"'),
        ({"opt": {}}, 'the state lacks "opt/0/m"'),
    ],
)
def test_a_mismatch_writes_nothing(run, change, message):
    run.save({"a": torch.ones(2), "b": torch.ones(2), "n": 1, "opt": {0: {"m": np.ones(1)}}}, 1)
    target = {"a": torch.zeros(2), "b": torch.zeros(2), "n": 0, "opt": {0: {"m": np.zeros(1)}}}
    with pytest.raises(ckptd.Mismatch, match=re.escape(message)):
        run.restore(target | change)
    assert not target["a"].any()


def test_relaxed_keys_go_into_the_report(run):
    run.save({"a": torch.ones(2), "old": 1}, step=7)
    target = {"a": np.zeros(2, np.float32), "new": 2}
    report = run.restore(target, strict=False)
    assert (report.step, report.missing, report.unread) == (7, ["new"], ["old"])
    assert_same(target, {"a": np.ones(2, np.float32), "new": 2})
    with pytest.raises(ckptd.Mismatch, match='has no "model"; it has "a", "old"'):
        run.load(select="model")
    with pytest.raises(ValueError, match='"a" is read-only'):
        run.restore({"a": np.broadcast_to(np.float32(0), 2)}, strict=False)


def test_tied_tensors_move_once(run):
    weight = torch.randn(1000, 100)
    assert run.save({"embed": weight, "head": weight}, step=1).bytes_sent < 1.01 * weight.nbytes
    target = torch.zeros_like(weight)
    assert run.restore({"embed": target, "head": target}).bytes_sent == weight.nbytes
    assert torch.equal(target, weight)


def test_checkpoints_pass_to_and_from_the_command(run, tmp_path):
    state = {"w": torch.randn(3, 2).bfloat16(), "sub": {"b": torch.arange(3)}, "epoch": 3}
    run.save(state, step=1)
    ckpt("pull", run.url, tmp_path / "out")
    assert "pulled from step 1" in ckpt("push", tmp_path / "out", run.url)["notes"][0]
    assert_same(run.load(step=2), state)
    shutil.rmtree(tmp_path / "out/.ckpt")
    ckpt("push", tmp_path / "out", run.url)
    assert_same(run.load(step=3), {"epoch": b"3", "sub": state["sub"], "w": state["w"]})


def test_an_interrupt_at_any_line_of_describing_a_state_leaves_nothing_stale(url):
    def interrupt_after(lines):
        left = iter(range(lines))

        def trace(frame, event, _):
            if not frame.f_code.co_filename.endswith("flatten_cache.py"):
                return None
            if event == "line" and next(left, None) is None:
                raise KeyboardInterrupt
            return trace

        return trace

    old, new = {"w": torch.ones(4)}, {"w": torch.full((9,), 3.0)}
    for lines in range(200):
        with ckptd.open(f"{url}-{lines}") as run:
            sys.settrace(interrupt_after(lines))
            try:
                run.save(old, 1)
                break
            except KeyboardInterrupt:
                pass
            finally:
                sys.settrace(None)
            run.save(new, 2)
            assert_same(run.load(2), new)
    assert 20 < lines < 199
