"""Serves DCP's loads from `Checkpointer.restore`, or from `ckptd.load`."""

import dataclasses
import io
import warnings
from collections import defaultdict
from pathlib import Path
from typing import Any

import torch
from torch.distributed.checkpoint import storage
from torch.distributed.checkpoint.default_planner import DefaultLoadPlanner
from torch.distributed.checkpoint.metadata import Metadata
from torch.distributed.checkpoint.planner import LoadItemType, LoadPlan, LoadPlanner, ReadItem
from torch.futures import Future

from ckptd._checkpointer import Checkpointer
from ckptd._core.errors import Error, ErrorCode, StateMismatch, code_of
from ckptd._core.history import CheckpointInfo, PathLike, RunHistory, Step
from ckptd._handlers.kinds.shards import Boxes
from ckptd._restore import Restored, load
from ckptd.integrations._kit import checkpointers, objects
from ckptd.integrations._kit.ranks import job_size
from ckptd.integrations.dcp import _hooks, _names, _runs
from ckptd.integrations.dcp import _layout as layout
from ckptd.integrations.dcp._layout import INDEX, Entry


class StorageReader(storage.StorageReader):
    """Gives `dcp.load` the run's newest whole state, or that of `step`, as `Checkpointer.restore` does.

    A `checkpoint_id` chooses the last save that was made under it. All ranks open the run together, to resume
    it. With `read_only`, each reads from disk by itself, as `ckptd.load` does. `allow_pickle` loads any
    object, which runs code from the checkpoint.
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
        self._run = _runs.checked(run)
        if read_only and isinstance(self._run, Checkpointer):
            self._run = checkpointers.directory_of(self._run)
        self._step = step
        self._chosen = step  # for the load under way, whose `checkpoint_id` may name another
        self._read_only, self._allow_pickle = read_only, allow_pickle
        self._name: _names.Name | None = None  # of that load
        self._checkpoint_id: Any = None
        self._index: dict[str, Entry] = {}
        self._found: CheckpointInfo | None = None  # the checkpoint whose index was read last

    def exists(self) -> bool:
        """Whether the run has anything to load. If all that it has is damaged, this raises."""
        if self._read_index(None) is not None:
            return True
        run = _runs.directory_of(self._run)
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
            return _runs.open_run(self._run, job_size()).checkpointer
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

    def _read_index_of(self, name: _names.Name) -> dict[str, Entry] | None:
        """Chooses the last save that was made under the name."""
        if self._read_only and isinstance(self._run, Path):
            self._chosen = _names.find(name, RunHistory(self._run).history() if self._run.exists() else [])
            return self._read_index(self._chosen)
        # The ranks read together, so one that has another name may raise only afterwards.
        checkpointer = self._checkpointer()
        saves = checkpointers.saves_of(checkpointer)
        first = _names.Name(*checkpointers.from_first_rank(checkpointer, name))
        self._chosen = _names.find(first, saves)
        index = self._read_index(self._chosen)
        if name != first and _names.find(name, saves) is not self._chosen:
            raise Error(
                f'rank 0 loads checkpoint_id "{first.text}" and this rank "{name.text}", but they read '
                "together. Give all the same, or pass read_only=True"
            )
        return index

    def read_metadata(self) -> Metadata:
        checkpoint_id, self._checkpoint_id = self._checkpoint_id, None
        named = _names.parse(checkpoint_id, _runs.directory_of(self._run))
        if isinstance(named, _names.Name):
            self._name = named
            index = self._read_index_of(named)
        else:
            self._name, self._chosen = None, self._step if named is None else named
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
        # Only "the newest", "the best" or the last of a name can be another checkpoint on each rank.
        may_differ = self._read_only and (self._name is not None or isinstance(self._chosen, str | None))
        asked = (self._run, self._name and self._name.place)
        return dataclasses.replace(plan, storage_data=(asked, self._found) if may_differ else None)

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        """Beside a live job, ranks that read alone may each have found another step. All take the newest."""
        found = [plan.storage_data for plan in plans if plan.storage_data] if len(plans) > 1 else []
        newest = dict(sorted(found, key=lambda each: (each[1].attempt, each[1].step, each[1].path)))
        return [
            dataclasses.replace(plan, storage_data=plan.storage_data and newest.get(plan.storage_data[0]))
            for plan in plans
        ]

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        requests = defaultdict(list)
        for item in plan.items:
            requests[item.storage_index.fqn].append(item)
        # A custom planner may resolve every item to the same buffer, so that it must be filled one by one.
        direct = not _hooks.overrides(planner, DefaultLoadPlanner, "resolve_tensor", "commit_tensor")
        into: dict[Any, Any] = {INDEX: None}
        for name, items in requests.items():
            entry = self._index[name]
            layout.put(into, entry.place, _node_to_fill(items, entry, planner, direct))
        others = [entry for name, entry in self._index.items() if name not in requests]
        keys = layout.select(into, map(self._index.__getitem__, requests), others)
        # Asking for `_chosen` again, and not for the step that it led to, lets damage fall back further.
        restored = self._restore(into, plan.storage_data or self._chosen, keys)
        if restored is None:
            raise Error("the run's checkpoints were removed during the load")
        for name, items in requests.items():
            self._deliver(items, layout.get(restored.state, self._index[name].place), planner)
        self.restored = dataclasses.replace(restored, state=None)
        if not self._read_only:
            _runs.progress_of(self._checkpointer()).on_loaded(restored.step, set(requests), not others)
        return _hooks.completed(None)

    def _deliver(self, items: list[ReadItem], value: Any, planner: LoadPlanner) -> None:
        """Gives the planner one restored value, or the boxes of one tensor."""
        if items[0].type == LoadItemType.BYTE_IO:
            for item in items:
                planner.load_bytes(item, self._bytes_of(item.storage_index.fqn, value))
            return
        if isinstance(value, Boxes):
            raise _needs_its_subclass(items[0], self._index[items[0].storage_index.fqn])
        for item, tensor in zip(items, layout.tensors_in(value), strict=True):
            target = layout.detached(planner.resolve_tensor(item))
            if not _is_same_memory(target, tensor):
                with torch.no_grad():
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


def _is_same_memory(target: torch.Tensor, tensor: torch.Tensor) -> bool:
    if layout.subclass_of(target) or layout.subclass_of(tensor):
        return target is tensor  # a subclass has no address of its own
    return (target.data_ptr(), target.device) == (tensor.data_ptr(), tensor.device)


def _needs_its_subclass(item: ReadItem, entry: Entry) -> Error:
    return Error(
        f'"{item.storage_index.fqn}" was saved as a {entry.subclass}, which cannot be cut or joined. '
        "Load it into that class, split over the ranks as it was"
    )


def _node_to_fill(items: list[ReadItem], entry: Entry, planner: LoadPlanner, direct: bool) -> Any:
    """For the items of one name. None has the restore build the value anew."""
    if not entry.dtype:
        return None
    if not entry.subclass:
        return layout.node_of(entry, [(_target(i, entry, planner, direct), i.storage_offsets) for i in items])
    boxes = [(planner.resolve_tensor(item), item.storage_offsets) for item in items]
    if all(layout.subclass_of(tensor) == entry.subclass for tensor, _ in boxes):
        return layout.node_of(entry, boxes)
    if [tuple(item.lengths) for item in items] != [entry.shape]:
        raise _needs_its_subclass(items[0], entry)
    return None


def _target(item: ReadItem, entry: Entry, planner: LoadPlanner, direct: bool) -> torch.Tensor:
    """The state's own tensor if the stored bytes can go straight into it, and else a new buffer."""
    tensor = layout.detached(planner.resolve_tensor(item)) if direct else None
    if tensor is not None and tensor.dtype == entry.torch_dtype and type(tensor) is torch.Tensor:
        return tensor
    return torch.empty(item.lengths, dtype=entry.torch_dtype, device="cpu")
