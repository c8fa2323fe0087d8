"""The runs that an adapter has opened for its user, who holds no handle to close them with."""

import atexit
import contextlib
import ctypes
import multiprocessing
import multiprocessing.util
import os
import sys
from pathlib import Path
from typing import Protocol

from ckptd._errors import Error


class Closable(Protocol):
    def close(self) -> None: ...


# By process, since a forked child must neither use nor free its parent's.
_runs: dict[int, dict[Path, tuple[Closable, os.stat_result]]] = {}


def find(directory: Path) -> Closable | None:
    """One whose directory has been deleted or moved since, as between a notebook's cells, is let go."""
    if (found := _runs.get(os.getpid(), {}).get(directory)) is None:
        return None
    if directory.exists() and os.path.samestat(directory.stat(), found[1]):
        return found[0]
    with contextlib.suppress(Error):
        close(directory)
    return None


def add(directory: Path, run: Closable) -> None:
    """If it is still open at exit and cannot be closed, the process's status is 1."""
    if os.getpid() not in _runs:
        _runs[os.getpid()] = {}
        # Being registered after the first Checkpointer's finalizer, which only warns, this runs before it.
        if multiprocessing.parent_process() is None:
            atexit.register(_end_process)
        else:
            multiprocessing.util.Finalize(None, _end_worker, exitpriority=-sys.maxsize)
    _runs[os.getpid()][directory] = run, directory.stat()


def close(directory: Path) -> None:
    if found := _runs.get(os.getpid(), {}).pop(directory, None):
        found[0].close()


def _close_all() -> bool:
    closed = True
    for directory in list(_runs.get(os.getpid(), ())):
        try:
            close(directory)
        except Error as error:
            print(f"ckptd: error: {error}", file=sys.stderr, flush=True)
            closed = False
    return closed


def _end_process() -> None:
    # Python ignores what an exit hook raises. This changes only the status, once Python has shut down.
    if not _close_all():
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["_exit"], ctypes.c_void_p(1), None)


def _end_worker() -> None:
    # A forked worker runs no exit hooks, and is about to leave in the same way.
    if not _close_all():
        sys.stdout.flush()
        os._exit(1)
