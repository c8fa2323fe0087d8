"""The Trainer's strategies under which each rank captures its own shards."""

import functools
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import torch
from lightning.pytorch import strategies
from lightning.pytorch.core.optimizer import LightningOptimizer
from lightning.pytorch.trainer.states import TrainerFn

from ckptd._core.history import CheckpointInfo
from ckptd.integrations._kit import fsdp
from ckptd.integrations.lightning import _compat, _folders, _layout, _pointers, _sharded
from ckptd.integrations.lightning._plugin import CheckpointIO, local_path


def _choose(root: Path, asked: Any, saves: list[CheckpointInfo], is_fitting: bool) -> Any:
    """One of `saves`, or else `asked` as it is. The first node may be new, or have only old files."""
    resumable = [info for info in saves if info.metadata["resumable"]]
    if asked is None:
        if not (is_fitting and resumable) or any(root.glob("last*.ckpt")):
            return None
        warnings.warn(
            f'"{root}" has no last.ckpt on this node, so step {resumable[-1].step} is resumed from the '
            "others. To start over, choose another dirpath",
            stacklevel=1,
        )
        return resumable[-1]
    path = local_path(asked)
    named = (
        resumable
        if path and _pointers.means_newest(path) and path.parent == root
        else [i for i in saves if root / i.metadata["file"] == path]
    )
    return named[-1] if named else asked


if TYPE_CHECKING:
    _Base = strategies.ModelParallelStrategy
else:
    _Base = object


class Sharding(_Base):
    """Goes before one of Lightning's strategies. A `CheckpointIO` plug-in configures it."""

    _chosen: _sharded.Found | None = None  # for the next load, on own disks

    @property
    def _io(self) -> CheckpointIO:
        """The plug-in that the Trainer was given, or else one with the defaults."""
        plugin = self.checkpoint_io
        if not isinstance(plugin, CheckpointIO):
            plugin = self.checkpoint_io = CheckpointIO()
        return plugin

    def setup_environment(self) -> None:
        super().setup_environment()
        self.checkpoint_io = self._io

    def setup(self, trainer: Any) -> None:
        super().setup(trainer)
        if self._io._asks_for_own_disks:
            _compat.intercept_ckpt_path(trainer, functools.partial(self._choose_on_own_disks, trainer))

    def _open_own_folder(self, trainer: Any) -> _folders.Folder | None:
        root = self._io._root_for(getattr(trainer.checkpoint_callback, "dirpath", None))
        return self._io._open(root, sharded=True) if root else None

    def _choose_on_own_disks(self, trainer: Any, asked: Any) -> Any:
        """The `ckpt_path` for all ranks, when only one node has the files, or none."""
        folder = self._open_own_folder(trainer)
        if folder is None:
            return asked
        saves = folder.saves()
        choice = None
        if self.is_global_zero:
            choice = _choose(folder.root, asked, saves, trainer.state.fn == TrainerFn.FITTING)
            folder.renew_files(saves)
        choice = self.broadcast(choice)
        if not isinstance(choice, CheckpointInfo):
            return choice
        self._chosen = _sharded.Found(choice, folder)
        return str(folder.root / choice.metadata["file"])

    # The stock strategy first copies each shard to the host, which the capture would then copy again.
    def lightning_module_state_dict(self) -> dict[str, Any]:
        if not _compat.saves_shards(self):
            return super().lightning_module_state_dict()
        assert self.model is not None
        return fsdp.model_state(self.model)

    def optimizer_state(self, optimizer: torch.optim.Optimizer) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        if not _compat.saves_shards(self):
            return super().optimizer_state(optimizer)
        assert self.model is not None
        plain = optimizer.optimizer if isinstance(optimizer, LightningOptimizer) else optimizer
        return get_optimizer_state_dict(self.model, plain)

    def save_checkpoint(self, checkpoint: dict[str, Any], filepath: Any, storage_options: Any = None) -> None:
        if _compat.saves_shards(self) and storage_options is None:
            filepath = self.broadcast(filepath)
            if self._io._capture(checkpoint, filepath, sharded=True, writes_file=self.is_global_zero):
                return
        super().save_checkpoint(checkpoint, filepath, storage_options)

    def _find(self, checkpoint_path: Any) -> _sharded.Found | None:
        """A fit that goes on in the same folder opens its run, and so may resume from memory."""
        local, trainer = local_path(self.broadcast(checkpoint_path)), cast(Any, self.lightning_module).trainer
        own = self._io._root_for(getattr(trainer.checkpoint_callback, "dirpath", None))
        goes_on = trainer.state.fn == TrainerFn.FITTING and _compat.saves_shards(self)
        is_own = goes_on and own is not None and _sharded.root_of(self, local) == own
        return _sharded.find(self, local, self._open_own_folder(trainer) if is_own else None)

    def load_checkpoint(self, checkpoint_path: Any, weights_only: bool | None = None) -> dict[str, Any]:
        found, self._chosen = self._chosen or self._find(checkpoint_path), None
        if found is None or not found.info.metadata["sharded"]:
            load = super().load_checkpoint
            return load(checkpoint_path, **_compat.weights_only_for(load, weights_only))
        module = self.lightning_module
        assert module is not None
        resumes = found.info.metadata["resumable"] and module.trainer.state.fn == TrainerFn.FITTING
        return self.load_shards(
            self.optimizers if resumes else [],
            lambda into: _layout.to_checkpoint(
                found.read(into, list(into), module.strict_loading), "cpu", weights_only
            ),
        )

    def load_shards(
        self, optimizers: list[Any], read: Callable[[dict[str, Any]], dict[str, Any]]
    ) -> dict[str, Any]:
        """`read` fills a state in place, and gives it as a checkpoint dict. This returns the rest of that."""
        from torch.distributed.checkpoint import state_dict as states

        model, module = self.model, self.lightning_module
        assert model is not None and module is not None
        into: dict[str, Any] = {_layout.WEIGHTS: fsdp.model_state(model), _layout.REST: None}
        if optimizers:
            into[_layout.OPTIMIZERS] = [states.get_optimizer_state_dict(model, each) for each in optimizers]
        state = read(into)
        fsdp.load_model_state(model, state.pop(_layout.WEIGHTS), module.strict_loading)
        for optimizer, saved in zip(optimizers, state.pop(_layout.OPTIMIZERS, ()), strict=True):
            states.set_optimizer_state_dict(model, optimizer, saved)
        return state

    def on_exception(self, exception: BaseException) -> None:
        self._io._leave_other_ranks()  # `teardown` follows, and would wait for ranks that may never get there
        super().on_exception(exception)

    def teardown(self) -> None:
        try:
            self._io.teardown()
        finally:
            super().teardown()


class ModelParallelStrategy(Sharding, strategies.ModelParallelStrategy):
    """Lightning's, with each rank's shards captured by ckptd."""


class FSDPStrategy(Sharding, strategies.FSDPStrategy):
    """Lightning's. With `state_dict_type="sharded"`, each rank's shards are captured by ckptd."""
