"""The callback that takes snapshots between saves, and resumes from a remote."""

import functools
import os
import re
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lightning.fabric.plugins import TorchCheckpointIO
from lightning.pytorch import callbacks, strategies
from lightning.pytorch.strategies.single_xla import SingleDeviceXLAStrategy
from lightning.pytorch.strategies.xla import XLAStrategy

from ckptd._core.errors import Error
from ckptd._core.history import CheckpointInfo
from ckptd.integrations._kit import checkpointers, open_runs
from ckptd.integrations.lightning import _compat, _folders, _rollback
from ckptd.integrations.lightning._plugin import CheckpointIO, local_path
from ckptd.integrations.lightning._pointers import SNAPSHOT, Pointer
from ckptd.integrations.lightning._strategy import Sharding

_SHARDING = (strategies.FSDPStrategy, strategies.ModelParallelStrategy)
_NOT_COVERED = (strategies.DeepSpeedStrategy, XLAStrategy, SingleDeviceXLAStrategy)


def _plugin_of(strategy: Any) -> CheckpointIO:
    """The Trainer's, or a new one in place of the stock one."""
    name = type(strategy).__name__
    if isinstance(strategy, _NOT_COVERED):
        raise Error(f"ckptd does not cover the {name}. Use the stock ModelCheckpoint for this job")
    if isinstance(strategy, _SHARDING) and not isinstance(strategy, Sharding):
        raise Error(f"the stock {name} writes its own files. Import it from ckptd.integrations.lightning")
    if type(strategy.checkpoint_io) is TorchCheckpointIO:
        strategy.checkpoint_io = CheckpointIO()
    if not isinstance(plugin := strategy.checkpoint_io, CheckpointIO):
        raise Error(f"ckptd's ModelCheckpoint cannot save through a {type(plugin).__name__}. Leave that out")
    return plugin


def _newest(folder: _folders.Folder, resumable: list[CheckpointInfo], asked: Any) -> Any:
    snapshot = folder.root / SNAPSHOT
    if resumable and asked is None:
        warnings.warn(
            f'"{folder.root}" has no last.ckpt, so step {resumable[-1].step} of its remote is resumed. '
            "To start over, choose another run_id",
            stacklevel=1,
        )
    if resumable:
        folder.point_snapshot_to(resumable[-1])
        return str(snapshot)
    if not snapshot.exists():
        return asked
    snapshot.unlink()
    warnings.warn(
        f'no snapshot of "{folder.root}" is left in memory, and none reached the disk', stacklevel=1
    )
    stock = [path for path in folder.root.glob("last*.ckpt") if path.exists() and Pointer.read(path) is None]
    return str(max(stock, key=os.path.getmtime)) if stock else None


class ModelCheckpoint(callbacks.ModelCheckpoint):
    """Lightning's, saving through ckptd. Between its saves, it takes the snapshots that the policy asks for.

    `ckpt_path="last"` leads to the newest of either. `remote` is a config's table, and needs a `run_id`.
    With `rollback`, a spike in the loss takes the weights and the optimizers back to before it, and training
    goes on with the next batch. The Trainer's loggers get `Checkpointer.stats`.
    """

    def __init__(
        self,
        *args: Any,
        remote: Mapping[str, Any] | None = None,
        run_id: str | None = None,
        rollback: bool = False,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        if remote is not None and not (isinstance(remote, Mapping) and run_id):
            raise Error('remote must be a dict, such as {"url": "s3:bucket/runs"}, and needs a run_id')
        self._remote = {} if remote is None else {"remote": dict(remote), "run_id": run_id}
        self._rolls_back = bool(rollback)
        self._seen_step = 0

    def _root(self, trainer: Any) -> Path | None:
        """None for all but the Trainer's first such callback, and where a snapshot could not be resumed."""
        first = next(each for each in trainer.checkpoint_callbacks if isinstance(each, ModelCheckpoint))
        if self is not first or self.save_weights_only or trainer.fast_dev_run:
            return None
        return _plugin_of(trainer.strategy)._root_for(self.dirpath)

    @staticmethod
    def _is_sharded(trainer: Any) -> bool:
        return isinstance(trainer.strategy, Sharding) and _compat.saves_shards(trainer.strategy)

    def _open(self, trainer: Any, root: Path) -> _folders.Folder | None:
        """None on the ranks that do not save, and while another job has the run."""
        is_sharded = self._is_sharded(trainer)
        try:
            return (
                _plugin_of(trainer.strategy)._open(root, is_sharded)
                if is_sharded or trainer.is_global_zero
                else None
            )
        except checkpointers.RunHeldError:
            if is_sharded or self._remote:
                raise
            return None

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        super().setup(trainer, pl_module, stage)
        plugin, root = _plugin_of(trainer.strategy), self._root(trainer)
        if self._remote and (own := plugin._root_for(self.dirpath)):
            plugin._remotes[own] = self._remote
        gathers = isinstance(trainer.strategy, Sharding) and not self._is_sharded(trainer)
        if self._rolls_back and stage == "fit" and not trainer.fast_dev_run and (root is None or gathers):
            raise Error(
                "rollback needs the Trainer's first ModelCheckpoint from ckptd, with a local dirpath, "
                "without save_weights_only, and under FSDP with sharded checkpoints"
            )
        if root is None or stage != "fit" or plugin._asks_for_own_disks:
            return
        _compat.intercept_ckpt_path(trainer, functools.partial(self._choose, trainer, root))

    def _choose(self, trainer: Any, root: Path, asked: Any) -> Any:
        """The `ckpt_path` to resume. A new node lacks the files, and a snapshot may not outlive its node."""
        path = None if asked is None else local_path(asked)
        is_last = path is not None and path.parent == root and re.fullmatch(r"last(-v\d+)?\.ckpt", path.name)
        has_no_file = asked is None and not any(root.glob("last*.ckpt"))
        wants_newest = path == root / SNAPSHOT or (self._remote and (is_last or has_no_file))
        if not trainer.strategy.broadcast(bool(wants_newest)):
            return asked
        if folder := self._open(trainer, root):
            resumable = [info for info in folder.saves() if info.metadata["resumable"]]
            if trainer.is_global_zero:
                asked = _newest(folder, resumable, asked)
            if not folder.sharded:  # all ranks then read from disk, once no job has the run
                if self._remote and resumable:
                    folder.checkpointer.restore(step=resumable[-1])
                open_runs.close(folder.directory)
        return trainer.strategy.broadcast(asked)

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        if self._rolls_back and len(trainer.optimizers) > 1:
            raise Error(
                "rollback needs a single optimizer, since with several a batch counts as several steps"
            )
        super().on_train_start(trainer, pl_module)
        self._seen_step = trainer.global_step

    def on_train_batch_end(
        self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        step, root = trainer.global_step, self._root(trainer)
        has_stepped, self._seen_step = step != self._seen_step, step
        # A snapshot would lose the gradients that are still accumulating.
        if root is None or not has_stepped:
            return super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        metrics = {"loss": outputs["loss"]} if isinstance(outputs, Mapping) and "loss" in outputs else {}
        folder = self._open(trainer, root)
        is_wanted = folder is not None and folder.checkpointer.should_checkpoint(step, metrics)
        super().on_train_batch_end(trainer, pl_module, outputs, batch, batch_idx)
        if _compat.last_saved_step(self) != step and self._agree(trainer, is_wanted):
            self._take_snapshot(trainer, root, metrics)
        if self._rolls_back and self._agree(trainer, folder is not None and folder.is_in_trouble):
            _rollback.roll_back(trainer, folder, self._is_sharded(trainer))
            if folder is not None:
                folder.is_in_trouble = False
                folder.checkpointer.flush()  # the alarm's writes hold every slot
            self._take_snapshot(trainer, root, {})  # so that a resume skips the same batches
        if folder is not None and trainer.log_every_n_steps and step % trainer.log_every_n_steps == 0:
            for logger in trainer.loggers:
                logger.log_metrics(checkpointers.stats_to_log(folder.checkpointer), step - 1)

    def _agree(self, trainer: Any, answer: bool) -> bool:
        """The run's own ranks have agreed already."""
        return answer if self._is_sharded(trainer) else bool(trainer.strategy.broadcast(answer))

    @staticmethod
    def _take_snapshot(trainer: Any, root: Path, metrics: dict[str, Any]) -> None:
        if not trainer.is_last_batch:  # a resume from there would skip the end of the epoch
            _plugin_of(trainer.strategy)._snapshot_metrics = metrics
            trainer.save_checkpoint(root / SNAPSHOT, weights_only=False)

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        super().on_train_end(trainer, pl_module)
        if (root := self._root(trainer)) and trainer.is_global_zero:
            (root / SNAPSHOT).unlink(missing_ok=True)  # so that the files are those of stock Lightning
