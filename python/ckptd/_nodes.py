"""The vocabulary that Python and the native converter share."""

from dataclasses import dataclass
from typing import Any

from ckptd import _native

SHARDS = "shards"
PER_RANK = "ckptd.per_rank"  # sets its payload's flag
# These steer a restore, and never reach a file.
LIKE = "ckptd.like"
OPEN = "ckptd.open"
EXACT = "ckptd.exact"
SKIPPED = "ckptd.skipped"

_DTYPES = {name: number for number, name in enumerate(_native.DTYPES)}


@dataclass(slots=True)
class Node:
    """A value with a tag. Coming back from the native code, a dict is a tuple of pairs."""

    tag: str
    payload: Any


@dataclass(slots=True)
class Staged:
    """An array that stands in for one that the native code cannot reach."""

    tag: str
    array: Any
    device: str
    requires_grad: bool = False
    full_shape: tuple[int, ...] = ()  # these two are empty unless it is a box
    offset: tuple[int, ...] = ()


@dataclass(slots=True)
class Loaded:
    """An array that a restore has filled, with what was recorded about it."""

    tag: str
    array: Any
    device: str
    requires_grad: bool
    full_shape: tuple[int, ...]
    offset: tuple[int, ...]


class UnstorableError(Exception):
    """Says why, and the cure. The native code adds the path."""


def dtype_number(dtype: Any) -> int:
    """For a PyTorch or NumPy dtype; -1 when the format has no such type."""
    return _DTYPES.get(str(dtype).removeprefix("torch."), -1)
