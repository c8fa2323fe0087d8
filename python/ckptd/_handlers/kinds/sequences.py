"""Lists and tuples. A subclass comes back as its base, unless it is a list that is filled in place."""

from collections.abc import Iterable
from typing import Any

from ckptd._core.nodes import Node
from ckptd._handlers import registry
from ckptd._handlers.base import ContainerHandler, Packing, Unpacking, content_for

TUPLE = "tuple"  # the tag that the native code gives a tuple's list of items


class SequenceHandler(ContainerHandler):
    tags = (TUPLE,)

    def matches(self, value: Any) -> bool:
        return isinstance(value, list | tuple)

    def children(self, value: Any) -> Iterable[tuple[Any, Any]]:
        return enumerate(value) if type(value) in (list, tuple) else ()

    def child(self, value: Any, key: Any) -> Any:
        return value[key]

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
            return tuple(items) if isinstance(node, Node) else items
        target[:] = items
        return target

    def decode(self, tag: str, payload: Any) -> Any:
        return tuple(payload)

    def round_trips(self, value: Any) -> bool:
        return type(value) is tuple and all(map(registry.round_trips, value))


HANDLER = SequenceHandler()
