"""Checkpoints for machine-learning training: a snapshot at every step, in shared memory."""

from ckptd._checkpointer import Checkpointer, Save
from ckptd._collection import Collection, Suite
from ckptd._errors import CorruptCheckpoint, Error, StateMismatch
from ckptd._exchange import export_checkpoint, import_checkpoint
from ckptd._graph import Graph
from ckptd._history import CheckpointInfo, RunHistory
from ckptd._native import VERSION
from ckptd._output import RunOutput
from ckptd._restore import Restored, load
from ckptd._rng import Rng
from ckptd._shards import DeviceMesh, DistributedCheckpoint, PerRank, Shard, even_split
from ckptd._torch import Trainable
from ckptd._values import register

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
