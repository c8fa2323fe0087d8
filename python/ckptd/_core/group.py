"""How the ranks of a job reach each other: through PyTorch's process group, or JAX's coordinator."""

import array
import ctypes
import itertools
import os
import queue
import threading
from collections import Counter, deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from ckptd._core.arguments import whole_number
from ckptd._core.frameworks import imported
from ckptd._errors import Error

# Starts to find each int64's maximum over all ranks. What it returns gives None until that is done.
Reduce = Callable[[bytes], Callable[[], bytes | None]]

_jax_groups = itertools.count()
_gloo_groups: Counter[tuple[int, ...]] = Counter()
# A group that closed at once could cut off the last answer to a slower rank.
_recent_groups: deque[Any] = deque(maxlen=2)
_keep_for_good = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


@dataclass(frozen=True)
class Place:
    """None leaves it to the launcher's variables."""

    rank: int | None
    world_size: int | None
    reduce: Reduce | None = None


def _torch_distributed() -> Any:
    dist = imported("torch.distributed")
    return dist if dist is not None and dist.is_available() and dist.is_initialized() else None


def _jax_coordinator() -> Any:
    state = getattr(imported("jax._src.distributed"), "global_state", None)
    return state if state is not None and state.client is not None else None


def _checked(rank: int | None, world_size: int | None) -> Place:
    return Place(
        None if rank is None else whole_number(rank, "rank", 2**32),
        None if world_size is None else whole_number(world_size, "world_size", 2**32),
    )


def _framework_place(group: Any) -> Place | None:
    if dist := _torch_distributed():
        return Place(dist.get_rank(group), dist.get_world_size(group))
    jax = _jax_coordinator()
    return Place(jax.process_id, jax.num_processes) if jax else None


def place_of_reader(rank: int | None, world_size: int | None) -> Place:
    given = _checked(rank, world_size)
    return (_framework_place(None) or given) if rank is None and world_size is None else given


def join(rank: int | None, world_size: int | None, group: Any) -> Place:
    """All ranks call this together."""
    given = _checked(rank, world_size)
    if group is not None and not (
        _torch_distributed() and isinstance(group, _torch_distributed().ProcessGroup)
    ):
        raise Error(f"group must be a torch.distributed process group that this rank is in, not {group!r}")
    found = None if world_size == 1 else _framework_place(group)
    if found is None:
        return given
    if given.rank not in (None, found.rank) or given.world_size not in (None, found.world_size):
        raise Error(
            f"this process is rank {found.rank} of {found.world_size}. Leave out rank and world_size, "
            "pass the `group` that saves, or pass world_size=1 to save from this rank alone"
        )
    if found.world_size == 1:
        return found
    dist = _torch_distributed()
    return Place(
        found.rank, found.world_size, _torch_reduce(dist, group) if dist else _JaxReduce(_jax_coordinator())
    )


def _torch_reduce(dist: Any, group: Any) -> Reduce:
    """A gloo group of its own touches no GPU, and cannot fall out of order with the job's collectives.

    `new_group` would never free it, and would put the job's own numbering of groups out of step.
    """
    parent = dist.group.WORLD if group is None else group
    members = tuple(dist.get_process_group_ranks(parent))
    _gloo_groups[members] += 1
    prefix = f"ckptd/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{_gloo_groups[members]}"
    store = dist.PrefixStore(prefix, dist.distributed_c10d._get_process_group_store(parent))
    try:
        own = dist.ProcessGroupGloo(store, dist.get_rank(group), len(members), dist.default_pg_timeout)
    except RuntimeError as error:
        raise Error(f"cannot reach the other ranks through gloo: {error}") from error
    _recent_groups.append(own)
    options = dist.AllreduceOptions()
    options.reduceOp = dist.ReduceOp.MAX
    return lambda values: _GlooRound(own, options, values)


class _GlooRound:
    def __init__(self, group: Any, options: Any, values: bytes) -> None:
        self._group, self._buffer, self._work = group, bytearray(values), None
        torch = imported("torch")
        self._tensor = torch.frombuffer(self._buffer, dtype=torch.int64)
        self._work = group.allreduce([self._tensor], options)

    def __call__(self) -> bytes | None:
        if self._work is None or not self._work.is_completed():
            return None
        self._work.wait()  # raises if it failed
        return bytes(self._buffer)

    def __del__(self, keep_for_good: Callable[[object], object] = _keep_for_good) -> None:
        # Freeing the group would wait for the missing rank, and so keep this process from exiting.
        if self._work is not None and not self._work.is_completed():
            keep_for_good((self._group, self._work, self._tensor))


class _JaxReduce:
    """The coordinator has only blocking reads, so a thread makes them, in order."""

    _PATIENCE_MS = 24 * 3600 * 1000  # the native code keeps the deadlines

    def __init__(self, coordinator: Any) -> None:
        self._rounds: queue.SimpleQueue[tuple[bytes, Future[bytes]] | None] = queue.SimpleQueue()
        arguments = (coordinator, f"ckptd/{next(_jax_groups)}", self._rounds)
        threading.Thread(target=self._serve, args=arguments, daemon=True).start()

    def __del__(self) -> None:
        self._rounds.put(None)

    def __call__(self, values: bytes) -> Callable[[], bytes | None]:
        future: Future[bytes] = Future()
        self._rounds.put((values, future))
        return lambda: future.result() if future.done() else None

    @classmethod
    def _serve(cls, coordinator: Any, prefix: str, rounds: Any) -> None:
        client, rank = coordinator.client, coordinator.process_id

        def read(key: str) -> bytes:
            return bytes(client.blocking_key_value_get_bytes(key, cls._PATIENCE_MS))

        for number, (values, future) in enumerate(iter(rounds.get, None)):
            try:
                if rank == 0:
                    others = [
                        read(f"{prefix}/{number}/{other}") for other in range(1, coordinator.num_processes)
                    ]
                    rows = [array.array("q", row) for row in (values, *others)]
                    result = array.array("q", map(max, *rows)).tobytes()
                    client.key_value_set_bytes(f"{prefix}/{number}/all", result)
                    client.key_value_delete(f"{prefix}/{number - 1}/")  # every rank is past it
                else:
                    client.key_value_set_bytes(f"{prefix}/{number}/{rank}", values)
                    result = read(f"{prefix}/{number}/all")
                future.set_result(result)
            except Exception as error:
                future.set_exception(error)
