"""Checks what callers pass, and puts it in the forms that the native code takes."""

import argparse
import dataclasses
import datetime
import enum
import json
import math
import operator
import os
from collections.abc import Mapping
from typing import Any

from ckptd._core.errors import Error


def whole_number(value: Any, name: str, limit: int = 2**63) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise Error(f"{name} must be a whole number, not {value!r}") from None
    if not 0 <= number < limit:
        raise Error(f"{name} must be from 0 to {limit - 1}, not {number}")
    return number


def _plain(value: Any, what: str, lenient: bool) -> Any:
    """`value` in the types that JSON has. `what` names the argument in errors."""
    if isinstance(value, enum.Enum):
        value = value.value
    if hasattr(value, "tolist") and not isinstance(value, type):
        value = value.tolist()
    elif isinstance(value, argparse.Namespace):
        value = vars(value)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Mapping):
        return {_plain(str(key), what, lenient): _plain(item, what, lenient) for key, item in value.items()}
    if isinstance(value, list | tuple | set | frozenset):
        items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
        return [_plain(item, what, lenient) for item in items]
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if (isinstance(value, float) and not math.isfinite(value)) or (
        isinstance(value, int) and abs(value) >= 2**63
    ):
        return str(value)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, os.PathLike | datetime.date):
        return _plain(str(value), what, lenient)
    if not lenient:
        raise Error(
            f"{what} must be like JSON, and holds a {type(value).__qualname__}. Put that in the state"
        )
    # A default repr holds an address, with which the settings would seem to change at every start.
    return getattr(value, "__qualname__", type(value).__qualname__) if " at 0x" in str(value) else str(value)


def to_json(value: object, what: str, *, lenient: bool = False) -> str:
    """With `lenient`, an object that JSON cannot hold is recorded as its text."""
    try:
        return "null" if value is None else json.dumps(_plain(value, what, lenient))
    except RecursionError:
        raise Error(f"{what} is nested too deeply, or contains itself") from None


def _toml_value(value: Any, key: str) -> str:
    if isinstance(value, Mapping):
        return "{" + ", ".join(_toml_entries(value, f"{key}.")) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(_toml_value(item, key) for item in value) + "]"
    if isinstance(value, datetime.timedelta):
        value = f"{value.total_seconds():f}s"
    if hasattr(value, "item"):
        value = value.item()
    if isinstance(value, bool | str):
        return json.dumps(value, ensure_ascii=False)
    if isinstance(value, int | float):
        return repr(value)
    raise Error(f"config: {key} cannot be {value!r}")


def _toml_entries(table: Mapping[Any, Any], prefix: str) -> list[str]:
    return [
        f"{_toml_value(str(key), prefix)} = {_toml_value(value, f'{prefix}{key}')}"
        for key, value in table.items()
    ]


def to_toml(config: Mapping[str, Any]) -> str:
    return "\n".join(_toml_entries(config, ""))
