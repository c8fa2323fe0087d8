"""`ckptd.Shard`: one box of an array that is split over the ranks."""

import dataclasses
from collections.abc import Sequence
from typing import Any

from ckptd._core.errors import Error
from ckptd._core.frameworks import imported, is_torch
from ckptd._core.nodes import Loaded, Node, Staged, UnstorableError
from ckptd._core.shards import Shard, slices
from ckptd._handlers import registry
from ckptd._handlers.base import AllGather, ArrayHandler, Packing, Unpacking
from ckptd._handlers.kinds import tensor_subclasses

BOXES = "boxes"


class Boxes(dict[str, Any]):
    """The ranks' parts of a tensor subclass, by `box_name`.

    Nothing says how its inner tensors would have to be cut, so each part fits only its own box.
    """


def box_name(offset: Sequence[int], shape: Sequence[int]) -> str:
    return f"{tuple(shape)} at {tuple(offset)}"


def pack_box(local: Any, full_shape: Sequence[int], offset: Sequence[int] | None, packer: Packing) -> object:
    """One rank's part of a tensor. Without an offset, it is all of it."""
    if tensor_subclasses.HANDLER.matches(local):
        return Node(BOXES, {box_name(offset, local.shape): local}) if offset is not None else local
    handler = registry.for_array(local)
    staged = handler.stage(local, packer) if handler else None
    if not isinstance(staged, Staged) or staged.full_shape:
        raise UnstorableError("a shard must be a dense array of PyTorch, NumPy or JAX")
    if offset is not None:
        staged.full_shape, staged.offset = tuple(full_shape), tuple(offset)
    return staged


def node_of_box(node: Any, local: Any, offset: Sequence[int] | None) -> Any:
    """Undoes `pack_box` for a restored node. None if that holds something else."""
    if not tensor_subclasses.HANDLER.matches(local):
        return dataclasses.replace(node, full_shape=(), offset=()) if isinstance(node, Loaded) else None
    if offset is None:
        return node
    pairs = node.payload if isinstance(node, Node) else node
    return dict(pairs).get(box_name(offset, local.shape)) if isinstance(pairs, tuple) else None


class ShardHandler(ArrayHandler):
    tags = (BOXES,)

    def matches(self, value: Any) -> bool:
        return isinstance(value, Shard)

    def pack(self, value: Any, packer: Packing) -> object:
        return pack_box(value.local, value.global_shape, value.offset, packer)

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        own = node_of_box(node, target.local, target.offset)
        if own is None:
            return unpacker.build(node)
        target.local = unpacker.fill(target.local, own)
        return target

    def renew(self, like: Any, node: Any, unpacker: Unpacking) -> Any:
        return unpacker.build(node) if isinstance(node, Loaded) else self.fill(like, node, unpacker)

    def decode(self, tag: str, payload: Any) -> Any:
        return Boxes(payload)

    def is_split(self, array: Any) -> bool:
        return True

    def gather(self, like: Any, part: Any, all_gather: AllGather) -> Any:
        local = part.local if isinstance(part, Shard) else part
        if is_torch(local, "Tensor"):
            on_host, whole = local.cpu(), local.new_empty(like.global_shape, device="cpu")
        else:
            numpy = imported("numpy")
            on_host, whole = numpy.asarray(local), numpy.empty(like.global_shape, local.dtype)
        all_gather(Shard(on_host, like.global_shape, like.offset), whole)
        return whole

    def cut(self, like: Any, whole: Any) -> Any:
        if tuple(whole.shape) != like.global_shape:
            raise Error(f"the whole tensor has the shape {like.global_shape}, not {tuple(whole.shape)}")
        return whole[slices(like.offset, like.local.shape)]


HANDLER = ShardHandler()
