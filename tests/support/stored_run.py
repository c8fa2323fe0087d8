"""What the stored runs hold, alike in each format version."""

import ckptd
import numpy as np
from trainers import FIXTURES

FIXTURE = FIXTURES / "format-1"
VERSIONS = {1: FIXTURE, 2: FIXTURES / "format-2"}


def tensors_at(step):
    scrambled = (np.arange(1, 2049, dtype=np.uint32) * 2654435761) ** 3
    return {
        "frozen": scrambled[:50],
        "drifting": scrambled + np.uint32(step),
        "smooth": np.arange(600, dtype=np.int32).reshape(20, 30).T * step,
        "rows": np.arange(10, dtype=np.float64).reshape(5, 2) + step,
    }


def part_at(step, rank, size):
    """What one rank saved."""
    state = tensors_at(step)
    if size > 1:
        offset, rows = ckptd.even_split(5, size, rank)
        state["rows"] = ckptd.Shard(state["rows"][offset : offset + rows], (5, 2), (offset, 0))
    return state | {"own": ckptd.PerRank(rank), "others": (None, True, -1, 0.5, "é", b"x", 2000 * b"y")}


def assert_tensors(found, step):
    for name, expected in tensors_at(step).items():
        assert found[name].dtype == expected.dtype and np.array_equal(found[name], expected), name
