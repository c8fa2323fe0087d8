"""What the adapter needs of Transformers' Trainer beyond its public hooks.

Callbacks cannot replace how the Trainer saves and resumes, so _trainer.py overrides its private methods.
tests/python/integrations/test_compat.py fails when one of those changes, or anything that is used here.
"""

from typing import Any

import transformers

# The attributes with which the callbacks of experiment trackers say that they upload each save.
UPLOAD_SWITCHES = ("_log_model", "_log_artifacts", "_log_checkpoints", "sync_checkpoints")


def check_version() -> None:
    """Looks for the newest of the overridden methods, so that later releases are tried and not refused."""
    if not all(
        hasattr(transformers.Trainer, hook) for hook in ("_finalize_training", "_prepare_for_training")
    ):
        version = transformers.__version__
        raise ImportError(f"ckptd's Trainer needs transformers 5.27 or a later 5, not {version}")


def unlogged_progress(trainer: Any) -> dict[str, Any]:
    """What this rank has summed up since the Trainer last logged, which stock checkpoints lose."""
    return {"loss": trainer._tr_loss, "since": trainer._globalstep_last_logged, "flos": trainer.current_flos}


def restore_unlogged_progress(trainer: Any, progress: dict[str, Any]) -> Any:
    """Makes the next log cover the steps before a resume too. Returns a copy of the running sum of losses."""
    trainer._tr_loss += progress["loss"].to(trainer._tr_loss.device)
    trainer._globalstep_last_logged = progress["since"]
    trainer.current_flos = progress["flos"]
    # The `train_loss` that `train` returns must still cover only this call's steps.
    trainer._total_loss_scalar -= trainer.accelerator.reduce(trainer._tr_loss.clone(), "mean").item()
    return trainer._tr_loss.clone()


def uploads_saves(trainer: Any) -> bool:
    """Whether the Hub or an experiment tracker takes the weights from each save's folder."""
    return (trainer.args.push_to_hub and trainer.args.hub_strategy != "end") or any(
        vars(callback).get(switch) in (True, "checkpoint", "all", "same", "best")
        for callback in trainer.callback_handler.callbacks
        for switch in UPLOAD_SWITCHES
    )
