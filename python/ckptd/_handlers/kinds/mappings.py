"""Dicts and other mappings."""

from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping, MutableMapping
from typing import Any

from ckptd._core.nodes import Node
from ckptd._handlers import registry
from ckptd._handlers.base import DictLikeHandler, Packing

_TAGGED_TYPES: dict[str, Any] = {"OrderedDict": OrderedDict, "Counter": Counter}
# A checkpoint names a defaultdict's factory, so only these harmless ones are kept.
_FACTORIES: dict[str, Any] = {cls.__name__: cls for cls in (list, dict, set, int, float, str)}


def _tag_of(mapping: Any) -> str:
    """Empty for a mapping that comes back as a plain dict."""
    cls = type(mapping)
    if cls is defaultdict and mapping.default_factory in _FACTORIES.values():
        return f"defaultdict:{mapping.default_factory.__name__}"
    return cls.__name__ if cls in _TAGGED_TYPES.values() else ""


def keeps_type(value: Any) -> bool:
    """Whether it is a mapping whose type comes back without a target."""
    return type(value) is dict or bool(_tag_of(value))


class MappingHandler(DictLikeHandler):
    tags = (*_TAGGED_TYPES, "defaultdict")

    def matches(self, value: Any) -> bool:
        return isinstance(value, Mapping)

    def entries(self, value: Any) -> Mapping[Any, Any]:
        mapping: Mapping[Any, Any] = value
        return mapping

    def pack(self, value: Any, packer: Packing) -> object:
        tag, entries = _tag_of(value), dict(value.items())
        return Node(tag, entries) if tag else entries

    def with_entries(self, target: Any, entries: dict[Any, Any]) -> Any:
        if not isinstance(target, MutableMapping):
            return type(target)(entries)
        target.clear()
        for key, value in entries.items():
            target[key] = value
        return target

    def decode(self, tag: str, payload: Any) -> Any:
        kind, factory = registry.split_tag(tag)
        if kind == "defaultdict":
            return defaultdict(_FACTORIES.get(factory), payload)
        return _TAGGED_TYPES[kind](payload)


HANDLER = MappingHandler()
