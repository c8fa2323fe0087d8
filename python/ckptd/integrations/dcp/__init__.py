"""torch.distributed.checkpoint: `dcp.save(state, storage_writer=StorageWriter(run, step))`."""

import dataclasses
import io
import json
import os
import re
import warnings
import weakref
from collections import defaultdict
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import torch
import torch.distributed as dist
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.default_planner import (
    DefaultLoadPlanner,
    DefaultSavePlanner,
    create_default_local_save_plan,
)
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import (
    LoadItemType,
    LoadPlan,
    LoadPlanner,
    ReadItem,
    SavePlan,
    SavePlanner,
)
from torch.distributed.checkpoint.staging import AsyncStager
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from ckptd._checkpointer import Checkpointer, Save
from ckptd._core.arguments import whole_number
from ckptd._core.history import CheckpointInfo, PathLike, RunHistory, Step
from ckptd._errors import Error, ErrorCode, StateMismatch, code_of
from ckptd._restore import Restored, load
from ckptd.integrations._kit import checkpointers, objects, open_runs
from ckptd.integrations.dcp import _layout as layout
from ckptd.integrations.dcp._handover import Handover
from ckptd.integrations.dcp._layout import INDEX, Entry

__all__ = ["StorageReader", "StorageWriter"]

_STEP_IN_NAME = re.compile(r"(?:^|[-_=.]|step|iter)(\d+)$")
_last_steps: weakref.WeakKeyDictionary[Checkpointer, int] = weakref.WeakKeyDictionary()


class _Run:
    """One that the user named by its directory. It stays open until the process exits."""

    def __init__(self, directory: Path, ranks: int) -> None:
        self.checkpointer = checkpointers.open_checkpointer(directory, world_size=ranks)
        self.skipped_step: int | None = None

    def close(self) -> None:
        self.checkpointer.close()
        if self.skipped_step is not None:
            raise Error(
                f"the last save, of step {self.skipped_step}, found no free slot. Give it persist=True"
            )


def _world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def _checked(run: PathLike | Checkpointer) -> Path | Checkpointer:
    if not isinstance(run, str | os.PathLike | Checkpointer):
        raise Error(f"a run is a directory or an open Checkpointer, not a {type(run).__qualname__}")
    return run if isinstance(run, Checkpointer) else Path(run).resolve()


def _open(directory: Path, ranks: int) -> _Run:
    run = open_runs.find(directory)
    if not isinstance(run, _Run) or checkpointers.must_reopen(run.checkpointer):
        run = _Run(directory, ranks)
        open_runs.add(directory, run)
    return run


def _step_in(checkpoint_id: Any, run: Path | Checkpointer) -> int | None:
    """None when it names no checkpoint, or only the run."""
    if not isinstance(checkpoint_id, str | os.PathLike):
        return None if checkpoint_id is None else whole_number(checkpoint_id, "checkpoint_id")
    if Path(checkpoint_id).resolve() == (
        run if isinstance(run, Path) else checkpointers.directory_of(run).resolve()
    ):
        return None
    if found := _STEP_IN_NAME.search(Path(checkpoint_id).name):
        return int(found[1])
    raise Error(f'checkpoint_id must end in its step, as "step-100" does, and is "{checkpoint_id}"')


def _overrides(planner: object, default: type, *methods: str) -> bool:
    return any(getattr(type(planner), name, None) is not getattr(default, name) for name in methods)


def _done(value: Any) -> Future[Any]:
    future: Future[Any] = Future()
    future.set_result(value)
    return future


class _Overview(NamedTuple):
    """From DCP's coordinator to one rank."""

    ranks: int
    foreign: dict[str, Entry]  # what only other ranks have


class StorageWriter(storage.StorageWriter, AsyncStager):
    """Captures what `dcp.save` or `dcp.async_save` is given, as `Checkpointer.save` does.

    `run` is a directory, or an open Checkpointer. The step is the number that ends `checkpoint_id`, else
    `step`, else the state's "step", else one more than the last that was saved or loaded.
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
        self._run = _checked(run)
        self._step = None if step is None else whole_number(step, "step")
        self._metrics, self._persist = metrics, persist
        self._checkpoint_id: Any = None
        # One async_save's: as its caller sees it, and before and after DCP's thread has begun.
        self._handover: Handover | None = None
        self._unclaimed: Handover | None = None
        self._claimed: Handover | None = None
        self._plan = SavePlan([])
        self._uses_collectives = True

    def reset(self, checkpoint_id: Any = None) -> None:
        self._checkpoint_id = checkpoint_id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False  # it never stands for the run

    def stage(self, state_dict: Any) -> Any:
        self._handover = self._unclaimed = Handover()
        return state_dict

    def synchronize_staging(self) -> None:
        handover, self._handover = self._handover, None
        if handover is not None:
            handover.serve()

    def __getstate__(self) -> NoReturn:
        raise Error("the daemon already is a process that writes. Leave out async_checkpointer_type")

    def storage_meta(self) -> None:
        """The first call of each save."""
        handover, self._unclaimed = self._unclaimed, None
        # One that failed before this call has left its handover behind, which nobody serves.
        self._claimed = None if handover is None or handover.has_ended else handover
        if self._claimed is not None:
            self._claimed.begin()

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        self._uses_collectives = kwargs.get("use_collectives", True)

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        # DCP deals replicas out among the ranks. Each captures all that it has instead, so that its own ring
        # can restore it. The daemons store replicas once.
        self._plan = plan
        return dataclasses.replace(plan, storage_data={item.index.fqn for item in plan.items})

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        index = {item.index.fqn: Entry.of(item, plan.planner_data) for plan in plans for item in plan.items}

        def overview(own: object) -> _Overview:
            foreign = index.keys() - own if isinstance(own, set) else index
            return _Overview(len(plans), {name: index[name] for name in foreign})

        return [dataclasses.replace(plan, storage_data=overview(plan.storage_data)) for plan in plans]

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        handover, self._claimed = self._claimed, None  # it would keep the state alive
        if handover is None:
            self._capture(plan, planner)
        else:
            handover.call(lambda: self._capture(plan, planner))
        return _done([WriteResult(item.index, item.tensor_storage_size() or 0, None) for item in plan.items])

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """The daemons commit."""

    def _capture(self, plan: SavePlan, planner: SavePlanner) -> None:
        checkpoint_id, self._checkpoint_id = self._checkpoint_id, None
        overview = plan.storage_data if self._uses_collectives else None
        ranks, foreign = overview if isinstance(overview, _Overview) else (None, {})
        run, checkpointer = self._open(ranks)  # first, since the others would wait for a rank that failed
        named = _step_in(checkpoint_id, self._run)
        state = self._state_of(plan, planner, foreign)
        counted = state["step"] if type(state.get("step")) is int else _last_steps.get(checkpointer, 0) + 1
        step = next(step for step in (named, self._step, counted) if step is not None)
        self.saved = checkpointer.save(step, state, metrics=self._metrics, persist=self._persist)
        _last_steps[checkpointer] = step
        if run is not None:
            run.skipped_step = step if self.saved.skipped else None

    def _open(self, ranks: int | None) -> tuple[_Run | None, Checkpointer]:
        """`ranks` is how many save, if that is known."""
        run = self._run
        if isinstance(run, Checkpointer) and ranks in (None, checkpointers.world_size_of(run)):
            return None, run
        if isinstance(run, Path) and ranks in (None, 1, _world_size()):
            opened = _open(run, ranks or _world_size())
            if ranks in (None, checkpointers.world_size_of(opened.checkpointer)):
                return opened, opened.checkpointer
        raise Error(
            f"{ranks} of the job's {_world_size()} ranks save, and the run is not open on just those. "
            "In place of its directory, pass a Checkpointer with their `group`, or with world_size=1"
        )

    def _state_of(self, plan: SavePlan, planner: Any, foreign: dict[str, Entry]) -> dict[Any, Any]:
        own = self._plan
        if not own.usable:  # the planner says only that it is the same as last time
            own = create_default_local_save_plan(planner.state_dict, planner.is_coordinator)
        paths = own.planner_data or plan.planner_data
        transforms = _overrides(planner, DefaultSavePlanner, "resolve_data", "transform_object")
        state: dict[Any, Any] = {}
        index, boxes = dict(foreign), defaultdict(list)
        for item in {item.index: item for item in (*own.items, *plan.items)}.values():
            name = item.index.fqn
            if item.tensor_data is not None:
                tensor = planner.resolve_data(item).detach()
                index[name] = Entry.of(item, paths, tensor.dtype)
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


class StorageReader(storage.StorageReader):
    """Gives `dcp.load` the run's newest whole state, or that of `step`, as `Checkpointer.restore` does.

    All ranks open the run together, to resume it. With `read_only`, each reads from disk by itself, as
    `ckptd.load` does. `allow_pickle` loads any object, which runs code from the checkpoint.
    """

    restored: Restored | None = None
    """Of the last load: its `step`, `source` and `info`."""

    def __init__(
        self,
        run: PathLike | Checkpointer,
        step: Step = None,
        *,
        read_only: bool = False,
        allow_pickle: bool = False,
    ) -> None:
        self._run = _checked(run)
        if read_only and isinstance(self._run, Checkpointer):
            self._run = checkpointers.directory_of(self._run)
        self._step = self._chosen = step
        self._read_only, self._allow_pickle = read_only, allow_pickle
        self._checkpoint_id: Any = None
        self._index: dict[str, Entry] = {}
        self._found: CheckpointInfo | None = None  # whose index was read last

    def exists(self) -> bool:
        """Whether the run has anything to load. If all that it has is damaged, this raises."""
        if self._read_index(None) is not None:
            return True
        run = self._run if isinstance(self._run, Path) else checkpointers.directory_of(self._run)
        if stock := [*run.glob(".metadata"), *run.glob("*/.metadata")]:
            warnings.warn(
                f'"{stock[0].parent}" is a stock checkpoint, which this reader does not take. '
                "To resume from it, load it once with the stock reader",
                stacklevel=2,
            )
        return False

    def reset(self, checkpoint_id: Any = None) -> None:
        self._checkpoint_id = checkpoint_id

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False

    def _checkpointer(self) -> Checkpointer:
        if isinstance(self._run, Checkpointer):
            return self._run
        try:
            return _open(self._run, _world_size()).checkpointer
        except checkpointers.RunHeldError as error:
            raise checkpointers.RunHeldError(f"{error}, or pass read_only=True") from error

    def _restore(self, into: Any, step: Step, keys: list[str] | None) -> Restored | None:
        if self._read_only and isinstance(self._run, Path):
            return load(self._run, into, step=step, keys=keys) if self._run.exists() else None
        return self._checkpointer().restore(into, step=step, keys=keys)

    def _read_index(self, step: Step) -> dict[str, Entry] | None:
        """None if the run holds nothing."""
        # Asked before the read, since a live job may commit its first checkpoint just after that has failed.
        was_empty = self._read_only and _has_no_checkpoint(self._run)
        try:
            found = self._restore({INDEX: None}, step, [INDEX])
        except Error as error:
            if code_of(error) is not ErrorCode.NOT_FOUND:
                raise
            if was_empty:
                return None
            if self._has_state_without_index(step):
                raise Error("the checkpoint was not saved through dcp. Read it with ckptd.load") from error
            raise
        self._found = found.info if found else None
        return {name: Entry.parse(text) for name, text in found.state[INDEX].items()} if found else None

    def _has_state_without_index(self, step: Step) -> bool:
        """Tells a missing index from a missing step. It reads no tensors, since a mismatch comes first."""
        try:
            self._restore({INDEX: None}, step, None)
        except Error as error:
            return isinstance(error, StateMismatch)
        return False

    def read_metadata(self) -> Metadata:
        checkpoint_id, self._checkpoint_id = self._checkpoint_id, None
        named = _step_in(checkpoint_id, self._run)
        self._chosen = self._step if named is None else named
        index = self._read_index(self._chosen)
        if index is None:
            raise Error("the run holds nothing to load. Ask the reader's `exists` first")
        self._index = index
        return layout.metadata_of(index)

    def set_up_storage_reader(
        self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any
    ) -> None:
        """`read_metadata` has done it."""

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        may_differ = self._read_only and isinstance(self._chosen, str | None)
        return dataclasses.replace(plan, storage_data=(self._run, self._found) if may_differ else None)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """Beside a live job, ranks that read alone may each have found another step. All take the newest."""
        sightings = [plan.storage_data for plan in plans if plan.storage_data] if len(plans) > 1 else []
        newest = dict(sorted(sightings, key=lambda each: (each[1].attempt, each[1].step, each[1].path)))
        return [
            dataclasses.replace(plan, storage_data=plan.storage_data and newest.get(plan.storage_data[0]))
            for plan in plans
        ]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        requests = defaultdict(list)
        for item in plan.items:
            requests[item.storage_index.fqn].append(item)
        # Another planner may lend out one buffer again and again.
        direct = not _overrides(planner, DefaultLoadPlanner, "resolve_tensor", "commit_tensor")
        into: dict[Any, Any] = {INDEX: None}
        for name, items in requests.items():
            entry = self._index[name]
            boxes = [
                (_target(item, entry, planner, direct), item.storage_offsets) for item in items if entry.dtype
            ]
            layout.put(into, entry.place, layout.node_of(entry, boxes) if boxes else None)
        others = [entry for name, entry in self._index.items() if name not in requests]
        keys = layout.select(into, map(self._index.__getitem__, requests), others)
        # Asking as before, not for the step found then, lets all ranks go past damaged data.
        restored = self._restore(into, plan.storage_data or self._chosen, keys)
        if restored is None:
            raise Error("the run's checkpoints were removed during the load")
        for name, items in requests.items():
            self._deliver(items, layout.get(restored.state, self._index[name].place), planner)
        self.restored = dataclasses.replace(restored, state=None)
        if not self._read_only:
            _last_steps[self._checkpointer()] = restored.step
        return _done(None)

    def _deliver(self, items: list[ReadItem], value: Any, planner: LoadPlanner) -> None:
        if items[0].type == LoadItemType.BYTE_IO:
            for item in items:
                planner.load_bytes(item, self._bytes_of(item.storage_index.fqn, value))
            return
        for item, tensor in zip(items, layout.tensors_in(value), strict=True):
            target = planner.resolve_tensor(item).detach()
            if (target.data_ptr(), target.device) != (tensor.data_ptr(), tensor.device):
                target.copy_(tensor)
            planner.commit_tensor(item, target)

    def _bytes_of(self, name: str, value: Any) -> io.BytesIO:
        """The planner unpickles whatever it gets, so without `allow_pickle` it gets only our own pickles."""
        if self._allow_pickle and (stored := objects.unwrap(value)):
            return stored
        decoded = objects.decode(
            {name: value}, not self._allow_pickle, "pass allow_pickle=True to the reader"
        )
        return objects.serialise(decoded[name])


def _has_no_checkpoint(run: Path | Checkpointer) -> bool:
    return isinstance(run, Path) and (not run.exists() or RunHistory(run).latest() is None)


def _target(item: ReadItem, entry: Entry, planner: LoadPlanner, direct: bool) -> torch.Tensor:
    """The state's own memory, where the stored bytes can go straight to it."""
    tensor = planner.resolve_tensor(item).detach() if direct else None
    if tensor is not None and tensor.dtype == entry.torch_dtype and type(tensor) is torch.Tensor:
        return tensor
    return torch.empty(item.lengths, dtype=entry.torch_dtype, device="cpu")
