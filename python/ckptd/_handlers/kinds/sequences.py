"""Lists and tuples. A subclass comes back as its base, unless the target has its type."""

import copy
from collections.abc import Iterable
from typing import Any

from ckptd._core.nodes import Node
from ckptd._handlers import registry
from ckptd._handlers.base import ContainerHandler, Packing, Unpacking, content_for

TUPLE = "tuple"  # the tag that the native code gives a tuple's list of items


def _with_items(target: Any, items: list[Any]) -> Any:
    """A list is changed in place, unless it refuses. A tuple gives its type and attributes to a new one."""
    try:
        if isinstance(target, list):
            target[:] = items
            return target
        made = tuple.__new__(type(target), items)
    except Exception:  # each immutable subclass refuses in its own way
        return type(target)(items)
    getattr(made, "__dict__", {}).update(getattr(target, "__dict__", {}))
    return made


class SequenceHandler(ContainerHandler):
    tags = (TUPLE,)

    def matches(self, value: Any) -> bool:
        return isinstance(value, list | tuple)

    def children(self, value: Any) -> Iterable[tuple[Any, Any]]:
        return enumerate(value) if type(value) in (list, tuple) else ()

    def pack(self, value: Any, packer: Packing) -> object:
        return list(value) if isinstance(value, list) else Node(TUPLE, list(value))

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        stored = content_for(target, node)
        if not isinstance(stored, list):
            return unpacker.build(node)
        items = [
            unpacker.fill(target[index], item) if index < len(target) else unpacker.build(item)
            for index, item in enumerate(stored)
        ]
        if isinstance(target, tuple):
            return _with_items(target, items) if isinstance(node, Node) else items
        return _with_items(target, items)

    def renew(self, like: Any, node: Any, unpacker: Unpacking) -> Any:
        built = unpacker.build_as_stored(node, like)
        if type(built) in (list, tuple) and type(like) is not type(built) and isinstance(like, type(built)):
            return _with_items(copy.copy(like) if isinstance(like, list) else like, list(built))
        return built

    def decode(self, tag: str, payload: Any) -> Any:
        return tuple(payload)

    def round_trips(self, value: Any) -> bool:
        return type(value) is tuple and all(map(registry.round_trips, value))


HANDLER = SequenceHandler()
