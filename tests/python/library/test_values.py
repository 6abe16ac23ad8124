"""The small objects that real states hold."""

import argparse
import collections
import dataclasses
import datetime
import decimal
import enum
import fractions
import io
import json
import random
import sys
import types
import uuid
from pathlib import Path

import numpy as np
import pytest
import torch

import ckptd
from ckptd._leaves import values
from support import assert_same


class Color(enum.IntEnum):
    RED = 1


@dataclasses.dataclass(frozen=True, slots=True)
class Settings:
    color: Color
    sizes: tuple


@dataclasses.dataclass
class Progress:
    mean: torch.Tensor
    epoch: int = 0


Point = collections.namedtuple("Point", "x y")

EQUAL_AGAIN = [
    *(torch.bfloat16, torch.device("cuda:1"), torch.Size([2, 3]), torch.channels_last),
    *(torch.sparse_coo, torch.per_channel_affine, np.dtype(">i4"), np.dtype([("a", "f4")])),
    *(Path("é/\udcff"), bytearray(b"\0"), 1 - 2j, range(1, 9, 2), slice(None, 3), uuid.UUID(int=5)),
    *(decimal.Decimal("1.10"), fractions.Fraction(1, 3), datetime.timedelta(1, 2, 3)),
    *(datetime.date(2001, 2, 3), datetime.datetime(2001, 2, 3, 4, tzinfo=datetime.timezone.utc)),
    *(collections.deque([1, (2,)], maxlen=3), argparse.Namespace(lr=0.1, out=Path("a"))),
    *(types.SimpleNamespace(a=[1]), Color.RED, Settings(Color.RED, (1, 2)), Point(1, torch.int8)),
]


def test_they_come_back_equal_alone_and_inside_other_values(url):
    state = {"each": dict(zip(map(str, range(99)), EQUAL_AGAIN, strict=False)), "all": EQUAL_AGAIN}
    with ckptd.open(url) as run:
        run.save(state, 1)
        assert_same(run.load(), state)


def generators(seed):
    return [
        random.Random(seed),
        np.random.default_rng(seed),
        np.random.Generator(np.random.MT19937(seed)),
        np.random.Generator(np.random.Philox(seed)),
        np.random.RandomState(seed),
        torch.Generator().manual_seed(seed),
    ]


def draws(these):
    return [*(one.random() for one in these[:-1]), torch.rand(1, generator=these[-1]).item()]


def test_generators_go_on_where_they_were_and_stay_the_jobs_own(url):
    saved, ours = generators(1), generators(2)
    draws(saved)
    saved[1].spawn(2)
    with ckptd.open(url) as run:
        run.save({"all": saved, "plain": saved[:2]}, 1)
        wanted = draws(saved)
        assert draws(run.load(select="all")) == wanted
        run.restore({"all": list(ours), "plain": generators(3)[:2]})
        assert draws(ours) == wanted
        assert ours[1].spawn(1)[0].random() == saved[1].spawn(1)[0].random()
        run.restore({"all": generators(3), "plain": ours[:2]})
        assert [one.random() for one in ours[:2]] == wanted[:2]


def test_objects_that_hold_tensors_are_refilled(url):
    stream = io.BytesIO(b"abcdef")
    stream.seek(2)
    replay = collections.deque([{"x": torch.full((2,), at)} for at in range(3)], maxlen=5)
    saved = {"replay": replay, "progress": Progress(torch.ones(2), 7), "stream": stream}
    saved["by_pair"] = {(0, 1): torch.ones(1), None: 2}
    data = torch.zeros(2, dtype=torch.int64)
    ours = {"replay": collections.deque([{"x": data}], 5), "progress": Progress(torch.zeros(2))}
    ours |= {"stream": io.BytesIO(b"much longer than that"), "by_pair": {}}
    mean, state = ours["progress"].mean, dict(ours)
    with ckptd.open(url) as run:
        run.save(saved, 1)
        run.save(saved | {"by_pair": {(0, 1): torch.ones(1)}}, 2)
        run.save(saved | {"by_pair": {(0, 1): torch.ones(1)}}, 3)
        run.restore(state, 1)
        assert "replay/items/2/x" in dict(run.tensors())
    assert all(state[key] is ours[key] for key in ours)
    assert_same(list(ours["replay"]), list(replay))
    assert_same(ours["by_pair"], saved["by_pair"])
    assert (ours["progress"].epoch, mean.tolist(), ours["stream"].read()) == (7, [1, 1], b"cdef")


def test_a_class_is_never_imported_and_never_called(url, monkeypatch):
    with ckptd.open(url) as run:
        run.save({"settings": Settings(Color.RED, ())}, 1)
        monkeypatch.delitem(sys.modules, __name__)
        with pytest.raises(ckptd.Error, match="import or define that class first"):
            run.load()
    for kind in ("dataclass", "enum"):
        stored = [{"type": kind, "class": "subprocess:Popen"}, [["value", "true"]]]
        with pytest.raises(ValueError, match="of the wrong kind"):
            values.decode(json.loads(json.dumps({"object": stored})))
