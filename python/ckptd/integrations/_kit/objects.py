"""Objects in a framework's checkpoint that ckptd would refuse, or bring back as something else.

They are stored as torch.save stores them, so torch.load's rules say which of them may be loaded.
"""

import copy
import enum
import io
import pathlib
import pickle
from collections import Counter, OrderedDict, defaultdict, deque
from typing import Any

import torch

from ckptd._core.frameworks import imported, is_dtensor
from ckptd._errors import Error
from ckptd._handlers import values as _values
from ckptd._handlers.pack import FACTORIES

_SAVED = "ckptd.torch_save"
_SCALARS = {type(None), bool, int, float, complex, str, bytes}
_WHOLE = _SCALARS | {bytearray, range, pathlib.PosixPath, torch.Size, torch.device, torch.dtype}


def _is_mapping(value: Any) -> bool:
    if type(value) is defaultdict:
        return value.default_factory in FACTORIES.values()
    return type(value) in (dict, OrderedDict, Counter)


def _comes_back_alike(value: Any) -> bool:
    cls, numpy = type(value), imported("numpy")
    if cls in _WHOLE or _values.is_registered(value) or is_dtensor(value):
        return True
    if cls in (torch.Tensor, torch.nn.Parameter):
        return not (value.is_meta or value.is_nested)
    if cls in (tuple, set, frozenset, deque):
        return all(map(_comes_back_alike, value))
    if isinstance(value, enum.Enum):
        return type(value.value) in _SCALARS
    from_numpy = numpy is not None and (cls is numpy.ndarray or isinstance(value, numpy.generic))
    return from_numpy and not value.dtype.hasobject


def serialise(value: Any) -> io.BytesIO:
    buffer = io.BytesIO()
    torch.save(value, buffer)
    buffer.seek(0)
    return buffer


def wrap(serialised: io.BytesIO) -> dict[str, bytes]:
    return {_SAVED: serialised.getvalue()}


def unwrap(value: Any) -> io.BytesIO | None:
    return io.BytesIO(value[_SAVED]) if type(value) is dict and _SAVED in value else None


def encode(value: Any) -> Any:
    """A tree that shares `value`'s tensors."""
    if type(value) in (list, tuple):
        return type(value)(map(encode, value))
    if _is_mapping(value) and all(map(_comes_back_alike, value)):
        encoded = copy.copy(value)
        for key, item in value.items():
            encoded[key] = encode(item)
        return encoded
    return value if _comes_back_alike(value) else wrap(serialise(value))


def decode(tree: Any, weights_only: bool | None, opt_in: str, map_location: Any = None) -> Any:
    """Undoes `encode`, in place where it can. `opt_in` tells the user how to turn `weights_only` off."""

    def walk(value: Any, path: str) -> Any:
        if serialised := unwrap(value):
            try:
                return torch.load(serialised, map_location, weights_only=weights_only)
            except pickle.UnpicklingError as error:
                raise Error(
                    f'cannot load "{path[1:]}": it is pickled, and unpickling runs code. If you trust the '
                    f"checkpoint, {opt_in}, or allow its class with torch.serialization.add_safe_globals"
                ) from error
        if type(value) in (list, tuple):
            return type(value)(walk(item, f"{path}/{index}") for index, item in enumerate(value))
        if _is_mapping(value):
            for key, item in value.items():
                value[key] = walk(item, f"{path}/{key}")
        return value

    return walk(tree, "")
