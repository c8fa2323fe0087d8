"""Translates the objects that the native converter does not know into those that it does."""

import dataclasses
import functools
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from ckptd._core.frameworks import is_dtensor, is_jax_array, is_numpy, is_torch
from ckptd._core.shards import DeviceMesh, PerRank, Shard
from ckptd._handlers import arrays as _arrays
from ckptd._handlers import dtensor as _dtensor
from ckptd._handlers import flax as _flax
from ckptd._handlers import graph as _graph
from ckptd._handlers import jax as _jax
from ckptd._handlers import optimizers as _optimizers
from ckptd._handlers import rng as _rng
from ckptd._handlers import torch as _torch
from ckptd._handlers import values as _values
from ckptd._nodes import OPEN, PER_RANK, Node, Staged, UnstorableError, class_name
from ckptd._overlap import Guard

_MODULE_DEPTH = 8  # how deep in a state its modules are looked for
FACTORIES: dict[str, Any] = {cls.__name__: cls for cls in (list, dict, set, int, float, str)}


def is_stateful(value: object) -> bool:
    return not isinstance(value, type) and all(
        callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict")
    )


def is_module(value: object) -> bool:
    return isinstance(value, _torch.Trainable) or is_torch(value, "nn.Module")


def is_dataclass(value: object) -> bool:
    return dataclasses.is_dataclass(value) and not isinstance(value, type)


def is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def stored_fields(value: Any) -> dict[str, Any]:
    """Flax marks the fields that hold functions, not state, with `pytree_node`."""
    names = [field.name for field in dataclasses.fields(value) if field.metadata.get("pytree_node", True)]
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def entries_of(value: Any) -> Mapping[Any, Any] | None:
    if is_named_tuple(value):
        return dict(zip(value._fields, value, strict=True))
    if isinstance(value, Mapping):
        return value
    return stored_fields(value) if is_dataclass(value) else None


def children_of(value: Any) -> Iterable[tuple[Any, Any]]:
    return enumerate(value) if type(value) in (list, tuple) else (entries_of(value) or {}).items()


def _find_names(value: Any, prefix: str, depth: int, names: dict[int, str]) -> None:
    if is_module(value):
        for identity, name in _torch.parameter_names(value, prefix).items():
            names.setdefault(identity, name)
    elif depth > 0:
        for key, item in children_of(value):
            if not isinstance(item, int | float | str) and not hasattr(item, "dtype"):
                _find_names(item, f"{prefix}{key}.", depth - 1, names)


class Packer:
    """Serves one state. With `target`, it describes where a restore should put things, not what to save."""

    def __init__(self, root: Any, *, allow_pickle: bool, target: bool, among_ranks: bool = False) -> None:
        self._root = root
        self._allow_pickle = allow_pickle
        self._target = target
        self._among_ranks = among_ranks
        self.mesh: DeviceMesh | None = None
        """That with the most axes."""
        self.dtensors: dict[int, Any] = {}
        """Those of a target, by the id of the array that stands in for each."""
        self.growth_bytes = 0
        """What the optimizers' first steps will add to the state."""
        self.guard: Guard | None = None
        """If set, it is shown the optimizers."""

    def __call__(self, value: Any, is_key: bool) -> object:
        target = self._target and not is_key
        if not _values.is_registered(value):
            if is_torch(value, "Tensor"):
                return self._pack_tensor(value)
            if is_jax_array(value):
                self._note_mesh(_jax.mesh_of(value))
                return _jax.pack(value, target)
            if isinstance(value, Shard):
                return self._pack_shard(value)
            if _flax.is_nnx(value):
                return _flax.contents(value)
            packed = self._pack_object(value, target) or _pack_container(value)
            if packed is not None:
                return packed.payload if packed.tag == "" else packed
        if target and not is_numpy(value):
            return None  # whatever the checkpoint has replaces it
        whole = _values.pack(value)
        if whole is None:
            return _values.pack_pickled(value, self._allow_pickle)
        return None if target and isinstance(whole, Node) else whole

    @functools.cached_property
    def _names(self) -> dict[int, str]:
        """Of the parameters of the state's modules, by id."""
        names: dict[int, str] = {}
        _find_names(self._root, "", _MODULE_DEPTH, names)
        return names

    def _note_mesh(self, mesh: DeviceMesh | None) -> None:
        if mesh is not None and len(mesh.axis_sizes) > len(self.mesh.axis_sizes if self.mesh else ()):
            self.mesh = mesh

    def _pack_tensor(self, tensor: Any) -> object:
        if not is_dtensor(tensor):
            return _torch.pack_tensor(tensor, self._target)
        if self.mesh is None or tensor.device_mesh.ndim > len(self.mesh.axis_sizes):
            self.mesh = _dtensor.mesh_of(tensor)
        part = _dtensor.local_part(tensor)
        staged = self._pack_shard(part) if isinstance(part, Shard) else self._stage(part)
        staged.requires_grad = tensor.requires_grad
        if self._target:
            self.dtensors[id(staged.array)] = tensor
        return staged

    def _stage(self, array: Any) -> Staged:
        if is_numpy(array):
            return Staged("numpy", _arrays.plain(array), "cpu")
        staged = self(array, False) if is_torch(array, "Tensor") or is_jax_array(array) else None
        if not isinstance(staged, Staged) or staged.full_shape:
            raise UnstorableError("a shard must be a plain, dense array of PyTorch, NumPy or JAX")
        return staged

    def _pack_shard(self, shard: Shard) -> Staged:
        staged = self._stage(shard.local)
        staged.full_shape, staged.offset = shard.global_shape, shard.offset
        return staged

    def _pack_object(self, value: Any, target: bool) -> Node | None:
        if isinstance(value, PerRank):
            return Node(PER_RANK, value.value)
        if isinstance(value, _graph.Graph):
            return _graph.pack(value)
        if _rng.is_generator(value):
            return Node(OPEN, None) if target else Node("generator", _rng.pack(value))
        if not is_stateful(value):
            return None
        if is_torch(value, "optim.Optimizer"):
            self.growth_bytes += _optimizers.growth_bytes(value)
            if self.guard is not None:
                self.guard.add(value, self._names)
            if target:
                return _optimizers.target(value, self._names, self._pack_tensor)
            return _optimizers.pack(value, self._names, self._among_ranks)
        if target:
            return _torch.module_target(value) if is_module(value) else Node(OPEN, value.state_dict())
        state = _torch.unwrapped(value).state_dict()
        if isinstance(value, _rng.Rng):
            return Node(PER_RANK, {name: Node("generator", record) for name, record in state.items()})
        return Node("", state)


def _pack_container(value: Any) -> Node | None:
    cls = type(value)
    if is_named_tuple(value):
        return Node(f"namedtuple:{class_name(cls)}", entries_of(value))
    if isinstance(value, Mapping):
        tag = cls.__name__ if cls in (OrderedDict, Counter) else ""
        if (
            type(value) is defaultdict
            and (factory := value.default_factory)
            and factory in FACTORIES.values()
        ):
            tag = f"defaultdict:{factory.__name__}"
        return Node(tag, dict(value.items()))
    if is_dataclass(value):
        return Node(f"dataclass:{class_name(cls)}", stored_fields(value))
    if isinstance(value, list | tuple) and not is_torch(value, "Size"):
        return Node("", list(value) if isinstance(value, list) else tuple(value))
    return None
