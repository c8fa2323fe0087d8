"""Finds the save that a framework's folder stands for, and loads it."""

import contextlib
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

from ckptd._core.errors import CorruptCheckpoint, Error
from ckptd._core.history import CheckpointInfo, RunHistory
from ckptd._restore import Restored, load
from ckptd.integrations._kit import checkpointers, files, folders, named_saves, ranks
from ckptd.integrations._kit.files import RUN

_T = TypeVar("_T")


@dataclass(frozen=True)
class Source:
    """One save. Without an open run, it is read from disk."""

    info: CheckpointInfo
    folder: Path
    _directory: Path
    _run: named_saves.Run | None

    def read(self, into: dict[str, Any], keys: list[str] | None = None, strict: bool = True) -> Restored:
        if self._run is None:
            return load(self._directory, into, step=self.info, keys=keys, strict=strict)
        restored = self._run.checkpointer.restore(into, step=self.info, keys=keys, strict=strict)
        assert restored is not None
        self._run.last_step = restored.step
        return restored


class Saves:
    """Those of the run in `root`. All ranks make it and call its methods together.

    Only a job that goes on to train opens the run, which gives it the saves that are still in memory. Any
    other reads from disk, so that it works beside a live job, and never keeps one from starting.
    """

    def __init__(self, root: Path, options: Mapping[str, Any], trains: bool) -> None:
        self._directory, self._run = root / RUN, None
        config = options["config"]
        may_be_elsewhere = "remote" in config or not config.get("storage", {}).get("shared", True)
        exists, is_writable = ranks.on_first_rank(
            lambda: (self._directory.is_dir(), os.access(self._directory, os.W_OK))
        )
        if may_be_elsewhere or (trains and is_writable):
            with contextlib.suppress(checkpointers.RunHeldError):
                self._run = named_saves.open_run(root, options)
        if self._run:
            found = checkpointers.saves_of(self._run.checkpointer)
        else:
            found = ranks.on_first_rank(RunHistory(self._directory).history) if exists else []
        self.all = [info for info in found if folders.is_named(info)]
        """Oldest first."""
        self.had_no_folder = False
        """Whether the newest save had no folder here, so that the files which name it are old or missing."""
        if self._run and self._run.is_elsewhere:
            was_renewed = self._run.keeps_folders and self._renew()
            self.had_no_folder = ranks.on_first_rank(lambda: was_renewed)

    def _calls_in_use(self) -> set[str]:
        return {marker.call for marker in folders.markers_near(self._directory, self.all).values()}

    def up_to_last_folder(self) -> list[CheckpointInfo]:
        """Without the newest saves whose folders the user has removed, unless none is left."""
        in_use = ranks.on_first_rank(self._calls_in_use)
        ends = [end for end, info in enumerate(self.all, 1) if info.metadata["call"] in in_use]
        return self.all[: ends[-1]] if ends else self.all

    def _renew(self) -> bool:
        in_use = self._calls_in_use()
        if not self.all or self.all[-1].metadata["call"] in in_use:
            return False
        for info in self.all:
            if info.metadata["call"] not in in_use:
                self._mark(info)
        return True

    def _mark(self, info: CheckpointInfo) -> None:
        folders.mark(self.folder_of(info), self._directory, info.metadata["call"], info.step)

    def folder_of(self, info: CheckpointInfo) -> Path:
        return folders.folder_of(info, self._directory)

    def find(self, folder: Path) -> list[CheckpointInfo]:
        """The folder's save, after those that it has replaced. If it was lost, it warns and gives those."""
        marker = ranks.on_first_rank(lambda: self._checked_marker(folder))
        # Other files there are those of the last save, and must not be mixed with an earlier one.
        is_bare = marker is not None and not ranks.on_first_rank(lambda: folders.has_extras(folder))
        same_name = [info for info in self.all if is_bare and self.folder_of(info) == folder]
        own = [info for info in self.all if marker and info.metadata["call"] == marker.call]
        if own:
            return [info for info in self.all[: self.all.index(own[0])] if info in same_name] + own
        if same_name:
            warnings.warn(
                f'the last save into "{folder}" never reached the disk, '
                f"so step {same_name[-1].step} is loaded",
                stacklevel=3,
            )
        return same_name

    def _checked_marker(self, folder: Path) -> folders.Marker | None:
        marker = folders.Marker.read(folder)
        if marker and not (self._directory / "run.json").exists():
            raise Error(f'"{folder}" only refers to a state in "{self._directory}", which is missing')
        if marker and marker.run_uuid and not files.stems_from(self._directory, marker.run_uuid):
            raise Error(f'"{folder}" refers to a state of another run. Load it where it came from')
        return marker

    def give_up(self, folder: Path) -> str:
        """For a folder whose save was lost. Takes it out of a script's way, and says what to do."""

        def repair() -> str:
            lost = f'the save of "{folder}" never reached the disk, or has been removed'
            if self._run is None:
                return f"{lost}. `ckpt ls {self._directory}` shows those that are there"
            aside = self._directory / "lost-folders" / folder.name
            named_saves.remove(aside)
            aside.parent.mkdir(exist_ok=True)
            folder.rename(aside)
            others = [info for info in self.all if self.folder_of(info) != folder]
            if others and not self.folder_of(others[-1]).exists():
                self._mark(others[-1])
            cure = f'Resume from "{self.folder_of(others[-1])}"' if others else "No other folder is left"
            return f'{lost}, so the folder is now in "{aside.parent}". {cure}'

        return ranks.on_first_rank(repair)

    def load(self, candidates: list[CheckpointInfo], read: Callable[[Source], _T], folder: Path | None) -> _T:
        """Reads the last of them that is not damaged. `folder` is where the user has found them, if given."""
        *older, info = candidates
        try:
            return read(Source(info, folder or self.folder_of(info), self._directory, self._run))
        except CorruptCheckpoint as error:
            if not older or self._run is None:  # ranks that read alone would not all notice
                raise
            warnings.warn(f"{error}. Step {older[-1].step} is loaded instead", stacklevel=2)
        return self.load(older, read, folder)


def root_of(folder: Path) -> Path:
    """The directory whose run the folder refers to. All ranks call this together."""
    marker = ranks.on_first_rank(lambda: folders.Marker.read(folder))
    return (folder / marker.run).resolve().parent if marker and marker.call else folder.parent
