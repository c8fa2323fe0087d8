"""Random generators. Each is stored as its type, its seed and the bytes of its state."""

import json
import random
from typing import Any

from ckptd._core.frameworks import imported, is_torch
from ckptd._core.nodes import OPEN, Node
from ckptd._handlers.base import Handler, Packing, Unpacking

TAG = "generator"


def _record(kind: str, seed: int, state: bytes) -> dict[str, Any]:
    signed = seed - (seed >> 63 << 64)  # the format's integers are int64
    return {"type": kind, "seed": signed, "state": state}


def _as_json(state: object) -> bytes:
    return json.dumps(state, default=lambda array: array.tolist(), separators=(",", ":")).encode()


def _torch_bytes(state: Any) -> bytes:
    return bytes(state.numpy().data) if imported("numpy") else bytes(state.tolist())


def record_of(generator: Any) -> dict[str, Any]:
    """Also takes the modules `random` and `numpy.random`, which stand for their global generators."""
    if hasattr(generator, "getstate"):
        return _record("python", 0, _as_json(generator.getstate()))
    if not hasattr(generator, "get_state"):
        return _record("numpy.Generator", 0, _as_json(generator.bit_generator.state))
    if not is_torch(generator, "Generator"):
        return _record("numpy.RandomState", 0, _as_json(generator.get_state(legacy=False)))
    return _record(
        f"torch.{generator.device.type}", generator.initial_seed(), _torch_bytes(generator.get_state())
    )


def load(generator: Any, record: dict[str, Any]) -> None:
    if is_torch(generator, "Generator"):
        torch = imported("torch")
        generator.set_state(torch.frombuffer(bytearray(record["state"]), dtype=torch.uint8))
        return
    state = json.loads(record["state"])
    if hasattr(generator, "setstate"):
        generator.setstate((state[0], tuple(state[1]), state[2]))
    elif not hasattr(generator, "set_state"):
        generator.bit_generator.state = state
    else:
        generator.set_state(state)


class GeneratorHandler(Handler):
    """Without a target, a generator comes back as its record."""

    def matches(self, value: Any) -> bool:
        numpy = imported("numpy.random")
        return (
            (isinstance(value, random.Random) and not isinstance(value, random.SystemRandom))
            or is_torch(value, "Generator")
            or (numpy is not None and isinstance(value, numpy.Generator | numpy.RandomState))
        )

    def pack(self, value: Any, packer: Packing) -> object:
        return Node(TAG, record_of(value))

    def describe(self, target: Any, packer: Packing) -> object:
        return Node(OPEN, None)

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        load(target, unpacker.build(node))
        return target


HANDLER = GeneratorHandler()
