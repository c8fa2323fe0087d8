"""The leaves of a state that was read from PyTorch's files, beside Python's own values."""

from dataclasses import dataclass

from ckptd._handlers.kinds import tensors

Shape = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Slice:
    """Where one box of a tensor lies: in the file of that number, from byte `at`, with `strides` in bytes."""

    file: int
    at: int
    offset: Shape
    shape: Shape
    strides: Shape


@dataclass(frozen=True, slots=True)
class Stored:
    """A tensor whose bytes stay in the files."""

    dtype: str
    shape: Shape
    slices: tuple[Slice, ...]
    requires_grad: bool = False
    tag: str = tensors.TAG


@dataclass(frozen=True, slots=True)
class Foreign:
    """An object that only its own code could rebuild. The import leaves it out, and says `what` it was."""

    what: str
