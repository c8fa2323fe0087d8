"""JAX's arrays, whole or sharded, and its random keys.

They cannot be written to, so a restore reads into NumPy arrays, and puts those where the target's were.
"""

import warnings
from typing import Any

from ckptd._core.errors import Error
from ckptd._core.frameworks import imported, is_jax_array, is_numpy
from ckptd._core.nodes import OPEN, SHARDS, Loaded, Node, Staged, UnstorableError, dtype_number
from ckptd._core.shards import DeviceMesh
from ckptd._handlers.base import AllGather, FrameworkArrayHandler, Packing, Unpacking
from ckptd._handlers.kinds import numpy_arrays

_TAG = "jax"
_WEAK = "jax.weak"  # the array of a Python number, which takes the dtype of whatever it meets
_KEY = "value:jax.key"
_AS_BYTES = "value:jax.array"  # of a dtype that the format lacks

_Box = tuple[tuple[int, ...], tuple[int, ...]]  # an offset and a shape


def _is_key(array: Any) -> bool:
    jax = imported("jax")
    return bool(jax.dtypes.issubdtype(array.dtype, jax.dtypes.prng_key))


def _is_split(array: Any) -> bool:
    return array.sharding is not None and not array.sharding.is_fully_replicated


def _with_concrete_mesh(target: Any) -> Any:
    """`nnx.eval_shape` gives targets an abstract mesh, which stands for the one of `jax.set_mesh`."""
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
    """`index` may be shorter than `shape`, since a key's data has more dimensions than the key."""
    ranges = [range(size)[index[d]] if d < len(index) else range(size) for d, size in enumerate(shape)]
    return tuple(r.start for r in ranges), tuple(len(r) for r in ranges)


def _device_boxes(array: Any, shape: tuple[int, ...]) -> dict[Any, _Box]:
    indices = array.sharding.addressable_devices_indices_map(array.shape)
    return {device: _box(index, shape) for device, index in indices.items()}


def _describe(array: Any) -> object:
    """Only a target's shape, dtype and sharding are read, since its data may have been donated."""
    import numpy as np

    jax = imported("jax")
    data = (
        jax.eval_shape(jax.random.key_data, jax.ShapeDtypeStruct(array.shape, array.dtype))
        if _is_key(array)
        else array
    )
    if dtype_number(data.dtype) < 0 or (_is_key(array) and not _is_split(array)):
        return None
    # A broadcast array takes no memory and is read-only, so the restore allocates one of its shape.
    nothing = np.empty((), data.dtype)
    if not _is_split(array):
        return Staged(_TAG, np.broadcast_to(nothing, data.shape), "cpu")
    boxes = dict.fromkeys(_device_boxes(array, data.shape).values())
    shards = Node(
        SHARDS,
        [
            Staged(_TAG, np.broadcast_to(nothing, shape), "cpu", False, data.shape, offset)
            for offset, shape in boxes
        ],
    )
    return Node(OPEN, [None, shards]) if _is_key(array) else shards


def _put(array: Any, place: Any) -> Any:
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


def _with_weak_type(array: Any, tag: str) -> Any:
    """Makes it weakly typed if it was, since a strong type would change the precision of later steps."""
    return (
        imported("jax._src.lax.lax")._convert_element_type(array, weak_type=True) if tag == _WEAK else array
    )


def _put_like(target: Any, whole: Any) -> Any:
    # An array that was never pinned to a device must stay free to follow its computation.
    sharding = target.sharding if getattr(target, "committed", True) else None
    if sharding is None or sharding.is_fully_addressable:
        return _put(whole, sharding)
    indices = sharding.addressable_devices_indices_map(target.shape)
    return _assemble(
        target, [_put(whole[index] if index else whole, device) for device, index in indices.items()]
    )


def _from_shards(target: Any, pieces: list[Any], key_kind: str | None) -> Any:
    """`pieces` are the Loaded boxes that the target asked for."""
    jax = imported("jax")
    arrays = {(piece.offset, tuple(piece.array.shape)): piece.array for piece in pieces}
    local = [_put(arrays[box], device) for device, box in _device_boxes(target, pieces[0].full_shape).items()]
    if key_kind:
        return _assemble(target, [jax.random.wrap_key_data(data, impl=key_kind) for data in local])
    return _with_weak_type(_assemble(target, local), pieces[0].tag)


def _assemble(target: Any, local: list[Any]) -> Any:
    return imported("jax").make_array_from_single_device_arrays(target.shape, target.sharding, local)


def _note_mesh(array: Any, packer: Packing) -> None:
    mesh = getattr(array.sharding, "mesh", None)
    if mesh is not None and mesh.axis_sizes and not packer.has_mesh_of(len(mesh.axis_sizes)):
        packer.mesh = DeviceMesh(tuple(map(str, mesh.axis_names)), tuple(mesh.axis_sizes))


class JaxArrayHandler(FrameworkArrayHandler):
    tags = (_KEY, _AS_BYTES)

    def matches(self, value: Any) -> bool:
        return is_jax_array(value)

    def pack(self, value: Any, packer: Packing) -> object:
        import numpy as np

        jax = imported("jax")
        _note_mesh(value, packer)
        if not isinstance(value, jax.Array) or value.is_deleted() or not value.addressable_shards:
            raise UnstorableError("this process holds none of the JAX array's data. It may have been donated")
        if _is_key(value):
            return Node(_KEY, [str(jax.random.key_impl(value)), jax.random.key_data(value)])
        if dtype_number(value.dtype) < 0:
            if _is_split(value) and not value.is_fully_addressable:
                raise UnstorableError(f"a {value.dtype} array cannot be sharded over processes. Convert it")
            return Node(_AS_BYTES, [np.asarray(value)])
        platform = value.addressable_shards[0].device.platform
        tag = _WEAK if value.weak_type else _TAG
        if not _is_split(value):
            return Staged(tag, np.asarray(value.addressable_data(0)), platform)
        pieces = {_box(shard.index, value.shape): shard.data for shard in value.addressable_shards}
        for piece in pieces.values():
            piece.copy_to_host_async()
        staged = [
            Staged(tag, np.asarray(piece), platform, False, value.shape, offset)
            for (offset, _), piece in pieces.items()
        ]
        return Node(SHARDS, staged)

    def describe(self, target: Any, packer: Packing) -> object:
        _note_mesh(target, packer)
        return _describe(_with_concrete_mesh(target))

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        target = _with_concrete_mesh(target)
        if isinstance(node, Loaded):
            return _with_weak_type(_put_like(target, node.array), node.tag)
        tag = getattr(node, "tag", "")
        key_kind, data = node.payload if tag == _KEY else (None, node)
        if getattr(data, "tag", "") == SHARDS:
            return _from_shards(target, data.payload, key_kind)
        value = unpacker.build(node)
        return _put_like(target, value) if tag in self.tags else value

    def renew(self, like: Any, node: Any, unpacker: Unpacking) -> Any:
        """With the sharding of `like`, unless the stored array has another shape."""
        if isinstance(node, Loaded) and (node.full_shape or node.array.shape != like.shape):
            return unpacker.build(node)
        return self.fill(like, node, unpacker)

    def decode(self, tag: str, payload: Any) -> Any:
        import jax

        if tag == _AS_BYTES:
            return _put(payload[0], None)
        kind, data = payload
        if not is_jax_array(data):
            raise Error(
                "this rank has only a part of a JAX key array. Restore into one that has its sharding"
            )
        return jax.random.wrap_key_data(data, impl=kind)

    def owns(self, tag: str) -> bool:
        return tag in (_TAG, _WEAK)

    def allocate(self, dtype: str, shape: list[int], strides: list[int], device: str) -> Any:
        return numpy_arrays.HANDLER.allocate(dtype, shape, strides, device)

    def finish(self, loaded: Loaded) -> Any:
        return _with_weak_type(_put(loaded.array, loaded.device), loaded.tag)

    def is_split(self, array: Any) -> bool:
        return _is_split(array)

    def gather(self, like: Any, part: Any, all_gather: AllGather) -> Any:
        jax = imported("jax")
        replicated = jax.sharding.NamedSharding(part.sharding.mesh, jax.sharding.PartitionSpec())
        return jax.jit(lambda same: same, out_shardings=replicated)(part)

    def cut(self, like: Any, whole: Any) -> Any:
        return _put_like(like, whole)


HANDLER = JaxArrayHandler()
