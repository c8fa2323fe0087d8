"""Python's own scalars, and the small types of its standard library that are stored whole."""

import pathlib
from collections import deque
from collections.abc import Callable
from typing import Any, NamedTuple

from ckptd._core.nodes import Node
from ckptd._handlers import registry
from ckptd._handlers.base import Packing, ValueHandler


class _Codec(NamedTuple):
    tag: str
    encode: Callable[[Any], Any]
    decode: Callable[[Any], Any]


_NATIVE = (type(None), bool, float, str, bytes)  # the native code stores these itself
_CODECS: dict[type, _Codec] = {
    int: _Codec("value:int", hex, lambda text: int(text, 16)),  # only those that int64 cannot hold
    complex: _Codec("value:complex", lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    bytearray: _Codec("value:bytearray", bytes, bytearray),
    set: _Codec("value:set", list, set),
    frozenset: _Codec("value:frozenset", lambda items: sorted(items, key=repr), frozenset),
    range: _Codec("value:range", lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    deque: _Codec("value:deque", lambda d: [list(d), d.maxlen], lambda parts: deque(*parts)),
    pathlib.PosixPath: _Codec("value:path", str, pathlib.Path),
}
_DECODERS = {codec.tag: codec.decode for codec in _CODECS.values()}


def is_scalar(value: Any) -> bool:
    return type(value) in (*_NATIVE, int, complex)


class PythonValueHandler(ValueHandler):
    tags = tuple(_DECODERS)

    def matches(self, value: Any) -> bool:
        """No subclass does, since it would come back as its base."""
        return type(value) in _CODECS or type(value) in _NATIVE

    def pack(self, value: Any, packer: Packing) -> object:
        codec = _CODECS.get(type(value))
        return Node(codec.tag, codec.encode(value)) if codec else value

    def decode(self, tag: str, payload: Any) -> Any:
        return _DECODERS[registry.split_tag(tag)[0]](payload)

    def round_trips(self, value: Any) -> bool:
        return type(value) not in (set, frozenset, deque) or all(map(registry.round_trips, value))


HANDLER = PythonValueHandler()
