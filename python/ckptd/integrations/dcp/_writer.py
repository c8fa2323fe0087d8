"""Turns what DCP saves into one `Checkpointer.save`."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.default_planner import DefaultSavePlanner, create_default_local_save_plan
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import SavePlan, SavePlanner
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from ckptd._checkpointer import Checkpointer, Save
from ckptd._core.arguments import whole_number
from ckptd._core.errors import Error
from ckptd._core.history import PathLike
from ckptd.integrations._kit import checkpointers, objects
from ckptd.integrations._kit.ranks import job_size
from ckptd.integrations.dcp import _hooks, _names, _runs
from ckptd.integrations.dcp import _layout as layout
from ckptd.integrations.dcp._async_capture import AsyncCapture
from ckptd.integrations.dcp._layout import INDEX, Entry


class _Summary(NamedTuple):
    """What DCP's coordinator tells each rank about the whole save."""

    ranks: int  # how many take part
    of_other_ranks: dict[str, Entry]  # the items that only other ranks have


class StorageWriter(storage.StorageWriter, AsyncStager):
    """Captures what `dcp.save` or `dcp.async_save` is given, as `Checkpointer.save` does.

    `run` is a directory, or an open Checkpointer. The step is the one that `checkpoint_id` labels as such,
    else `step`, else the number that ends `checkpoint_id`, else the state's "step", else one more than the
    last that was saved or resumed. A reader finds the save by its `checkpoint_id`.
    """

    saved: Save | None = None
    """Of the last save. Its `wait` makes it durable."""

    def __init__(
        self,
        run: PathLike | Checkpointer,
        step: int | None = None,
        *,
        metrics: Mapping[str, Any] | None = None,
        persist: bool = False,
    ) -> None:
        self._run = _runs.checked(run)
        self._step = None if step is None else whole_number(step, "step")
        self._metrics, self._persist = metrics, persist
        self._checkpoint_id: Any = None
        # `stage` makes one capture for each async_save, and each thread takes it from a place of its own.
        self._for_caller: AsyncCapture | None = None
        self._for_dcp_thread: AsyncCapture | None = None
        self._current: AsyncCapture | None = None  # of the save that DCP is planning. None in `dcp.save`
        self._plan = SavePlan([])
        self._uses_collectives = True

    def reset(self, checkpoint_id: Any = None) -> None:
        self._checkpoint_id = checkpoint_id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False  # an id alone never chooses this writer, since it does not name the run

    def stage(self, state_dict: Any) -> Any:
        """Copies nothing: `synchronize_staging` holds the caller until the state is captured."""
        self._for_caller = self._for_dcp_thread = AsyncCapture()
        return state_dict

    def synchronize_staging(self) -> None:
        capture, self._for_caller = self._for_caller, None
        if capture is not None:
            capture.run()

    def __getstate__(self) -> NoReturn:
        raise Error("the daemon already is a process that writes. Leave out async_checkpointer_type")

    def storage_meta(self) -> None:
        """DCP calls this first in each save, before it reads the state."""
        capture, self._for_dcp_thread = self._for_dcp_thread, None
        # An async_save that failed before this call has left its capture behind, with no caller waiting.
        self._current = None if capture is None or capture.has_ended else capture
        if self._current is not None:
            self._current.wait_for_caller()

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._uses_collectives = kwargs.get("use_collectives", True)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        # DCP deals replicas out among the ranks. Each captures all that it has instead, so that its own ring
        # can restore it. The daemons store replicas once.
        self._plan = plan
        return dataclasses.replace(plan, storage_data={item.index.fqn for item in plan.items})

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        index = {item.index.fqn: Entry.of(item, plan.planner_data) for plan in plans for item in plan.items}

        def summary(own: object) -> _Summary:
            of_other_ranks = index.keys() - own if isinstance(own, set) else index
            return _Summary(len(plans), {name: index[name] for name in of_other_ranks})

        return [dataclasses.replace(plan, storage_data=summary(plan.storage_data)) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        capture, self._current = self._current, None  # keeping it would keep the state alive
        if capture is None:
            self._capture(plan, planner)
        else:
            capture.submit(lambda: self._capture(plan, planner))
        return _hooks.completed(
            [WriteResult(item.index, item.tensor_storage_size() or 0, None) for item in plan.items]
        )

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """Nothing is left to do: the daemons commit the checkpoint."""

    def _capture(self, plan: SavePlan, planner: SavePlanner) -> None:
        checkpoint_id, self._checkpoint_id = self._checkpoint_id, None
        summary = plan.storage_data if self._uses_collectives else None
        ranks, of_other_ranks = summary if isinstance(summary, _Summary) else (None, {})
        run, checkpointer = self._open(ranks)  # before anything can fail, since all ranks open together
        progress = _runs.progress_of(checkpointer)
        counted = progress.next_step({item.index.fqn for item in (*self._plan.items, *plan.items)})
        if not progress.is_agreed:
            counted = checkpointers.from_first_rank(checkpointer, counted)
        if progress.names is None:
            progress.names = _names.Register(checkpointers.saves_of(checkpointer))
        named = _names.parse(checkpoint_id, _runs.directory_of(self._run))
        state = self._state_of(plan, planner, of_other_ranks)
        step = self._step_of(named, state, counted)
        metadata = progress.names.add(named if isinstance(named, _names.Name) else None)
        self.saved = checkpointer.save(
            step, state, metrics=self._metrics, metadata=metadata, persist=self._persist
        )
        progress.on_saved(step)
        if run is not None:
            run.last_save, run.last_saved_step = self.saved, step

    def _step_of(self, named: _names.Name | int | None, state: dict[Any, Any], counted: int) -> int:
        own = state["step"] if type(state.get("step")) is int else None
        if not isinstance(named, _names.Name):
            return next(step for step in (named, self._step, own, counted) if step is not None)
        for step in (named.labelled_step, self._step, named.step, own):
            if step is not None:
                return step
        raise Error(
            f'checkpoint_id must end in its step, as "step-100" does, unless the writer is given a step, '
            f'and is "{named.text}"'
        )

    def _open(self, ranks: int | None) -> tuple[_runs.Run | None, Checkpointer]:
        """`ranks` is how many save, if that is known. There is no Run if the user gave a Checkpointer."""
        run = self._run
        if isinstance(run, Checkpointer) and ranks in (None, checkpointers.world_size_of(run)):
            return None, run
        if isinstance(run, Path) and ranks in (None, 1, job_size()):
            opened = _runs.open_run(run, ranks or job_size())
            if ranks in (None, checkpointers.world_size_of(opened.checkpointer)):
                return opened, opened.checkpointer
        raise Error(
            f"{ranks} of the job's {job_size()} ranks save, and the run is not open on just those. "
            "In place of its directory, pass a Checkpointer with their `group`, or with world_size=1"
        )

    def _state_of(self, plan: SavePlan, planner: Any, of_other_ranks: dict[str, Entry]) -> dict[Any, Any]:
        own = self._plan
        # From PyTorch 2.7 on, a caching planner leaves out a plan that is the same as last time.
        if not getattr(own, "usable", True):
            own = create_default_local_save_plan(planner.state_dict, planner.is_coordinator)
        paths = own.planner_data or plan.planner_data
        transforms = _hooks.overrides(planner, DefaultSavePlanner, "resolve_data", "transform_object")
        state: dict[Any, Any] = {}
        index, boxes = dict(of_other_ranks), defaultdict(list)
        for item in {item.index: item for item in (*own.items, *plan.items)}.values():
            name = item.index.fqn
            if item.tensor_data is not None:
                tensor = layout.detached(planner.resolve_data(item))
                index[name] = Entry.of(item, paths, tensor)
                boxes[name].append((tensor, item.tensor_data.chunk.offsets))
            else:
                index[name] = Entry.of(item, paths)
                state[name] = (
                    objects.wrap(planner.resolve_data(item))
                    if transforms
                    else objects.encode(planner.lookup_object(item.index))
                )
        for name, parts in boxes.items():
            layout.put(state, index[name].place, layout.node_of(index[name], parts))
        if INDEX in state:
            raise Error(f'the key "{INDEX}" is taken by ckptd. Rename it')
        state[INDEX] = {name: json.dumps(entry) for name, entry in index.items()}
        return state
