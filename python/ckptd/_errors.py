"""Errors, and the warnings that the native code collects."""

import warnings
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

from ckptd import _native

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Error(Exception):
    """The base of every error that ckptd raises."""


class CorruptCheckpoint(Error):  # noqa: N818
    """Stored bytes fail their checks."""


class StateMismatch(Error):  # noqa: N818
    """The checkpoint does not fit the state. Nothing was changed."""

    def __init__(self, message: str, differences: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.differences = list(differences)


class _DeadlineError(Error, TimeoutError):
    pass


def from_native(code: int, message: str, differences: list[str]) -> Error:
    """The numbers are those of ckptd::ErrorCode."""
    if code == 4:
        return StateMismatch(message, differences)
    return {3: CorruptCheckpoint, 8: _DeadlineError}.get(code, Error)(message)


def with_warnings(call: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Calls native code, then issues its warnings at the line that called the public function."""
    try:
        return call(*args, **kwargs)
    finally:
        for message in _native.take_warnings():
            warnings.warn(message, stacklevel=3)
