"""The types that the user has taught ckptd with `ckptd.register`. They outrank every other kind."""

from collections.abc import Callable
from typing import Any, TypeVar

from ckptd._core.nodes import Node
from ckptd._handlers import registry
from ckptd._handlers.base import Packing, ValueHandler
from ckptd._handlers.classes import class_name

_T = TypeVar("_T")


class RegisteredHandler(ValueHandler):
    tags = ("value:registered",)

    def __init__(self) -> None:
        self._encoders: dict[type, tuple[str, Callable[[Any], Any]]] = {}
        self._decoders: dict[str, Callable[[Any], Any]] = {}

    def add(self, cls: type, name: str, encode: Callable[[Any], Any], decode: Callable[[Any], Any]) -> None:
        self._encoders[cls] = (name, encode)
        self._decoders[name] = decode
        registry.forget_types()

    def matches(self, value: Any) -> bool:
        return type(value) in self._encoders

    def pack(self, value: Any, packer: Packing) -> object:
        name, encode = self._encoders[type(value)]
        return Node(f"value:registered:{name}", [encode(value)])

    def obstacle(self, tag: str, allow_pickle: bool) -> str | None:
        name = registry.split_tag(tag)[1]
        if name in self._decoders:
            return None
        return f"its type {name!r} is not registered. Call ckptd.register first"

    def decode(self, tag: str, payload: Any) -> Any:
        return self._decoders[registry.split_tag(tag)[1]](payload[0])

    def round_trips(self, value: Any) -> bool:
        return True


HANDLER = RegisteredHandler()


def register(
    cls: type[_T], encode: Callable[[_T], Any], decode: Callable[[Any], _T], *, name: str | None = None
) -> None:
    """Teaches ckptd to store values of the type `cls`. Call it in every program that saves or loads them.

    - `encode`: turns such a value into anything that a state may hold, tensors included.
    - `decode`: gets that back, and returns the value.
    - `name`: what checkpoints call the type. By default it is the class's module and name.
    """
    HANDLER.add(cls, name or class_name(cls), encode, decode)
