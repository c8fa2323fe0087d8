"""PyTorch Lightning: `Trainer(plugins=[CheckpointIO()])`."""

from ckptd.integrations._kit import versions

versions.require(__name__, torch="2.4", lightning="2.4")

from ckptd.integrations.lightning._callback import ModelCheckpoint
from ckptd.integrations.lightning._plugin import CheckpointIO
from ckptd.integrations.lightning._pointers import _follow_pointer  # noqa: F401  (stored files name it)
from ckptd.integrations.lightning._strategy import FSDPStrategy, ModelParallelStrategy

__all__ = ["CheckpointIO", "FSDPStrategy", "ModelCheckpoint", "ModelParallelStrategy"]
