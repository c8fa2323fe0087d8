"""JAX's arrays, whole or sharded, and its random keys."""

import warnings
from typing import Any

from ckptd._core.frameworks import imported, is_jax_array, is_numpy
from ckptd._core.shards import DeviceMesh
from ckptd._errors import Error
from ckptd._nodes import OPEN, SHARDS, Node, Staged, UnstorableError, dtype_number

WEAK = "jax.weak"  # the array of a Python number, which takes the dtype of whatever it meets

_Box = tuple[tuple[int, ...], tuple[int, ...]]


def _is_key(array: Any) -> bool:
    jax = imported("jax")
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def is_split(array: Any) -> bool:
    return array.sharding is not None and not array.sharding.is_fully_replicated


def mesh_of(array: Any) -> DeviceMesh | None:
    mesh = getattr(array.sharding, "mesh", None)
    return DeviceMesh(tuple(map(str, mesh.axis_names)), tuple(mesh.axis_sizes)) if mesh is not None else None


def placed(target: Any) -> Any:
    """`nnx.eval_shape` leaves the mesh abstract, which means the one that is set."""
    jax = imported("jax")
    if not isinstance(getattr(target.sharding, "mesh", None), jax.sharding.AbstractMesh):
        return target
    mesh = jax.sharding.get_mesh()
    if target.sharding.mesh.empty:
        return jax.ShapeDtypeStruct(target.shape, target.dtype)
    if mesh.shape != target.sharding.mesh.shape:
        raise UnstorableError("its sharding's mesh is abstract. Restore inside `jax.set_mesh` of such a mesh")
    sharding = jax.sharding.NamedSharding(mesh, target.sharding.spec, memory_kind=target.sharding.memory_kind)
    return jax.ShapeDtypeStruct(target.shape, target.dtype, sharding=sharding)


def _box(index: tuple[slice, ...], shape: tuple[int, ...]) -> _Box:
    """A key's data has more dimensions than its index."""
    ranges = [range(size)[index[d]] if d < len(index) else range(size) for d, size in enumerate(shape)]
    return tuple(r.start for r in ranges), tuple(len(r) for r in ranges)


def _device_boxes(array: Any, shape: tuple[int, ...]) -> dict[Any, _Box]:
    indices = array.sharding.addressable_devices_indices_map(array.shape)
    return {device: _box(index, shape) for device, index in indices.items()}


def _pack_target(array: Any) -> object:
    """It cannot be filled, and may have been donated, so only its shape, dtype and sharding count."""
    import numpy as np

    jax = imported("jax")
    data = (
        jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(array.shape, array.dtype))
        if _is_key(array)
        else array
    )
    if dtype_number(data.dtype) < 0 or (_is_key(array) and not is_split(array)):
        return None
    nothing = np.empty((), data.dtype)
    if not is_split(array):
        return Staged("jax", np.broadcast_to(nothing, data.shape), "cpu")
    boxes = dict.fromkeys(_device_boxes(array, data.shape).values())
    shards = Node(
        SHARDS,
        [
            Staged("jax", np.broadcast_to(nothing, shape), "cpu", False, data.shape, offset)
            for offset, shape in boxes
        ],
    )
    return Node(OPEN, [None, shards]) if _is_key(array) else shards


def pack(array: Any, target: bool) -> object:
    import numpy as np

    if target:
        return _pack_target(placed(array))
    jax = imported("jax")
    if not isinstance(array, jax.Array) or array.is_deleted() or not array.addressable_shards:
        raise UnstorableError("this process holds none of the JAX array's data. It may have been donated")
    if _is_key(array):
        return Node("value:jax.key", [str(jax.random.key_impl(array)), jax.random.key_data(array)])
    if dtype_number(array.dtype) < 0:
        if is_split(array) and not array.is_fully_addressable:
            raise UnstorableError(f"a {array.dtype} array cannot be sharded over processes. Convert it")
        return Node("value:jax.array", [np.asarray(array)])
    platform = array.addressable_shards[0].device.platform
    tag = WEAK if array.weak_type else "jax"
    if not is_split(array):
        return Staged(tag, np.asarray(array.addressable_data(0)), platform)
    pieces = {_box(shard.index, array.shape): shard.data for shard in array.addressable_shards}
    for piece in pieces.values():
        piece.copy_to_host_async()
    return Node(
        SHARDS,
        [
            Staged(tag, np.asarray(piece), platform, False, array.shape, offset)
            for (offset, _), piece in pieces.items()
        ],
    )


def unpack(kind: str, parts: Any) -> Any:
    import jax

    if kind != "key":
        return put(parts[0], None)
    if not is_jax_array(parts[1]):
        raise Error("this rank has only a part of a JAX key array. Restore into one that has its sharding")
    return jax.random.wrap_key_data(parts[1], impl=parts[0])


def put(array: Any, place: Any) -> Any:
    """`place` is a sharding, a device, a platform's name or None."""
    import jax

    if not is_numpy(array) and not is_jax_array(array):
        array = jax.numpy.from_dlpack(array.detach())
    if is_numpy(array) and jax.dtypes.canonicalize_dtype(array.dtype) != array.dtype:
        raise Error(f"JAX would round this {array.dtype} array. Set jax_enable_x64, as when it was saved")
    if isinstance(place, str):
        try:
            place = None if place == jax.default_backend() else jax.local_devices(backend=place)[0]
        except RuntimeError:
            warnings.warn(f"JAX has no {place!r} device here, so its default one is used", stacklevel=1)
            place = None
    return jax.device_put(array, place)


def typed(array: Any, tag: str) -> Any:
    """A strong type in a weak one's place would change the precision of later steps."""
    return imported("jax._src.lax.lax")._convert_element_type(array, weak_type=True) if tag == WEAK else array


def put_like(target: Any, whole: Any) -> Any:
    # An array that was never pinned to a device must stay free to follow its computation.
    sharding = target.sharding if getattr(target, "committed", True) else None
    if sharding is None or sharding.is_fully_addressable:
        return put(whole, sharding)
    indices = sharding.addressable_devices_indices_map(target.shape)
    return _assemble(
        target, [put(whole[index] if index else whole, device) for device, index in indices.items()]
    )


def from_shards(target: Any, pieces: list[Any], key_kind: str | None) -> Any:
    """`pieces` are the Loaded boxes that the target asked for."""
    jax = imported("jax")
    arrays = {(piece.offset, tuple(piece.array.shape)): piece.array for piece in pieces}
    local = [put(arrays[box], device) for device, box in _device_boxes(target, pieces[0].full_shape).items()]
    if key_kind:
        return _assemble(target, [jax.random.wrap_key_data(data, impl=key_kind) for data in local])
    return typed(_assemble(target, local), pieces[0].tag)


def _assemble(target: Any, local: list[Any]) -> Any:
    return imported("jax").make_array_from_single_device_arrays(target.shape, target.sharding, local)


def gather(array: Any) -> Any:
    jax = imported("jax")
    mesh = array.sharding.mesh
    return jax.jit(
        lambda same: same, out_shardings=jax.sharding.NamedSharding(mesh, jax.sharding.PartitionSpec())
    )(array)
