"""What the writer and the reader share in answering DCP's calls."""

from typing import Any

from torch.futures import Future


def overrides(planner: object, default: type, *methods: str) -> bool:
    """Whether the planner does any of these otherwise than the default one, which rules out a shortcut."""
    return any(getattr(type(planner), name, None) is not getattr(default, name) for name in methods)


def completed(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future
