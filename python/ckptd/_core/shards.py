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
    """Marks an array as this rank's slice of a larger tensor, for jobs that shard tensors by hand.

    `local` is the slice, `global_shape` the whole tensor's shape, and `offset` the index at which the slice
    starts in each dimension. A resume may slice it in another way. DTensors and JAX arrays need no mark.
    """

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
    """Marks a value that belongs to this rank alone, such as its position in the data.

    A restore sets `value` to what this rank saved. If the number of ranks has changed, it warns and leaves
    `value` as it is.
    """

    value: Any


@dataclass
class Replicated:
    """Marks `value` as one that all ranks should hold alike, so that a difference raises an alarm at once.

    It is compared at each save, however small the state is, and each of a node's ranks copies only a share
    of it. Large tensors are shared out that way without the mark.
    """

    value: Any


@dataclass(frozen=True)
class DeviceMesh:
    """How a job's ranks were arranged: `axis_names`, such as `("dp", "tp")`, and their `axis_sizes`."""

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
    """Says how one checkpoint is spread over its ranks. Get one from `open`.

    - `directory`, `step`: the checkpoint's folder and step.
    - `num_ranks`, `mesh`: how many ranks saved it, and their `DeviceMesh` if they had one.
    - `tensors`: by path, each tensor's `dtype`, `full_shape` and `boxes`. A box is the slice that one rank
      saved, with its `rank`, `offset` and `shape`.
    """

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
    """Splits `total` elements into `parts`, and returns the offset and the size of part number `index`.

    The first `total % parts` parts get one element more.
    """
    return _native.even_split(
        whole_number(total, "total"), whole_number(parts, "parts"), whole_number(index, "index")
    )


def slices(offset: Sequence[int], shape: Sequence[int]) -> tuple[slice, ...]:
    """The index that takes this box out of the whole array."""
    return tuple(slice(start, start + size) for start, size in zip(offset, shape, strict=True))
