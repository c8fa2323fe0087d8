"""Notices a script that calls `save_state` on the main process alone, as the stock one allows under DDP."""

import uuid
from datetime import timedelta

import torch.distributed as dist

from ckptd._core.errors import Error
from ckptd.integrations._kit import ranks
from ckptd.integrations.accelerate import _compat

TIMEOUT = timedelta(seconds=60)


class RollCall:
    """It goes through the job's store, since a collective would meet those of the ranks that train on."""

    def __init__(self) -> None:
        self._name = ranks.on_first_rank(lambda: f"ckptd/{uuid.uuid4().hex}")  # the store outlives restarts
        self._is_done = ranks.job_size() == 1

    def take(self) -> None:
        """At the first save."""
        if self._is_done:
            return
        store = _compat.job_store()
        store.set(f"{self._name}/{dist.get_rank()}", "here")
        try:
            if ranks.is_first():
                store.wait([f"{self._name}/{rank}" for rank in range(ranks.job_size())], TIMEOUT)
        except RuntimeError as error:
            raise Error(
                "only the main process has called save_state. Under ckptd each process saves its own part, "
                "so take the call out of `if accelerator.is_main_process`"
            ) from error
        self._is_done = True
