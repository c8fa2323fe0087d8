"""One call of a Trainer's `train`: its run, its folders, and what it resumes."""

import functools
import os
import tempfile
import uuid
import warnings
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from transformers.utils import logging

from ckptd._checkpointer import Checkpointer
from ckptd._core.errors import Error
from ckptd._core.shards import PerRank
from ckptd.integrations._kit import checkpointers, options, rollbacks
from ckptd.integrations._kit.files import RUN
from ckptd.integrations.transformers import _compat, _resume, _state
from ckptd.integrations.transformers._folders import (
    Folder,
    Folders,
    Kind,
    history_of,
    history_through,
    write_state,
)
from ckptd.integrations.transformers._ranks import is_shared, on_first_rank
from ckptd.integrations.transformers._resume import Resumption, Source

_logger = logging.get_logger("transformers.trainer")


class Training:
    """All ranks call its methods together.

    A *save* is one that the TrainingArguments ask for: it gets a folder, and becomes durable. A *snapshot* is
    one that ckptd's policy asks for between saves.
    """

    def __init__(self, trainer: Any, cleanup: ExitStack) -> None:
        self._trainer, self._args, self._cleanup = trainer, trainer.args, cleanup
        own = ("rollback", "stock_saves")
        self._options = options.checked(trainer.ckptd_options, "The TrainingArguments", own)
        self._rolls_back = bool(self._options.pop("rollback", False))
        self.makes_stock_saves = bool(self._options.pop("stock_saves", False))
        self._own_directory = Path(self._args.output_dir).resolve()
        self._directory, self._call = on_first_rank(lambda: (self._own_directory, uuid.uuid4().hex[:16]))
        self._is_on_each_node = self._choose_disks()
        self._local = self._own_directory if self._is_on_each_node else self._directory
        keeps_folders = self._args.should_save if self._is_on_each_node else self._args.process_index == 0
        self._folders = Folders(self._local, self._call) if keeps_folders else None
        self._takes_snapshots = self._args.save_strategy != "no" and not self.makes_stock_saves
        if self._rolls_back and (not self._takes_snapshots or self._args.save_only_model):
            raise Error(
                'rollback needs whole snapshots, so it does not go with save_strategy="no", '
                "save_only_model or stock_saves"
            )
        self._checkpointer: Checkpointer | None = None
        self.resumption: Resumption | None = None
        self.uploads_saves = False
        """As of the last save, on the first rank, which alone may have a tracker."""
        self.own_files: set[str] = set()
        """The files in the last save's folder that are the adapter's, and no subclass's or callback's."""
        self.begin_loop()

    def _choose_disks(self) -> bool:
        """With `save_on_each_node`, nodes that do not share output_dir keep the run on their own disks."""
        if not self._args.save_on_each_node or self._args.world_size == 1:
            return False
        if is_shared(self._own_directory, self._call):
            return False
        config = self._options["config"]
        own: dict[str, Any] = {"storage": {"shared": False}, "peers": {"copies": 1}}
        self._options["config"] = {**config, **{name: own[name] | dict(config.get(name, {})) for name in own}}
        return True

    def _with_folders(self, action: Callable[[Folders], bool | None]) -> bool:
        """Runs it wherever there are folders, and returns whether it was true on the first rank."""
        if self._folders and self._args.process_index != 0:
            action(self._folders)
        return bool(on_first_rank(lambda: self._folders and action(self._folders)))

    def begin_loop(self) -> None:
        """Before each start of the training loop, which may start again within one call."""
        self._rng = _state.DeferredRng()
        self._unlogged = _state.LazyPart()
        self._metrics: dict[str, Any] = {}
        self._loss_before: Any = 0  # the Trainer's running sum of losses after the last step
        self._loss_sum: Any = None  # that sum itself
        self._seen_step = self._captured_step = -1
        self.has_fallen_back = False
        self._last_is_saved = False

    def start(self, asked: object) -> str | None:
        """Takes `resume_from_checkpoint`, and returns the folder that the stock Trainer is to resume."""
        request = self._locate(asked)
        if self._takes_snapshots:
            self._open()  # a second live job is refused before it trains
        if request is None or request.folder.kind is Kind.STOCK:
            return str(request.folder.path) if request else None
        staging = Path(self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="ckptd-")))
        found = _resume.resolve(request, self._source(request.folder), staging)
        if not isinstance(found, Resumption):
            return str(found) if found else None
        self.resumption = found
        return str(staging)

    def _locate(self, asked: object) -> _resume.Request | None:
        # Only an open run knows what other nodes hold, and what is on its remote, for which it needs an id.
        if self._takes_snapshots and self._args.world_size > 1 and checkpointers.has_own_disks(self._open()):
            has_state, history = bool(checkpointers.saves_of(self._open())), self._open().history
            # This comes first, since `get_last_checkpoint` has seen none of the folders that are missing.
            is_last = on_first_rank(lambda: _resume.means_newest(asked, self._directory))
            self._with_folders(lambda folders: folders.make_missing(history()))
            if is_last and has_state:
                return _resume.newest_in(self._directory)
        latest = self._open().latest if self._options.get("run_id") else lambda: None
        return on_first_rank(lambda: _resume.locate(asked, self._directory, latest()))

    def _source(self, folder: Folder) -> Source:
        return Source(folder.run, self._open() if folder.run == self._directory / RUN else None)

    def _open(self) -> Checkpointer:
        if self._checkpointer is None:
            limit = max(self._args.save_total_limit or 0, 0) or options.KEEP_ALL
            config = options.with_retention(self._options["config"], limit, **self._best())
            given: dict[str, Any] = {**self._options, "config": config}
            if self._args.world_size == 1:  # whatever a launcher's variables say
                given.update(rank=0, world_size=1)
            # Not resuming is the user's choice, as with the stock Trainer.
            directory = (
                self._directory if config.get("storage", {}).get("shared", True) else self._own_directory
            )
            opened = Checkpointer(directory / RUN, fresh=True, **given)
            self._checkpointer = self._cleanup.enter_context(opened)
        return self._checkpointer

    def _best(self) -> dict[str, Any]:
        """For `--step best`. Retention removes nothing, since `_rotate` removes saves with their folders."""
        if not (metric := self._args.metric_for_best_model):
            return {}
        mode = "max" if self._args.greater_is_better else "min"
        return {"keep_best": {"metric": f"eval_{metric.removeprefix('eval_')}", "mode": mode}}

    def _rotate(self) -> None:
        best = self._trainer.state.best_model_checkpoint
        if not (self._folders and self._checkpointer):
            return
        names = self._folders.rotate(self._checkpointer, self._args.save_total_limit, best)
        if names and self._args.process_index == 0:
            checkpointers.remove_checkpoints(self._checkpointer, names)

    def _parts(self, adapters: list[str] | None, trainer_part: Any, unlogged: Any) -> dict[str, Any]:
        trainer = self._trainer
        parts = {
            "trainer": trainer_part,
            "model": _state.model_part(trainer, adapters),
            "optimizer": _state.optimizer_part(trainer),
            "scheduler": trainer.lr_scheduler,
            "scaler": getattr(trainer.accelerator, "scaler", None),
            "rng": self._rng,
            "unlogged": PerRank(unlogged),
        }
        return {name: part for name, part in parts.items() if part is not None}

    def _saved_parts(self, trainer_part: Any, unlogged: Any) -> dict[str, Any]:
        parts = self._parts(self._adapters, trainer_part, unlogged)
        return {name: parts[name] for name in ("trainer", "model")} if self._args.save_only_model else parts

    def reserve(self) -> None:
        """Has the ring made while the first step runs."""
        if self._takes_snapshots:
            self._open().reserve(self._saved_parts({}, {}))

    def restore(self) -> None:
        """Loads all but the generators. If damage leads to an older state, it sets `has_fallen_back`."""
        resumption = self.resumption
        assert resumption is not None
        restored = resumption.restore(
            lambda: self._parts(resumption.adapters, _state.LazyPart(), self._unlogged)
        )
        if restored is None:
            self.has_fallen_back = _compat.HAS_STAGES
            return None if self.has_fallen_back else self.restore()
        if "optimizer" not in resumption.parts:
            warnings.warn(
                f"step {restored.step} was saved with save_only_model, so the optimizer starts anew",
                stacklevel=1,
            )
        self._seen_step = self._captured_step = restored.step
        _logger.info(f"Resumed step {restored.step} from {restored.source}")

    def before_first_step(self) -> None:
        """After a resume, once the Trainer has skipped the batches that it had seen."""
        self._rng.apply()
        self._add_unlogged(_compat.running_loss(self._trainer))

    def _add_unlogged(self, loss_sum: Any) -> None:
        if self._unlogged.loaded and loss_sum is not None:
            progress, self._unlogged.loaded = self._unlogged.loaded, {}
            self._loss_before = _compat.restore_unlogged_progress(self._trainer, progress, loss_sum)

    def note_step(self, loss_sum: Any, grad_norm: Any) -> None:
        """Takes the step's metrics before the Trainer logs, which clears `loss_sum`."""
        self._add_unlogged(loss_sum)
        self._loss_sum = loss_sum
        if self._trainer.state.global_step != self._seen_step:
            # A scaler finds its range by overflowing, which is no cause for alarm.
            scaled = self._args.fp16 or getattr(self._trainer.accelerator, "scaler", None) is not None
            self._metrics = {"loss": loss_sum - self._loss_before, "grad_norm": None if scaled else grad_norm}

    def end_step(self, loss_sum: Any, epoch: float) -> None:
        """After the Trainer has logged, evaluated and saved, at the end of a step and again of an epoch."""
        state = self._trainer.state
        step = state.global_step
        self._loss_before = loss_sum.clone()
        is_epoch_end, self._seen_step = step == self._seen_step, step
        if self._folders and self.own_files:
            self._folders.note_extras(self.own_files)
        self._rotate()
        self.own_files = set()
        # A resume after an epoch's last step skips that epoch's end, so its snapshot must come after it.
        can_resume = is_epoch_end == (state.epoch >= epoch + 1) and step < state.max_steps
        wanted = self._takes_snapshots and can_resume and step != self._captured_step
        if wanted and self._open().should_checkpoint(step, self._metrics):
            self._capture(None, self._metrics)

    def begin_save(self) -> str:
        """Returns the save's folder."""
        state = self._trainer.state
        self._open()
        self.uploads_saves = on_first_rank(lambda: _compat.uploads_saves(self._trainer))

        def prepare(folders: Folders) -> bool:
            folders.begin_save(state.global_step)
            best = folders.path(state.best_global_step or -1)
            return best.is_dir() and Folder.read(best).kind is not Kind.NEWEST

        if self._with_folders(prepare):
            state.best_model_checkpoint = self._folder(state.best_global_step)
        return self._folder(state.global_step)

    def _folder(self, step: int) -> str:
        """As the stock Trainer spells it, unless the working directory has changed."""
        given = self._args.output_dir
        directory = given if Path(given).resolve() == self._local else self._local
        return os.path.join(directory, f"checkpoint-{step}")

    def save(self, folder: str) -> None:
        state = self._trainer.state
        metrics = dict(self._metrics)
        for entry in reversed(state.log_history):
            if entry.get("step") != state.global_step:
                break
            metrics.update({k: v for k, v in entry.items() if k.startswith("eval_") and isinstance(v, float)})
        self._capture(Path(folder), metrics)
        if self._folders:
            self._folders.end_save()

    @functools.cached_property
    def _adapters(self) -> list[str] | None:
        return _state.adapter_names(self._trainer.model)  # once, since PEFT may ask the Hub

    def _capture(self, folder: Path | None, metrics: dict[str, Any]) -> None:
        """Without a folder, it is a snapshot between saves."""
        trainer = self._trainer
        step = trainer.state.global_step

        def trainer_part() -> dict[str, Any]:
            text = ""
            if self._folders:
                text = _state.trainer_state_text(trainer)
                write_state(folder or self._folders.mark_newest(step), text)
            return {"state": text if self._args.process_index == 0 else "", "adapters": self._adapters}

        # A callback may save in the middle of a step, as for a signal.
        sums = (_compat.running_loss(trainer), self._loss_sum, torch.zeros(()))
        unlogged = _compat.unlogged_progress(trainer, next(each for each in sums if each is not None))
        parts = self._saved_parts(_state.LazyPart(trainer_part), unlogged)
        self._last_is_saved = folder is not None
        metadata = {"call": self._call, "saved": self._last_is_saved, "parts": list(parts)}
        save = self._open().save(step, parts, metrics=metrics, metadata=metadata, persist=self._last_is_saved)
        self._captured_step = step
        if self._rolls_back and rollbacks.is_called_for(save):
            self._roll_back()
            self._capture(folder, {})  # so that a resume skips the same batches

    def _roll_back(self) -> None:
        trainer = self._trainer
        parts = self._parts(self._adapters, _state.LazyPart(), _state.LazyPart()) | {
            "rng": _state.DeferredRng()
        }
        with rollbacks.keeping_schedule([trainer.optimizer], [trainer.lr_scheduler]):
            self._open().rollback(parts)
        self._open().flush()  # the alarm's writes hold every slot, and the next snapshot must not be skipped
        self._metrics = {}

    def log_stats(self) -> None:
        """To the trackers alone, so that the printed log and `log_history` stay as the stock Trainer's."""
        trainer = self._trainer
        for tracker in _compat.trackers_of(trainer) if self._checkpointer else ():
            logs = checkpointers.stats_to_log(self._open())
            tracker.on_log(self._args, trainer.state, trainer.control, logs=logs, model=trainer.model)

    def _is_complete(self) -> bool:
        return bool(self._trainer.state.global_step >= self._trainer.state.max_steps)

    def wait_for_saves(self) -> None:
        """After the last step: waits for the saves, and leaves the folders that the stock Trainer would."""
        if opened := self._checkpointer:
            opened.flush()

        def clean_up(folders: Folders) -> None:
            self._rotate()
            if self._is_complete():
                folders.end_training(history_through(opened) if opened else history_of(self._directory / RUN))

        self._with_folders(clean_up)

    def load_best(self) -> bool:
        """Loads the best model's weights. False, with nothing done, if the stock Trainer saved them."""
        if not _compat.HAS_STAGES:  # no hook comes at the end of the loop
            self.wait_for_saves()
        folder = on_first_rank(lambda: Folder.read(Path(self._trainer.state.best_model_checkpoint).resolve()))
        if folder.kind is Kind.STOCK:
            return False
        source = self._source(folder)
        info = on_first_rank(lambda: folder.checkpoint_in(source.history()))
        trainer_only = source.read_trainer_state(info) if info else None
        if trainer_only is None:
            raise Error(
                f"cannot load the best model: the checkpoint of {folder.path} has been removed. "
                f"`ckpt ls {source.run}` shows those that are there"
            )
        model = _state.model_part(self._trainer, trainer_only.state["trainer"]["adapters"])
        source.read({"model": model}, info, ["model"])
        if source.checkpointer:  # scripts pass `best_model_checkpoint` to `from_pretrained`
            self._trainer.save_model(str(self._local / folder.path.name), _internal_call=True)
        return True

    def finish(self) -> None:
        if not _compat.HAS_STAGES:  # no hook comes at the end of the loop
            self.wait_for_saves()
        if self._checkpointer and self._last_is_saved and self._is_complete():
            self._checkpointer.finish()
