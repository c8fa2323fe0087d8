"""What marks a state as spread over ranks, and the handle on such a checkpoint."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptd import _native
from ckptd._core.arguments import whole_number
from ckptd._core.errors import Error
from ckptd._core.history import PathLike


class Shard:
    """`local`, an array, is the box at `offset` of a tensor whose shape is `global_shape`."""

    def __init__(self, local: Any, global_shape: Sequence[int], offset: Sequence[int]) -> None:
        try:
            self.global_shape = tuple(whole_number(size, "each size") for size in global_shape)
            self.offset = tuple(whole_number(start, "each offset") for start in offset)
            dimensions = len(local.shape)
        except (TypeError, AttributeError):
            raise Error(
                "Shard takes an array, and two sequences with a number for each of its dimensions"
            ) from None
        if not dimensions == len(self.global_shape) == len(self.offset):
            raise Error(
                f"a shard of shape {tuple(local.shape)} cannot be at {self.offset} in {self.global_shape}: "
                "all three need the same number of dimensions"
            )
        self.local = local

    def __repr__(self) -> str:
        return f"Shard({self.local!r}, global_shape={self.global_shape}, offset={self.offset})"


@dataclass
class PerRank:
    """A value that belongs to this rank alone. A job of another size keeps the `value` that it has."""

    value: Any


@dataclass
class Replicated:
    """A value that all ranks should hold alike, so that a node's ranks may each capture a share of it.

    It is still compared at each save. Large tensors are dealt that way without this mark.
    """

    value: Any


@dataclass(frozen=True)
class DeviceMesh:
    axis_names: tuple[str, ...]
    axis_sizes: tuple[int, ...]


@dataclass(frozen=True)
class ShardBox:
    rank: int
    offset: tuple[int, ...]
    shape: tuple[int, ...]


@dataclass(frozen=True)
class TensorLayout:
    dtype: str
    full_shape: tuple[int, ...]
    boxes: tuple[ShardBox, ...]
    """A tensor that is not sharded has a whole box on each rank that held it."""


@dataclass(frozen=True)
class DistributedCheckpoint:
    """How one checkpoint is spread over its ranks."""

    directory: Path
    step: int
    num_ranks: int
    mesh: DeviceMesh | None
    tensors: dict[str, TensorLayout]

    @classmethod
    def open(cls, path: PathLike) -> "DistributedCheckpoint":
        """Takes a checkpoint's directory, its metadata.json, or a run's directory for its newest checkpoint.

        It reads no tensor data.
        """
        directory, step, num_ranks, mesh, tensors = _native.open_layout(os.fsencode(path))
        return cls(
            Path(os.fsdecode(directory)),
            step,
            num_ranks,
            DeviceMesh(tuple(mesh[0]), tuple(mesh[1])) if mesh else None,
            {
                name: TensorLayout(
                    dtype, tuple(shape), tuple(ShardBox(r, tuple(o), tuple(s)) for r, o, s in boxes)
                )
                for name, dtype, shape, boxes in tensors
            },
        )


def even_split(total: int, parts: int, index: int) -> tuple[int, int]:
    """The offset and size of part `index`. The first `total % parts` get one more."""
    return _native.even_split(
        whole_number(total, "total"), whole_number(parts, "parts"), whole_number(index, "index")
    )


def slices(offset: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    """The index that takes this box out of the whole array."""
    return tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))
