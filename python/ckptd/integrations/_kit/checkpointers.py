"""What adapters need of a `Checkpointer` beyond its public methods. No adapter reaches into one itself."""

import json
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ckptd import _native
from ckptd._checkpointer import Checkpointer
from ckptd._core.errors import Error, ErrorCode, code_of, from_native, with_warnings
from ckptd._core.group import Place
from ckptd._core.history import CheckpointInfo, info_from
from ckptd._restore import Request


class RunHeldError(Error):
    """The run could not be opened, because another job has it."""

    _code = ErrorCode.BUSY


def open_checkpointer(directory: Path, **options: Any) -> Checkpointer:
    """Raises RunHeldError for a run that another job has.

    An adapter may work around that. It must not work around the same code from an open run, where it means
    that another job has taken the run over.
    """
    try:
        return Checkpointer(directory, **options)
    except Error as error:
        if code_of(error) is ErrorCode.BUSY:
            raise RunHeldError(str(error)) from None
        raise


def must_reopen(checkpointer: Checkpointer) -> bool:
    """Whether the handle has ended, for example because a newer one in this process has closed it.

    False after a takeover: the handle must go on raising, or this job would write into the other's history.
    """
    try:
        checkpointer._client.observe(0, {})  # with no metrics, it only checks the handle
    except Error as error:
        return code_of(error) is not ErrorCode.BUSY
    return False


def close_alone(checkpointer: Checkpointer) -> None:
    """As an exception in a `with` block does: it waits for no other rank, and only warns of an error."""
    checkpointer.__exit__(Error, Error("the job has failed"), None)


def directory_of(checkpointer: Checkpointer) -> Path:
    return checkpointer._history.directory


def world_size_of(checkpointer: Checkpointer) -> int:
    """How many ranks have opened the run together."""
    return checkpointer._place.world_size or 1


def has_own_disks(checkpointer: Checkpointer) -> bool:
    """Whether storage.shared is false, so that only the checkpointer knows the whole history."""
    return checkpointer._client.has_own_disks


def from_first_rank(checkpointer: Checkpointer, value: Any) -> Any:
    """All the run's ranks call this together, and get rank 0's value by way of JSON."""
    return json.loads(checkpointer._client.share(json.dumps(value)))


def saves_of(checkpointer: Checkpointer) -> list[CheckpointInfo]:
    """The history with the snapshots that are only in memory, oldest first. Each may be a `step` to restore.

    All ranks call it together and get the same. Of those snapshots, only the step, attempt, time, metadata
    and future path are known.
    """
    client = checkpointer._client
    found: dict[str, str] = {}
    failure = None
    try:
        if not checkpointer._place.rank:
            # The history is read second, so that it has whatever has left the ring for the disk meanwhile.
            found = {os.fsdecode(path): text for text, path in (*client.captured(), *client.history())}
    except Error as error:
        failure = code_of(error) or ErrorCode.IO, str(error)
    found, failure = from_first_rank(checkpointer, (found, failure))
    if failure:
        raise from_native(failure[0], failure[1], [])
    in_order = sorted(found, key=lambda path: [int(number) for number in Path(path).name.split("-")])
    return [info_from((found[path], os.fsencode(path))) for path in in_order]


def remove_checkpoints(checkpointer: Checkpointer, names: list[str]) -> None:
    """For frameworks that do their own retention. The daemon spares the checkpoints that are pinned."""
    checkpointer._client.remove(names)


def stats_to_log(checkpointer: Checkpointer) -> dict[str, float]:
    return {f"ckptd/{name}": value for name, value in checkpointer.stats().items()}


def rollback_to_host(checkpointer: Checkpointer) -> Any:
    """As `rollback(...).state`, but it builds a new tree, in host memory."""
    request = Request(None, None, None, True, False, checkpointer._place, lambda _: "cpu")
    return with_warnings(checkpointer._roll_back, request).state


def is_held(directory: Path) -> bool:
    """Whether a job or its daemon may still add checkpoints to the run."""
    return _native.is_held(os.fsencode(directory))


def load_checkpoint(
    info: CheckpointInfo,
    place: Place,
    relocate: Callable[[str], str],
    *,
    into: Any = None,
    keys: Iterable[str] | None = None,
    strict: bool = True,
) -> Any:
    """As `ckptd.load(...).state`, but `relocate` maps each recorded device to the one for its new tensors."""
    assert info.path is not None
    request = Request(into, info, keys, strict, False, place, relocate)
    return request.complete(with_warnings(_native.load, os.fsencode(info.path.parent.parent), request)).state
