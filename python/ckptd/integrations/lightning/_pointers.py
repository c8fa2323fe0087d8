"""The .ckpt files that ckptd writes. Each only points to a checkpoint of the run in its folder.

Such a file appears as soon as its snapshot is captured, so its checkpoint may not be durable yet.
"""

import dataclasses
import json
import re
import time
import warnings
from pathlib import Path
from typing import Any

import torch

from ckptd._checkpointer import Checkpointer
from ckptd._core.errors import Error
from ckptd._core.history import CheckpointInfo, RunHistory
from ckptd.integrations._kit import checkpointers, files, objects, open_runs
from ckptd.integrations._kit.files import RUN
from ckptd.integrations.lightning import _compat, _layout

# The file of the snapshots between saves. It means the newest state, and `ckpt_path="last"` finds it.
SNAPSHOT = "last-snapshot.ckpt"

_LARGEST_POINTER_BYTES = 4096
_POINTER = re.compile(rb'ckptd-pointer-1:(\{"token": "[0-9a-f]{32}",[^}]*\})')
_WRITE_TIMEOUT_S = 1800


@dataclasses.dataclass(frozen=True)
class Pointer:
    token: str  # random, and also in the metadata of its checkpoint
    step: int
    time: float  # just before the capture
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

    def file_content(self) -> bytes:
        """A file for torch.load, in which `read` also finds this pointer's text."""
        return objects.serialise(_Redirect(str(self))).getvalue()

    def run_of(self, path: Path) -> Path:
        """The run that it points into, if it was read from `path`."""
        return path.resolve().parent.joinpath(*[".."] * self.depth, RUN).resolve()


def checkpoints_by_token(run: Path | Checkpointer) -> dict[str, CheckpointInfo]:
    """The durable checkpoints that were saved for a file, oldest first."""
    history = (RunHistory(run) if isinstance(run, Path) else run).history()
    return {i.metadata["token"]: i for i in history if isinstance(i.metadata, dict) and "token" in i.metadata}


def _wait_for(run: Path, pointer: Pointer) -> dict[str, CheckpointInfo]:
    """The run's checkpoints, once the pointer's is among them or never will be."""
    deadline = time.monotonic() + _WRITE_TIMEOUT_S
    while True:
        checkpoints = checkpoints_by_token(run)
        if pointer.token in checkpoints:
            return checkpoints
        has_newer = any(info.time > pointer.time for info in checkpoints.values())
        own = open_runs.find(run)
        if own and not has_newer:
            own.wait()
        if has_newer or own or not checkpointers.is_held(run):
            return checkpoints_by_token(run)  # it may have come since the last look
        if time.monotonic() > deadline:
            raise Error(f'step {pointer.step} is still being written to "{run}". `ckpt status` may say why')
        time.sleep(0.05)


def means_newest(path: Path) -> bool:
    return path.is_symlink() or path.name == SNAPSHOT


def locate(path: Path) -> CheckpointInfo | None:
    """The checkpoint of a pointer, or of a directory in a run. None for anything else.

    It calls no other rank, and all that ask get the same answer.
    """
    if path.is_dir():
        run = (path := path.resolve()).parent.parent
        if path.parent.name == "checkpoints" and (run / "packs").is_dir():
            return next((i for i in checkpoints_by_token(run).values() if i.path == path), None)
        files.check_run_path(path)
    if (pointer := Pointer.read(path)) is None:
        return None
    run = pointer.run_of(path)
    if not run.is_dir():
        raise Error(
            f'"{path}" only points to its data in "{run}", which is not there. Move or copy the whole folder'
        )
    if (run / "run.json").exists() and not files.stems_from(run, pointer.run_uuid):
        raise Error(f'"{path}" points into another run than "{run}". Load it in the folder that it came from')
    checkpoints = _wait_for(run, pointer)
    if pointer.token in checkpoints:
        return checkpoints[pointer.token]
    # A link, or a file that every save overwrites, means "the newest", so an older checkpoint will do.
    name = str(path.resolve().relative_to(run.parent))
    resumable = [info for info in checkpoints.values() if info.metadata["resumable"]]
    others = (
        resumable if means_newest(path) else [i for i in checkpoints.values() if i.metadata["file"] == name]
    )
    lost = f'step {pointer.step}, for which "{path}" stands, never became durable or has been removed'
    if others:
        warnings.warn(f"{lost}. Using step {others[-1].step} instead", stacklevel=2)
        return others[-1]
    if of_fabric := [info for info in checkpoints.values() if info.metadata.get("fabric")]:
        older = of_fabric[-1]
        own = run.parent / older.metadata["file"]
        place = own if own.exists() else older.path
        raise Error(f'{lost}. Delete the file, and load step {older.step} from "{place}"')
    if not resumable:
        raise Error(f"{lost}, and its run has nothing to resume from. Delete the file to start over")
    raise Error(f'{lost}. To resume from step {resumable[-1].step}, pass ckpt_path="{resumable[-1].path}"')


@dataclasses.dataclass
class _Redirect:
    """What a pointer file pickles."""

    text: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _follow_pointer, (self.text,)


def _follow_pointer(text: str) -> dict[str, Any]:
    """Unpickling a pointer file calls this, so that a plain torch.load of it gives the whole checkpoint."""
    call = _compat.current_torch_load()
    info = locate(call.path) if call.path else None
    if info is None:
        raise Error("this file only points to its data, so it must be loaded by its path, in its folder")
    return _layout.load_whole(info, call.map_location, call.weights_only)


_follow_pointer.__module__ = "ckptd.integrations.lightning"  # stored files name it there, so this is for good
torch.serialization.add_safe_globals([_follow_pointer])
