"""The Trainer's methods that ckptd overrides. Each hands over to the `Training` of the current call."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import transformers
from transformers.utils import CONFIG_NAME, is_sagemaker_mp_enabled

from ckptd._core.errors import Error
from ckptd.integrations._kit import fsdp
from ckptd.integrations.transformers import _compat
from ckptd.integrations.transformers._training import Training


class _ResumeAgainError(Exception):
    """The state to resume was damaged, so the loop must begin again with an older `trainer_state.json`."""


class Trainer(transformers.Trainer):  # type: ignore[misc]
    """`transformers.Trainer`, whose saves return once the state is in shared memory."""

    ckptd_options: Mapping[str, Any] = {}
    """`config` (a dict), `run_id`, `settings` and `allow_pickle`, as `Checkpointer` takes them.

    With `rollback`, a spike in the loss or the gradients takes the weights and the optimizer back to before
    it, and training goes on with the next batch. With `stock_saves`, it resumes from ckptd and then saves as
    the stock Trainer does.
    """

    _ckptd: Training | None = None
    _ckptd_is_saving = False
    _ckptd_prepared: Any = None  # of a loop that has to begin again

    def train(self, resume_from_checkpoint: Any = None, *args: Any, **kwargs: Any) -> Any:
        """As the stock Trainer's. When it returns, every save is durable."""
        if what := _not_covered(self):
            raise Error(f"ckptd's Trainer does not cover {what}. Use the stock Trainer for this job")
        with ExitStack() as cleanup:
            training = self._ckptd = Training(self, cleanup)
            cleanup.callback(setattr, self, "_ckptd", None)
            folder = training.start(resume_from_checkpoint)
            cleanup.enter_context(_compat.skipping_within_epoch())
            if training.resumption and self.is_deepspeed_enabled:
                cleanup.enter_context(_compat.without_deepspeed_load())
            output = super().train(folder, *args, **kwargs)
            training.finish()
        return output

    def _inner_training_loop(self, *args: Any, **kwargs: Any) -> Any:
        with ExitStack() as cleanup:
            cleanup.callback(setattr, self, "_ckptd_prepared", None)
            while True:
                if self._ckptd:
                    self._ckptd.begin_loop()
                try:
                    return super()._inner_training_loop(*args, **kwargs)
                except _ResumeAgainError:
                    cleanup.enter_context(_compat.keeping_prepared(self))

    def _prepare_for_training(
        self, max_steps: int, train_dataloader: Any, resume_from_checkpoint: Any
    ) -> Any:
        if self._ckptd_prepared:
            self._load_optimizer_and_scheduler(resume_from_checkpoint)
        else:
            self._ckptd_prepared = super()._prepare_for_training(
                max_steps, train_dataloader, resume_from_checkpoint
            )
        if self._ckptd and self._ckptd.has_fallen_back:
            raise _ResumeAgainError
        if self._ckptd:
            self._ckptd.reserve()
        return self._ckptd_prepared

    def _finalize_training(self, *args: Any, **kwargs: Any) -> Any:
        if self._ckptd:
            self._ckptd.wait_for_saves()
        return super()._finalize_training(*args, **kwargs)

    def _maybe_log_save_evaluate(
        self, tr_loss: Any, grad_norm: Any, model: Any, trial: Any, epoch: float, *args: Any, **kwargs: Any
    ) -> None:
        if self._ckptd:
            self._ckptd.note_step(tr_loss, grad_norm)
        super()._maybe_log_save_evaluate(tr_loss, grad_norm, model, trial, epoch, *args, **kwargs)
        if self._ckptd:
            self._ckptd.end_step(tr_loss, epoch)

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """As the stock Trainer's. With the training loss, the trackers also get `Checkpointer.stats`."""
        super().log(logs, *args, **kwargs)
        if self._ckptd and "loss" in logs:
            self._ckptd.log_stats()

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        if not self._ckptd or self._ckptd.makes_stock_saves:
            super()._save_checkpoint(model, trial)
            return
        self.store_flos()
        folder = self._ckptd.begin_save()
        self._ckptd.own_files = {CONFIG_NAME}
        self._ckptd_is_saving = True
        try:  # our overrides of these write nothing, but a subclass's may add files
            self.save_model(folder, _internal_call=True)
            if not self.args.save_only_model:
                self._save_optimizer_and_scheduler(folder)
                self._save_scaler(folder)
                self._save_rng_state(folder)
        finally:
            self._ckptd_is_saving = False
        self._ckptd.save(folder)
        if self.args.push_to_hub:
            self._push_from_checkpoint(folder)

    def save_model(self, output_dir: Any = None, _internal_call: bool = False) -> None:
        """As the stock Trainer's: an ordinary folder for `from_pretrained`."""
        if not (self._ckptd and self._ckptd_is_saving):
            super().save_model(output_dir, _internal_call)
        elif self._ckptd.uploads_saves:  # all ranks take part, since the weights may have to be gathered
            before = set(os.listdir(output_dir)) if self.args.should_save else None
            super().save_model(output_dir, _internal_call)
            self._ckptd.own_files |= set() if before is None else set(os.listdir(output_dir)) - before
        elif self.args.should_save:
            model = getattr(self.model, "module", self.model) if fsdp.is_fsdp1(self.model) else self.model
            if isinstance(model, transformers.PreTrainedModel):
                model.config.to_json_file(os.path.join(output_dir, CONFIG_NAME))  # for `ckpt export`

    def _save_optimizer_and_scheduler(self, output_dir: str) -> None:
        if not self._ckptd_is_saving:
            super()._save_optimizer_and_scheduler(output_dir)

    def _save_scaler(self, output_dir: str) -> None:
        if not self._ckptd_is_saving:
            super()._save_scaler(output_dir)

    def _save_rng_state(self, output_dir: str) -> None:
        if not self._ckptd_is_saving:
            super()._save_rng_state(output_dir)

    def _load_from_checkpoint(self, resume_from_checkpoint: str, model: Any = None) -> None:
        # One restore fills the model and the optimizer, so that damage in either takes both back.
        if not (self._ckptd and self._ckptd.resumption):
            super()._load_from_checkpoint(resume_from_checkpoint, model)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        if not (self._ckptd and self._ckptd.resumption):
            super()._load_optimizer_and_scheduler(checkpoint)
        else:
            self._ckptd.restore()

    def _load_rng_state(self, checkpoint: str | None) -> None:
        if self._ckptd and self._ckptd.resumption:
            self._ckptd.before_first_step()
        else:
            super()._load_rng_state(checkpoint)

    def _load_best_model(self) -> None:
        if not (self._ckptd and self._ckptd.load_best()):
            super()._load_best_model()


def _not_covered(trainer: Trainer) -> str | None:
    args = trainer.args
    parallelism = getattr(trainer.accelerator, "parallelism_config", None)
    is_split = is_sagemaker_mp_enabled() or any(
        getattr(trainer, name, False) for name in ("is_distributed_loading_by_transformers", "is_tp_enabled")
    )
    cases = {
        "FSDP on XLA": trainer.is_fsdp_xla_enabled,
        "tensor parallelism": is_split or (parallelism and parallelism.tp_enabled),
        f"{args.device.type} devices": args.device.type not in ("cpu", "cuda"),
        "hyperparameter_search": trainer.hp_search_backend is not None,
        "a hub_strategy that pushes checkpoints": args.push_to_hub
        and args.hub_strategy in ("checkpoint", "all_checkpoints"),
    }
    return next((what for what, applies in cases.items() if applies), None)
