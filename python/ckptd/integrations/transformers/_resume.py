"""What `resume_from_checkpoint` leads to."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ckptd._checkpointer import Checkpointer
from ckptd._core.errors import CorruptCheckpoint, Error
from ckptd._core.history import CheckpointInfo, RunHistory
from ckptd._restore import Restored, load
from ckptd.integrations._kit import files
from ckptd.integrations._kit.files import RUN
from ckptd.integrations.transformers._folders import (
    MARKER,
    STATE,
    Folder,
    Kind,
    call_of,
    folders_in,
    history_of,
    history_through,
    write_state,
)
from ckptd.integrations.transformers._ranks import on_first_rank


@dataclass(frozen=True)
class Source:
    """The run to resume from. That of another output_dir has no `checkpointer`, and is read from disk."""

    run: Path
    checkpointer: Checkpointer | None

    def read(self, into: Any, step: CheckpointInfo | None, keys: list[str] | None) -> Restored | None:
        if self.checkpointer:
            return self.checkpointer.restore(into, step=step, keys=keys)
        step = step or on_first_rank(RunHistory(self.run).latest)
        return load(self.run, into, step=step, keys=keys) if step else None

    def read_trainer_state(self, step: CheckpointInfo | None) -> Restored | None:
        """Reads only the part "trainer", which is small."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # the restore that follows repeats them
            return self.read(None, step, ["trainer"])

    def history(self) -> list[CheckpointInfo]:
        """It first waits for the saves that the daemon has yet to write."""
        if not self.checkpointer:
            return history_of(self.run)
        self.checkpointer.flush()
        return history_through(self.checkpointer)


@dataclass(frozen=True)
class Request:
    """The folder that the user asked to resume."""

    folder: Folder
    is_last: bool
    """Whether the user may mean "the last", so that an older state will do if this one is not whole."""


def _refuse_run_as_folder(path: Path) -> None:
    """The stock Trainer would only say that it finds no weights there."""
    if (path / MARKER).exists() or (path / STATE).exists():
        return
    files.check_run_path(path)
    if (path / "packs").is_dir() and history_of(path):
        raise Error(
            f"cannot resume: {path} is a run, not a checkpoint-N folder. Make it the folder {RUN} of the "
            "output_dir, and pass resume_from_checkpoint=True"
        )


def newest_in(output_dir: Path) -> Request:
    return Request(Folder(output_dir / "checkpoint", Kind.NEWEST), is_last=True)


def locate(asked: object, output_dir: Path, latest: CheckpointInfo | None) -> Request | None:
    """None when there is nothing to resume. `latest` is the run's, which may be only on its remote."""
    newest = newest_in(output_dir)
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
        _refuse_run_as_folder(path)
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
    if folder.run_uuid and not files.stems_from(folder.run, folder.run_uuid):
        raise Error(
            f"cannot resume: {folder.path} stands for a state of another run. Name it where it came from"
        )
    return Request(folder, is_last or folder.kind is Kind.NEWEST)


def means_newest(asked: object, output_dir: Path) -> bool:
    """Whether it is what `get_last_checkpoint` gives here, where the folders may be missing or old."""
    folders = folders_in(output_dir)
    if asked is None or isinstance(asked, bool):
        return asked is True or (asked is None and not folders)
    return (
        bool(folders)
        and folders[-1].kind is not Kind.STOCK
        and folders[-1].path == Path(str(asked)).resolve()
    )


def _choose(request: Request, source: Source, newest: CheckpointInfo | None) -> CheckpointInfo | Path | None:
    """A checkpoint of the run, a stock folder, or nothing."""
    folder = request.folder
    if folder.kind is Kind.SAVED:
        if info := newest if newest and folder.refers_to(newest) else folder.checkpoint_in(source.history()):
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
        if saved := next((other for other in folders if other.refers_to(info)), None):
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
    """The state that is being resumed.

    The stock Trainer reads `trainer_state.json` before ckptd can restore anything, and a subclass may read
    its own files. Both find them in `staging`, a temporary folder that is passed off as the checkpoint.
    """

    def __init__(
        self,
        source: Source,
        step: CheckpointInfo | None,
        trainer_only: Restored | None,
        may_fall_back: bool,
        staging: Path,
    ) -> None:
        """`step` is None for the newest state, whose part "trainer" is then given as `trainer_only`.

        With `may_fall_back`, an older state will do if that one is damaged.
        """
        self._source, self._step, self._may_fall_back, self._staging = source, step, may_fall_back, staging
        self._write_staging_folder(self._found(source.read_trainer_state(step) if step else trainer_only))

    def restore(self, parts: Callable[[], dict[str, Any]]) -> Restored | None:
        """Fills those of the parts that were saved.

        Returns None if damage has led to an older state. The staging folder is then that one's, and the
        Trainer must read it again.
        """
        state = {name: part for name, part in parts().items() if name in self.parts}
        keys = None if len(state) == len(self.parts) else list(state)
        try:
            restored = self._found(self._source.read(state, self._step, keys))
        except CorruptCheckpoint:
            if self._step is None or not self._may_fall_back:
                raise
            self._step = None
            return self.restore(parts)
        if (restored.info.attempt, restored.step, restored.info.metadata) == self._identity:
            return restored
        self._write_staging_folder(self._found(self._source.read_trainer_state(restored.info)))
        return None

    def _found(self, restored: Restored | None) -> Restored:
        if restored is None:
            raise Error(f"cannot resume: the checkpoints in {self._source.run} have been removed")
        return restored

    def _write_staging_folder(self, trainer_only: Restored) -> None:
        info = trainer_only.info
        self._identity = (info.attempt, info.step, info.metadata)
        self.parts: list[str] = info.metadata["parts"]
        self.adapters: list[str] | None = trainer_only.state["trainer"]["adapters"]

        def added_files() -> list[Path]:
            own = [folder.path for folder in folders_in(self._source.run.parent) if folder.refers_to(info)]
            return [file for path in own[-1:] for file in path.iterdir() if file.name not in (MARKER, STATE)]

        for old in self._staging.iterdir():
            old.unlink()
        for file in on_first_rank(added_files):
            (self._staging / file.name).symlink_to(file)
        write_state(self._staging, on_first_rank(lambda: str(trainer_only.state["trainer"]["state"])))


def resolve(request: Request, source: Source, staging: Path) -> Resumption | Path | None:
    """All ranks call this together. A path is a stock Trainer's folder, and None means to start over."""
    trainer_only = source.read_trainer_state(None) if request.is_last else None
    newest = trainer_only.info if trainer_only else None

    def choose() -> tuple[CheckpointInfo | Path | None, bool]:
        choice = _choose(request, source, newest)
        return choice, choice is newest

    choice, is_newest = on_first_rank(choose)
    if isinstance(choice, CheckpointInfo):
        return Resumption(source, None if is_newest else choice, trainer_only, request.is_last, staging)
    if choice is None:
        if source.checkpointer is None:
            raise Error(f"cannot resume: no state of {request.folder.path} has reached the disk")
        warnings.warn(
            f"no state of {request.folder.path} is left in memory, and none reached the disk, "
            "so training starts from the beginning",
            stacklevel=1,
        )
    return choice
