"""A restore's arguments and its result."""

import os
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Literal

from ckptd import _native
from ckptd._core.arguments import brief, whole_number
from ckptd._core.errors import Error, with_warnings
from ckptd._core.group import Place, place_of_reader
from ckptd._core.history import CheckpointInfo, PathLike, Step, info_from
from ckptd._handlers.pack import Packer
from ckptd._handlers.unpack import Unpacker

_Source = Literal["memory", "peer", "disk", "remote"]


@dataclass(frozen=True)
class Restored:
    """A state that has been loaded, and where it came from.

    - `state`: `into` itself, unless that is immutable. Without `into`, a new tree.
    - `step`: the step at which it was saved. Training goes on with the next.
    - `source`: "memory", "peer" (another rank's memory, or a copy on another node), "disk" or "remote".
    - `info`: its `CheckpointInfo`, with the metrics and the metadata.
    - `differences`: what a restore with `strict=False` left out.
    """

    state: Any
    step: int
    source: _Source
    info: CheckpointInfo
    differences: list[str]


class Request:
    """One restore, as the native code takes it.

    That reads these attributes, has `translate` describe `into`, and calls `check` and `allocate` for what it
    finds in the checkpoint. `complete` then turns its result into Python objects.
    """

    def __init__(
        self,
        into: Any,
        step: Step,
        keys: Iterable[str] | None,
        strict: bool,
        allow_pickle: bool,
        place: Place,
        relocate: Callable[[str], str] = str,
    ) -> None:
        self.rank, self.world_size = place.rank, place.world_size
        self.into = into
        self.step = _native_step(step)
        self.keys = [keys] if isinstance(keys, str) else list(keys or ())
        if (keys is not None and not self.keys) or not all(isinstance(key, str) for key in self.keys):
            raise Error(f"keys must list one or more paths, such as ['model'], not {brief(keys)}")
        self.strict = bool(strict)
        self.translate = Packer(into, allow_pickle=allow_pickle, target=True)
        self._unpacker = Unpacker(self.translate, relocate)
        self.check, self.allocate = self._unpacker.check, self._unpacker.allocate

    def complete(self, result: tuple[Any, _Source, tuple[str, bytes], list[str]]) -> Restored:
        tree, source, native_info, differences = result
        state = self._unpacker.build(tree) if self.into is None else self._unpacker.fill(self.into, tree)
        for last_step in self._unpacker.last_steps:
            last_step()
        if late := self._unpacker.differences:
            lines = "".join(f"\n  {line}" for line in late)
            if self.strict:
                raise Error(
                    f"the state was changed, but parts of it did not come back:{lines}\n"
                    "Build those parts as they were saved, or accept that with strict=False"
                )
            warnings.warn(f"parts of the state were not restored:{lines}", stacklevel=3)
            differences += late
        if type(self.into) is dict and state is not self.into and isinstance(state, dict):
            self.into.update(state)  # an empty dict was replaced, but the caller may look only at `into`
        info = info_from(native_info)
        return Restored(state, info.step, source, info, differences)


def _native_step(step: Step) -> int | str | tuple[int, int, str] | None:
    if isinstance(step, CheckpointInfo):
        return step.step, step.attempt, step.path.name if step.path else ""
    if isinstance(step, str) and step not in ("best", "healthy"):
        raise Error(f'step must be a number, a CheckpointInfo, "best" or "healthy", not {brief(step)}')
    return step if step is None or isinstance(step, str) else whole_number(step, "step")


def load(
    directory: PathLike,
    into: Any = None,
    *,
    step: Step = None,
    keys: Iterable[str] | None = None,
    strict: bool = True,
    allow_pickle: bool = False,
    rank: int | None = None,
    world_size: int | None = None,
) -> Restored:
    """Loads a checkpoint from disk. It needs no daemon, writes nothing, and is safe beside a live job.

    Use it to evaluate or inspect a run, and `Checkpointer.restore` to resume one. `into`, `step`, `keys` and
    `strict` are as there, but it raises if the run has no checkpoint.

    It talks to no other rank, and a new tree has each sharded tensor whole. `rank` says whose per-rank values
    to take. By default they are this process's, if its job has as many ranks as the one that saved.
    """
    request = Request(into, step, keys, strict, allow_pickle, place_of_reader(rank, world_size))
    return request.complete(with_warnings(_native.load, os.fsencode(directory), request))
