"""torchtitan's manager, with its saves and its resumes going through ckptd."""

import logging
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from torchtitan.components import checkpointer as stock
from torchtitan.components.checkpointer.base import EMA, MODEL

from ckptd._checkpointer import Checkpointer
from ckptd._core.errors import Error
from ckptd._core.history import RunHistory
from ckptd._restore import Restored, load
from ckptd.integrations._kit import checkpointers, objects, options, ranks
from ckptd.integrations._kit.files import RUN

_logger = logging.getLogger("torchtitan.components.checkpointer")


class CheckpointManager(stock.CheckpointManager):  # type: ignore[misc]
    """Each `interval` becomes durable, and ckptd's policy adds snapshots between.

    The last step is also saved as torchtitan saves it, since that is the job's result.
    """

    @dataclass(kw_only=True, slots=True)
    class Config(stock.CheckpointManager.Config):  # type: ignore[misc]
        ckptd_options: dict[str, Any] = field(default_factory=dict)
        """`config` (a dict), `run_id`, `settings` and `allow_pickle`, as `Checkpointer` takes them."""

    def __init__(self, config: Config, **arguments: Any) -> None:
        self._checkpointer: Checkpointer | None = None
        given = options.checked(config.ckptd_options, "interval and keep_latest_k")
        if config.purge_exempt is not None:
            raise Error(
                "ckptd cannot ask purge_exempt. Set retention.keep_every in the config of ckptd_options"
            )
        super().__init__(config, **arguments)
        if "://" in self.folder:
            raise Error(
                f'ckptd needs a folder on a mounted file system, not "{self.folder}". Give it a remote'
            )
        self._run, self._weights_only = Path(self.folder).resolve() / RUN, not given.get("allow_pickle")
        if not config.load_only:
            kept = config.keep_latest_k or options.KEEP_ALL
            given["config"] = options.with_retention(given["config"], kept, keep_last=kept)
            self._checkpointer = Checkpointer(self._run, fresh=True, world_size=ranks.job_size(), **given)

    def _parts(self, states: dict[str, Any]) -> dict[str, Any]:
        opt_in = 'put "allow_pickle": True into ckptd_options'
        return {
            name: dict(part.state_dict())
            if name == MODEL
            else objects.Encoded(part, self._weights_only, opt_in)
            for name, part in states.items()
        }

    @torch.no_grad()
    def load(self, step: int = -1) -> bool:
        """torchtitan's own checkpoint is loaded if it is the newer one, or if the run has none."""
        if self._checkpointer:
            saves = checkpointers.saves_of(self._checkpointer)
        else:
            saves = ranks.on_first_rank(lambda: RunHistory(self._run).history() if self._run.is_dir() else [])
        saves = [info for info in saves if step in (-1, info.step)]
        if not saves or (step == -1 and ranks.on_first_rank(self._find_load_step) > saves[-1].step):
            found: bool = super().load(step)
        else:
            found = True
            restored = self._restore(None if step == -1 and self._checkpointer else saves[-1])
            _logger.info("Resumed step %d from %s.", restored.step, restored.source)
        return found

    def _restore(self, step: Any) -> Restored:
        states = self._states_to_load(model_only=False)
        into = self._parts(states)
        keys = None if len(into) == len(self.states) else list(into)
        if self._checkpointer:
            restored = self._checkpointer.restore(into, step=step, keys=keys)
            assert restored is not None
        else:
            restored = load(self._run, into, step=step, keys=keys)
        states[MODEL].load_state_dict(into[MODEL])  # a hook may have made those tensors from the parameters
        if EMA in self.states and EMA not in states:
            self.states[EMA].load_state_dict({})  # it then starts from the weights
        return restored

    def _save(self, curr_step: int, last_step: bool = False) -> bool:
        if self._checkpointer is None:
            return False
        is_due: bool = self._should_save(curr_step, last_step)
        # Step 0 is a seed for other jobs, and has only the weights.
        if curr_step > 0 and (is_due or self._checkpointer.should_checkpoint(curr_step)):
            self._checkpointer.save(curr_step, self._parts(self.states), persist=is_due)
        if is_due:
            _logger.info("ckptd: %s", self._checkpointer.stats())
        if last_step:
            self._checkpointer.flush()
            self._save_last_step(curr_step)
        return is_due

    def _close(self) -> None:
        opened, self._checkpointer = self._checkpointer, None
        try:
            if opened:
                opened.__exit__(*sys.exc_info())  # torchtitan closes its manager after an exception too
        finally:
            super()._close()
