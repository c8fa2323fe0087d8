"""The plug-in, which decides for each file whether ckptd or Lightning saves it."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.fabric import plugins

from ckptd._core.errors import Error
from ckptd._core.history import PathLike
from ckptd._handlers.kinds import optimizers
from ckptd.integrations._kit import checkpointers, objects, open_runs
from ckptd.integrations.lightning import _compat, _folders, _layout, _pointers


class CheckpointIO(plugins.CheckpointIO):
    """Captures `ModelCheckpoint`'s checkpoints, and leaves their writing to the daemon.

    Their files are small, and point into the run `_ckptd` in the callback's `dirpath`. Files elsewhere, and
    those with only weights, stay ordinary. With `directory`, all files below it point into one run there.
    Under Fabric, each file points into the run beside it. `config` is as for `Checkpointer`, without
    retention, which is Lightning's, and without a remote, which ckptd's `ModelCheckpoint` takes.
    """

    def __init__(self, directory: PathLike | None = None, *, config: Mapping[str, Any] | None = None) -> None:
        if not isinstance(config, Mapping | None):
            raise Error(f"config must be a dict, not a {type(config).__qualname__}")
        if "retention" in (config or {}):
            raise Error("config cannot set retention, since ModelCheckpoint decides what is kept")
        if "remote" in (config or {}):
            raise Error(
                "config cannot set a remote. Give it to ckptd's ModelCheckpoint, which resumes from it"
            )
        if directory is not None and local_path(directory) is None:
            raise Error(f'ckptd needs a directory on a mounted file system, not "{directory}"')
        self._directory = None if directory is None else Path(directory).expanduser().resolve()
        self._config = dict(config or {})
        self._remotes: dict[Path, dict[str, Any]] = {}  # by folder: `run_id` and `remote`
        self._snapshot_metrics: dict[str, Any] = {}
        self._stock = plugins.TorchCheckpointIO()
        self._runs: set[Path] = set()
        _compat.register_with_pytorch_lightning(CheckpointIO)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is None and self._capture(checkpoint, path, sharded=False, writes_file=True):
            return
        local = local_path(path)
        pointer = _pointers.Pointer.read(local) if local and not local.is_symlink() else None
        self._stock.save_checkpoint(checkpoint, path, storage_options)
        if local and pointer:
            _folders.release(local, pointer)
        if local and _compat.is_for_requeue(local):
            try:
                self._wait()
            except Error as error:  # the job can still go on from the file
                warnings.warn(str(error), stacklevel=2)

    @property
    def _asks_for_own_disks(self) -> bool:
        return not self._config.get("storage", {}).get("shared", True)

    def _root_for(self, dirpath: Any) -> Path | None:
        """The folder into whose run a callback with this `dirpath` will save."""
        root = self._directory or (dirpath and local_path(dirpath))
        return root.resolve() if root else None

    def _open(self, root: Path, sharded: bool) -> _folders.Folder:
        """If it is `sharded`, all ranks call this together."""
        given = dict(self._remotes.get(root, {}))
        given["config"] = {**self._config, "remote": given.pop("remote")} if given else self._config
        folder = _folders.open_folder(root, given, sharded)
        self._runs.add(folder.directory)
        return folder

    def _wait(self) -> None:
        for folder in filter(None, map(_folders.find_folder, self._runs)):
            folder.wait()

    def _root_of(self, checkpoint: dict[str, Any], path: Path) -> Path | None:
        """The folder whose run is to hold this file's checkpoint. None for a file that stays ordinary."""
        if _compat.is_fabric_saving():
            has_optimizer = any(map(optimizers.is_state_dict, checkpoint.values()))
            root = self._directory or (path.parent if has_optimizer else None)
            return root if root in path.parents else None
        if "global_step" not in checkpoint or _compat.is_for_requeue(path):
            return None
        states = [state for state in checkpoint.get("callbacks", {}).values() if isinstance(state, dict)]
        named = [self._directory] if self._directory else [state.get("dirpath") for state in states]
        roots = {Path(root).resolve() for root in named if isinstance(root, str | Path)}
        return next((parent for parent in path.parents if parent in roots), None)

    def _capture(
        self, checkpoint: dict[str, Any], name: Any, *, sharded: bool, writes_file: bool, **notes: Any
    ) -> bool:
        """Saves through ckptd. False, with nothing done, when the file is to be an ordinary one."""
        if (path := local_path(name)) is None:
            warnings.warn("ckptd is not used for checkpoints that go to a URL", stacklevel=3)
            return False
        if (root := self._root_of(checkpoint, path)) is None:
            return False
        if not sharded and self._asks_for_own_disks:
            raise Error(
                "storage.shared = false needs ckptd's ModelParallelStrategy, under which all ranks save"
            )
        try:
            folder = self._open(root, sharded)
        except checkpointers.RunHeldError:
            # Stock Lightning lets jobs share a folder, and raising here would lose this job's training.
            if sharded:
                raise
            warnings.warn(f'another job saves into "{root}", so ckptd is not used', stacklevel=3)
            return False
        if sharded and folder.has_own_disks and not self._asks_for_own_disks:
            raise Error("the daemon has storage.shared = false. Put that into CheckpointIO's config too")
        step = _layout.step_of(checkpoint, path.name)
        step = folder.last_step + 1 if step is None else step
        if _compat.is_fabric_saving():  # its keys stay on top, so that `ckpt export` finds "model"
            notes = {"resumable": False, "fabric": True, **notes}
            folder.save(path, step, objects.encode(checkpoint), notes, writes_file)
            open_runs.close_idle(folder, lambda other: other.directory in self._runs)
            return True
        state = _layout.to_state(checkpoint)
        if path == root / _pointers.SNAPSHOT:
            folder.snapshot(step, state, self._snapshot_metrics, writes_file)
        else:
            folder.save(path, step, state, {"resumable": _layout.OPTIMIZERS in state}, writes_file)
        return True

    def load_checkpoint(
        self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        local = local_path(path)
        if local and (info := _pointers.locate(local)):
            return _layout.load_whole(info, map_location, weights_only)
        return self._stock.load_checkpoint(
            path, map_location, **_compat.weights_only_for(self._stock.load_checkpoint, weights_only)
        )

    def remove_checkpoint(self, path: Any) -> None:
        local = local_path(path)
        if local and local.is_symlink():
            local.unlink()
        elif local and (pointer := _pointers.Pointer.read(local)):
            local.unlink()
            _folders.release(local, pointer)
        else:
            # An ordinary checkpoint is gone with its file, so what replaces it must be durable first.
            self._wait()
            if local and local.is_dir() and not self._runs:
                warnings.warn(
                    "this strategy writes its checkpoints itself, so ckptd is not used", stacklevel=2
                )
            self._stock.remove_checkpoint(path)

    def _leave_other_ranks(self) -> None:
        for run in self._runs:
            open_runs.leave_other_ranks(run)

    def teardown(self) -> None:
        """Waits until all is durable, and raises if it cannot be. A later save opens the run again."""
        for run in sorted(self._runs):
            self._runs.remove(run)
            open_runs.close(run)


def local_path(path: Any) -> Path | None:
    """With its folders resolved, but not a link at its end. None for a URL."""
    text = os.fspath(path).removeprefix("file://")
    if "://" in text:
        return None
    local = Path(text).expanduser()
    return local.parent.resolve() / local.name
