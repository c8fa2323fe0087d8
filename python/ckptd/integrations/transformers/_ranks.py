"""The Trainer's ranks. It may train alone in a process that belongs to a larger job."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from accelerate import PartialState

from ckptd.integrations._kit import ranks

_T = TypeVar("_T")


def on_first_rank(action: Callable[[], _T]) -> _T:
    return action() if PartialState().num_processes == 1 else ranks.on_first_rank(action)


def is_shared(directory: Path, call: str) -> bool:
    """Whether a file that rank 0 makes in its `directory` shows in that of every rank. All call together."""
    probe = directory / f".ckptd-{call}"

    def make() -> None:
        directory.mkdir(parents=True, exist_ok=True)
        probe.touch()

    on_first_rank(make)
    is_missing = ranks.on_any(not probe.exists())
    on_first_rank(probe.unlink)
    return not is_missing
