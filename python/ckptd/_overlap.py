"""Lets `save` return before the copy is done, under `capture = "overlap"`.

Only an optimizer's step writes its parameters and their state. So those are copied in the background, and a
hook makes the next step wait for the copy: that is the fence.
"""

import functools
import importlib
import weakref
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from ckptd._core.frameworks import imported
from ckptd._handlers.kinds.dtensors import local_tensor

if TYPE_CHECKING:
    from ckptd._native import Client

_in_flight: set["Client"] = set()  # those with a copy that the next step must wait for
# The optimizers that were seen to end a step, and have not begun another. Only these are sure to reach the
# fence before they write: a step that is under way has passed it, and some optimizers run no hooks at all.
_between_steps: "weakref.WeakSet[Any]" = weakref.WeakSet()


class Guard:
    """The tensors of one save that may be copied after it has returned."""

    def __init__(self) -> None:
        self.ranges: list[tuple[int, int]] = []
        """Their addresses and sizes, for the native code."""
        self._versions: list[tuple[Any, int, str]] = []
        # Holding each storage keeps its memory alive, even if its tensor is given another during the copy.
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
        """Describes a tensor that was written or moved since the save. Empty if there is none."""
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
    """Global hooks, which run outside an optimizer's own, and do not keep it from being pickled."""
    module, uncompiled = importlib.import_module("torch.optim.optimizer"), imported("torch").compiler.disable
    module.register_optimizer_step_pre_hook(uncompiled(_before_step))
    module.register_optimizer_step_post_hook(uncompiled(_after_step))
