"""What a finished run leaves."""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from ckptd import _native
from ckptd._core.frameworks import imported, is_dtensor, is_jax_array, is_numpy, is_torch
from ckptd._core.history import RunHistory
from ckptd._core.shards import DeviceMesh, PerRank, Shard, slices
from ckptd._errors import Error
from ckptd._handlers import dtensor as _dtensor
from ckptd._handlers import jax as _jax
from ckptd._handlers import pack as _pack
from ckptd._handlers import torch as _torch
from ckptd._restore import load

TensorFunctions = Mapping[str, Callable[[Any], Any]]


def _identity(tensor: Any) -> Any:
    return tensor


def _tensors(value: Any, path: str) -> Iterator[tuple[str, Any]]:
    value = value.value if isinstance(value, PerRank) else value
    if is_torch(value, "Tensor") or is_numpy(value) or is_jax_array(value) or isinstance(value, Shard):
        yield path, value
        return
    if _pack.is_stateful(value):
        value = _torch.unwrapped(value).state_dict()
    for key, item in _pack.children_of(value):
        yield from _tensors(item, f"{path}/{key}" if path else str(key))


def _gather_shard(client: _native.Client | None, model: Shard, part: Any) -> Any:
    if client is None:
        raise Error("only the RunOutput that `finish` returned can reach the other ranks")
    local = part.local if isinstance(part, Shard) else part
    if is_torch(local, "Tensor"):
        on_host, whole = local.cpu(), local.new_empty(model.global_shape, device="cpu")
    else:
        numpy = imported("numpy")
        on_host, whole = numpy.asarray(local), numpy.empty(model.global_shape, local.dtype)
    packer = _pack.Packer(None, allow_pickle=False, target=False)
    client.gather([Shard(on_host, model.global_shape, model.offset), whole], packer)
    return whole


def _cut(model: Any, whole: Any) -> Any:
    """This rank's part of `whole`, in the form that `model` has."""
    if is_dtensor(model):
        return _dtensor.like(model, _cut(_dtensor.local_part(model), whole))
    if not isinstance(model, Shard):
        return _jax.put_like(model, whole) if is_jax_array(model) else whole
    if tuple(whole.shape) != model.global_shape:
        raise Error(f"the whole tensor has the shape {model.global_shape}, not {tuple(whole.shape)}")
    return whole[slices(model.offset, model.local.shape)]


def _is_split(tensor: Any) -> bool:
    return isinstance(tensor, Shard) or is_dtensor(tensor) or (is_jax_array(tensor) and _jax.is_split(tensor))


class RunOutput:
    """The final state, and where it is stored. A state that was not given is loaded when it is first used."""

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
        for info in self.history.history():
            if info.path is not None and info.path.name == self.checkpoint_path.name:
                return load(self.history.directory, step=info, allow_pickle=self._allow_pickle).state
        raise Error(f"the checkpoint {str(self.checkpoint_path)!r} has been removed")

    @functools.cached_property
    def gather_fns(self) -> TensorFunctions:
        """By each tensor's path, from this rank's part to the whole. All ranks call one together."""
        return {path: self._gather_fn(tensor) for path, tensor in _tensors(self.state, "")}

    def _gather_fn(self, tensor: Any) -> Callable[[Any], Any]:
        if isinstance(tensor, Shard):
            return functools.partial(_gather_shard, self._client, tensor)
        if not _is_split(tensor):
            return _identity
        return _jax.gather if is_jax_array(tensor) else lambda part: part.full_tensor()

    @functools.cached_property
    def shard_fns(self) -> TensorFunctions:
        """By each tensor's path, from the whole to this rank's part."""
        return {
            path: functools.partial(_cut, tensor) if _is_split(tensor) else _identity
            for path, tensor in _tensors(self.state, "")
        }

    def replace(self, **changes: Any) -> "RunOutput":
        fields = {name: value for name, value in vars(self).items() if name in self._FIELDS}
        output = RunOutput(**{**fields, "allow_pickle": self._allow_pickle, **changes})
        output._client = self._client
        return output

    def to_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self._FIELDS}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> "RunOutput":
        return cls(**fields)

    def to_json(self) -> str:
        """Refers to the state by its checkpoint."""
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
