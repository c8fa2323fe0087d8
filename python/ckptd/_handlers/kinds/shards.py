"""`ckptd.Shard`: one box of an array that is split over the ranks."""

import dataclasses
from typing import Any

from ckptd._core.errors import Error
from ckptd._core.frameworks import imported, is_torch
from ckptd._core.nodes import Loaded, Staged, UnstorableError
from ckptd._core.shards import Shard, slices
from ckptd._handlers import registry
from ckptd._handlers.base import AllGather, ArrayHandler, Packing, Unpacking


def stage_local(array: Any, packer: Packing) -> Staged:
    """Stages the local array of a shard. The caller adds where it lies in the whole."""
    handler = registry.for_array(array)
    staged = handler.stage(array, packer) if handler else None
    if not isinstance(staged, Staged) or staged.full_shape:
        raise UnstorableError("a shard must be a plain, dense array of PyTorch, NumPy or JAX")
    return staged


class ShardHandler(ArrayHandler):
    def matches(self, value: Any) -> bool:
        return isinstance(value, Shard)

    def pack(self, value: Any, packer: Packing) -> Staged:
        staged = stage_local(value.local, packer)
        staged.full_shape, staged.offset = value.global_shape, value.offset
        return staged

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        if not isinstance(node, Loaded):
            return unpacker.build(node)
        target.local = unpacker.fill(target.local, dataclasses.replace(node, full_shape=(), offset=()))
        return target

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
