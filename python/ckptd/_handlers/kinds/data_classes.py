"""Instances of dataclasses. Building one calls no constructor, so a checkpoint cannot choose code to run."""

import copy
import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

from ckptd._core.nodes import Node
from ckptd._handlers import registry
from ckptd._handlers.base import DictLikeHandler, Packing
from ckptd._handlers.classes import class_name, find_class, renamed, short_name


@functools.cache
def _substitute(name: str, fields: tuple[str, ...]) -> type:
    """For a class that is not imported, or whose fields have changed."""
    return renamed(dataclasses.make_dataclass(short_name(name), fields), name)


def _with_fields(instance: Any, fields: Mapping[str, Any]) -> Any:
    for name, value in fields.items():
        object.__setattr__(instance, name, value)  # a frozen class refuses `setattr`
    return instance


class DataclassHandler(DictLikeHandler):
    tags = ("dataclass",)

    def matches(self, value: Any) -> bool:
        return dataclasses.is_dataclass(value) and not isinstance(value, type)

    def entries(self, value: Any) -> Mapping[Any, Any]:
        # Flax marks the fields that hold functions, and no state, with `pytree_node=False`.
        names = [field.name for field in dataclasses.fields(value) if field.metadata.get("pytree_node", True)]
        return {name: getattr(value, name) for name in names if hasattr(value, name)}

    def pack(self, value: Any, packer: Packing) -> object:
        return Node(f"dataclass:{class_name(type(value))}", self.entries(value))

    def with_entries(self, target: Any, entries: dict[Any, Any]) -> Any:
        fields = {name: entries.get(name, old) for name, old in self.children(target)}
        return _with_fields(copy.copy(target) if target.__dataclass_params__.frozen else target, fields)

    def decode(self, tag: str, payload: Any) -> Any:
        name = registry.split_tag(tag)[1]
        cls: Any = find_class(name)
        if (
            not dataclasses.is_dataclass(cls)
            or {each.name for each in dataclasses.fields(cls)} != payload.keys()
        ):
            cls = _substitute(name, tuple(payload))
        return _with_fields(object.__new__(cls), payload)


HANDLER = DataclassHandler()
