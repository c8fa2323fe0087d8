"""PyTorch Lightning: `Trainer(plugins=[CheckpointIO()])`."""

from ckptd.integrations.lightning._plugin import CheckpointIO
from ckptd.integrations.lightning._pointers import _follow_pointer  # noqa: F401  (stored files name it)
from ckptd.integrations.lightning._strategy import ModelParallelStrategy

__all__ = ["CheckpointIO", "ModelParallelStrategy"]
