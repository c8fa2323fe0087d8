"""NumPy's scalars and dtypes, and the text that stands for a dtype in a checkpoint."""

import ast
import importlib
import importlib.util
from collections.abc import Sequence
from typing import Any

from ckptd._core.errors import Error
from ckptd._core.frameworks import imported
from ckptd._core.nodes import Node, UnstorableError, dtype_number
from ckptd._handlers.base import Packing, ValueHandler


def dtype_named(name: str) -> Any:
    """For the name of a dtype that the format has."""
    import numpy as np

    if name == "bool" or hasattr(np, name):
        return np.dtype(name)
    try:
        return np.dtype(getattr(importlib.import_module("ml_dtypes"), name))
    except (ImportError, AttributeError):
        raise Error(f"NumPy cannot hold {name}. Install ml_dtypes, or import torch first") from None


def dtype_text(dtype: Any) -> str:
    """Its name if that says everything, else its description as in a .npy file."""
    if dtype.hasobject:
        raise UnstorableError("a NumPy array of objects holds no plain data. Use a list")
    if dtype.kind == "V" and dtype.names is None and dtype.type.__module__ == "ml_dtypes":
        return str(dtype.name)
    return repr(imported("numpy").lib.format.dtype_to_descr(dtype)) if dtype_number(dtype) < 0 else str(dtype)


def parse_dtype(description: str) -> Any:
    import numpy as np

    if description.isidentifier():
        return dtype_named(description)
    dtype = np.lib.format.descr_to_dtype(ast.literal_eval(description))
    if dtype.hasobject:
        raise Error("the checkpoint holds a NumPy dtype with objects, which ckptd never writes")
    return dtype


def array_from_bytes(dtype: str, shape: Sequence[int], data: bytes) -> Any:
    import numpy as np

    return np.ndarray(shape, parse_dtype(dtype), bytearray(data))


class NumpyValueHandler(ValueHandler):
    tags = ("value:numpy.scalar", "value:numpy.dtype")

    def matches(self, value: Any) -> bool:
        numpy = imported("numpy")
        return numpy is not None and isinstance(value, numpy.generic | numpy.dtype)

    def pack(self, value: Any, packer: Packing) -> object:
        if isinstance(value, imported("numpy").dtype):
            return Node("value:numpy.dtype", dtype_text(value))
        return Node("value:numpy.scalar", [dtype_text(value.dtype), value.tobytes()[: value.dtype.itemsize]])

    def decode(self, tag: str, payload: Any) -> Any:
        if tag == "value:numpy.dtype":
            return parse_dtype(payload)
        return array_from_bytes(payload[0], (), payload[1])[()]

    def round_trips(self, value: Any) -> bool:
        return isinstance(value, imported("numpy").generic) and not value.dtype.hasobject


HANDLER = NumpyValueHandler()
