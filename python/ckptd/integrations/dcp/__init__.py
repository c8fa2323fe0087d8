"""torch.distributed.checkpoint: `dcp.save(state, storage_writer=StorageWriter(run, step))`."""

from ckptd.integrations._kit import versions

versions.require(__name__, torch="2.6")

from ckptd.integrations.dcp._reader import StorageReader
from ckptd.integrations.dcp._writer import StorageWriter

__all__ = ["StorageReader", "StorageWriter"]
