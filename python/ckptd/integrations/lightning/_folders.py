"""Keeps a folder of .ckpt files and the run inside it in step.

Lightning removes or overwrites a file as soon as the next save has returned, which is before that is durable.
So the old file's checkpoint stays in the run until it is, and a crash in between loses nothing.
"""

import contextlib
import itertools
import os
import shutil
import time
import uuid
import warnings
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from ckptd._checkpointer import Save
from ckptd._core.history import CheckpointInfo
from ckptd.integrations._kit import checkpointers, files, open_runs, options, rollbacks
from ckptd.integrations._kit.files import RUN
from ckptd.integrations.lightning._pointers import SNAPSHOT, Pointer, checkpoints_by_token

# A directory in the run, with a tombstone for each removed file whose checkpoint is still there. A tombstone
# is named after that file's token. Until the save that displaced the file is durable, it holds that save's.
_TOMBSTONES = "removed-files"


class Folder(open_runs.OpenRun):
    """The open run in the folder `root`. If it is `sharded`, all ranks open it and save together."""

    def __init__(self, root: Path, given: Mapping[str, Any], sharded: bool) -> None:
        config = options.with_retention(given["config"], options.REMOTE_KEEP_LAST)
        super().__init__(
            root / RUN, **{**given, "config": config}, fresh=True, world_size=None if sharded else 1
        )
        self.last_step = 0
        self.root, self.sharded = root, sharded
        self.last_token = ""
        self.is_in_trouble = False
        """Whether a save has called for a rollback since this was last cleared."""
        self._uuid = files.uuid_of(self.directory)
        self._cleaner = ThreadPoolExecutor(1, "ckptd-cleanup")
        self._cleanup: Future[None] | None = None

    def _describe(self, path: Path, step: int, notes: Mapping[str, Any]) -> tuple[Pointer, dict[str, Any]]:
        name = path.relative_to(self.root)
        pointer = Pointer(uuid.uuid4().hex, step, time.time(), len(name.parts) - 1, self._uuid)
        return pointer, {"file": name, "token": pointer.token, "sharded": self.sharded, **notes}

    def _capture(self, step: int, state: Any, **arguments: Any) -> Save:
        save = self.checkpointer.save(step, state, **arguments)
        self.is_in_trouble |= rollbacks.is_called_for(save)
        return save

    def snapshot(self, step: int, state: Any, metrics: Mapping[str, Any], writes_file: bool) -> None:
        """Between saves. The policy decides whether it goes to disk."""
        pointer, metadata = self._describe(self.root / SNAPSHOT, step, {"resumable": True})
        if not self._capture(step, state, metrics=metrics, metadata=metadata).skipped and writes_file:
            self._write_unsynced(self.root / SNAPSHOT, pointer)

    @staticmethod
    def _write_unsynced(path: Path, pointer: Pointer) -> None:
        staged = path.with_name(".ckptd-pointer")
        staged.write_bytes(pointer.file_content())
        staged.replace(path)

    def point_snapshot_to(self, info: CheckpointInfo) -> None:
        self._write_unsynced(self.root / SNAPSHOT, replace(self._pointer_to(info), depth=0))

    def saves(self) -> list[CheckpointInfo]:
        """With those that are only in memory or on the remote. All its ranks ask together."""
        return [
            info for info in checkpointers.saves_of(self.checkpointer) if "token" in (info.metadata or ())
        ]

    def save(self, path: Path, step: int, state: Any, notes: Mapping[str, Any], writes_file: bool) -> None:
        """Captures the state for the file at `path`. Of several ranks, only one `writes_file`."""
        pointer, metadata = self._describe(path, step, notes)
        self.last_step = step
        if not writes_file:
            self.last_save = self._capture(step, state, metadata=metadata, persist=True)
            return
        if self.last_save is None:
            self._undo_removals()
        path.parent.mkdir(parents=True, exist_ok=True)
        staged = path.with_name(".ckptd-pointer")
        try:
            staged.write_bytes(pointer.file_content())
            files.sync([staged])  # after the capture, this would queue behind the checkpoint's write
            self.last_save = self._capture(step, state, metadata=metadata, persist=True)
            self.last_token = pointer.token
            if path.exists() and not path.is_symlink() and Pointer.read(path) is None:
                self.wait()  # an ordinary checkpoint is gone once it is replaced
                if path.is_dir():
                    shutil.rmtree(path)
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)
        self.clean_up_later(path.parent)

    @property
    def has_own_disks(self) -> bool:
        return checkpointers.has_own_disks(self.checkpointer)

    def _checkpoints(self) -> dict[str, CheckpointInfo]:
        return checkpoints_by_token(self.checkpointer if self.has_own_disks else self.directory)

    def _tombstones(self) -> list[Path]:
        return list((self.directory / _TOMBSTONES).glob("*"))

    def _undo_removals(self) -> None:
        """Brings back the files that an earlier job removed for a save that never became durable."""
        tombstones = [(tombstone, tombstone.read_text()) for tombstone in self._tombstones()]
        checkpoints = self._checkpoints() if tombstones else {}
        for tombstone, successor in tombstones:
            if successor and successor not in checkpoints and (info := checkpoints.get(tombstone.name)):
                with (
                    contextlib.suppress(FileExistsError, FileNotFoundError),
                    (self.root / info.metadata["file"]).open("xb") as file,
                ):
                    file.write(self._pointer_to(info).file_content())
                tombstone.unlink()

    def _pointer_to(self, info: CheckpointInfo) -> Pointer:
        depth = len(Path(info.metadata["file"]).parts) - 1
        return Pointer(info.metadata["token"], info.step, info.time, depth, self._uuid)

    def renew_files(self, saves: list[CheckpointInfo]) -> None:
        """Without a shared disk, the files were on the node that was first before. Those here may be old."""
        removed = {tombstone.name for tombstone in self._tombstones()}
        for name, info in {info.metadata["file"]: info for info in saves}.items():
            path = self.root / name
            if info.metadata["token"] not in removed and (not path.exists() or Pointer.read(path)):
                path.parent.mkdir(parents=True, exist_ok=True)
                path.write_bytes(self._pointer_to(info).file_content())

    def clean_up_later(self, changed: Path) -> None:
        """Once the last save is durable, syncs the directory `changed` and frees what no file points to."""
        if self.last_save is not None:
            self._cleanup = self._cleaner.submit(self._clean_up, self.last_save, changed, self._tombstones())

    def _clean_up(self, save: Save, changed: Path, tombstones: list[Path]) -> None:
        """Whatever fails here, or is cut short by a crash, is done after a later save."""
        durable = save.wait()
        files.sync([changed])
        for tombstone in tombstones:
            with contextlib.suppress(FileNotFoundError):
                os.truncate(tombstone, 0)  # the removal is final now
        checkpoints = self._checkpoints()
        removed = {tombstone.name for tombstone in tombstones} | self._outlived(checkpoints, durable)
        unused = self._unused(checkpoints, removed)
        checkpointers.remove_checkpoints(self.checkpointer, [info.path.name for info in unused if info.path])
        for tombstone in tombstones:
            if tombstone.name not in checkpoints:
                tombstone.unlink(missing_ok=True)

    def _outlived(self, checkpoints: dict[str, CheckpointInfo], save: CheckpointInfo) -> set[str]:
        """Those before `save` that no hook removes: snapshots, and files that a Fabric script deleted."""
        before = itertools.takewhile(lambda info: info.path != save.path, checkpoints.values())
        return {
            info.metadata["token"]
            for info in before
            if info.metadata["file"] == SNAPSHOT
            or (info.metadata.get("fabric") and not (self.root / info.metadata["file"]).exists())
        }

    def _unused(self, checkpoints: dict[str, CheckpointInfo], removed: set[str]) -> list[CheckpointInfo]:
        """Those whose file was overwritten or removed, unless the user has copied or renamed it before."""
        newest_of_file = {info.metadata["file"]: token for token, info in checkpoints.items()}
        used = set(newest_of_file.values()) - removed
        unused = {
            token: info for token, info in checkpoints.items() if token not in used and not info.temporary
        }
        for folder in {self.root, *((self.root / info.metadata["file"]).parent for info in unused.values())}:
            for path in folder.iterdir() if unused and folder.is_dir() else ():
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    if pointer := Pointer.read(path):
                        unused.pop(pointer.token, None)
        return list(unused.values())

    def close(self) -> None:
        self._cleaner.shutdown()
        super().close()
        if self._cleanup is not None and (error := self._cleanup.exception()):
            warnings.warn(f'replaced checkpoints stay in "{self.directory}" for now: {error}', stacklevel=2)

    def close_alone(self) -> None:
        self._cleaner.shutdown(wait=False)  # it may be waiting for the other ranks' parts of a save
        super().close_alone()


def find_folder(run: Path) -> Folder | None:
    found = open_runs.find(run)
    return found if isinstance(found, Folder) else None


def open_folder(root: Path, given: Mapping[str, Any], sharded: bool) -> Folder:
    """The one that is open there already, if it is open on the same ranks."""
    folder = find_folder(root / RUN)
    if folder is None or folder.sharded != sharded:
        open_runs.close(root / RUN)
        folder = Folder(root, given, sharded)
        open_runs.add(folder)
    return folder


def release(path: Path, pointer: Pointer) -> None:
    """For a pointer file that is gone: frees its checkpoint, once all that was saved until now is durable."""
    run = pointer.run_of(path)
    folder = find_folder(run)
    if run.is_dir():
        (run / _TOMBSTONES).mkdir(exist_ok=True)
        staged = run / f".{_TOMBSTONES}"
        staged.write_text(folder.last_token if folder else "")
        staged.replace(run / _TOMBSTONES / pointer.token)
    if folder:
        folder.clean_up_later(path.parent)
