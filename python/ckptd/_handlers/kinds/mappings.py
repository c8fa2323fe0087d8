"""Dicts and other mappings."""

import contextlib
import copy
import warnings
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Mapping
from typing import Any

from ckptd._core.nodes import Node
from ckptd._handlers import absent, module_versions, registry
from ckptd._handlers.base import DictLikeHandler, Packing, Unpacking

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


def _update(mapping: Any, entries: dict[Any, Any]) -> None:
    """Changes no more than it must, since a locked mapping may take new values, and no new keys."""
    if list(mapping) != list(entries):
        for key in list(mapping):
            del mapping[key]
    for key, value in entries.items():
        if key not in mapping or mapping[key] is not value:
            mapping[key] = value


class MappingHandler(DictLikeHandler):
    tags = (*_TAGGED_TYPES, "defaultdict")

    def matches(self, value: Any) -> bool:
        return isinstance(value, Mapping)

    def entries(self, value: Any) -> Mapping[Any, Any]:
        mapping: Mapping[Any, Any] = value
        return mapping

    def pack(self, value: Any, packer: Packing) -> object:
        tag, entries = _tag_of(value), dict(value.items())
        if type(value) is OrderedDict and (versions := module_versions.encode(value)):
            tag += f":{versions}"
            absent.warn_of_empty_weights(entries)
        return Node(tag, entries) if tag else entries

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        filled = super().fill(target, node, unpacker)
        kind, versions = registry.split_tag(node.tag) if isinstance(node, Node) else ("", "")
        if kind == "OrderedDict" and isinstance(filled, OrderedDict):
            module_versions.attach(filled, versions)
        return filled

    def with_entries(self, target: Any, entries: dict[Any, Any]) -> Any:
        # A mapping may be immutable, or locked, and each library has an error of its own for that.
        with contextlib.suppress(Exception):
            _update(target, entries)
            return target
        with contextlib.suppress(Exception):
            if (rebuilt := type(target)(entries)).keys() == entries.keys():
                return rebuilt
        name = type(target).__qualname__
        warnings.warn(
            f"a {name} can be neither changed nor made anew, so a dict takes its place", stacklevel=1
        )
        return entries

    def lends_type(self, like: Any, tag: str) -> bool:
        return not tag and not keeps_type(like)

    def copy(self, value: Any) -> Any:
        with contextlib.suppress(Exception):
            return copy.copy(value)
        return value  # it is immutable, then

    def decode(self, tag: str, payload: Any) -> Any:
        kind, detail = registry.split_tag(tag)
        if kind == "defaultdict":
            return defaultdict(_FACTORIES.get(detail), payload)
        mapping = _TAGGED_TYPES[kind](payload)
        module_versions.attach(mapping, detail)
        return mapping


HANDLER = MappingHandler()
