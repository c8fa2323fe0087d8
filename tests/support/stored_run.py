"""What the stored run of format version 1 holds."""

import numpy as np
from trainers import FIXTURES

FIXTURE = FIXTURES / "format-1"


def tensors_at(step):
    scrambled = (np.arange(1, 2049, dtype=np.uint32) * 2654435761) ** 3
    return {
        "frozen": scrambled[:50],
        "drifting": scrambled + np.uint32(step),
        "smooth": np.arange(600, dtype=np.int32).reshape(20, 30).T * step,
        "rows": np.arange(10, dtype=np.float64).reshape(5, 2) + step,
    }


def assert_tensors(found, step):
    for name, expected in tensors_at(step).items():
        assert found[name].dtype == expected.dtype and np.array_equal(found[name], expected), name
