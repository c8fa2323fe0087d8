"""The objects in which Python and the native code pass a state tree to each other.

The native code imports this module by name, and reads these classes' attributes.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ckptd import _native

SHARDS = "shards"  # a list of the boxes that one rank has of one tensor
PER_RANK = "ckptd.per_rank"  # not stored as a tag: it marks its payload as belonging to this rank alone
REPLICATED = "ckptd.replicated"  # the same, for a payload that all ranks should hold alike

# In the description of a target, these say how the checkpoint is checked against it. No file holds them.
EXACT = "ckptd.exact"  # the keys, shapes and dtypes within must match
OPEN = "ckptd.open"  # the checkpoint decides the structure within, and arrays that fit are still filled
LIKE = "ckptd.like"  # stored arrays of the payload's full shape are split and placed as the payload is
_HINT = "ckptd.hint"
_CALLBACK = "ckptd.callback"

CODE = "code"  # stands for a function within a pytree, which only the target has
SKIPPED = "ckptd.skipped"  # in a restore's result: this part was not read, so the target keeps its own

_DTYPES = {name: number for number, name in enumerate(_native.DTYPES)}


@dataclass(slots=True, eq=False)
class Node:
    """A value with a tag that says what it stands for. In a restore's result, a dict is a tuple of pairs."""

    tag: str
    payload: Any


@dataclass(slots=True)
class Staged:
    """An array on its way to the native code, with what to record about the value that it came from.

    `array` is a plain PyTorch or NumPy array, and shares that value's memory where it can.
    """

    tag: str
    array: Any
    device: str
    requires_grad: bool = False
    full_shape: tuple[int, ...] = ()  # these two are empty unless it is one box of a larger tensor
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


def hint(name: str) -> Node:
    """The key of a target's last entry, if that tells the planner more. See libclient/restore/hints.hpp."""
    return Node(_HINT, name)


def callback(function: Callable[[Any], Any]) -> Node:
    """Within a hint, a function for the planner to call. It takes a node, and returns built-in values."""
    return Node(_CALLBACK, function)


def has_skipped(node: Any) -> bool:
    """Whether a restore left out this node, or any within it."""
    if isinstance(node, Node):
        return node.tag == SKIPPED or has_skipped(node.payload)
    return isinstance(node, list | tuple) and any(map(has_skipped, node))


class UnstorableError(Exception):
    """Says why a value cannot be stored, and what to do. The native code adds its path, and raises Error."""


def dtype_number(dtype: Any) -> int:
    """The format's number for a PyTorch or NumPy dtype, or -1 if it has no such type."""
    return _DTYPES.get(str(dtype).removeprefix("torch."), -1)
