"""Members of enums, as their class's name and their value."""

import enum
from typing import Any

from ckptd._core.nodes import Node
from ckptd._handlers import registry
from ckptd._handlers.base import Packing, ValueHandler
from ckptd._handlers.classes import class_name, find_class
from ckptd._handlers.kinds.python_values import is_scalar


class EnumHandler(ValueHandler):
    tags = ("value:enum",)

    def matches(self, value: Any) -> bool:
        return isinstance(value, enum.Enum)

    def pack(self, value: Any, packer: Packing) -> object:
        return Node(f"value:enum:{class_name(type(value))}", [value.value])

    def obstacle(self, tag: str, allow_pickle: bool) -> str | None:
        name = registry.split_tag(tag)[1]
        cls = find_class(name)
        is_known = cls is not None and issubclass(cls, enum.Enum)
        return None if is_known else f"its enum {name!r} is not imported. Import it first"

    def decode(self, tag: str, payload: Any) -> Any:
        cls: Any = find_class(registry.split_tag(tag)[1])
        return cls(payload[0])

    def round_trips(self, value: Any) -> bool:
        return is_scalar(value.value)


HANDLER = EnumHandler()
