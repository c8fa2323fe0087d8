"""What the adapters need of Python, and Python has no public hook for.

tests/python/integrations/test_kit.py fails when one of these stops working.
"""

import atexit
import ctypes
import inspect
import multiprocessing
import multiprocessing.util
import os
import sys
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any


def _frame_of_caller(module: str, function: str) -> FrameType | None:
    frame = inspect.currentframe()
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) != (module, function):
        frame = frame.f_back
    return frame


def locals_of_caller(module: str, function: str) -> Mapping[str, Any]:
    """Of the innermost call of that function on this thread. Empty if there is none.

    It is the last resort of a framework's compatibility module, for a value that no hook is given.
    """
    frame = _frame_of_caller(module, function)
    return frame.f_locals if frame else {}


def at_exit(hook: Callable[[bool], bool]) -> None:
    """Calls `hook` as this process ends, with whether an exception ends it. False makes the exit status 1."""
    if multiprocessing.parent_process() is None:
        atexit.register(_end_main_process, hook)
    else:
        # A forked worker leaves through `os._exit`, and runs only these undocumented finalizers before.
        bootstrap = _frame_of_caller("multiprocessing.process", "_bootstrap")
        multiprocessing.util.Finalize(None, _end_worker, (hook, bootstrap), exitpriority=-sys.maxsize)


def _end_main_process(hook: Callable[[bool], bool]) -> None:
    # Python keeps an unhandled exception there. A prompt does too, but outlives it.
    has_failed = hasattr(sys, "last_value") and not hasattr(sys, "ps1")
    if not hook(has_failed):
        # Python ignores what an exit hook raises, and `os._exit` here would skip the other hooks and lose
        # buffered output. So the C library calls `_exit(1)`, once Python has shut down.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _end_worker(hook: Callable[[bool], bool], bootstrap: FrameType | None) -> None:
    # Python 3.11 runs the finalizers while the worker's exception is on its way out. 3.13 has handled it by
    # then, and only the function that ran the worker still knows the exit status.
    error = sys.exc_info()[1]
    status = bootstrap.f_locals.get("exitcode") if bootstrap else 0
    has_failed = bool(status or (error.code if isinstance(error, SystemExit) else error is not None))
    if not hook(has_failed):
        sys.stdout.flush()
        os._exit(1)
