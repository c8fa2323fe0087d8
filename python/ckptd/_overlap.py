"""For `capture = "overlap"`: the tensors that only an optimizer's step writes, and the fence before it."""

import functools
import importlib
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ckptd._core.frameworks import imported
from ckptd._handlers.kinds.dtensors import local_tensor

if TYPE_CHECKING:
    from ckptd._native import Client

_in_flight: set["Client"] = set()
# The optimizers that were seen to end a step, and have not begun another. A save from within a step comes
# after its fence, and some optimizers run no hooks at all.
_between_steps: "weakref.WeakSet[Any]" = weakref.WeakSet()


class Guard:
    """The tensors of one save that may be copied after it has returned."""

    def __init__(self) -> None:
        self.ranges: list[tuple[int, int]] = []
        """Addresses and sizes."""
        self._versions: list[tuple[Any, int, str]] = []
        # A tensor may be given another storage, which must not free this one.
        self._storages: list[tuple[Any, int, str]] = []

    def watch(self, optimizer: Any, tensors: Iterable[tuple[Any, str]]) -> None:
        """Takes the tensors that only this optimizer's step writes, each with a description."""
        install_hooks()
        if optimizer in _between_steps:
            for tensor, label in tensors:
                self._add(tensor, label)

    def _add(self, tensor: Any, label: str) -> None:
        torch = imported("torch")
        local = local_tensor(tensor)
        if type(local) not in (torch.Tensor, torch.nn.Parameter) or local.layout != torch.strided:
            return
        if local.is_inference() or not (local.is_cuda or local.is_cpu):
            return
        self.ranges.append((local.data_ptr(), local.nbytes))
        storage = local.untyped_storage()
        self._storages.append((storage, storage.data_ptr(), label))
        self._versions.append((local, local._version, label))
        if local is not tensor:
            self._versions.append((tensor, tensor._version, label))

    def find_change(self) -> str:
        written = (label for tensor, version, label in self._versions if tensor._version != version)
        moved = (label for storage, address, label in self._storages if storage.data_ptr() != address)
        return next(written, "") or next(moved, "")


def fence_before_next_step(client: "Client") -> None:
    _in_flight.add(client)


def _before_step(optimizer: Any, *_: object) -> None:
    for client in tuple(_in_flight):
        client.fence()
        _in_flight.discard(client)
    _between_steps.discard(optimizer)


def _after_step(optimizer: Any, *_: object) -> None:
    _between_steps.add(optimizer)


@functools.cache
def install_hooks() -> None:
    """For all optimizers: these run around their own hooks, and leave them fit to be copied or pickled."""
    module, uncompiled = importlib.import_module("torch.optim.optimizer"), imported("torch").compiler.disable
    module.register_optimizer_step_pre_hook(uncompiled(_before_step))
    module.register_optimizer_step_post_hook(uncompiled(_after_step))
