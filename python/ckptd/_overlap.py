"""For `capture = "overlap"`: the tensors that only an optimizer's step writes, and the fence before it."""

import functools
import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from ckptd import _dtensor, _optimizers
from ckptd._nodes import imported

if TYPE_CHECKING:
    from ckptd._native import Client

_in_flight: set["Client"] = set()


class Guard:
    """The tensors of one save that may be copied after it has returned."""

    def __init__(self) -> None:
        self.ranges: list[tuple[int, int]] = []
        """Addresses and sizes."""
        self._versions: list[tuple[Any, int, str]] = []
        self._storages: list[Any] = []  # a tensor may be given another, which must not free this one

    def add(self, optimizer: Any, names: Mapping[int, str]) -> None:
        optimizer = _optimizers.unwrapped(optimizer)
        if not getattr(type(optimizer).step, "hooked", False):
            return  # nothing would tell of its step
        for group in optimizer.param_groups:
            # A step that is replayed from a CUDA graph runs no hook either.
            for parameter in () if group.get("capturable") else group["params"]:
                name = f"the parameter {names[id(parameter)]!r}" if id(parameter) in names else "a parameter"
                self._watch(parameter, name)
                entries = optimizer.state.get(parameter)
                for value in entries.values() if isinstance(entries, dict) else ():
                    self._watch(value, f"the optimizer's state for {name}")

    def _watch(self, tensor: Any, label: str) -> None:
        torch = imported("torch")
        local = tensor._local_tensor if _dtensor.is_dtensor(tensor) else tensor
        if type(local) not in (torch.Tensor, torch.nn.Parameter) or local.layout != torch.strided:
            return
        if local.is_inference() or not (local.is_cuda or local.is_cpu):
            return
        self.ranges.append((local.data_ptr(), local.nbytes))
        self._storages.append(local.untyped_storage())
        self._versions.append((local, local._version, label))
        if local is not tensor:
            self._versions.append((tensor, tensor._version, label))

    def find_change(self) -> str:
        return next((label for tensor, version, label in self._versions if tensor._version != version), "")


def fence_before_next_step(client: "Client") -> None:
    _install_hook()
    _in_flight.add(client)


def _fence(*_: object) -> None:
    for client in tuple(_in_flight):
        client.fence()
        _in_flight.discard(client)


@functools.cache
def _install_hook() -> None:
    """One for all optimizers: it runs before their own hooks, and leaves them fit to be copied or pickled."""
    register = importlib.import_module("torch.optim.optimizer").register_optimizer_step_pre_hook
    register(imported("torch").compiler.disable(_fence))
