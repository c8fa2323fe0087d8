"""Recognises the objects of optional frameworks without importing any.

A framework that the program has not imported cannot have made a value, so looking in `sys.modules` is enough.
"""

import sys
from typing import Any


def imported(name: str) -> Any:
    """The module if the program has imported it, else None."""
    return sys.modules.get(name)


def is_torch(value: object, name: str) -> bool:
    """Whether `value` is an instance of `torch.<name>`."""
    cls = imported("torch")
    if cls is None:
        return False
    for part in name.split("."):
        cls = getattr(cls, part)
    return isinstance(value, cls)


def dtensor_class() -> Any:
    """None unless it has been imported. PyTorch 2.4 has it in a private package."""
    public = getattr(imported("torch.distributed.tensor"), "DTensor", None)
    return public or getattr(imported("torch.distributed._tensor"), "DTensor", None)


def is_dtensor(value: object) -> bool:
    cls = dtensor_class()
    return cls is not None and isinstance(value, cls)


def is_numpy(value: object) -> bool:
    numpy = imported("numpy")
    return numpy is not None and isinstance(value, numpy.ndarray)


def is_jax_array(value: object) -> bool:
    """Also true for a `ShapeDtypeStruct`, which describes an array and holds no data."""
    jax = imported("jax")
    return jax is not None and isinstance(value, jax.Array | jax.ShapeDtypeStruct)
