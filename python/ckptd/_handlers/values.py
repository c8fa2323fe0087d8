"""Values that are stored and replaced whole. Their tags start with `value:`."""

import enum
import pathlib
import pickle
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

from ckptd._errors import Error
from ckptd._handlers import arrays as _arrays
from ckptd._handlers import jax as _jax
from ckptd._handlers import torch as _torch
from ckptd._nodes import Node, UnstorableError, class_name, find_class

_T = TypeVar("_T")

_encoders: dict[type, tuple[str, Callable[[Any], Any]]] = {}
_decoders: dict[str, Callable[[Any], Any]] = {}

_BUILT_IN: dict[type, tuple[str, Callable[[Any], Any], Callable[[Any], Any]]] = {
    int: ("int", hex, lambda text: int(text, 16)),
    complex: ("complex", lambda z: [z.real, z.imag], lambda parts: complex(*parts)),
    bytearray: ("bytearray", bytes, bytearray),
    set: ("set", list, set),
    frozenset: ("frozenset", lambda items: sorted(items, key=repr), frozenset),
    range: ("range", lambda r: [r.start, r.stop, r.step], lambda parts: range(*parts)),
    deque: ("deque", lambda d: [list(d), d.maxlen], lambda parts: deque(*parts)),
    pathlib.PosixPath: ("path", str, pathlib.Path),
}
_BUILT_IN_DECODERS = {name: decode for name, _, decode in _BUILT_IN.values()}
_FRAMEWORKS = {"torch": _torch.unpack_value, "numpy": _arrays.unpack_numpy, "jax": _jax.unpack}


def register(
    cls: type[_T], encode: Callable[[_T], Any], decode: Callable[[Any], _T], *, name: str | None = None
) -> None:
    """Teaches ckptd a type. `encode` returns any state tree, tensors included, and `decode` gets that back.

    Checkpoints refer to it by `name`, by default its module and name. Register it wherever they are loaded.
    """
    name = name or class_name(cls)
    _encoders[cls] = (name, encode)
    _decoders[name] = decode


def is_registered(value: object) -> bool:
    return type(value) in _encoders


def pack(value: Any) -> object | None:
    """None when it is none of these."""
    if is_registered(value):
        name, encode = _encoders[type(value)]
        return Node(f"value:registered:{name}", [encode(value)])
    if type(value) in _BUILT_IN:
        name, encode, _ = _BUILT_IN[type(value)]
        return Node(f"value:{name}", encode(value))
    if isinstance(value, enum.Enum):
        return Node(f"value:enum:{class_name(type(value))}", [value.value])
    return _torch.pack_value(value) or _arrays.pack_numpy(value)


def pack_pickled(value: object, allowed: bool) -> Node:
    name = type(value).__qualname__
    if not allowed:
        raise UnstorableError(
            f"it is a {name}, which ckptd does not know. Give it state_dict and load_state_dict methods, "
            "teach it with ckptd.register, or pass allow_pickle=True when saving and when restoring"
        )
    try:
        return Node("value:pickle", pickle.dumps(value))
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise UnstorableError(f"even pickle cannot store a {name} ({error}). Use ckptd.register") from error


def decoder(tag: str, allow_pickle: bool, where: str = "a value") -> Callable[[Any], Any]:
    """What turns the payload under this tag back into its value. Raises when nothing may."""
    kind, _, name = tag.removeprefix("value:").partition(":")
    framework, _, detail = kind.partition(".")
    if kind in _BUILT_IN_DECODERS:
        return _BUILT_IN_DECODERS[kind]
    if framework in _FRAMEWORKS:
        return lambda parts: _FRAMEWORKS[framework](detail, parts)
    if kind == "pickle" and allow_pickle:
        return pickle.loads
    if kind == "registered" and name in _decoders:
        return lambda parts: _decoders[name](parts[0])
    cls = find_class(name)
    if kind == "enum" and cls is not None and issubclass(cls, enum.Enum):
        return lambda parts: cls(parts[0])
    cures = {
        "pickle": "it is pickled, and unpickling runs code. "
        "If you trust the checkpoint, pass allow_pickle=True",
        "registered": f"its type {name!r} is not registered. Call ckptd.register first",
        "enum": f"its enum {name!r} is not imported. Import it first",
    }
    cure = cures.get(kind, f"its type {tag!r} is from a later release. Upgrade ckptd")
    raise Error(f"cannot restore {where}: {cure}, or leave it out with `keys`")
