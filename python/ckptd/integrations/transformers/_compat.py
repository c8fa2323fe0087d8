"""What the adapter needs of Transformers' Trainer beyond its public hooks.

Callbacks cannot replace how the Trainer saves and resumes, so _trainer.py overrides its private methods.
tests/python/integrations/test_compat.py fails when one of those changes, or anything that is used here.
"""

import contextlib
from collections.abc import Iterator
from typing import Any

import transformers.trainer
from transformers.integrations import INTEGRATION_TO_CALLBACK

# The attributes with which the callbacks of experiment trackers say that they upload each save.
UPLOAD_SWITCHES = ("_log_model", "_log_artifacts", "_log_checkpoints", "sync_checkpoints")
# Before 5.3 the training loop is one method. It then reads `trainer_state.json` after it has loaded the rest.
STAGES_OF_LOOP = ("_prepare_for_training", "_finalize_training")
HAS_STAGES = hasattr(transformers.Trainer, STAGES_OF_LOOP[0])


@contextlib.contextmanager
def _replaced(owner: Any, name: str, replacement: Any) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


def _doing_nothing(owner: Any, name: str) -> contextlib.AbstractContextManager[None]:
    return _replaced(owner, name, lambda *_args, **_kwargs: None)


def skipping_within_epoch() -> contextlib.AbstractContextManager[None]:
    """In older releases of Accelerate, a loader that skips batches is shuffled as in the first epoch."""
    skip = transformers.trainer.skip_first_batches

    def skip_first_batches(loader: Any, *args: Any, **kwargs: Any) -> Any:
        rest = skip(loader, *args, **kwargs)
        if hasattr(loader, "iteration"):
            rest.iteration = loader.iteration
        return rest

    return _replaced(transformers.trainer, "skip_first_batches", skip_first_batches)


def without_deepspeed_load() -> contextlib.AbstractContextManager[None]:
    """The loop loads the engine as soon as it has made it, and raises without DeepSpeed's files."""
    return _doing_nothing(transformers.trainer, "deepspeed_load_checkpoint")


def keeping_prepared(trainer: Any) -> contextlib.AbstractContextManager[None]:
    """The loop first has its accelerator forget what it has prepared, but a model is sharded only once."""
    return _doing_nothing(trainer.accelerator, "free_memory")


def unlogged_progress(trainer: Any, loss_sum: Any) -> dict[str, Any]:
    """What this rank has summed up since the Trainer last logged, which stock checkpoints lose."""
    return {"loss": loss_sum, "since": trainer._globalstep_last_logged, "flos": trainer.current_flos}


def running_loss(trainer: Any) -> Any:
    """The sum of losses since the last log. None before 5.3, where it is a local variable."""
    return trainer._tr_loss if HAS_STAGES else None


def restore_unlogged_progress(trainer: Any, progress: dict[str, Any], loss_sum: Any) -> Any:
    """Makes the next log cover the steps before a resume too. Returns what it has added to `loss_sum`."""
    loss = progress["loss"].to(loss_sum.device)
    loss_sum += loss
    trainer._globalstep_last_logged = progress["since"]
    trainer.current_flos += progress["flos"]
    # The `train_loss` that `train` returns must still cover only this call's steps.
    trainer._total_loss_scalar -= trainer.accelerator.reduce(loss.clone(), "mean").item()
    return loss


def trackers_of(trainer: Any) -> list[Any]:
    """The callbacks that `report_to` can name, such as TensorBoard's."""
    kinds = tuple(INTEGRATION_TO_CALLBACK.values())
    return [callback for callback in trainer.callback_handler.callbacks if isinstance(callback, kinds)]


def uploads_saves(trainer: Any) -> bool:
    """Whether the Hub or an experiment tracker takes the weights from each save's folder."""
    return (trainer.args.push_to_hub and trainer.args.hub_strategy != "end") or any(
        vars(callback).get(switch) in (True, "checkpoint", "all", "same", "best")
        for callback in trainer.callback_handler.callbacks
        for switch in UPLOAD_SWITCHES
    )
