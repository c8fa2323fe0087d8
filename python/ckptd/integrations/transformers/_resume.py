"""What `resume_from_checkpoint` leads to."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptd._checkpointer import Checkpointer
from ckptd._core.history import CheckpointInfo, RunHistory
from ckptd._errors import CorruptCheckpoint, Error
from ckptd._restore import Restored, load
from ckptd.integrations._kit import files as _files
from ckptd.integrations.transformers._folders import (
    MARKER,
    RUN,
    STATE,
    Folder,
    Kind,
    call_of,
    folders_in,
    history_of,
    write_state,
)
from ckptd.integrations.transformers._ranks import from_first


@dataclass(frozen=True)
class Source:
    """A run. That of another output_dir has no `checkpointer`, and is only read from disk."""

    run: Path
    checkpointer: Checkpointer | None

    def read(self, into: Any, step: CheckpointInfo | None, keys: list[str] | None) -> Restored | None:
        if self.checkpointer:
            return self.checkpointer.restore(into, step=step, keys=keys)
        step = step or from_first(RunHistory(self.run).latest)
        return load(self.run, into, step=step, keys=keys) if step else None

    def peek(self, step: CheckpointInfo | None) -> Restored | None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the restore that follows repeats them
            return self.read(None, step, ["trainer"])

    def history(self) -> list[CheckpointInfo]:
        """With the saves that the daemon still owes."""
        if self.checkpointer:
            self.checkpointer.flush()
        return history_of(self.run)


@dataclass(frozen=True)
class Request:
    folder: Folder
    is_last: bool
    """Whether the user may mean "the last", so that another state can do if this one is not whole."""


def locate(asked: object, output_dir: Path, latest: CheckpointInfo | None) -> Request | None:
    """None when there is nothing to resume. `latest` is the run's, which may be only on its remote."""
    newest = Request(Folder(output_dir / "checkpoint", Kind.NEWEST), is_last=True)
    if asked is None and latest and not folders_in(output_dir) and not history_of(output_dir / RUN):
        warnings.warn(
            f"{output_dir} has no checkpoint, so step {latest.step} of the run's remote is resumed. "
            "To start over, choose another run_id",
            stacklevel=1,
        )
        return newest
    if asked is None or asked is False:
        return None
    if asked is True:
        folders = folders_in(output_dir)
        if not folders and (latest or history_of(output_dir / RUN)):
            return newest
        if not folders:
            raise ValueError(f"No valid checkpoint found in output directory ({output_dir})")
        path = folders[-1].path
    else:
        path = Path(str(asked)).resolve()
        folders = folders_in(path.parent)
    folder, is_last = Folder.read(path), bool(folders) and folders[-1].path == path
    if is_last and folder.is_broken_stock():
        whole = [other for other in folders if not other.is_broken_stock()]
        if not whole:
            raise Error(f"cannot resume: {path} is not whole, and there is no checkpoint before it")
        folder = whole[-1]
        warnings.warn(f"{path} is not whole, so {folder.path.name} is resumed instead", stacklevel=1)
    if folder.kind is not Kind.STOCK and not (folder.run / "run.json").exists():
        raise Error(f"cannot resume: {folder.path} only stands for a state in {folder.run}, which is missing")
    if folder.run_uuid and folder.run_uuid != _files.uuid_of(folder.run):
        raise Error(
            f"cannot resume: {folder.path} stands for a state of another run. Name it where it came from"
        )
    return Request(folder, is_last or folder.kind is Kind.NEWEST)


def _choose(request: Request, source: Source, newest: CheckpointInfo | None) -> CheckpointInfo | Path | None:
    """A checkpoint of the run, a stock folder, or nothing."""
    folder = request.folder
    if folder.kind is Kind.SAVED:
        if info := newest if newest and folder.stands_for(newest) else folder.checkpoint_in(source.history()):
            return info
        problem = f"the checkpoint of {folder.path} has been removed, or was never written"
        if not request.is_last:
            raise Error(f"cannot resume: {problem}. `ckpt ls {source.run}` shows those that are there")
        warnings.warn(f"{problem}, so the newest whole state is resumed instead", stacklevel=1)
    folders = folders_in(source.run.parent)
    stock = [other for other in folders if other.kind is Kind.STOCK and not other.is_broken_stock()]
    if newest is None:
        return stock[-1].path if stock else None
    if call_of(newest) is None:
        raise Error(f"cannot resume: the newest checkpoint in {source.run} was not saved by a Trainer")
    if stock and call_of(newest) != folder.call and stock[-1].number > newest.step:
        return stock[-1].path
    if newest.metadata["saved"] or not any(other.extras for other in folders):
        return newest
    for info in reversed(source.history()):
        if saved := next((other for other in folders if other.stands_for(info)), None):
            if not saved.extras:
                break
            warnings.warn(
                f"{saved.path.name} is resumed, not step {newest.step}: a subclass or a callback adds "
                f"{', '.join(saved.extras)} to each save, which the snapshots between saves lack",
                stacklevel=1,
            )
            return info
    return newest


class Resumption:
    """A state of a run, with a private folder where the stock Trainer finds its `trainer_state.json`."""

    def __init__(
        self, source: Source, step: CheckpointInfo | None, peeked: Restored | None, lenient: bool, place: Path
    ) -> None:
        """`step` is None for the newest, which `peeked` then is. With `lenient`, any whole state will do."""
        self._source, self._step, self._lenient, self._place = source, step, lenient, place
        self._stage(self._found(source.peek(step) if step else peeked))

    def restore(self, parts: Callable[[], dict[str, Any]]) -> Restored | None:
        """Fills those of the parts that were saved.

        Returns None if damage has led to another state. That one is then laid out, so start again.
        """
        state = {name: part for name, part in parts().items() if name in self.parts}
        keys = None if len(state) == len(self.parts) else list(state)
        try:
            restored = self._found(self._source.read(state, self._step, keys))
        except CorruptCheckpoint:
            if self._step is None or not self._lenient:
                raise
            self._step = None
            return self.restore(parts)
        if (restored.info.attempt, restored.step, restored.info.metadata) == self._identity:
            return restored
        self._stage(self._found(self._source.peek(restored.info)))
        return None

    def _found(self, restored: Restored | None) -> Restored:
        if restored is None:
            raise Error(f"cannot resume: the checkpoints in {self._source.run} have been removed")
        return restored

    def _stage(self, peeked: Restored) -> None:
        info = peeked.info
        self._identity = (info.attempt, info.step, info.metadata)
        self.parts: list[str] = info.metadata["parts"]
        self.adapters: list[str] | None = peeked.state["trainer"]["adapters"]

        def files() -> list[Path]:
            own = [folder.path for folder in folders_in(self._source.run.parent) if folder.stands_for(info)]
            return [file for path in own[-1:] for file in path.iterdir() if file.name not in (MARKER, STATE)]

        for old in self._place.iterdir():
            old.unlink()
        for file in from_first(files):
            (self._place / file.name).symlink_to(file)
        write_state(self._place, from_first(lambda: str(peeked.state["trainer"]["state"])))


def resolve(request: Request, source: Source, place: Path) -> Resumption | Path | None:
    """All ranks call this together. A path is a stock folder, and None the beginning."""
    peeked = source.peek(None) if request.is_last else None
    newest = peeked.info if peeked else None

    def choose() -> tuple[CheckpointInfo | Path | None, bool]:
        choice = _choose(request, source, newest)
        return choice, choice is newest

    choice, is_newest = from_first(choose)
    if isinstance(choice, CheckpointInfo):
        return Resumption(source, None if is_newest else choice, peeked, request.is_last, place)
    if choice is None:
        if source.checkpointer is None:
            raise Error(f"cannot resume: no state of {request.folder.path} has reached the disk")
        warnings.warn(
            f"no state of {request.folder.path} is left in memory, and none reached the disk, "
            "so training starts from the beginning",
            stacklevel=1,
        )
    return choice
