"""What a framework's function knows, and passes to none of its hooks."""

import inspect
from collections.abc import Mapping
from typing import Any


def locals_of_caller(module: str, function: str) -> Mapping[str, Any]:
    """Of the innermost call of that function on this thread. Empty if there is none."""
    frame = inspect.currentframe()
    while frame and (frame.f_globals.get("__name__"), frame.f_code.co_name) != (module, function):
        frame = frame.f_back
    return frame.f_locals if frame else {}
