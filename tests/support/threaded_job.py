"""A job whose ranks are threads of this process, so that there can be hundreds, and none imports PyTorch."""

import itertools
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any
from unittest import mock

import numpy as np
from ckptd._core.group import Place


def on_ranks(size: int, body: Callable[[int], Any]) -> list[Any]:
    """Returns each `body(rank)`. Their Checkpointers must be given `rank` and `world_size`."""
    lock = threading.Lock()
    rounds: dict[int, tuple[list[Any], threading.Event]] = {}

    def join(rank: int, world_size: int, _group: object) -> Place:
        numbers = itertools.count()

        def reduce(values: bytes) -> Callable[[], bytes | None]:
            with lock:
                rows, done = rounds.setdefault(next(numbers), ([], threading.Event()))
                rows.append(np.frombuffer(values, np.int64))
                if len(rows) == size:
                    rows[:] = [np.max(rows, axis=0)]
                    done.set()
            # It waits a little, or the threads that poll would starve those that work.
            return lambda: rows[0].tobytes() if done.wait(0.25) else None

        return Place(rank, world_size, reduce)

    with mock.patch("ckptd._group.join", join), ThreadPoolExecutor(size) as threads:
        return list(threads.map(body, range(size)))
