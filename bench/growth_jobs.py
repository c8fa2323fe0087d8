"""The work that bench/growth.py measures. Each job runs in a new process, which does not import PyTorch."""

import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ckptd
import numpy as np

sys.path.append(str(Path(__file__).parents[1] / "tests/support"))
from threaded_job import on_ranks

# Nothing is written or removed unless a job asks for it.
CONFIG: dict[str, Any] = {
    "policy": {"every": 0, "interval": "off", "health": False},
    "retention": {"keep_last": 1_000_000},
}
LAST_COMMITS = 20


@dataclass
class Cost:
    seconds: float = 0  # of the processor
    memory_bytes: float = 0  # at the peak, beyond what the process held before


def _status_bytes(pid: int | str, field: str) -> int:
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return 1024 * next(int(line.split()[1]) for line in lines if line.startswith(field))


@contextmanager
def measured(pid: int | None = None) -> Iterator[Cost]:
    """What the block costs that process, or this one. The pages of the rings count too."""
    name = pid or "self"
    # The number that clock_getcpuclockid gives. /proc has the same time, but in steps of 10 ms.
    clock = ~pid << 3 | 2 if pid else time.CLOCK_PROCESS_CPUTIME_ID
    Path(f"/proc/{name}/clear_refs").write_text("5")  # forgets the peak so far
    cost, before_bytes, before_s = Cost(), _status_bytes(name, "VmRSS"), time.clock_gettime(clock)
    yield cost
    cost.seconds = time.clock_gettime(clock) - before_s
    cost.memory_bytes = _status_bytes(name, "VmHWM") - before_bytes


def expert_name(index: int) -> str:
    layer, expert = divmod(index, 1152)
    return f"model.language_model.layers.{layer}.mlp.experts.{expert}.down_proj.weight.exp_avg"


def save_experts(directory: Path, tensors: int, ranks: int) -> Cost:
    """Commits twice, so that the second has a parent. A tenth of the tensors change in between."""
    values = np.arange(tensors, dtype=np.int32)
    states = [{expert_name(i): values[i : i + 1] for i in range(r, tensors, ranks)} for r in range(ranks)]

    def body(rank: int) -> None:
        with ckptd.Checkpointer(directory, rank=rank, world_size=ranks, config=CONFIG) as checkpointer:
            checkpointer.save(1, states[rank], persist=True).wait()
            values[rank :: 10 * ranks] *= -1
            checkpointer.save(2, states[rank], persist=True).wait()

    with measured() as cost:
        on_ranks(ranks, body)
    return cost


def load_experts(directory: Path, tensors: int, ranks: int, by_key: bool) -> Cost:
    """Loads all, or every other tensor by its key, and checks them."""
    indices = range(0, tensors, 2 if by_key else 1)
    keys = [expert_name(i) for i in indices] if by_key else None
    with measured() as cost:
        state = ckptd.load(directory, keys=keys).state
    for i in indices:
        if state[expert_name(i)][0] != (-i if i % (10 * ranks) < ranks else i):
            raise RuntimeError(f"{expert_name(i)} did not come back as it was saved")
    return cost


def save_shards(directory: Path, ranks: int) -> None:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))

    def body(rank: int) -> None:
        with ckptd.Checkpointer(directory, rank=rank, world_size=ranks, config=CONFIG) as checkpointer:
            for step in (1, 2):
                own = ckptd.Shard(np.full(4, 2 * rank + step), (4 * ranks,), (4 * rank,))
                checkpointer.save(step, {"w": own, "replica": np.arange(9)}, persist=True).wait()

    on_ranks(ranks, body)


def grow(directory: Path, checkpoints: int, daemon: int) -> Cost:
    """Adds one array at each checkpoint. Returns the daemon's time for a late commit, and its memory."""
    arrays: list[Any] = []

    def commit(count: int) -> None:
        for _ in range(count):
            arrays.append(np.random.random(512))
            checkpointer.save(len(arrays), arrays, persist=True).wait()

    with ckptd.Checkpointer(directory, config=CONFIG) as checkpointer:
        before_bytes = _status_bytes(daemon, "VmRSS")
        commit(checkpoints - LAST_COMMITS)
        with measured(daemon) as cost:
            commit(LAST_COMMITS)
        return Cost(cost.seconds / LAST_COMMITS, _status_bytes(daemon, "VmHWM") - before_bytes)


def list_history(directory: Path) -> Cost:
    with measured() as cost:
        ckptd.RunHistory(directory).history()
    return cost


def resume(directory: Path) -> None:
    """The first commit has the daemon read the history."""
    with ckptd.Checkpointer(directory, config=CONFIG) as checkpointer:
        restored = checkpointer.restore()
        if restored is None:
            raise RuntimeError(f"{directory} has no checkpoint")
        checkpointer.save(restored.step + 1, restored.state, persist=True).wait()
