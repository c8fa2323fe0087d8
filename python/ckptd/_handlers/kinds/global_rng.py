"""`ckptd.Rng`: the global random generators, which each rank stores for itself."""

import importlib
import importlib.util
import random
from typing import Any

from ckptd._core.frameworks import imported
from ckptd._core.nodes import PER_RANK, Node
from ckptd._handlers.base import Packing
from ckptd._handlers.kinds import generators
from ckptd._handlers.kinds.stateful import StatefulHandler


class Rng:
    """Put this into a state to save and restore the global random generators.

    Those are Python's, NumPy's, and PyTorch's on the CPU and on each CUDA device. Each rank has its own.
    """

    def state_dict(self) -> dict[str, Any]:
        """The present state of those generators, for the libraries that have been imported."""
        found: dict[str, Any] = {"python": random}
        if numpy := imported("numpy"):
            found["numpy"] = numpy.random
        if torch := imported("torch"):
            found["torch"] = torch.default_generator
            if torch.cuda.is_initialized():
                found.update((f"cuda:{i}", g) for i, g in enumerate(torch.cuda.default_generators))
        return {name: generators.record_of(generator) for name, generator in found.items()}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Sets the generators. It skips those of a library or a device that this machine lacks."""
        for name, record in state.items():
            if (generator := _global_generator(name)) is not None:
                generators.load(generator, record)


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


class GlobalRngHandler(StatefulHandler):
    def matches(self, value: Any) -> bool:
        return isinstance(value, Rng)

    def pack(self, value: Any, packer: Packing) -> object:
        records = value.state_dict()
        return Node(PER_RANK, {name: Node(generators.TAG, record) for name, record in records.items()})


HANDLER = GlobalRngHandler()
