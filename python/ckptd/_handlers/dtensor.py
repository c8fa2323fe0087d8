"""PyTorch's DTensor, as FSDP2 and tensor parallelism make it."""

import dataclasses
import math
from typing import Any

from ckptd._core.frameworks import imported
from ckptd._core.shards import DeviceMesh, Shard
from ckptd._nodes import UnstorableError

_Box = tuple[tuple[int, ...], tuple[int, ...]]
_MOST_BOXES = 4096
_boxes: dict[Any, _Box | None] = {}


def mesh_of(tensor: Any) -> DeviceMesh:
    mesh = tensor.device_mesh
    return DeviceMesh(tuple(mesh.mesh_dim_names or (f"dim{i}" for i in range(mesh.ndim))), tuple(mesh.shape))


def _find_box(tensor: Any) -> _Box | None:
    mesh, placements = tensor.device_mesh, tensor.placements
    if any(placement.is_partial() for placement in placements):
        raise UnstorableError("the DTensor is a partial sum. Redistribute it first")
    if mesh.get_coordinate() is None:
        return (0,) * max(tensor.ndim, 1), (0,) * max(tensor.ndim, 1)
    if all(placement.is_replicate() for placement in placements):
        return None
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


def local_part(tensor: Any) -> Any:
    """A Shard that shares the DTensor's memory, or a plain tensor if every rank has all of it."""
    spec = tensor._spec
    try:
        box = _boxes[spec]
    except KeyError:
        if len(_boxes) == _MOST_BOXES:
            _boxes.clear()
        box = _boxes[spec] = _find_box(tensor)
    local = tensor._local_tensor
    if box is None:
        return local
    offset, shape = box
    if tensor.ndim == 0 or (local.shape != shape and local.numel() > 0):
        raise UnstorableError(f"the DTensor's local shape {tuple(local.shape)} does not fit its placements")
    return Shard(local if local.shape == shape else local.reshape(shape), tensor.shape, offset)


def like(model: Any, local: Any) -> Any:
    """A DTensor that is split as `model` is, around this rank's part."""
    # `from_local` would move an offloaded tensor to the mesh's device.
    spec = dataclasses.replace(model._spec, tensor_meta=model._spec.tensor_meta._replace(dtype=local.dtype))
    local = local.detach().to(model._local_tensor.device)
    return imported("torch.distributed.tensor").DTensor(local, spec, requires_grad=False)
