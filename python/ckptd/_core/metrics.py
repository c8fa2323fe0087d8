"""Reads metrics without making the trainer's thread wait for a GPU."""

from collections.abc import Callable, Mapping
from typing import Any

from ckptd import _native
from ckptd._core.arguments import brief, list_size
from ckptd._core.errors import Error
from ckptd._core.frameworks import imported, is_dtensor, is_jax_array, is_torch

Metrics = dict[str, float | list[float]]


def _number(name: str, value: Any) -> float | list[float]:
    try:
        if hasattr(value, "tolist"):
            value = value.tolist()
        if isinstance(value, str | bytes):
            raise TypeError
        return [float(item) for item in value] if isinstance(value, list | tuple) else float(value)
    except (TypeError, ValueError, OverflowError):
        raise Error(
            f"metric {brief(name)} must be a number or a list of numbers, not {brief(value)}. "
            "Other values go in `metadata`"
        ) from None


def _count(value: Any) -> int:
    """How many numbers a metric holds, found without reading them."""
    if isinstance(value, float | int):
        return 1
    if not isinstance(value, list | tuple):
        return max(list_size(value), 1) if hasattr(value, "tolist") else 1
    if len(value) > _native.MAX_METRIC_VALUES:
        return len(value)
    return max(sum(1 if isinstance(item, list | tuple) else _count(item) for item in value), 1)


class Reading:
    """One step's metrics: those known at once, and those still on their way from a device."""

    def __init__(self, metrics: Mapping[str, Any] | None) -> None:
        self.known: Metrics = {}
        self._late: dict[str, Any] = {}
        self._queries: list[Callable[[], bool]] = []
        self._waits: list[Callable[[], object]] = []
        if metrics is not None and not isinstance(metrics, Mapping):
            raise Error(
                f"metrics must be a dict such as {{'loss': loss}}, not a {type(metrics).__qualname__}"
            )
        numbers = name_bytes = 0
        for key, value in (metrics or {}).items():
            if value is None:
                continue
            name = brief(key) if isinstance(key, int) and key.bit_length() >= 1000 else str(key)
            numbers, name_bytes = numbers + _count(value), name_bytes + len(name)
            if numbers > _native.MAX_METRIC_VALUES or name_bytes > _native.MAX_METRIC_NAME_BYTES:
                raise Error(
                    f"with {brief(name)}, the metrics exceed the limit of {_native.MAX_METRIC_VALUES} "
                    f"numbers or {_native.MAX_METRIC_NAME_BYTES >> 10} KiB of names. "
                    "Put large values in the state"
                )
            name, before = name.encode(errors="backslashreplace").decode(), len(self._waits)
            sent = (
                [self._send(item) for item in value] if isinstance(value, list | tuple) else self._send(value)
            )
            if len(self._waits) == before:
                self.known[name] = _number(name, sent)
            else:
                self._late[name] = sent

    def _send(self, value: Any) -> Any:
        """Starts a device value's copy to the host, behind the work that computes it."""
        if isinstance(value, float | int):
            return value
        if is_dtensor(value):  # a collective unless it is replicated: a rank's own part is not the metric
            value = value.detach().full_tensor()
        if is_torch(value, "Tensor"):
            value = value.detach()
            if value.is_cuda:
                cuda = imported("torch").cuda
                stream, event = cuda.current_stream(value.device), cuda.Event()
                value = value.to("cpu", non_blocking=True)
                event.record(stream)
                self._queries.append(event.query)
                self._waits.append(event.synchronize)
        elif is_jax_array(value) and not value.is_ready():
            value = value.copy()  # the next step may donate it
            self._queries.append(value.is_ready)
            self._waits.append(value.block_until_ready)
        return value

    @property
    def has_late(self) -> bool:
        return bool(self._late)

    def has_arrived(self) -> bool:
        return all(query() for query in self._queries)

    def late(self) -> Metrics:
        """Waits for them, which costs nothing once `has_arrived` or the state has been captured."""
        for wait in self._waits:
            wait()
        return {name: _number(name, value) for name, value in self._late.items()}
