"""Classes that are registered as JAX pytrees, such as Equinox's modules.

One that is a dataclass or a named tuple is stored as such, by its fields. Any other is stored by its
children's keys, and comes back as a dict without a target. Functions, and static values of unknown types, are
not stored: as in JAX's own checkpointers, they come from the target.
"""

import contextlib
from collections.abc import Mapping
from typing import Any

from ckptd._core.frameworks import imported
from ckptd._core.nodes import Node, UnstorableError
from ckptd._handlers.base import DictLikeHandler, Packing
from ckptd._handlers.classes import class_name
from ckptd._handlers.kinds import data_classes, named_tuples, pickled
from ckptd._handlers.kinds.code import NotStored

_STATIC = "ckptd.static"  # the key of what JAX calls auxiliary data


def _trees() -> Any:
    return imported("jax").tree_util


def _one_level(value: Any) -> tuple[dict[Any, Any], Any]:
    """Its children by their keys, and the definition that makes one of them again."""
    keyed, definition = _trees().tree_flatten_with_path(value, is_leaf=lambda each: each is not value)
    names = [
        next((getattr(key, n) for n in ("name", "key", "idx") if hasattr(key, n)), None)
        for (key,), _ in keyed
    ]
    if not all(type(name) in (str, int) for name in names) or len(set(names)) < len(names):
        names = list(range(len(keyed)))
    return {name: child for name, (_, child) in zip(names, keyed, strict=True)}, definition


def _by_fields(value: Any) -> DictLikeHandler | None:
    return next((each for each in (data_classes.HANDLER, named_tuples.HANDLER) if each.matches(value)), None)


def _stand_in(value: Any, packer: Packing) -> Any:
    """For a value that only a pickle could store. With that allowed, a restore needs no target for it."""
    with contextlib.suppress(UnstorableError):
        return pickled.HANDLER.pack(value, packer)
    return NotStored.of(value)


def _without_functions(child: Any, packer: Packing) -> Any:
    def is_function(leaf: Any) -> bool:
        return callable(leaf) and pickled.is_unknown(leaf)

    if not any(map(is_function, filter(callable, _trees().tree_leaves(child)))):
        return child
    return _trees().tree_map(
        lambda leaf: _stand_in(leaf, packer) if is_function(leaf) else leaf, child, is_leaf=HANDLER.matches
    )


class PytreeHandler(DictLikeHandler):
    def matches(self, value: Any) -> bool:
        is_named = named_tuples.HANDLER.matches(value)
        if (
            imported("jax") is None
            or value is None
            or (isinstance(value, Mapping | list | tuple) and not is_named)
        ):
            return False
        if _trees().all_leaves([value]):
            return False
        # JAX takes any named tuple as a pytree. Only one with static fields needs more than its own handler.
        return not is_named or len(_one_level(value)[0]) < len(value)

    def entries(self, value: Any) -> Mapping[Any, Any]:
        if handler := _by_fields(value):
            return handler.entries(value)
        children, definition = _one_level(value)
        static = definition.node_data()[1]
        return (
            children | {_STATIC: static} if static is not None and pickled.is_avoidable(static) else children
        )

    def pack(self, value: Any, packer: Packing) -> object:
        dynamic = set(map(id, _one_level(value)[0].values()))

        def stored(child: Any) -> Any:
            if id(child) in dynamic or pickled.is_avoidable(child):
                return _without_functions(child, packer) if id(child) in dynamic else child
            # The class may have put this field's leaves among its children in a form of its own.
            leaves = set(map(id, _trees().tree_leaves(value)))
            is_static = leaves.isdisjoint(map(id, _trees().tree_leaves(child)))
            return _stand_in(child, packer) if is_static else _without_functions(child, packer)

        handler = _by_fields(value)
        tag = f"{handler.tags[0] if handler else 'pytree'}:{class_name(type(value))}"
        return Node(tag, {key: stored(child) for key, child in self.entries(value).items()})

    def with_entries(self, target: Any, entries: dict[Any, Any]) -> Any:
        if handler := _by_fields(target):
            return handler.with_entries(target, entries)
        children, definition = _one_level(target)
        cls, static = definition.node_data()
        if _STATIC not in entries or entries[_STATIC] == static:
            return definition.unflatten([entries.get(key, child) for key, child in children.items()])
        static = entries.pop(_STATIC)
        leaves = [_trees().tree_structure(0)] * len(entries)
        definition = definition.from_node_data_and_children(_trees().default_registry, (cls, static), leaves)
        return definition.unflatten(list(entries.values()))

    def copy(self, value: Any) -> Any:
        handler = _by_fields(value)
        return handler.copy(value) if handler else value


HANDLER = PytreeHandler()
