"""What a finished run leaves."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ckptd import _native
from ckptd._core.errors import Error
from ckptd._core.history import RunHistory
from ckptd._core.shards import DeviceMesh, PerRank, Replicated, Shard
from ckptd._handlers import registry
from ckptd._handlers.base import ArrayHandler
from ckptd._handlers.kinds.stateful import StatefulHandler
from ckptd._handlers.pack import Packer
from ckptd._restore import load

TensorFunctions = Mapping[str, Callable[[Any], Any]]


def _identity(tensor: Any) -> Any:
    return tensor


def _arrays(value: Any, path: str) -> Iterator[tuple[str, Any, ArrayHandler]]:
    """Each array of a state, after its path and before its handler."""
    value = value.value if isinstance(value, PerRank | Replicated) else value
    if handler := registry.for_array(value):
        yield path, value, handler
        return
    if stateful := registry.in_family(value, StatefulHandler):
        value = stateful.state_dict(value)
    for key, item in registry.children_of(value):
        yield from _arrays(item, f"{path}/{key}" if path else str(key))


def _all_gather(client: _native.Client | None, shard: Shard, whole: Any) -> None:
    if client is None:
        raise Error("only the RunOutput that `finish` returned can reach the other ranks")
    client.gather([shard, whole], Packer(None, allow_pickle=False, target=False))


class RunOutput:
    """What `Checkpointer.finish` returns: the final state, and where it is stored.

    - `history`: the run's `RunHistory`.
    - `checkpoint_path`, `last_save_file_name`: the final checkpoint's folder, and that folder's name.
    - `mesh`: the ranks' `DeviceMesh`, or None.
    """

    _FIELDS = (
        "state",
        "mesh",
        "history",
        "gather_fns",
        "shard_fns",
        "last_save_file_name",
        "checkpoint_path",
    )

    def __init__(
        self,
        *,
        history: RunHistory,
        checkpoint_path: Path,
        state: Any = None,
        mesh: DeviceMesh | None = None,
        gather_fns: TensorFunctions | None = None,
        shard_fns: TensorFunctions | None = None,
        last_save_file_name: str | None = None,
        allow_pickle: bool = False,
    ) -> None:
        self.history = history
        self.checkpoint_path = Path(checkpoint_path)
        self.mesh = mesh
        self.last_save_file_name = last_save_file_name or self.checkpoint_path.name
        self._allow_pickle = allow_pickle
        self._client: _native.Client | None = None
        given = {"state": state, "gather_fns": gather_fns, "shard_fns": shard_fns}
        vars(self).update((name, value) for name, value in given.items() if value is not None)

    @functools.cached_property
    def state(self) -> Any:
        """The final state. If `finish` was not given one, it is loaded from disk when first used."""
        for info in self.history.history():
            if info.path is not None and info.path.name == self.checkpoint_path.name:
                return load(self.history.directory, step=info, allow_pickle=self._allow_pickle).state
        raise Error(f"the checkpoint {str(self.checkpoint_path)!r} has been removed")

    @functools.cached_property
    def gather_fns(self) -> TensorFunctions:
        """By tensor path, a function from this rank's part to the whole. All ranks call it together."""
        all_gather = functools.partial(_all_gather, self._client)
        return {
            path: functools.partial(handler.gather, array, all_gather=all_gather)
            if handler.is_split(array)
            else _identity
            for path, array, handler in _arrays(self.state, "")
        }

    @functools.cached_property
    def shard_fns(self) -> TensorFunctions:
        """By tensor path, a function from the whole tensor to this rank's part."""
        return {
            path: functools.partial(handler.cut, array) if handler.is_split(array) else _identity
            for path, array, handler in _arrays(self.state, "")
        }

    def replace(self, **changes: Any) -> "RunOutput":
        """A copy in which the named fields have other values."""
        fields = {name: value for name, value in vars(self).items() if name in self._FIELDS}
        output = RunOutput(**{**fields, "allow_pickle": self._allow_pickle, **changes})
        output._client = self._client
        return output

    def to_dict(self) -> dict[str, Any]:
        """The fields by name, the state among them."""
        return {name: getattr(self, name) for name in self._FIELDS}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "RunOutput":
        """The inverse of `to_dict`."""
        return cls(**fields)

    def to_json(self) -> str:
        """A short text that names the checkpoint, and does not hold the state."""
        return json.dumps(
            {
                "directory": str(self.history.directory),
                "checkpoint_path": str(self.checkpoint_path),
                "last_save_file_name": self.last_save_file_name,
                "mesh": self.mesh and dataclasses.asdict(self.mesh),
            }
        )

    @classmethod
    def from_json(cls, text: str | bytes, *, allow_pickle: bool = False) -> "RunOutput":
        """The inverse of `to_json`. The state is loaded from the checkpoint when it is first used."""
        try:
            fields = json.loads(text.removeprefix("\ufeff") if isinstance(text, str) else text)
            mesh = fields["mesh"]
            return cls(
                history=RunHistory(fields["directory"]),
                checkpoint_path=Path(fields["checkpoint_path"]),
                last_save_file_name=fields["last_save_file_name"],
                mesh=mesh and DeviceMesh(tuple(mesh["axis_names"]), tuple(mesh["axis_sizes"])),
                allow_pickle=allow_pickle,
            )
        except (ValueError, KeyError, TypeError) as error:
            raise Error(f"this is not the JSON of a RunOutput: {error!r}") from error

    def __repr__(self) -> str:
        return f"RunOutput(checkpoint_path={str(self.checkpoint_path)!r}, mesh={self.mesh!r})"
