"""PyTorch's sizes, devices, and constants such as dtypes."""

import dataclasses
from typing import Any

from ckptd._core.errors import Error
from ckptd._core.frameworks import is_torch
from ckptd._core.nodes import Node
from ckptd._handlers.base import Packing, ValueHandler

SIZE = "value:torch.Size"
DEVICE = "value:torch.device"
CONSTANT = "value:torch.constant"


@dataclasses.dataclass(frozen=True, slots=True)
class Described:
    """One of these values by its tag and payload, for code that runs without PyTorch. It packs alike."""

    tag: str
    payload: str | tuple[int, ...]


class TorchValueHandler(ValueHandler):
    tags = (SIZE, DEVICE, CONSTANT)

    def matches(self, value: Any) -> bool:
        return isinstance(value, Described) or any(
            is_torch(value, name)
            for name in ("Size", "device", "dtype", "qscheme", "layout", "memory_format")
        )

    def pack(self, value: Any, packer: Packing) -> object:
        if isinstance(value, Described):
            return Node(value.tag, list(value.payload) if value.tag == SIZE else value.payload)
        if is_torch(value, "Size"):
            return Node(SIZE, list(value))
        if is_torch(value, "device"):
            return Node(DEVICE, str(value))
        return Node(CONSTANT, str(value).removeprefix("torch."))

    def decode(self, tag: str, payload: Any) -> Any:
        import torch

        if tag != CONSTANT:
            return torch.Size(payload) if tag == SIZE else torch.device(payload)
        constant = vars(torch).get(payload)
        if not isinstance(constant, torch.dtype | torch.qscheme | torch.layout | torch.memory_format):
            raise Error(f"this PyTorch has no {payload!r}. Upgrade it")
        return constant

    def round_trips(self, value: Any) -> bool:
        return not is_torch(value, "qscheme")


HANDLER = TorchValueHandler()
