"""Turns the tree that a restore read into Python objects, new or in place."""

import copy
import dataclasses
import functools
import importlib.util
from collections import Counter, OrderedDict, defaultdict, namedtuple
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any

from ckptd._core.frameworks import imported, is_jax_array, is_numpy, is_torch
from ckptd._core.shards import PerRank, Shard
from ckptd._handlers import arrays as _arrays
from ckptd._handlers import flax as _flax
from ckptd._handlers import graph as _graph
from ckptd._handlers import jax as _jax
from ckptd._handlers import optimizers as _optimizers
from ckptd._handlers import pack as _pack
from ckptd._handlers import rng as _rng
from ckptd._handlers import torch as _torch
from ckptd._handlers import values as _values
from ckptd._nodes import SHARDS, SKIPPED, Loaded, Node, find_class

_ABSENT: Any = object()


def _is_skipped(node: object) -> bool:
    return isinstance(node, Node) and node.tag == SKIPPED


def _payload(node: object) -> Any:
    """A list, a tuple of pairs for a dict, or else something that is no container."""
    if isinstance(node, Node):
        return None if node.tag.startswith("value:") else node.payload
    return node


@functools.cache
def _stand_in(kind: str, name: str, fields: tuple[str, ...]) -> Any:
    """A class like one that is not imported. It keeps the name, so saving it again loses nothing."""
    module, _, qualified = name.partition(":")
    short = qualified.rpartition(".")[2]
    cls: Any = (
        namedtuple(short, fields, rename=True)
        if kind == "namedtuple"
        else dataclasses.make_dataclass(short, fields)
    )
    cls.__module__, cls.__qualname__ = module, qualified
    return cls


def _make_record(kind: str, name: str, fields: dict[str, Any]) -> Any:
    """Calls no constructor, so a checkpoint cannot choose code to run."""
    cls: Any = find_class(name)
    if kind == "namedtuple":
        if cls is None or not issubclass(cls, tuple) or getattr(cls, "_fields", None) != tuple(fields):
            cls = _stand_in(kind, name, tuple(fields))
        return tuple.__new__(cls, fields.values())
    if (
        not dataclasses.is_dataclass(cls)
        or {field.name for field in dataclasses.fields(cls)} != fields.keys()
    ):
        cls = _stand_in(kind, name, tuple(fields))
    record: Any = object.__new__(cls)
    for field, value in fields.items():
        object.__setattr__(record, field, value)
    return record


def _wrap(tag: str, payload: Any) -> Any:
    kind, _, name = tag.partition(":")
    if kind in ("namedtuple", "dataclass"):
        return _make_record(kind, name, payload)
    if kind == "defaultdict":
        return defaultdict(_pack.FACTORIES.get(name), payload)
    makers: dict[str, Callable[[Any], Any]] = {
        "tuple": tuple,
        "OrderedDict": OrderedDict,
        "Counter": Counter,
        "graph": _graph.unpack,
    }
    return makers[kind](payload) if kind in makers else payload


class Unpacker:
    """Serves one restore. `relocate` says where the new tensors of each recorded device go."""

    def __init__(
        self, dtensors: Mapping[int, Any], *, allow_pickle: bool, relocate: Callable[[str], str] = str
    ) -> None:
        self._dtensors = dtensors
        self._relocate = relocate
        self._allow_pickle = allow_pickle
        self._made: dict[int, Any] = {}  # the arrays that `allocate` made, by id
        self._finished: dict[tuple[int, str, bool], Any] = {}

    def check(self, tag: str, where: str) -> None:
        _values.decoder(tag, self._allow_pickle, where)

    def allocate(self, tag: str, dtype: str, shape: list[int], strides: list[int], device: str) -> Any:
        """A tensor from C++ becomes PyTorch's if that is imported. Without PyTorch, all become NumPy's."""
        wants_torch = tag.startswith("torch") and (imported("torch") or importlib.util.find_spec("torch"))
        if wants_torch or (tag == "" and imported("torch")):
            array = _torch.allocate(
                importlib.import_module("torch"), dtype, shape, strides, self._relocate(device)
            )
        else:
            array = _arrays.allocate(dtype, shape, strides)
        self._made[id(array)] = array
        return array

    def build(self, node: Any, current: Callable[[], Any] = lambda: None) -> Any:
        """A new tree. Where a part was skipped, it takes that of `current()`."""
        if isinstance(node, Loaded):
            return self._finish(node)
        if isinstance(node, list):
            return [self._child(item, current, index) for index, item in enumerate(node)]
        if isinstance(node, tuple):
            keys = [self.build(key) for key, _ in node]
            return {key: self._child(item, current, key) for key, (_, item) in zip(keys, node, strict=True)}
        if not isinstance(node, Node):
            return node
        if node.tag == SKIPPED:
            return current()
        if node.tag.startswith("optimizer:") and isinstance(node.payload, tuple):
            return self.build(tuple(pair for pair in node.payload if pair[0] != _optimizers.NAMES), current)
        payload = self.build(node.payload, current)
        if node.tag.startswith("value:"):
            return _values.decoder(node.tag, self._allow_pickle)(payload)
        return _wrap(node.tag, payload)

    def _child(self, node: Any, parent: Callable[[], Any], key: Any) -> Any:
        if not isinstance(node, Node | Loaded | list | tuple):
            return node
        return self.build(node, lambda: _part(parent(), key))

    def _finish(self, loaded: Loaded) -> Any:
        if (dtensor := self._dtensors.get(id(loaded.array))) is not None:
            if loaded.array.device != dtensor._local_tensor.device:  # the native code cannot reach its device
                _torch.refill(dtensor._local_tensor, loaded.array)
            return dtensor
        array = self._finish_array(loaded)
        return Shard(array, loaded.full_shape, loaded.offset) if loaded.full_shape else array

    def _finish_array(self, loaded: Loaded) -> Any:
        if id(loaded.array) not in self._made:
            return loaded.array
        key = (id(loaded.array), loaded.tag, loaded.requires_grad)
        if key not in self._finished:
            loaded.device = self._relocate(loaded.device)
            if loaded.tag in ("jax", _jax.WEAK):
                self._finished[key] = _jax.typed(_jax.put(loaded.array, loaded.device), loaded.tag)
            else:
                self._finished[key] = loaded.array if is_numpy(loaded.array) else _torch.finish(loaded)
        return self._finished[key]

    def fill(self, target: Any, node: Any) -> Any:
        """Returns `target`, changed in place, or what must take its place."""
        if _is_skipped(node) or (isinstance(node, Loaded) and node.array is target):
            return target
        if target is _ABSENT or _values.is_registered(target):
            return self.build(node)
        if isinstance(target, PerRank):
            target.value = self.fill(target.value, node)
            return target
        if isinstance(target, Shard) and isinstance(node, Loaded):
            target.local = self.fill(target.local, dataclasses.replace(node, full_shape=(), offset=()))
            return target
        if is_jax_array(target) and (array := self._fill_jax(_jax.placed(target), node)) is not None:
            return array
        if _flax.is_nnx(target):
            return _flax.fill(target, lambda contents: self.fill(contents, node))
        if isinstance(target, _graph.Graph):
            return target  # its nodes were compared, and its weights filled
        if _rng.is_generator(target):
            _rng.load(target, self.build(node))
            return target
        if _pack.is_stateful(target):
            return self._load_into(
                target, self.build(node, functools.cache(_torch.unwrapped(target).state_dict))
            )
        filled = self._fill_container(target, node)
        if filled is not _ABSENT:
            return filled
        value = self.build(node)
        if value is target or (is_torch(target, "Tensor") and _torch.refill(target, value)):
            return target
        return target if is_numpy(target) and _arrays.refill(target, value) else value

    def _fill_jax(self, target: Any, node: Any) -> Any:
        if isinstance(node, Loaded):
            return _jax.typed(_jax.put_like(target, node.array), node.tag)
        tag = getattr(node, "tag", "")
        key_kind, data = node.payload if tag == "value:jax.key" else (None, node)
        if getattr(data, "tag", "") == SHARDS:
            return _jax.from_shards(target, data.payload, key_kind)
        return _jax.put_like(target, self.build(node)) if tag.startswith("value:jax") else None

    @staticmethod
    def _load_into(target: Any, state: Any) -> Any:
        if is_torch(target, "nn.Module"):
            _torch.load_module(target, state)
        elif is_torch(target, "optim.Optimizer"):
            _optimizers.load(target, state)
        else:
            target.load_state_dict(state)
        return target

    def _fill_container(self, target: Any, node: Any) -> Any:
        payload = _payload(node)
        if isinstance(node, Node) and type(target) in (dict, list, tuple) and not target:
            return _ABSENT  # an empty container only holds a place, so the checkpoint's type wins
        if (
            isinstance(payload, list)
            and isinstance(target, list | tuple)
            and not _pack.is_named_tuple(target)
        ):
            items = [
                self.fill(target[i] if i < len(target) else _ABSENT, item) for i, item in enumerate(payload)
            ]
            if isinstance(target, tuple):
                return tuple(items) if isinstance(node, Node) else items
            target[:] = items
            return target
        if not isinstance(payload, tuple) or (old := _pack.entries_of(target)) is None:
            return _ABSENT
        keys = [self.build(key) for key, _ in payload]
        new = {
            key: self.fill(old.get(key, _ABSENT), item) for key, (_, item) in zip(keys, payload, strict=True)
        }
        return _with_entries(target, new)


def _part(value: Any, key: Any) -> Any:
    return (_pack.entries_of(value) or value)[key]


def _with_entries(target: Any, new: dict[Any, Any]) -> Any:
    if isinstance(target, MutableMapping):
        target.clear()
        for key, value in new.items():
            target[key] = value
        return target
    if isinstance(target, Mapping):
        make: Any = type(target)
        return make(new)
    old = _pack.entries_of(target) or {}
    known = {name: new.get(name, value) for name, value in old.items()}
    if isinstance(target, tuple):
        return tuple.__new__(type(target), known.values())
    record = copy.copy(target) if target.__dataclass_params__.frozen else target
    for name, value in known.items():
        object.__setattr__(record, name, value)
    return record
