"""The runs that an adapter has opened for its user, who holds no handle to close them with."""

import contextlib
import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ckptd._checkpointer import Save
from ckptd._core.errors import Error
from ckptd.integrations._kit import checkpointers, compat


class OpenRun:
    """Opens a run with `Checkpointer`'s options. An adapter's subclass adds what it keeps about the run."""

    def __init__(self, directory: Path, **options: Any) -> None:
        self.checkpointer = checkpointers.open_checkpointer(directory, **options)
        self.directory = directory
        self.last_save: Save | None = None
        """The adapter sets it."""
        self._status = directory.stat()

    def is_in_place(self) -> bool:
        """False once its directory has been deleted or moved, as between a notebook's cells."""
        return self.directory.exists() and os.path.samestat(self.directory.stat(), self._status)

    def wait(self) -> None:
        """Until the last save is durable."""
        if self.last_save is not None:
            self.last_save.wait()

    def close(self) -> None:
        """All its ranks call this together. It raises unless the last save has become durable."""
        self.checkpointer.close()

    def close_alone(self) -> None:
        checkpointers.close_alone(self.checkpointer)


# By process id, since a forked child must neither use nor free its parent's.
_runs: dict[int, dict[Path, OpenRun]] = {}


def _own_runs() -> dict[Path, OpenRun]:
    return _runs.get(os.getpid(), {})


def find(directory: Path) -> OpenRun | None:
    """One that is no longer in its place is closed and forgotten."""
    run = _own_runs().get(directory)
    if run is None or run.is_in_place():
        return run
    with contextlib.suppress(Error):
        close(directory)
    return None


def find_all() -> list[OpenRun]:
    return list(_own_runs().values())


def add(run: OpenRun) -> None:
    """It stays open until `close`, or until exit, where a failure to close it makes the exit status 1."""
    if os.getpid() not in _runs:
        _runs[os.getpid()] = {}
        # Exit hooks run last first, so this comes before the Checkpointer's own, which would only warn.
        compat.at_exit(_close_all)
    _own_runs()[run.directory] = run


def close(directory: Path) -> None:
    if run := _own_runs().pop(directory, None):
        run.close()


def close_idle(run: OpenRun, is_alike: Callable[[OpenRun], bool]) -> None:
    """After a save into `run`. A script with a new directory for each save must not keep all their rings.

    One other stays, as for a second model, unless it only gave the state to start from.
    """
    _own_runs()[run.directory] = _own_runs().pop(run.directory)
    others = [other for other in find_all() if other is not run and is_alike(other)]
    kept = [other for other in others if other.last_save is not None][-1:]
    for other in others:
        if other not in kept:
            close(other.directory)


def leave_other_ranks(directory: Path) -> None:
    """After an exception: closes a run of several ranks without waiting for the others, which may never come.

    A run of one rank stays open, for `close`.
    """
    run = _own_runs().get(directory)
    if run is not None and checkpointers.world_size_of(run.checkpointer) > 1:
        _own_runs().pop(directory).close_alone()


def _close_all(has_failed: bool) -> bool:
    """Returns whether every run closed without an error."""
    succeeded = True
    for directory in list(_own_runs()):
        try:
            if has_failed:
                leave_other_ranks(directory)
            close(directory)
        except Error as error:
            print(f"ckptd: error: {error}", file=sys.stderr, flush=True)
            succeeded = False
    return succeeded
