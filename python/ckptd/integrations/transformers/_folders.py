"""The `checkpoint-N` folders of a Trainer's output_dir.

Scripts and subclasses look for these, so each save leaves a small one that refers to a checkpoint of the run
in `_ckptd`. Between saves there is one extra folder, with the highest number, that means "the newest state".
So `get_last_checkpoint` leads to the newest snapshot, and any other path to exactly its step.
"""

import enum
import json
import os
import re
import shutil
import warnings
from dataclasses import dataclass, field, replace
from pathlib import Path

from ckptd._checkpointer import Checkpointer
from ckptd._core.history import CheckpointInfo, RunHistory
from ckptd.integrations._kit import checkpointers, files
from ckptd.integrations._kit.files import RUN

MARKER = "ckptd.json"
STATE = "trainer_state.json"

_NAME = re.compile(r"checkpoint-(\d+)")
_WEIGHTS = re.compile(r"(pytorch_|adapter_)?model.*\.(safetensors|bin)(\.index\.json)?")
_NOTE = f"The state is in ../{RUN}. Resume with ckptd's Trainer, or take the weights with `ckpt export`."

_Key = tuple[str, int]  # the id of a call of `train`, and a step


class Kind(enum.Enum):
    STOCK = "stock"  # the stock Trainer wrote it, with the weights inside
    SAVED = "saved"  # it refers to the checkpoint of one save
    NEWEST = "newest"  # it refers to whichever state is the newest


def call_of(info: CheckpointInfo) -> str | None:
    """The id of the call of `train` that made the checkpoint. None if no Trainer did."""
    return info.metadata.get("call") if isinstance(info.metadata, dict) else None


def _key(info: CheckpointInfo) -> _Key | None:
    """What ties a save to its folder. None for a snapshot between saves."""
    call = call_of(info)
    return (call, info.step) if call and info.metadata.get("saved") else None


@dataclass(frozen=True)
class Folder:
    path: Path
    kind: Kind
    call: str = ""
    """The id of the call of `train` that made it."""
    step: int = -1
    extras: tuple[str, ...] = ()
    """The files that a subclass or a callback added at the save."""
    run_uuid: str = field(default="", compare=False)

    @classmethod
    def read(cls, path: Path) -> "Folder":
        try:
            marker = json.loads((path / MARKER).read_bytes())
            fields = marker["call"], marker["step"], tuple(marker["extras"]), marker["run_uuid"]
            return cls(path, Kind(marker["kind"]), *fields)
        except (FileNotFoundError, NotADirectoryError, PermissionError):
            return cls(path, Kind.STOCK)
        except (ValueError, KeyError, TypeError):
            return cls(path, Kind.SAVED)  # its marker is damaged, so it refers to no checkpoint

    @property
    def number(self) -> int:
        match = _NAME.fullmatch(self.path.name)
        return int(match[1]) if match else -1

    @property
    def run(self) -> Path:
        return self.path.parent / RUN

    @property
    def key(self) -> _Key | None:
        return (self.call, self.step) if self.kind is Kind.SAVED else None

    def refers_to(self, info: CheckpointInfo) -> bool:
        return self.key is not None and self.key == _key(info)

    def checkpoint_in(self, history: list[CheckpointInfo]) -> CheckpointInfo | None:
        return next((info for info in reversed(history) if self.refers_to(info)), None)

    def is_broken_stock(self) -> bool:
        """The stock Trainer writes its state last, and marks an unfinished just-in-time save with a file."""
        if self.kind is not Kind.STOCK:
            return False
        try:
            json.loads((self.path / STATE).read_bytes())
        except (FileNotFoundError, NotADirectoryError, ValueError):
            return True
        return (self.path / "checkpoint-is-incomplete.txt").exists()


def folders_in(directory: Path) -> list[Folder]:
    """By number, as `get_last_checkpoint` sees them."""
    paths = directory.iterdir() if directory.is_dir() else ()
    found = [Folder.read(path) for path in paths if _NAME.fullmatch(path.name) and path.is_dir()]
    return sorted(found, key=lambda folder: folder.number)


def history_of(run: Path) -> list[CheckpointInfo]:
    return RunHistory(run).history() if run.is_dir() else []


def history_through(checkpointer: Checkpointer) -> list[CheckpointInfo]:
    """As `history_of` its run, which may be spread over the nodes' own disks."""
    if checkpointers.has_own_disks(checkpointer):
        return checkpointer.history()
    return history_of(checkpointers.directory_of(checkpointer))


def write_state(folder: Path, text: str) -> None:
    (folder / STATE).unlink(missing_ok=True)  # ext4 flushes a file that is replaced in any other way
    (folder / STATE).write_text(text, encoding="utf-8")


def _remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


class Folders:
    """Keeps output_dir in step with one call of `train`. Only the first rank uses it, or each node's."""

    def __init__(self, directory: Path, call: str) -> None:
        self._directory = directory
        self._call = call
        self._saved: Folder | None = None
        self._rotation_is_due = False
        self._newest: Path | None = None  # the folder of Kind.NEWEST
        self._lowest_free = 0  # the number above those of all other folders

    def path(self, number: int) -> Path:
        return self._directory / f"checkpoint-{number}"

    def make_missing(self, history: list[CheckpointInfo]) -> None:
        """Gives each save a folder. Without a shared disk, they were on the node that was first before."""
        in_use = self._keys_in_use()
        for info in {info.step: info for info in history if _key(info)}.values():
            key, path = _key(info), self.path(info.step)
            may_make = not path.exists() or (in_use is not None and Folder.read(path).kind is not Kind.STOCK)
            if key and key not in (in_use or ()) and may_make:
                self._make(Folder(path, Kind.SAVED, *key), sync=False)

    def mark_newest(self, step: int) -> Path:
        """Before a snapshot: makes the folder with the highest number mean the newest state."""
        if self._newest is None or not self._newest.is_dir():
            highest = self._highest()
            self._lowest_free = highest.number + 1 if highest else 0
            path = self.path(max(step, self._lowest_free))
            # It need not survive a power cut if a save's folder, which is synced, leads to the run.
            self._make(Folder(path, Kind.NEWEST, self._call), sync=self._saved is None)
            self._remove_newest(but=path)
        elif (path := self.path(max(step, self._lowest_free))) != self._newest:
            try:
                self._newest = self._newest.rename(path)
            except OSError:  # somebody has taken the name
                self._newest = None
                return self.mark_newest(step)
        return path

    def begin_save(self, step: int) -> Path:
        """Before a save: makes its folder, or takes over one of that name."""
        self._saved = Folder(self.path(step), Kind.SAVED, self._call, step)
        self._make(self._saved, sync=True)
        self._newest = None
        if not self._last_save_is_highest():
            self.mark_newest(step)
        return self._saved.path

    def end_save(self) -> None:
        """After the save's capture."""
        self._rotation_is_due = True
        if self._last_save_is_highest():
            self._remove_newest()

    def end_training(self, history: list[CheckpointInfo]) -> None:
        """Removes the extra folder, unless a save from before going back would then be the highest."""
        saves = [info for info in history if _key(info)]
        highest = self._highest()
        if saves and highest and highest.refers_to(saves[-1]):
            self._remove_newest()

    def note_extras(self, own: set[str]) -> None:
        """Records in the last save's marker which of its files a subclass or a callback has added."""
        if self._saved and self._saved.path.is_dir():
            extras = tuple(sorted(set(os.listdir(self._saved.path)) - own - {MARKER, STATE}))
            if extras:
                self._write_marker(self._saved.path, replace(self._saved, extras=extras), sync=True)

    def rotate(self, checkpointer: Checkpointer, limit: int | None, best: str | None) -> list[str]:
        """Removes the folders beyond `limit` as the stock Trainer does, but only once the save is durable.

        Returns the names of the checkpoints before that save to which no folder refers any more.
        """
        saved = self._saved
        run = checkpointer if checkpointers.has_own_disks(checkpointer) else RunHistory(self._directory / RUN)
        latest = run.latest() if saved and self._rotation_is_due else None
        if not (saved and latest and call_of(latest) == self._call and latest.step >= saved.step):
            return []
        history = history_through(checkpointer)
        positions = {key: position for position, info in enumerate(history) if (key := _key(info))}
        if (last := positions.get((self._call, saved.step))) is None:
            return []
        self._rotation_is_due = False
        last_healthy = max((each for each in positions.values() if history[each].healthy), default=last)
        if limit and limit > 0:
            pinned = (each for each in positions.values() if history[each].pinned)
            self._remove_oldest(limit, positions, {last, last_healthy, *pinned}, Path(best or saved.path))
        referred_to = self._keys_in_use()
        if referred_to is None:
            return []
        kept = {last_healthy, *map(positions.get, referred_to)}
        kept.add(max((position for position, info in enumerate(history) if info.healthy), default=last))
        return [
            info.path.name
            for position, info in enumerate(history[:last])
            if position not in kept and info.path and call_of(info) and not info.temporary
        ]

    def _remove_oldest(self, limit: int, positions: dict[_Key, int], protected: set[int], best: Path) -> None:
        """`positions` are those of the saves in the history. The folders of the `protected` ones stay."""
        # Broken folders go first, then the stock Trainer's by number, then ours in the history's order.
        ages: dict[Path, tuple[int, int]] = {}
        spared = {best.resolve()}
        for folder in folders_in(self._directory):
            if folder.kind is Kind.STOCK:
                ages[folder.path] = (0 if folder.is_broken_stock() else 1, folder.number)
            elif folder.key and folder.call:
                position = positions.get(folder.key)
                ages[folder.path] = (0, folder.number) if position is None else (2, position)
                if position in protected:
                    spared.add(folder.path)
        for path in sorted(ages.keys() - spared, key=ages.__getitem__)[: max(len(ages) - limit, 0)]:
            _remove(path)

    def _keys_in_use(self) -> list[_Key] | None:
        """Of all folders, since one that the user has renamed keeps its checkpoint. None if in doubt."""
        folders = [Folder.read(path) for path in self._directory.iterdir()]
        if damaged := [folder.path for folder in folders if folder.key and not folder.call]:
            warnings.warn(
                f"{damaged[0] / MARKER} is damaged, so no checkpoint is freed until that folder is removed",
                stacklevel=1,
            )
            return None
        return [folder.key for folder in folders if folder.key]

    def _highest(self) -> Folder | None:
        others = [folder for folder in folders_in(self._directory) if folder.kind is not Kind.NEWEST]
        return others[-1] if others else None

    def _last_save_is_highest(self) -> bool:
        return self._highest() == self._saved

    def _remove_newest(self, but: Path | None = None) -> None:
        for folder in folders_in(self._directory):
            if folder.kind is Kind.NEWEST and folder.path != but:
                _remove(folder.path)
        self._newest = but

    def _make(self, folder: Folder, sync: bool) -> None:
        if folder.path.is_dir():
            self._write_marker(folder.path, folder, sync)
            self._clear(folder.path)
            return
        partial = self._directory / f"{RUN}.partial"
        partial.mkdir(exist_ok=True)
        self._write_marker(partial, folder, sync)
        partial.rename(folder.path)
        files.sync([self._directory] * sync)

    @staticmethod
    def _write_marker(place: Path, folder: Folder, sync: bool) -> None:
        fields = {
            "note": _NOTE,
            "kind": folder.kind.value,
            "call": folder.call,
            "step": folder.step,
            "extras": folder.extras,
            "run_uuid": files.uuid_of(folder.run),
        }
        partial = place / f"{MARKER}.partial"
        partial.write_text(json.dumps(fields, indent=2) + "\n", encoding="utf-8")
        files.sync([partial] * sync)
        partial.replace(place / MARKER)
        files.sync([place] * sync)

    @staticmethod
    def _clear(path: Path) -> None:
        """Removes what an earlier save left. A subclass may already have written files of this one."""
        saved_at = (path / STATE).stat().st_mtime_ns if (path / STATE).exists() else 0
        for entry in path.iterdir():
            is_old = entry.lstat().st_mtime_ns <= saved_at or _WEIGHTS.fullmatch(entry.name)
            if is_old and entry.name != MARKER:
                _remove(entry)
