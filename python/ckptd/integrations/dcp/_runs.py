"""The run that a writer or reader is given, and the step that a `checkpoint_id` names in it."""

import os
import re
import weakref
from pathlib import Path
from typing import Any

import torch.distributed as dist

from ckptd._checkpointer import Checkpointer
from ckptd._core.arguments import whole_number
from ckptd._core.errors import Error
from ckptd._core.history import PathLike
from ckptd.integrations._kit import checkpointers, open_runs

_STEP_IN_NAME = re.compile(r"(?:^|[-_=.]|step|iter)(\d+)$")

last_steps: weakref.WeakKeyDictionary[Checkpointer, int] = weakref.WeakKeyDictionary()
"""The step that each run last saved or loaded, from which a writer counts on when it is given none."""


class Run(open_runs.OpenRun):
    """One that the user named by its directory. It stays open until the process exits."""

    last_saved_step = 0

    def close(self) -> None:
        super().close()
        if self.last_save is not None and self.last_save.skipped:
            raise Error(
                f"the last save, of step {self.last_saved_step}, found no free slot. Give it persist=True"
            )


def open_run(directory: Path, ranks: int) -> Run:
    """The run that is open there already, or else a new one, which `ranks` ranks open together."""
    run = open_runs.find(directory)
    if not isinstance(run, Run) or checkpointers.must_reopen(run.checkpointer):
        run = Run(directory, world_size=ranks)
        open_runs.add(run)
    return run


def job_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def checked(run: PathLike | Checkpointer) -> Path | Checkpointer:
    if not isinstance(run, str | os.PathLike | Checkpointer):
        raise Error(f"a run is a directory or an open Checkpointer, not a {type(run).__qualname__}")
    return run if isinstance(run, Checkpointer) else Path(run).resolve()


def step_in(checkpoint_id: Any, run: Path | Checkpointer) -> int | None:
    """None if there is no id, or if it is the run's own directory."""
    if not isinstance(checkpoint_id, str | os.PathLike):
        return None if checkpoint_id is None else whole_number(checkpoint_id, "checkpoint_id")
    if Path(checkpoint_id).resolve() == (
        run if isinstance(run, Path) else checkpointers.directory_of(run).resolve()
    ):
        return None
    if found := _STEP_IN_NAME.search(Path(checkpoint_id).name):
        return int(found[1])
    raise Error(f'checkpoint_id must end in its step, as "step-100" does, and is "{checkpoint_id}"')
