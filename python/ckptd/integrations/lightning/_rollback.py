"""Takes a running Trainer's weights, optimizers and gradient scaler back to before the trouble."""

from typing import Any

from ckptd._core.errors import Error
from ckptd.integrations._kit import checkpointers, objects, rollbacks
from ckptd.integrations.lightning import _folders, _layout


def _read_on_first_rank(strategy: Any, folder: _folders.Folder | None, scaler: str) -> dict[str, Any]:
    """Only that rank has the run, so it sends the others the state, or its error."""
    found: dict[str, Any] | Error | None = None
    try:
        if folder is not None:
            found = _layout.to_trained_parts(checkpointers.rollback_to_host(folder.checkpointer), scaler)
            if _layout.OPTIMIZERS not in found:
                raise Error("cannot roll back: the state from before the trouble has only weights")
    except Error as error:
        found = error
    shared: dict[str, Any] | Error = strategy.broadcast(found)
    if isinstance(shared, Error):
        raise shared
    return shared


def roll_back(trainer: Any, folder: _folders.Folder | None, is_sharded: bool) -> None:
    """All ranks call this together. `folder` is None on those that do not save."""
    strategy, scaler = trainer.strategy, type(trainer.precision_plugin).__qualname__
    schedulers = [config.scheduler for config in trainer.lr_scheduler_configs]
    with rollbacks.keeping_schedule(trainer.optimizers, schedulers):
        if is_sharded:
            assert folder is not None
            checkpoint = strategy.load_shards(
                strategy.optimizers,
                lambda into: _layout.to_trained_parts(
                    folder.checkpointer.rollback(objects.encode(into)).state, scaler
                ),
            )
        else:
            checkpoint = _read_on_first_rank(strategy, folder, scaler)
            strategy.load_model_state_dict(checkpoint, strict=trainer.lightning_module.strict_loading)
            strategy.load_optimizer_state_dict(checkpoint)
    if scaler in checkpoint:
        trainer.precision_plugin.load_state_dict(checkpoint[scaler])
