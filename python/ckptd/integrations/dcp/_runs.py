"""The run that a writer or reader is given, and what this process has saved and loaded there."""

import os
import weakref
from collections.abc import Set
from pathlib import Path

from ckptd._checkpointer import Checkpointer
from ckptd._core.errors import Error
from ckptd._core.history import PathLike
from ckptd.integrations._kit import checkpointers, open_runs
from ckptd.integrations.dcp import _names


class Progress:
    """What the writers and readers of one open run tell each other."""

    def __init__(self) -> None:
        self.names: _names.Register | None = None
        """The first save reads it."""
        self._step: int | None = None  # of the last save, or load of a whole state
        self.is_agreed = True
        """False after a load, which may have been whole on some ranks only."""
        self._part: tuple[int, Set[str]] | None = (
            None  # the step and items of a later load that left some out
        )

    def on_saved(self, step: int) -> None:
        self._step, self._part, self.is_agreed = step, None, True

    def on_loaded(self, step: int, items: Set[str], is_whole: bool) -> None:
        if is_whole or self._step is None:
            self.on_saved(step)
        else:
            self._part = step, items
        self.is_agreed = False

    def next_step(self, items: Set[str]) -> int:
        """For a save of these items that is given no step. A load that gave only some of them was a look."""
        return 1 + (self._part[0] if self._part and items <= self._part[1] else self._step or 0)


_progress: weakref.WeakKeyDictionary[Checkpointer, Progress] = weakref.WeakKeyDictionary()


def progress_of(checkpointer: Checkpointer) -> Progress:
    return _progress.setdefault(checkpointer, Progress())


class Run(open_runs.OpenRun):
    """One that the user named by its directory. It stays open until the process exits."""

    last_saved_step = 0

    def close(self) -> None:
        super().close()
        if self.last_save is not None and self.last_save.skipped:
            raise Error(
                f"the last save, of step {self.last_saved_step}, found no room in memory. Pass persist=True"
            )


def open_run(directory: Path, ranks: int) -> Run:
    """The run that is open there already, or else a new one, which `ranks` ranks open together."""
    run = open_runs.find(directory)
    if not isinstance(run, Run) or checkpointers.must_reopen(run.checkpointer):
        run = Run(directory, world_size=ranks)
        open_runs.add(run)
    return run


def checked(run: PathLike | Checkpointer) -> Path | Checkpointer:
    if not isinstance(run, str | os.PathLike | Checkpointer):
        raise Error(f"a run is a directory or an open Checkpointer, not a {type(run).__qualname__}")
    return run if isinstance(run, Checkpointer) else Path(run).resolve()


def directory_of(run: Path | Checkpointer) -> Path:
    return run if isinstance(run, Path) else checkpointers.directory_of(run)
