"""Translates the objects that the native converter does not know into those that it does."""

import dataclasses
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

from ckptd import _arrays, _graph, _rng, _torch, _values
from ckptd._nodes import OPEN, Node, class_name

FACTORIES: dict[str, Any] = {cls.__name__: cls for cls in (list, dict, set, int, float, str)}


def is_stateful(value: object) -> bool:
    return not isinstance(value, type) and all(
        callable(getattr(type(value), name, None)) for name in ("state_dict", "load_state_dict")
    )


def is_module(value: object) -> bool:
    return isinstance(value, _torch.Trainable) or _torch.is_a(value, "nn.Module")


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


class Packer:
    """With `target`, it describes where a restore should put things, not what to save."""

    def __init__(self, *, allow_pickle: bool, target: bool) -> None:
        self._allow_pickle = allow_pickle
        self._target = target

    def __call__(self, value: Any, is_key: bool) -> object:
        target = self._target and not is_key
        if not _values.is_registered(value):
            if _torch.is_a(value, "Tensor"):
                return _torch.pack_tensor(value, target)
            if _arrays.is_jax(value):
                return _arrays.pack_jax(value, target)
            packed = _pack_object(value, target) or _pack_container(value)
            if packed is not None:
                return packed.payload if packed.tag == "" else packed
        if target and not _arrays.is_numpy(value):
            return None  # whatever the checkpoint has replaces it
        whole = _values.pack(value)
        if whole is None:
            return _values.pack_pickled(value, self._allow_pickle)
        return None if target and isinstance(whole, Node) else whole


def _pack_object(value: Any, target: bool) -> Node | None:
    if isinstance(value, _graph.Graph):
        return _graph.pack(value)
    if _rng.is_generator(value):
        return Node(OPEN, None) if target else Node("generator", _rng.pack(value))
    if not is_stateful(value):
        return None
    is_optimizer = _torch.is_a(value, "optim.Optimizer")
    if target:
        if is_module(value):
            return _torch.module_target(value)
        return _torch.optimizer_target(value) if is_optimizer else Node(OPEN, value.state_dict())
    state = value.state_dict()
    if isinstance(value, _rng.Rng):
        state = {name: Node("generator", record) for name, record in state.items()}
    return Node(f"optimizer:{type(value).__name__}", dict(state)) if is_optimizer else Node("", state)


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
    if isinstance(value, list | tuple) and not _torch.is_a(value, "Size"):
        return Node("", list(value) if isinstance(value, list) else tuple(value))
    return None
