"""The ranks' reductions and messages, on gloo groups of ckptd's own.

That touches no GPU, and cannot fall out of order with the job's collectives. `new_group` would never free it,
and would put the job's own numbering of groups out of step.
"""

import ctypes
import functools
from collections import deque
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from ckptd._core import network
from ckptd._core.errors import Error
from ckptd._core.frameworks import imported
from ckptd._core.rendezvous import Rendezvous

# A group that closed at once could cut off the last answer to a slower rank.
_recent_groups: deque[Any] = deque(maxlen=4)
_keep_for_good = ctypes.PYFUNCTYPE(None, ctypes.py_object)(("Py_IncRef", ctypes.pythonapi))


class GlooReduce:
    """All ranks of `parent` make it together."""

    def __init__(self, dist: Any, parent: Any) -> None:
        store = dist.distributed_c10d._get_process_group_store(parent)
        self.timeout_s = _timeout_of(parent, store).total_seconds()
        try:
            ranks = Rendezvous(store, parent.rank(), parent.size(), self.timeout_s)
            address = network.choose_address(ranks, _host_of(store))
        except RuntimeError as error:
            raise Error(f"cannot reach the job's store: {error}") from error
        self._connect = functools.partial(_connect, dist, store, ranks, address, self.timeout_s)
        self._group = self._connect(ranks.prefix)
        self._prefix = ranks.prefix
        self._options = dist.AllreduceOptions()
        self._options.reduceOp = dist.ReduceOp.MAX
        # The native code keeps the deadlines, since it knows when a slow rank is making progress.
        self._options.timeout = timedelta(days=7)

    def __call__(self, values: bytes) -> Callable[[], bytes | None]:
        return _Round(self._group, self._options, values)

    def link(self) -> "GlooLink":
        """All ranks call it together. It has its own connections, so no reduction waits behind a copy."""
        return GlooLink(self._connect(f"{self._prefix}/link"))


class GlooLink:
    """Messages between two ranks. Each method starts one, and returns a function that waits for its end."""

    # A wait that times out would close all connections.
    _FOREVER = timedelta(days=3650)

    def __init__(self, group: Any) -> None:
        self._group = group

    def send(self, rank: int, tag: int, memory: memoryview) -> Callable[[], object]:
        return functools.partial(self._group.send(_tensors(memory), rank, tag).wait, self._FOREVER)

    def receive(self, rank: int | None, tag: int, memory: memoryview) -> Callable[[], object]:
        group, tensors = self._group, _tensors(memory)
        work = group.recv_anysource(tensors, tag) if rank is None else group.recv(tensors, rank, tag)
        return functools.partial(work.wait, self._FOREVER)


def _tensors(memory: memoryview) -> list[Any]:
    torch = imported("torch")
    return [torch.frombuffer(memory, dtype=torch.uint8)]


def _timeout_of(group: Any, store: Any) -> timedelta:
    """Some back ends, such as MPI's, have none. The store has the one given to `init_process_group`."""
    backends = [group._get_backend(device) for device in group._device_types]
    timeouts: list[timedelta] = [each.options._timeout for each in backends if hasattr(each, "options")]
    return max(timeouts, default=store.timeout)


def _host_of(store: Any) -> str | None:
    while hasattr(store, "underlying_store"):
        store = store.underlying_store
    return getattr(store, "host", None)


def _connect(
    dist: Any, store: Any, ranks: Rendezvous, address: str | None, timeout_s: float, prefix: str
) -> Any:
    gloo, timeout = dist.ProcessGroupGloo, timedelta(seconds=timeout_s)
    try:
        options: Any = timeout
        if address is not None:
            options = gloo._Options()
            options._devices, options._timeout = [gloo.create_device(hostname=address)], timeout
        group = gloo(dist.PrefixStore(prefix, store), ranks.rank, ranks.size, options)
    except RuntimeError as error:
        raise Error(f"cannot reach the other ranks through gloo: {error}. {network.ADVICE}") from error
    _recent_groups.append(group)
    return group


class _Round:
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
