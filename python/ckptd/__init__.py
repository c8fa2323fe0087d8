"""Checkpoints for machine-learning training: a snapshot at every step, in shared memory."""

import sys as _sys

from ckptd._checkpointer import Checkpointer, Save
from ckptd._collection import Collection, Suite
from ckptd._core import group as _group  # noqa: F401  (programs that run ranks as threads replace its `join`)
from ckptd._core.errors import CorruptCheckpoint, Error, StateMismatch
from ckptd._core.history import CheckpointInfo, RunHistory
from ckptd._core.shards import DeviceMesh, DistributedCheckpoint, PerRank, Replicated, Shard, even_split
from ckptd._exchange.commands import export_checkpoint, import_checkpoint
from ckptd._follow import follow
from ckptd._handlers.kinds.global_rng import Rng
from ckptd._handlers.kinds.graphs import Graph
from ckptd._handlers.kinds.modules import Trainable
from ckptd._handlers.kinds.registered import register
from ckptd._native import VERSION
from ckptd._output import RunOutput
from ckptd._restore import Restored, load

__version__: str = VERSION

# Checkpoints and pickles name a class by its module, and those of release 0.1 must still find theirs.
for _stored_name, _class in {
    "_errors": Error,
    "_graph": Graph,
    "_history": CheckpointInfo,
    "_rng": Rng,
    "_shards": Shard,
    "_torch": Trainable,
}.items():
    _sys.modules[f"{__name__}.{_stored_name}"] = _sys.modules[_class.__module__]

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
    "Replicated",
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
    "follow",
    "import_checkpoint",
    "load",
    "register",
]
