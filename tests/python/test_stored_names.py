"""The package's own classes, under the names that release 0.1 stored them by."""

import dataclasses
import pickle

import ckptd
import pytest

MODULES = {
    "ckptd._errors": ["CorruptCheckpoint", "Error", "StateMismatch"],
    "ckptd._graph": ["Graph"],
    "ckptd._history": ["CheckpointInfo", "RunHistory"],
    "ckptd._restore": ["Restored"],
    "ckptd._rng": ["Rng"],
    "ckptd._shards": ["DeviceMesh", "DistributedCheckpoint", "PerRank", "Shard"],
    "ckptd._torch": ["Trainable"],
}


@pytest.mark.parametrize("module", MODULES)
def test_a_pickle_finds_them(module):
    for name in MODULES[module]:
        assert pickle.loads(f"c{module}\n{name}\n.".encode()) is getattr(ckptd, name)


def test_one_within_a_state_comes_back_as_itself(run):
    stored = dataclasses.make_dataclass("DeviceMesh", ["axis_names", "axis_sizes"])
    stored.__module__ = "ckptd._shards"
    ckptd.Checkpointer(run).finish(1, {"mesh": stored(("x",), (2,))})
    assert ckptd.load(run).state == {"mesh": ckptd.DeviceMesh(("x",), (2,))}
