"""PyTorch Lightning: `Trainer(plugins=[CheckpointIO()])`."""

import dataclasses
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from lightning.fabric import plugins
from lightning.pytorch import strategies
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.trainer.states import TrainerFn

from ckptd._core.frameworks import imported
from ckptd._core.group import Place, place_of_reader
from ckptd._core.history import CheckpointInfo, PathLike
from ckptd._errors import Error
from ckptd.integrations._kit import checkpointers, objects, open_runs
from ckptd.integrations._kit.frames import locals_of_caller
from ckptd.integrations.lightning import _files as files

__all__ = ["CheckpointIO", "ModelParallelStrategy"]

_WEIGHTS, _OPTIMIZERS = "state_dict", "optimizer_states"
_REST = "trainer"  # all else of Lightning's checkpoint, under one key so that it can be read alone
_VERSIONS = "ckptd.module_versions"  # in the rest: the attribute `_metadata` of the weights
_OPT_IN = "pass weights_only=False"


class CheckpointIO(plugins.CheckpointIO):
    """Captures `ModelCheckpoint`'s checkpoints, and leaves their writing to the daemon.

    Their files are small, and point into the run `_ckptd` in the callback's `dirpath`. Files elsewhere, and
    those with only weights, stay ordinary. With `directory`, all files below it point into one run there.
    `config` is as for `Checkpointer`, without retention, which is Lightning's, and without a remote.
    """

    def __init__(self, directory: PathLike | None = None, *, config: Mapping[str, Any] | None = None) -> None:
        if not isinstance(config, Mapping | None):
            raise Error(f"config must be a dict, not a {type(config).__qualname__}")
        if "retention" in (config or {}):
            raise Error("config cannot set retention, since ModelCheckpoint decides what is kept")
        if "remote" in (config or {}):
            raise Error("config cannot set a remote, which would lack the .ckpt files that lead to the run")
        if directory is not None and _local(directory) is None:
            raise Error(f'ckptd needs a directory on a mounted file system, not "{directory}"')
        self._directory = None if directory is None else Path(directory).expanduser().resolve()
        self._config = dict(config or {})
        self._stock = plugins.TorchCheckpointIO()
        self._runs: set[Path] = set()
        if twin := imported("lightning_fabric.plugins"):  # pytorch_lightning has its own copy of the base
            twin.CheckpointIO.register(CheckpointIO)

    def save_checkpoint(self, checkpoint: dict[str, Any], path: Any, storage_options: Any = None) -> None:
        if storage_options is None and self._capture(checkpoint, path, sharded=False, keeps_files=True):
            return
        local = _local(path)
        pointer = files.Pointer.read(local) if local and not local.is_symlink() else None
        self._stock.save_checkpoint(checkpoint, path, storage_options)
        if local and pointer:
            files.release(local, pointer)
        if local and _is_for_requeue(local):
            try:
                self._wait()
            except Error as error:  # the job can still go on from the file
                warnings.warn(str(error), stacklevel=2)

    def _wait(self) -> None:
        for folder in filter(None, map(files.find_folder, self._runs)):
            folder.wait()

    def _home_of(self, checkpoint: dict[str, Any], path: Path) -> Path | None:
        if "global_step" not in checkpoint or _is_for_requeue(path):
            return None
        states = [state for state in checkpoint.get("callbacks", {}).values() if isinstance(state, dict)]
        named = [self._directory] if self._directory else [state.get("dirpath") for state in states]
        homes = {Path(home).resolve() for home in named if isinstance(home, str | Path)}
        return next((parent for parent in path.parents if parent in homes), None)

    def _capture(self, checkpoint: dict[str, Any], name: Any, *, sharded: bool, keeps_files: bool) -> bool:
        """False when the file is to be an ordinary one."""
        if (path := _local(name)) is None:
            warnings.warn("ckptd is not used for checkpoints that go to a URL", stacklevel=3)
            return False
        if (home := self._home_of(checkpoint, path)) is None:
            return False
        rest = dict(checkpoint)
        state = {key: rest.pop(key) for key in (_WEIGHTS, _OPTIMIZERS) if key in rest}
        if (versions := getattr(state.get(_WEIGHTS), "_metadata", None)) is not None:
            rest[_VERSIONS] = versions
        try:
            folder = files.open_folder(home, self._config, sharded)
        except checkpointers.RunHeldError:
            # Stock Lightning lets jobs share a folder, and raising here would lose this job's training.
            if sharded:
                raise
            warnings.warn(f'another job saves into "{home}", so ckptd is not used', stacklevel=3)
            return False
        self._runs.add(folder.run)
        encoded = objects.encode({**state, _REST: rest})
        step = checkpoint["global_step"]
        folder.save(path, step, encoded, _OPTIMIZERS in state, _serialise if keeps_files else None)
        return True

    def load_checkpoint(
        self, path: Any, map_location: Any = "cpu", weights_only: bool | None = None
    ) -> dict[str, Any]:
        local = _local(path)
        if local and (info := files.locate(local)):
            return _load(info, map_location, weights_only)
        return self._stock.load_checkpoint(path, map_location, weights_only)

    def remove_checkpoint(self, path: Any) -> None:
        local = _local(path)
        if local and local.is_symlink():
            local.unlink()
        elif local and (pointer := files.Pointer.read(local)):
            local.unlink()
            files.release(local, pointer)
        else:
            # An ordinary checkpoint cannot be held back, so what replaces it must be durable first.
            self._wait()
            if local and local.is_dir() and not self._runs:
                warnings.warn(
                    "this strategy writes its checkpoints itself, so ckptd is not used", stacklevel=2
                )
            self._stock.remove_checkpoint(path)

    def teardown(self) -> None:
        """Waits until all is durable, and raises if it cannot be. A later save opens the run again."""
        for run in sorted(self._runs):
            self._runs.remove(run)
            open_runs.close(run)


class ModelParallelStrategy(strategies.ModelParallelStrategy):
    """Lightning's, with each rank's shards captured by ckptd. A `CheckpointIO` plug-in configures it."""

    @property
    def _io(self) -> CheckpointIO:
        if not isinstance(self._checkpoint_io, CheckpointIO):
            self._checkpoint_io = CheckpointIO()
        return self._checkpoint_io

    def setup_environment(self) -> None:
        super().setup_environment()
        self.checkpoint_io = self._io

    # The stock strategy first copies each shard to the host, which the capture would then copy again.
    def lightning_module_state_dict(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_model_state_dict

        if not self._save_distributed_checkpoint:
            return super().lightning_module_state_dict()
        assert self.model is not None
        return get_model_state_dict(self.model)

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        if not self._save_distributed_checkpoint:
            return super().optimizer_state(optimizer)
        assert self.model is not None
        plain = optimizer._optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
        return get_optimizer_state_dict(self.model, plain)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if self._save_distributed_checkpoint and storage_options is None:
            filepath = self.broadcast(filepath)
            if self._io._capture(checkpoint, filepath, sharded=True, keeps_files=self.is_global_zero):
                return
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        from torch.distributed.checkpoint import state_dict as states

        local = _local(self.broadcast(checkpoint_path))
        info = files.locate(local) if local else None
        if info is None or not info.metadata["sharded"]:
            return super().load_checkpoint(checkpoint_path, weights_only)
        model, module = self.model, self.lightning_module
        assert model is not None and module is not None
        resumes = info.metadata["resumable"] and module.trainer.state.fn == TrainerFn.FITTING
        optimizers = self.optimizers if resumes else []
        into: dict[str, Any] = {_WEIGHTS: states.get_model_state_dict(model), _REST: None}
        if optimizers:
            into[_OPTIMIZERS] = [states.get_optimizer_state_dict(model, each) for each in optimizers]
        stored = checkpointers.load_checkpoint(
            info,
            place_of_reader(None, None),
            lambda _: "cpu",
            into=objects.encode(into),
            keys=into,
            strict=module.strict_loading,
        )
        state = _decode(stored, "cpu", weights_only)
        options = states.StateDictOptions(strict=module.strict_loading)
        states.set_model_state_dict(model, state.pop(_WEIGHTS), options=options)
        for optimizer, saved in zip(optimizers, state.pop(_OPTIMIZERS, ()), strict=True):
            states.set_optimizer_state_dict(model, optimizer, saved)
        return state

    def teardown(self) -> None:
        try:
            self._io.teardown()
        finally:
            super().teardown()


def _local(path: Any) -> Path | None:
    """With its folders resolved, but not a link at its end. None for a URL."""
    text = os.fspath(path).removeprefix("file://")
    if "://" in text:
        return None
    local = Path(text).expanduser()
    return local.parent.resolve() / local.name


def _is_for_requeue(path: Path) -> bool:
    """Slurm ends a job, and its daemon, right after it has saved such a file."""
    return path.name.startswith("hpc_ckpt_")


def _device(recorded: str, map_location: Any) -> str:
    """Where torch.load would put a tensor."""
    if callable(map_location):
        moved = map_location(torch.empty(1, device="cpu").untyped_storage(), recorded)
        return recorded if moved is None else str(moved.device)
    if isinstance(map_location, Mapping):
        return str(map_location.get(recorded, recorded))
    return str(map_location or recorded)


def _decode(state: dict[str, Any], map_location: Any, weights_only: bool | None) -> dict[str, Any]:
    state.update(state.pop(_REST))
    checkpoint: dict[str, Any] = objects.decode(state, weights_only, _OPT_IN, map_location)
    if (versions := checkpoint.pop(_VERSIONS, None)) is not None and hasattr(
        checkpoint[_WEIGHTS], "__dict__"
    ):
        checkpoint[_WEIGHTS]._metadata = versions
    return checkpoint


def _load(info: CheckpointInfo, map_location: Any, weights_only: bool | None) -> dict[str, Any]:
    """Whole tensors, and rank 0's values, on any rank."""
    stored = checkpointers.load_checkpoint(info, Place(0, None), lambda device: _device(device, map_location))
    return _decode(stored, map_location, weights_only)


@dataclasses.dataclass
class _PickledPointer:
    text: str

    def __reduce__(self) -> tuple[Any, ...]:
        return _follow_pointer, (self.text,)


def _serialise(pointer: files.Pointer) -> bytes:
    return objects.serialise(_PickledPointer(str(pointer))).getvalue()


def _follow_pointer(text: str) -> dict[str, Any]:
    """torch.load calls this by name, for `load_from_checkpoint` and whatever else goes past the plug-in.

    A pickle is not told which file it is in, so this looks up the arguments of that call.
    """
    arguments = locals_of_caller("torch.serialization", "load")
    file = arguments.get("f")
    path = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    info = files.locate(Path(path)) if isinstance(path, str | os.PathLike) else None
    if info is None:
        raise Error("this file only points to its data, so it must be loaded by its path, in its folder")
    return _load(info, arguments["map_location"], bool(arguments["weights_only"]))


torch.serialization.add_safe_globals([_follow_pointer])
