"""NumPy's arrays."""

from typing import Any

from ckptd._core.frameworks import imported, is_numpy
from ckptd._core.nodes import Node, Staged, UnstorableError, dtype_number
from ckptd._handlers.base import FrameworkArrayHandler, Packing, Unpacking
from ckptd._handlers.kinds.numpy_values import array_from_bytes, dtype_named, dtype_text

_AS_BYTES = "value:numpy.array"  # of dates, strings, records and other dtypes that the format lacks


def _plain(array: Any) -> Any:
    if hasattr(array, "mask"):
        raise UnstorableError("a masked array would lose its mask. Store its data and mask apart")
    return imported("numpy").asarray(array)


def _copy_into(target: Any, value: Any) -> bool:
    """For an array that the native code could not fill. False, with nothing changed, if it cannot hold it."""
    fits = is_numpy(value) and (target.shape, target.dtype) == (value.shape, value.dtype)
    may_overlap_itself = not target.flags.c_contiguous and dtype_number(target.dtype) >= 0
    if not fits or not target.flags.writeable or may_overlap_itself:
        return False
    target[...] = value
    return True


class NumpyArrayHandler(FrameworkArrayHandler):
    tags = (_AS_BYTES,)

    def matches(self, value: Any) -> bool:
        return is_numpy(value)

    def pack(self, value: Any, packer: Packing) -> object:
        array = _plain(value)
        if dtype_number(value.dtype) >= 0:
            return array
        return Node(_AS_BYTES, [dtype_text(value.dtype), list(value.shape), value.tobytes()])

    def stage(self, array: Any, packer: Packing) -> object:
        return Staged("numpy", _plain(array), "cpu")

    def describe(self, target: Any, packer: Packing) -> object:
        packed = self.pack(target, packer)
        return None if isinstance(packed, Node) else packed

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        value = unpacker.build(node)
        return target if value is target or _copy_into(target, value) else value

    def decode(self, tag: str, payload: Any) -> Any:
        return array_from_bytes(*payload)

    def owns(self, tag: str) -> bool:
        return True  # it is listed last, and takes the arrays of frameworks that are not installed

    def allocate(self, dtype: str, shape: list[int], strides: list[int], device: str) -> Any:
        import numpy as np

        if not strides:
            return np.empty(shape, dtype_named(dtype))
        order = sorted(range(len(shape)), key=lambda dim: -strides[dim])
        return np.empty([shape[dim] for dim in order], dtype_named(dtype)).transpose(np.argsort(order))

    def round_trips(self, value: Any) -> bool:
        return type(value) is imported("numpy").ndarray and not value.dtype.hasobject


HANDLER = NumpyArrayHandler()
