"""Checks what callers pass, and puts it in the forms that the native code takes."""

import argparse
import dataclasses
import datetime
import enum
import itertools
import json
import math
import operator
import os
import reprlib
from collections import deque
from collections.abc import Mapping, Sized
from typing import Any

from ckptd import _native
from ckptd._core.errors import Error

_MOST_DECIMAL_BITS = 14_000  # Python refuses to write more than 4,300 decimal digits


class _Brief(reprlib.Repr):
    def __init__(self) -> None:
        super().__init__()
        self.maxlevel, self.maxstring, self.maxother = 2, 80, 80

    def repr_int(self, x: int, level: int) -> str:
        return super().repr_int(x, level) if x.bit_length() < 1000 else f"a number of {x.bit_length()} bits"

    def repr_instance(self, x: Any, level: int) -> str:
        if isinstance(x, Mapping | list | tuple) or (isinstance(x, bytes | bytearray) and len(x) > 80):
            return f"a {type(x).__qualname__}"
        return super().repr_instance(x, level)


def brief(value: Any) -> str:
    """`repr` for an error's message. It is short and quick, however large the value is."""
    text = _Brief().repr(value)
    return text if len(text) <= 120 else f"{text[:120]}..."


def list_size(array: Any) -> int:
    """At least how many items `array.tolist()` would make."""
    shape = getattr(array, "shape", None)
    if not isinstance(shape, tuple):
        return len(array) if isinstance(array, Sized) else 1
    return max(itertools.accumulate(shape, operator.mul), default=1)


class _Room:
    """What is left of the limit on an argument's text. It is charged before anything is expanded.

    It never counts more than the text will take. The native code checks the exact size.
    """

    def __init__(self, what: str, advice: str = "") -> None:
        self.what, self._advice = what, advice
        self._left_bytes = _native.MAX_JSON_BYTES

    def require(self, size_bytes: int) -> None:
        if size_bytes > self._left_bytes:
            limit = f"{_native.MAX_JSON_BYTES >> 10} KiB"
            raise Error(f"cannot take the {self.what}: as text it exceeds the limit of {limit}{self._advice}")

    def take(self, size_bytes: int) -> None:
        self.require(size_bytes)
        self._left_bytes -= size_bytes


def whole_number(value: Any, name: str, limit: int = 2**63) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise Error(f"{name} must be a whole number, not {brief(value)}") from None
    if not 0 <= number < limit:
        raise Error(f"{name} must be from 0 to {limit - 1}, not {brief(number)}")
    return number


def _text_of(value: Any, room: _Room) -> str:
    if isinstance(value, int) and value.bit_length() > _MOST_DECIMAL_BITS:
        room.require(value.bit_length() // 4)
        return hex(value)
    if isinstance(value, bytes | bytearray | deque | tuple | frozenset):
        room.require(len(value))
    return str(value)


def _plain(value: Any, room: _Room, lenient: bool) -> Any:
    """`value` in the types that JSON has."""
    if isinstance(value, enum.Enum):
        value = value.value
    if hasattr(value, "tolist") and not isinstance(value, type):
        room.require(list_size(value))
        value = value.tolist()
    if isinstance(value, str):
        room.take(len(value) + 2)
        return value.encode(errors="backslashreplace").decode()
    if (isinstance(value, float) and not math.isfinite(value)) or (
        isinstance(value, int) and not -(2**63) < value < 2**63
    ):
        return _plain(_text_of(value, room), room, lenient)
    if value is None or isinstance(value, int | float):
        room.take(1)
        return value
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        room.take(2 * len(value) + 1)
        return {
            _plain(_text_of(key, room), room, lenient): _plain(item, room, lenient)
            for key, item in value.items()
        }
    if isinstance(value, list | tuple):
        room.take(len(value) + 1)
        return [_plain(item, room, lenient) for item in value]
    if isinstance(value, set | frozenset):
        room.take(len(value) + 1)
        plain = {item: _plain(item, room, lenient) for item in value}
        return [plain[item] for item in sorted(value, key=_order_in_set)]
    if isinstance(value, os.PathLike | datetime.date):
        return _plain(str(value), room, lenient)
    if not lenient:
        raise Error(
            f"{room.what} must be like JSON, and holds a {type(value).__qualname__}. Put that in the state"
        )
    text = _text_of(value, room)
    # A default repr holds an address, with which the settings would seem to change at every start.
    text = str(getattr(value, "__qualname__", type(value).__qualname__)) if " at 0x" in text else text
    return _plain(text, room, lenient)


def _order_in_set(item: Any) -> str:
    return hex(item) if isinstance(item, int) and item.bit_length() > _MOST_DECIMAL_BITS else repr(item)


def to_json(value: object, what: str, *, lenient: bool = False) -> str:
    """With `lenient`, an object that JSON cannot hold is recorded as its text."""
    if value is None:
        return "null"
    try:
        return json.dumps(_plain(value, _Room(what, ". Put large values in the state"), lenient))
    except RecursionError:
        raise Error(f"{what} is nested too deeply, or contains itself") from None


def _toml_value(value: Any, key: str, room: _Room) -> str:
    room.take(1)
    if isinstance(value, Mapping):
        return "{" + ", ".join(_toml_entries(value, f"{key}.", room)) + "}"
    if isinstance(value, list | tuple):
        room.take(len(value))
        return "[" + ", ".join(_toml_value(item, key, room) for item in value) + "]"
    if isinstance(value, datetime.timedelta):
        value = f"{value.total_seconds():f}s"
    if hasattr(value, "item") and list_size(value) == 1:
        value = value.item()
    if isinstance(value, bool | str):
        room.take(len(str(value)))
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, float) or (isinstance(value, int) and value.bit_length() <= _MOST_DECIMAL_BITS):
        return repr(value)
    raise Error(f"config: {key:.200} cannot be {brief(value)}")


def _toml_entries(table: Mapping[Any, Any], prefix: str, room: _Room) -> list[str]:
    entries = []
    for key, value in table.items():
        name = _text_of(key, room)
        entries.append(f"{_toml_value(name, prefix, room)} = {_toml_value(value, prefix + name, room)}")
    return entries


def to_toml(config: Mapping[str, Any]) -> str:
    try:
        return "\n".join(_toml_entries(config, "", _Room("config")))
    except RecursionError:
        raise Error("config is nested too deeply, or contains itself") from None
