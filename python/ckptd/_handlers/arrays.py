"""NumPy's arrays and scalars."""

import ast
import importlib
from typing import Any

from ckptd._core.frameworks import imported, is_numpy
from ckptd._errors import Error
from ckptd._nodes import Node, UnstorableError, dtype_number


def numpy_dtype(name: str) -> Any:
    import numpy as np

    if name == "bool" or hasattr(np, name):
        return np.dtype(name)
    try:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except (ImportError, AttributeError):
        raise Error(f"NumPy cannot hold {name}. Install ml_dtypes, or import torch first") from None


def _describe(dtype: Any) -> str:
    if dtype.hasobject:
        raise UnstorableError("a NumPy array of objects holds no plain data. Use a list")
    if dtype.kind == "V" and dtype.names is None and dtype.type.__module__ == "ml_dtypes":
        return str(dtype.name)
    return repr(imported("numpy").lib.format.dtype_to_descr(dtype)) if dtype_number(dtype) < 0 else str(dtype)


def _dtype_from(description: str) -> Any:
    import numpy as np

    if description.isidentifier():
        return numpy_dtype(description)
    dtype = np.lib.format.descr_to_dtype(ast.literal_eval(description))
    if dtype.hasobject:
        raise Error("the checkpoint holds a NumPy dtype with objects, which ckptd never writes")
    return dtype


def plain(array: Any) -> Any:
    if hasattr(array, "mask"):
        raise UnstorableError("a masked array would lose its mask. Store its data and mask apart")
    return imported("numpy").asarray(array)


def pack_numpy(value: Any) -> object | None:
    """For scalars, dtypes, subclasses, and arrays of dates, strings and the like. None for anything else."""
    numpy = imported("numpy")
    if numpy is None:
        return None
    if isinstance(value, numpy.generic):
        return Node("value:numpy.scalar", [_describe(value.dtype), value.tobytes()[: value.dtype.itemsize]])
    if isinstance(value, numpy.dtype):
        return Node("value:numpy.dtype", _describe(value))
    if not isinstance(value, numpy.ndarray):
        return None
    array: object = plain(value)
    if dtype_number(value.dtype) >= 0:
        return array
    return Node("value:numpy.array", [_describe(value.dtype), list(value.shape), value.tobytes()])


def unpack_numpy(kind: str, parts: Any) -> Any:
    import numpy as np

    if kind == "dtype":
        return _dtype_from(parts)
    shape = parts[1] if kind == "array" else ()
    array: Any = np.ndarray(shape, _dtype_from(parts[0]), bytearray(parts[-1]))
    return array if kind == "array" else array[()]


def allocate(dtype_name: str, shape: list[int], strides: list[int]) -> Any:
    import numpy as np

    dtype = numpy_dtype(dtype_name)
    if not strides:
        return np.empty(shape, dtype)
    order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
    return np.empty([shape[dim] for dim in order], dtype).transpose(np.argsort(order))


def refill(target: Any, value: Any) -> bool:
    """Copies `value` into an array that the native code could not fill. Returns whether it can hold it."""
    fits = is_numpy(value) and (target.shape, target.dtype) == (value.shape, value.dtype)
    if (
        not fits
        or not target.flags.writeable
        or not (target.flags.c_contiguous or dtype_number(target.dtype) < 0)
    ):
        return False
    target[...] = value
    return True
