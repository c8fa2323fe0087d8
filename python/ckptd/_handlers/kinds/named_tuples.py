"""Named tuples. Building one calls no constructor, so a checkpoint cannot choose code to run."""

import functools
from collections import namedtuple
from collections.abc import Mapping
from typing import Any

from ckptd._core.nodes import Node
from ckptd._handlers import registry
from ckptd._handlers.base import DictLikeHandler, Packing
from ckptd._handlers.classes import class_name, find_class, renamed, short_name


@functools.cache
def _substitute(name: str, fields: tuple[str, ...]) -> type:
    """For a class that is not imported, or whose fields have changed."""
    make: Any = namedtuple
    return renamed(make(short_name(name), fields, rename=True), name)


class NamedTupleHandler(DictLikeHandler):
    tags = ("namedtuple",)

    def matches(self, value: Any) -> bool:
        return isinstance(value, tuple) and hasattr(value, "_fields")

    def entries(self, value: Any) -> Mapping[Any, Any]:
        return dict(zip(value._fields, value, strict=True))

    def pack(self, value: Any, packer: Packing) -> object:
        return Node(f"namedtuple:{class_name(type(value))}", self.entries(value))

    def with_entries(self, target: Any, entries: dict[Any, Any]) -> Any:
        return tuple.__new__(type(target), [entries.get(name, old) for name, old in self.children(target)])

    def copy(self, value: Any) -> Any:
        return value

    def decode(self, tag: str, payload: Any) -> Any:
        name, fields = registry.split_tag(tag)[1], tuple(payload)
        cls: Any = find_class(name)
        if cls is None or not issubclass(cls, tuple) or getattr(cls, "_fields", None) != fields:
            cls = _substitute(name, fields)
        return tuple.__new__(cls, payload.values())


HANDLER = NamedTupleHandler()
