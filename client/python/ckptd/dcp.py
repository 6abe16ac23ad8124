"""ckptd as the storage of torch.distributed.checkpoint.

dcp.save(state, storage_writer=ckptd.dcp.Writer(url, step=100))
dcp.load(state, storage_reader=ckptd.dcp.Reader(url))
"""

from ._adapters.dcp.reader import Reader
from ._adapters.dcp.writer import Writer

__all__ = ["Reader", "Writer"]

Reader.__module__ = Writer.__module__ = __name__  # For reprs and pickles.
