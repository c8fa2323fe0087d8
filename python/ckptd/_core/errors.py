"""The exceptions that ckptd raises, and the warnings that the native code collects."""

import contextlib
import enum
import os
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import ParamSpec, TypeVar

from ckptd import _native

_P = ParamSpec("_P")
_T = TypeVar("_T")


class ErrorCode(enum.IntEnum):
    """`ckptd::ErrorCode`, which include/ckptd/error.hpp explains."""

    INVALID_ARGUMENT = 1
    NOT_FOUND = 2
    CORRUPT = 3
    MISMATCH = 4
    BUSY = 5
    OUT_OF_MEMORY = 6
    IO = 7
    TIMEOUT = 8
    DAEMON = 9


class Error(Exception):
    """The base of every error that ckptd raises. Its message says what failed and what to do.

    One that comes from a timeout is a `TimeoutError` too.
    """

    _code: ErrorCode | None = None


class CorruptCheckpoint(Error):  # noqa: N818
    """Stored data is damaged, and no whole checkpoint could be used in its place."""

    _code = ErrorCode.CORRUPT


class StateMismatch(Error):  # noqa: N818
    """The checkpoint's keys, shapes or dtypes differ from the state's. Nothing was changed.

    `differences` lists them, with one line for each.
    """

    _code = ErrorCode.MISMATCH

    def __init__(self, message: str, differences: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.differences = list(differences)


class _DeadlineError(Error, TimeoutError):
    _code = ErrorCode.TIMEOUT


def code_of(error: Error) -> ErrorCode | None:
    """What kind of failure it is. Branch on this, never on the message.

    Every error of the native code has a code. A plain `Error` that Python code raised has none.
    """
    return error._code


def _is_left_behind() -> bool:
    """Whether this is a daemon thread of a process that is exiting, and so closing its runs."""
    main = threading.main_thread()
    if threading.get_ident() == main.ident or main.is_alive():
        return False
    return not any(thread.is_alive() for thread in threading.enumerate() if not thread.daemon)


def from_native(code: int, message: str, differences: list[str]) -> Error | SystemExit:
    """The native code calls this to turn a `ckptd::Error` into the exception to raise."""
    if _is_left_behind():
        # Python aborts if it ends while a daemon thread holds the lock of sys.stderr, as for a traceback.
        with contextlib.suppress(OSError):
            line = f"ckptd: a daemon thread ends with its process: {message}\n"
            os.write(2, line.encode(errors="backslashreplace"))
        return SystemExit()
    if code == ErrorCode.MISMATCH:
        return StateMismatch(message, differences)
    subclasses = {ErrorCode.CORRUPT: CorruptCheckpoint, ErrorCode.TIMEOUT: _DeadlineError}
    error = subclasses.get(ErrorCode(code), Error)(message)
    error._code = ErrorCode(code)
    return error


def with_warnings(call: Callable[_P, _T], *args: _P.args, **kwargs: _P.kwargs) -> _T:
    """Calls native code, then issues its warnings at the line that called the public function."""
    try:
        return call(*args, **kwargs)
    finally:
        for message in _native.take_warnings():
            warnings.warn(message, stacklevel=3)
