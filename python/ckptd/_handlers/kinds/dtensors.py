"""PyTorch's DTensor, as FSDP2 and tensor parallelism make it. Each rank stores its own part as a shard."""

import dataclasses
import functools
import math
from typing import Any

from ckptd._core.frameworks import dtensor_class, is_dtensor
from ckptd._core.nodes import Loaded, Staged, UnstorableError
from ckptd._core.shards import DeviceMesh, Shard
from ckptd._handlers.base import AllGather, ArrayHandler, Packing, Unpacking
from ckptd._handlers.kinds import shards, tensors

_Box = tuple[tuple[int, ...], tuple[int, ...]]  # an offset and a shape
_MOST_CACHED_BOXES = 4096
_boxes: dict[Any, _Box | None] = {}  # by spec, since finding one takes far longer than the rest of a pack


def _mesh_of(tensor: Any) -> DeviceMesh:
    mesh = tensor.device_mesh
    return DeviceMesh(tuple(mesh.mesh_dim_names or (f"dim{i}" for i in range(mesh.ndim))), tuple(mesh.shape))


def _find_box(tensor: Any) -> _Box | None:
    """Where this rank's part lies in the whole. None if every rank has all of it."""
    mesh, placements = tensor.device_mesh, tensor.placements
    if any(placement.is_partial() for placement in placements):
        raise UnstorableError("the DTensor is a partial sum. Redistribute it first")
    if mesh.get_coordinate() is None:  # this rank is not in the mesh
        return (0,) * max(tensor.ndim, 1), (0,) * max(tensor.ndim, 1)
    if all(placement.is_replicate() for placement in placements):
        return None
    # FSDP2 on top of tensor parallelism interleaves its parts. Only the later splits make them boxes again.
    for i, placement in enumerate(placements):
        later = [
            j
            for j in range(i + 1, mesh.ndim)
            if getattr(placements[j], "dim", None) == getattr(placement, "dim", -1)
        ]
        if getattr(placement, "split_factor", 1) not in (1, math.prod(mesh.size(j) for j in later)):
            raise UnstorableError("this rank's part of the DTensor is not one box. Redistribute it first")
    (chunk,) = tensor.__create_chunk_list__()
    return tuple(chunk.offsets), tuple(chunk.sizes)


def _local_part(tensor: Any) -> tuple[Any, tuple[int, ...] | None]:
    """This rank's part, sharing the DTensor's memory, and its offset. None if every rank has all of it."""
    spec = tensor._spec
    try:
        box = _boxes[spec]
    except KeyError:
        if len(_boxes) == _MOST_CACHED_BOXES:
            _boxes.clear()
        box = _boxes[spec] = _find_box(tensor)
    local = tensor._local_tensor
    if box is None:
        return local, None
    offset, shape = box
    if tensor.ndim == 0 or (local.shape != shape and local.numel() > 0):
        raise UnstorableError(f"the DTensor's local shape {tuple(local.shape)} does not fit its placements")
    return local if local.shape == shape else local.reshape(shape), offset


def local_tensor(tensor: Any) -> Any:
    """This rank's part of a DTensor, sharing its memory. Any other value stays as it is."""
    return tensor._local_tensor if is_dtensor(tensor) else tensor


def split_like(like: Any, local: Any) -> Any:
    """A DTensor that is split as `like` is, and whose part on this rank is `local`."""
    # `from_local` would move an offloaded tensor to the mesh's device.
    place = like.device_mesh.device_type if like._local_tensor.is_meta else like._local_tensor.device
    spec = dataclasses.replace(like._spec, tensor_meta=like._spec.tensor_meta._replace(dtype=local.dtype))
    local = local.detach().to(place)
    return dtensor_class()(local, spec, requires_grad=False)


def own_box(like: Any, boxes: shards.Boxes) -> Any:
    """The part that a DTensor which is split as `like` has on this rank. None if no rank saved just that."""
    local, offset = _local_part(like)
    return boxes.get(shards.box_name(offset or (0,) * like.ndim, local.shape))


def _after_restore(target: Any, loaded: Loaded) -> Any:
    if loaded.array.device != target._local_tensor.device:  # the native code filled a twin on the host
        tensors.copy_into(target._local_tensor, loaded.array)
    return target


class DTensorHandler(ArrayHandler):
    def matches(self, value: Any) -> bool:
        return is_dtensor(value)

    def pack(self, value: Any, packer: Packing) -> object:
        if not packer.has_mesh_of(value.device_mesh.ndim):
            packer.mesh = _mesh_of(value)
        local, offset = _local_part(value)
        packed = shards.pack_box(local, value.shape, offset, packer)
        if isinstance(packed, Staged):
            packed.requires_grad = value.requires_grad
        return packed

    def describe(self, target: Any, packer: Packing) -> object:
        packed = self.pack(target, packer)
        if isinstance(packed, Staged):
            packer.stand_ins[id(packed.array)] = functools.partial(_after_restore, target)
        return packed

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        value = self.renew(target, node, unpacker)
        if target._local_tensor.is_meta:
            return target if tensors.materialise(target, value) else value
        return target if value is target or tensors.copy_into(target, value) else value

    def renew(self, like: Any, node: Any, unpacker: Unpacking) -> Any:
        local, offset = _local_part(like)
        is_direct = not local.is_meta and not tensors.has_own_dispatch(local)
        own = None if is_direct else shards.node_of_box(node, local, offset)
        if own is None:
            return unpacker.build(node)
        value = unpacker.build(own, local)
        if value is local:
            return like
        return (
            split_like(like, value) if getattr(value, "shape", None) == local.shape else unpacker.build(node)
        )

    def is_split(self, array: Any) -> bool:
        return True

    def gather(self, like: Any, part: Any, all_gather: AllGather) -> Any:
        return part.full_tensor()

    def cut(self, like: Any, whole: Any) -> Any:
        local, offset = _local_part(like)
        own = whole if offset is None else shards.HANDLER.cut(Shard(local, like.shape, offset), whole)
        return split_like(like, own)

    def round_trips(self, value: Any) -> bool:
        return True  # frameworks always restore it into a DTensor, and a pickle would fix its layout


HANDLER = DTensorHandler()
