"""Random generators. Each is stored as its type, its seed and the bytes of its state."""

import importlib.util
import json
import random
import warnings
from typing import Any

from ckptd._core.frameworks import imported, is_torch
from ckptd._core.nodes import OPEN, Node
from ckptd._handlers.base import ObjectHandler, Packing, Unpacking

TAG = "generator"
_IS_OBJECT = "is_object"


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


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and isinstance(value.get("state"), bytes) and "type" in value


def _algorithm(record: dict[str, Any]) -> tuple[str, str]:
    """A generator can load only the states that have its own."""
    kind = record["type"]
    return kind, json.loads(record["state"])["bit_generator"] if kind.startswith("numpy.") else ""


def _blank_for(record: dict[str, Any]) -> Any:
    """A generator that can load the record. None if this machine lacks its library, algorithm or device."""
    kind, bits = _algorithm(record)
    library, _, name = kind.partition(".")
    if library == "python":
        return random.Random()
    if library not in ("numpy", "torch") or importlib.util.find_spec(library) is None:
        return None
    if library == "torch":
        import torch

        return (
            torch.Generator(name) if name == "cpu" or (name == "cuda" and torch.cuda.is_available()) else None
        )
    import numpy as np

    if bits not in ("MT19937", "PCG64", "PCG64DXSM", "Philox", "SFC64"):
        return None
    return (np.random.Generator if name == "Generator" else np.random.RandomState)(getattr(np.random, bits)())


def _generator_from(record: dict[str, Any]) -> Any:
    generator = _blank_for(record)
    if generator is None:
        warnings.warn(f"no {record['type']} generator can be made here, so its state is a dict", stacklevel=1)
        return record
    load(generator, record)
    return generator


class GeneratorHandler(ObjectHandler):
    """Without a target, a generator object is made anew. The global ones come back as their records."""

    tags = (TAG,)

    def matches(self, value: Any) -> bool:
        numpy = imported("numpy.random")
        return (
            (isinstance(value, random.Random) and not isinstance(value, random.SystemRandom))
            or is_torch(value, "Generator")
            or (numpy is not None and isinstance(value, numpy.Generator | numpy.RandomState))
        )

    def pack(self, value: Any, packer: Packing) -> object:
        return Node(TAG, {**record_of(value), _IS_OBJECT: True})

    def describe(self, target: Any, packer: Packing) -> object:
        return Node(OPEN, None)

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        record = unpacker.build(node.payload if isinstance(node, Node) and node.tag == TAG else node)
        if not _is_record(record):
            return record
        if _algorithm(record) != _algorithm(record_of(target)):
            return _generator_from(record)
        load(target, record)
        return target

    def decode(self, tag: str, payload: Any) -> Any:
        return _generator_from(payload) if _is_record(payload) and payload.get(_IS_OBJECT) else payload


HANDLER = GeneratorHandler()
