"""A range of a tensor's elements, in row-major order, as boxes of that tensor.

A framework that cuts flat buffers among its ranks is stored this way, so that any other cut can be restored.
"""

import functools
import math
from typing import Any, NamedTuple

from ckptd._core.nodes import SHARDS, Node, Staged
from ckptd._handlers.kinds import tensors

Shape = tuple[int, ...]
Box = tuple[Shape, Shape]  # an offset and a shape


@functools.lru_cache(maxsize=16384)
def boxes_of(shape: Shape, start: int, stop: int) -> tuple[Box, ...]:
    """In the order of their elements. There are at most two for each dimension."""
    if start >= stop:
        return ()
    if len(shape) == 1:
        return (((start,), (stop - start,)),)
    row = math.prod(shape[1:])

    def within(index: int) -> tuple[Box, ...]:
        inner = boxes_of(shape[1:], max(start - index * row, 0), min(stop - index * row, row))
        return tuple(((index, *offset), (1, *size)) for offset, size in inner)

    first, end = -(-start // row), stop // row  # of the whole rows
    if first > end:
        return within(end)
    whole = ((first, *[0] * len(shape[1:])), (end - first, *shape[1:]))
    return (*within(first - 1), *[whole] * (end > first), *within(end))


class Range(NamedTuple):
    """`count` elements of a tensor of `shape`, from `start` on, which lie at `at` in a flat buffer."""

    shape: Shape
    start: int
    count: int  # type: ignore[assignment]
    at: int

    def boxes(self) -> tuple[Box, ...]:
        """A scalar counts as a vector of one. An empty range has one empty box."""
        shape = self.shape or (1,)
        return boxes_of(shape, self.start, self.start + self.count) or (((0,) * len(shape),) * 2,)

    def stage(self, flat: Any) -> object:
        """For the native code. It shares the memory of `flat`, which is detached."""
        staged, at, device = [], self.at, str(flat.device)
        for offset, shape in self.boxes():
            count = math.prod(shape)
            view = flat[at : at + count].view(shape)
            staged.append(Staged(tensors.TAG, view, device, False, self.shape or (1,), offset))
            at += count
        return staged[0] if len(staged) == 1 else Node(SHARDS, staged)

    def outline(self, element: Any) -> list[Staged]:
        """Its boxes without memory, on the device of `element`, which is a scalar tensor."""
        return [
            Staged(tensors.TAG, element.expand(shape), str(element.device), False, self.shape or (1,), offset)
            for offset, shape in self.boxes()
        ]
