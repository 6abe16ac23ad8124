"""Everything that opens a run takes the same options, and refuses others by name."""

import pytest
import torch

import ckptd
from support import steps

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is disabled")


def with_open(url, step, **options):
    with ckptd.open(url, **options) as run:
        run.save({"w": torch.ones(2)}, step)


def with_checkpointer(url, step, **options):
    with ckptd.torch.Checkpointer(url, model=torch.nn.Linear(2, 2), **options) as saver:
        saver.resume()
        saver.save(step)


def with_writer(url, step, **options):
    writer = ckptd.dcp.Writer(url, step, **options)
    torch.distributed.checkpoint.async_save({"w": torch.ones(2)}, storage_writer=writer).result()


SAVERS = [with_open, with_checkpointer, with_writer]


@pytest.mark.parametrize("save", SAVERS)
def test_the_options_reach_the_library(url, save):
    options = {"keep_last": 1, "group": None, "transport": "tcp", "timeout": 30, "tls_ca": None}
    for step in (1, 2):
        save(url, step, **options, incremental=False, gpu_budget=0, host_budget=0)
    assert steps(url) == [2]
    with pytest.raises(TypeError, match="keep_last must be an int"):
        save(url, 3, keep_last="1")
    with pytest.raises(ValueError, match="timeout is 0"):
        save(url, 3, timeout=0)


@pytest.mark.parametrize("save", SAVERS)
@pytest.mark.parametrize("name", ["keep_lats", "must_resume"])
def test_an_unknown_option_is_named(url, save, name):
    with pytest.raises(TypeError, match=f"unexpected keyword argument '{name}'.* keep_last"):
        save(url, 1, **{name: 1})


def test_a_reader_takes_no_option_for_saving(url):
    with pytest.raises(TypeError, match="unexpected keyword argument 'keep_last'"):
        ckptd.dcp.Reader(url, keep_last=1)
