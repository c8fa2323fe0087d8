"""Flax NNX's objects. Linen's states and Optax's are ordinary dataclasses, mappings and named tuples."""

from collections.abc import Callable
from typing import Any

from ckptd._core.frameworks import imported


def _is_a(value: object, name: str) -> bool:
    cls = getattr(imported("flax.nnx"), name, None)
    return cls is not None and isinstance(value, cls)


def is_nnx(value: object) -> bool:
    """A variable, or a module, optimizer, `Rngs` or metric."""
    return _is_a(value, "Variable") or _is_a(value, "Pytree")


def contents(value: Any) -> Any:
    """A variable is stored as its value, and an object as the nested dict of its variables."""
    return value.get_raw_value() if _is_a(value, "Variable") else imported("flax.nnx").state(value)


def fill(target: Any, refill: Callable[[Any], Any]) -> Any:
    """In place, so that shared variables stay shared, and each keeps its metadata."""
    filled = refill(contents(target))
    if _is_a(target, "Variable"):
        target.set_raw_value(filled)
    else:
        imported("flax.nnx").update(target, filled)
    return target
