"""A folder of Lightning's .ckpt files, each of which points to a checkpoint of the run inside it.

A file appears once its snapshot is captured. What it replaces stays in the run until that is durable.
"""

import contextlib
import dataclasses
import json
import os
import re
import shutil
import sys
import time
import uuid
import warnings
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from ckptd._checkpointer import Save
from ckptd._core.history import CheckpointInfo, RunHistory
from ckptd._errors import Error, with_warnings
from ckptd.integrations._kit import checkpointers, open_runs
from ckptd.integrations._kit import files as _files

RUN = "_ckptd"
# In the run: a file for each token whose checkpoint is still to go. Until the save that displaced it is
# durable, it holds that save's token.
_REMOVED = "removed-files"
_LARGEST_POINTER_BYTES = 4096
_POINTER = re.compile(rb'ckptd-pointer-1:(\{"token": "[0-9a-f]{32}",[^}]*\})')
_PATIENCE_S = 1800
_KEEP_ALL = {"keep_last": 2**31 - 1, "max_size": "off"}


@dataclasses.dataclass(frozen=True)
class Pointer:
    token: str  # also in the checkpoint's metadata
    step: int
    time: float  # before the capture
    depth: int  # how many folders lie between the file and the run's parent
    run_uuid: str

    def __str__(self) -> str:
        return f"ckptd-pointer-1:{json.dumps(dataclasses.asdict(self))}"

    @classmethod
    def read(cls, path: Path) -> "Pointer | None":
        """None for any other file. It unpickles nothing."""
        if not path.is_file() or path.stat().st_size > _LARGEST_POINTER_BYTES:
            return None
        found = _POINTER.search(path.read_bytes())
        return cls(**json.loads(found[1])) if found else None

    def run_of(self, path: Path) -> Path:
        return path.resolve().parent.joinpath(*[".."] * self.depth, RUN).resolve()


def _checkpoints(run: Path) -> dict[str, CheckpointInfo]:
    """Those that were saved for a file, by token, oldest first."""
    history = RunHistory(run).history()
    return {i.metadata["token"]: i for i in history if isinstance(i.metadata, dict) and "token" in i.metadata}


class Folder:
    """An open run. If it is `sharded`, all ranks open it and save together, and rank 0 keeps the files."""

    def __init__(self, home: Path, config: Mapping[str, Any], sharded: bool) -> None:
        self.home, self.run, self.sharded = home, home / RUN, sharded
        self._checkpointer = checkpointers.open_checkpointer(
            self.run,
            config={**config, "retention": _KEEP_ALL},
            fresh=True,
            world_size=None if sharded else 1,
        )
        self._uuid = _files.uuid_of(self.run)
        self._newest: Save | None = None
        self.newest_token = ""
        self._tidier = ThreadPoolExecutor(1, "ckptd-tidy")
        self._tidying: Future[None] | None = None

    def save(
        self, path: Path, step: int, state: Any, resumable: bool, serialise: Callable[[Pointer], bytes] | None
    ) -> None:
        """Without `serialise`, it leaves the file to another rank."""
        name = path.relative_to(self.home)
        pointer = Pointer(uuid.uuid4().hex, step, time.time(), len(name.parts) - 1, self._uuid)
        metadata = {"file": name, "token": pointer.token, "resumable": resumable, "sharded": self.sharded}
        if serialise is None:
            self._newest = self._checkpointer.save(step, state, metadata=metadata, persist=True)
            return
        if self._newest is None:
            self._undo_removals(serialise)
        path.parent.mkdir(parents=True, exist_ok=True)
        staged = path.with_name(".ckptd-pointer")
        try:
            staged.write_bytes(serialise(pointer))
            _files.sync([staged])  # before the capture, whose write would hold this up
            self._newest = self._checkpointer.save(step, state, metadata=metadata, persist=True)
            self.newest_token = pointer.token
            if path.exists() and not path.is_symlink() and Pointer.read(path) is None:
                self.wait()  # an ordinary checkpoint is gone once it is replaced
                if path.is_dir():
                    shutil.rmtree(path)
            staged.replace(path)
        finally:
            staged.unlink(missing_ok=True)
        self.tidy_soon(path.parent)

    def _undo_removals(self, serialise: Callable[[Pointer], bytes]) -> None:
        """Brings back the files that an earlier job removed for a save that never became durable."""
        marks = [(mark, mark.read_text()) for mark in (self.run / _REMOVED).glob("*")]
        checkpoints = _checkpoints(self.run) if marks else {}
        for mark, successor in marks:
            if successor and successor not in checkpoints and (info := checkpoints.get(mark.name)):
                name = Path(info.metadata["file"])
                pointer = Pointer(mark.name, info.step, info.time, len(name.parts) - 1, self._uuid)
                with (
                    contextlib.suppress(FileExistsError, FileNotFoundError),
                    (self.home / name).open("xb") as file,
                ):
                    file.write(serialise(pointer))
                mark.unlink()

    def wait(self) -> None:
        """Until all that was saved is durable."""
        if self._newest is not None:
            self._newest.wait()

    def tidy_soon(self, changed: Path) -> None:
        if (newest := self._newest) is not None:
            removed = list((self.run / _REMOVED).glob("*"))
            self._tidying = self._tidier.submit(self._tidy, newest, changed, removed)

    def _tidy(self, newest: Save, changed: Path, removed: list[Path]) -> None:
        """Whatever fails here, or is cut short by a crash, is done after a later save."""
        newest.wait()
        _files.sync([changed])
        for mark in removed:
            with contextlib.suppress(FileNotFoundError):
                os.truncate(mark, 0)
        checkpoints = _checkpoints(self.run)
        current = {info.metadata["file"]: token for token, info in checkpoints.items()}
        wanted = set(current.values()) - {mark.name for mark in removed}
        unwanted = {token: info for token, info in checkpoints.items() if token not in wanted}
        # The user may have copied or renamed a file.
        for folder in {(self.home / info.metadata["file"]).parent for info in unwanted.values()} | {
            self.home
        }:
            for path in folder.iterdir() if unwanted and folder.is_dir() else ():
                with contextlib.suppress(FileNotFoundError, PermissionError):
                    if pointer := Pointer.read(path):
                        unwanted.pop(pointer.token, None)
        checkpointers.remove_checkpoints(
            self._checkpointer, [info.path.name for info in unwanted.values() if info.path]
        )
        for mark in removed:
            if mark.name not in checkpoints:
                mark.unlink(missing_ok=True)

    def close(self) -> None:
        alone = self.sharded and sys.exc_info()[0] is not None  # the other ranks may never come
        self._tidier.shutdown(wait=not alone)
        with_warnings(self._checkpointer._client.close, alone)
        if self._tidying is not None and not alone and (error := self._tidying.exception()):
            warnings.warn(f'replaced checkpoints stay in "{self.run}" for now: {error}', stacklevel=2)


def find_folder(run: Path) -> Folder | None:
    found = open_runs.find(run)
    return found if isinstance(found, Folder) else None


def open_folder(home: Path, config: Mapping[str, Any], sharded: bool) -> Folder:
    folder = find_folder(home / RUN)
    if folder is None or folder.sharded != sharded:
        open_runs.close(home / RUN)
        folder = Folder(home, config, sharded)
        open_runs.add(folder.run, folder)
    return folder


def release(path: Path, pointer: Pointer) -> None:
    """Lets the checkpoint of a file that is gone go too, once all that was saved until now is durable."""
    run = pointer.run_of(path)
    folder = find_folder(run)
    if run.is_dir():
        (run / _REMOVED).mkdir(exist_ok=True)
        staged = run / f".{_REMOVED}"
        staged.write_text(folder.newest_token if folder else "")
        staged.replace(run / _REMOVED / pointer.token)
    if folder:
        folder.tidy_soon(path.parent)


def _wait_for(run: Path, pointer: Pointer) -> dict[str, CheckpointInfo]:
    """The run's checkpoints, once the pointer's is among them or never will be."""
    deadline = time.monotonic() + _PATIENCE_S
    while True:
        checkpoints = _checkpoints(run)
        if pointer.token in checkpoints:
            return checkpoints
        overtaken = any(info.time > pointer.time for info in checkpoints.values())
        if not overtaken and (folder := find_folder(run)):
            folder.wait()
        if overtaken or find_folder(run) or not checkpointers.is_held(run):
            return _checkpoints(run)  # it may have come since the last look
        if time.monotonic() > deadline:
            raise Error(f'step {pointer.step} is still being written to "{run}". `ckpt status` may say why')
        time.sleep(0.05)


def locate(path: Path) -> CheckpointInfo | None:
    """The checkpoint of a pointer, or of a directory in a run. None for anything else.

    It calls no other rank, and all that ask get the same answer.
    """
    if path.is_dir() and (path := path.resolve()).parent.parent.name == RUN:
        return next((i for i in _checkpoints(path.parent.parent).values() if i.path == path), None)
    if (pointer := Pointer.read(path)) is None:
        return None
    run = pointer.run_of(path)
    if not run.is_dir():
        raise Error(
            f'"{path}" only points to its data in "{run}", which is not there. Move or copy the whole folder'
        )
    if (run / "run.json").exists() and _files.uuid_of(run) != pointer.run_uuid:
        raise Error(f'"{path}" points into another run than "{run}". Load it in the folder that it came from')
    checkpoints = _wait_for(run, pointer)
    if pointer.token in checkpoints:
        return checkpoints[pointer.token]
    # A link, or a file that is written again and again, stands for the newest checkpoint, not for a step.
    name = str(path.resolve().relative_to(run.parent))
    resumable = [info for info in checkpoints.values() if info.metadata["resumable"]]
    others = (
        resumable if path.is_symlink() else [i for i in checkpoints.values() if i.metadata["file"] == name]
    )
    lost = f'step {pointer.step}, for which "{path}" stands, never became durable or has been removed'
    if others:
        warnings.warn(f"{lost}. Using step {others[-1].step} instead", stacklevel=2)
        return others[-1]
    if not resumable:
        raise Error(f"{lost}, and its run has nothing to resume from. Delete the file to start over")
    raise Error(f'{lost}. To resume from step {resumable[-1].step}, pass ckpt_path="{resumable[-1].path}"')
