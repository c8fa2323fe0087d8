"""Random generators. Each is stored as its type, its seed and the bytes of its state."""

import importlib
import json
import random
from typing import Any

from ckptd._core.frameworks import imported, is_torch


def _record(kind: str, seed: int, state: bytes) -> dict[str, Any]:
    return {"type": kind, "seed": seed - (seed >> 63 << 64), "state": state}


def _as_json(state: object) -> bytes:
    return json.dumps(state, default=lambda array: array.tolist(), separators=(",", ":")).encode()


def is_generator(value: object) -> bool:
    numpy = imported("numpy.random")
    return (
        (isinstance(value, random.Random) and not isinstance(value, random.SystemRandom))
        or is_torch(value, "Generator")
        or (numpy is not None and isinstance(value, numpy.Generator | numpy.RandomState))
    )


def pack(generator: Any) -> dict[str, Any]:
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


def _torch_bytes(state: Any) -> bytes:
    return bytes(state.numpy().data) if imported("numpy") else bytes(state.tolist())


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


class Rng:
    """The global random generators of Python, NumPy, and PyTorch on the CPU and on each CUDA device."""

    def state_dict(self) -> dict[str, Any]:
        generators: dict[str, Any] = {"python": random}
        if numpy := imported("numpy"):
            generators["numpy"] = numpy.random
        if torch := imported("torch"):
            generators["torch"] = torch.default_generator
            if torch.cuda.is_initialized():
                generators.update((f"cuda:{i}", g) for i, g in enumerate(torch.cuda.default_generators))
        return {name: pack(generator) for name, generator in generators.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, record in state.items():
            if (generator := _global_generator(name)) is not None:
                load(generator, record)


def _global_generator(name: str) -> Any:
    """None for a library or a device that this machine lacks."""
    if name == "python":
        return random
    try:
        module = importlib.import_module("numpy.random" if name == "numpy" else "torch")
    except ImportError:
        return None
    if not name.startswith("cuda:"):
        return module if name == "numpy" else module.default_generator
    index = int(name.removeprefix("cuda:"))
    if index >= module.cuda.device_count():
        return None
    module.cuda.init()
    return module.cuda.default_generators[index]
