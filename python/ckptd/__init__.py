"""Checkpoints for machine-learning training: a snapshot at every step, in shared memory."""

from ckptd._checkpointer import Checkpointer, Save
from ckptd._collection import Collection, Suite
from ckptd._core.history import CheckpointInfo, RunHistory
from ckptd._core.shards import DeviceMesh, DistributedCheckpoint, PerRank, Shard, even_split
from ckptd._errors import CorruptCheckpoint, Error, StateMismatch
from ckptd._exchange.commands import export_checkpoint, import_checkpoint
from ckptd._handlers.kinds.global_rng import Rng
from ckptd._handlers.kinds.graphs import Graph
from ckptd._handlers.kinds.modules import Trainable
from ckptd._handlers.kinds.registered import register
from ckptd._native import VERSION
from ckptd._output import RunOutput
from ckptd._restore import Restored, load

__version__: str = VERSION

__all__ = [
    "CheckpointInfo",
    "Checkpointer",
    "Collection",
    "CorruptCheckpoint",
    "DeviceMesh",
    "DistributedCheckpoint",
    "Error",
    "Graph",
    "PerRank",
    "Restored",
    "Rng",
    "RunHistory",
    "RunOutput",
    "Save",
    "Shard",
    "StateMismatch",
    "Suite",
    "Trainable",
    "even_split",
    "export_checkpoint",
    "import_checkpoint",
    "load",
    "register",
]
