"""Saves that a framework names by a folder. Each becomes durable, and lives as long as its folder.

Scripts remove an old folder before the new save is durable, or even before they make it. So a checkpoint is
freed only once a later one is durable, and a crash in between loses nothing.
"""

import contextlib
import os
import shutil
import uuid
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from ckptd._checkpointer import Checkpointer, Save
from ckptd._core.history import CheckpointInfo
from ckptd.integrations._kit import checkpointers, files, folders, open_runs, options, ranks
from ckptd.integrations._kit.files import RUN


class StockFiles(NamedTuple):
    """Patterns for the files of a framework's own save. No hook or user writes one that is a `sign`."""

    sign: str
    others: tuple[str, ...]

    def are_in(self, folder: Path) -> bool:
        return any(folder.glob(self.sign))

    def times(self, folder: Path) -> list[tuple[Path, int]]:
        """Each with the time of its last change. The signs come first."""
        paths = dict.fromkeys(path for pattern in (self.sign, *self.others) for path in folder.glob(pattern))
        return [(path, path.lstat().st_mtime_ns) for path in paths]


class NamedSaves:
    """All of the run's ranks call its methods together."""

    def __init__(self, checkpointer: Checkpointer) -> None:
        self._checkpointer, self._run = checkpointer, checkpointers.directory_of(checkpointer)
        is_first_on_disk = checkpointers.has_own_disks(checkpointer) and os.environ.get("LOCAL_RANK") == "0"
        self.keeps_folders = ranks.is_first() or is_first_on_disk
        """Whether this rank is the one that changes the folders on its disk."""
        self._cleaner = ThreadPoolExecutor(1, "ckptd-cleanup")
        self._cleanup: Future[None] | None = None

    def save(
        self, folder: Path, step: int, state: Any, notes: Mapping[str, Any], metrics: Any = None
    ) -> Save:
        """`folder` lies below the run's parent. `notes` go into the checkpoint's metadata."""
        call = uuid.uuid4().hex
        if checkpointers.has_own_disks(self._checkpointer):
            call = checkpointers.from_first_rank(self._checkpointer, call)
        metadata = {"call": call, "saved": True, "file": os.path.relpath(folder, self._run.parent), **notes}
        saved = self._checkpointer.save(step, state, metrics=metrics, metadata=metadata, persist=True)
        if self.keeps_folders:
            folders.mark(folder, self._run, call, step)
        if ranks.is_first():
            self._cleanup = self._cleaner.submit(self._clean_up, saved, call)
        return saved

    def _clean_up(self, saved: Save, call: str) -> None:
        """Whatever fails here, or is cut short by a crash, is done after a later save."""
        saved.wait()
        history = self._checkpointer.history()
        named = [info for info in history if folders.is_named(info)]
        durable = {info.metadata["call"] for info in named}
        markers = folders.markers_near(self._run, named)
        in_use = {marker.call for marker in markers.values()}
        for folder in (folder for folder, marker in markers.items() if marker.call == call):
            with contextlib.suppress(FileNotFoundError):  # the script has moved it meanwhile
                files.sync([folder / folders.MARKER, folder, folder.parent])

        def is_free(info: CheckpointInfo) -> bool:
            if not folders.is_named(info):
                return info.metadata is None and info.reason != "demanded"  # a job's last snapshot
            successor = markers.get(folders.folder_of(info, self._run))
            return info.metadata["call"] not in in_use and (not successor or successor.call in durable)

        end = next((i for i, info in enumerate(history) if (info.metadata or {}).get("call") == call), 0)
        last_healthy = next((info for info in reversed(history) if info.healthy), None)
        unused = [info for info in history[:end] if is_free(info) and info is not last_healthy]
        names = [info.path.name for info in unused if info.path and info.path.exists() and not info.temporary]
        if names and "" not in in_use:  # a damaged marker may refer to any of them
            checkpointers.remove_checkpoints(self._checkpointer, names)

    def stop(self, waits: bool) -> None:
        """Before the run is closed. A rank that leaves alone must not wait for the others' parts."""
        self._cleaner.shutdown(wait=waits)
        if waits and self._cleanup is not None and (error := self._cleanup.exception()):
            warnings.warn(f'replaced checkpoints stay in "{self._run}" for now: {error}', stacklevel=2)


class Run(open_runs.OpenRun):
    """The run in a directory of a framework's folders. It stays open until the process exits."""

    def __init__(self, root: Path, given: Mapping[str, Any]) -> None:
        config = options.with_retention(given["config"], options.REMOTE_KEEP_LAST)
        # Not resuming is the user's choice, as in the framework.
        super().__init__(root / RUN, **{**given, "config": config}, fresh=True, world_size=ranks.job_size())
        self.is_elsewhere = "remote" in config or checkpointers.has_own_disks(self.checkpointer)
        """Whether the run may have saves whose folders are on no disk of this node."""
        self.last_step = 0
        self._saves = NamedSaves(self.checkpointer)
        self.keeps_folders = self._saves.keeps_folders

    def save(
        self,
        folder: Path,
        step: int | None,
        state: Callable[[], dict[str, Any]],
        stock_files: StockFiles,
        **notes: Any,
    ) -> None:
        """`state` may write files into the folder."""
        old = stock_files.times(folder) if self.keeps_folders and stock_files.are_in(folder) else []
        if self.keeps_folders and folders.Marker.read(folder) and folders.has_extras(folder):
            folders.mark(folder, self.directory, "unfinished", -1)  # they may not be the old save's for long
        parts = state()
        self.last_step = self.last_step + 1 if step is None else step
        self.last_save = self._saves.save(folder, self.last_step, parts, {"parts": list(parts), **notes})
        if old:
            self.wait()  # they are the only copy of the framework's own save
            for path, _ in filter(set(stock_files.times(folder)).__contains__, old):
                remove(path)
        open_runs.close_idle(self, lambda other: isinstance(other, Run))

    def close(self) -> None:
        self._saves.stop(waits=True)
        super().close()

    def close_alone(self) -> None:
        self._saves.stop(waits=False)
        super().close_alone()


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def open_run(root: Path, given: Mapping[str, Any]) -> Run:
    """The one that is open there already, or else a new one. All ranks call this together."""
    run = open_runs.find(root / RUN)
    if not isinstance(run, Run) or checkpointers.must_reopen(run.checkpointer):
        run = Run(root, given)
        open_runs.add(run)
    return run
