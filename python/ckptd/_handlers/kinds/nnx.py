"""Flax NNX's variables, and its modules, optimizers, `Rngs` and metrics.

Linen's states and Optax's need no handler: they are ordinary dataclasses, mappings and named tuples.
"""

from typing import Any

from ckptd._core.frameworks import imported
from ckptd._handlers.base import ObjectHandler, Packing, Unpacking


def _is_a(value: object, name: str) -> bool:
    cls = getattr(imported("flax.nnx"), name, None)
    return cls is not None and isinstance(value, cls)


class NnxHandler(ObjectHandler):
    def matches(self, value: Any) -> bool:
        return _is_a(value, "Variable") or _is_a(value, "Pytree")

    def pack(self, value: Any, packer: Packing) -> object:
        return self._contents(value)

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        """In place, so that shared variables stay shared, and each keeps its metadata."""
        filled = unpacker.fill(self._contents(target), node)
        if _is_a(target, "Variable"):
            target.set_raw_value(filled)
        else:
            imported("flax.nnx").update(target, filled)
        return target

    @staticmethod
    def _contents(value: Any) -> Any:
        """A variable's value, or the nested dict of an object's variables."""
        return value.get_raw_value() if _is_a(value, "Variable") else imported("flax.nnx").state(value)


HANDLER = NnxHandler()
