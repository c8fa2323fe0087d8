"""Fabric's strategies under which each rank captures its own shards. Others need only `CheckpointIO`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

from lightning.fabric.strategies import model_parallel
from lightning.fabric.strategies.fsdp import FSDPStrategy as StockFSDPStrategy
from torch.nn import Module
from torch.optim import Optimizer

from ckptd._core.errors import Error
from ckptd._core.history import PathLike
from ckptd.integrations._kit import checkpointers, fsdp
from ckptd.integrations.lightning import _compat, _layout, _sharded
from ckptd.integrations.lightning._plugin import CheckpointIO, local_path

__all__ = ["FSDPStrategy", "ModelParallelStrategy"]

if TYPE_CHECKING:
    _Base = model_parallel.ModelParallelStrategy
else:
    _Base = object


def _is_stateful(value: Any) -> bool:
    return hasattr(value, "state_dict") and hasattr(value, "load_state_dict")


def _module_of(optimizer: Optimizer, state: Mapping[str, Any]) -> Module:
    own = {id(parameter) for group in optimizer.param_groups for parameter in group["params"]}
    for value in state.values():
        if isinstance(value, Module) and not own.isdisjoint(map(id, value.parameters())):
            return value
    raise Error("a sharded optimizer is saved and loaded with its model. Put both into the state")


def _state_dicts(state: Mapping[str, Any]) -> dict[str, Any]:
    from torch.distributed.checkpoint import state_dict as states

    def convert(value: Any) -> Any:
        if isinstance(value, Module):
            return fsdp.model_state(value)
        if isinstance(value, Optimizer):
            return states.get_optimizer_state_dict(_module_of(value, state), value)
        return value.state_dict() if _is_stateful(value) else value

    return {key: convert(value) for key, value in state.items()}


class _Sharding(_Base):
    """Goes before one of Fabric's strategies. `directory` and `config` are as for `CheckpointIO`."""

    def __init__(
        self,
        *args: Any,
        directory: PathLike | None = None,
        config: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(*args, **kwargs)
        self._io = CheckpointIO(directory, config=config)
        if self._io._asks_for_own_disks:
            raise Error("Fabric loads a file by its path, so storage.shared = false is not covered")

    def save_checkpoint(self, path: Any, state: Any, storage_options: Any = None, filter: Any = None) -> None:
        if _compat.saves_shards(self) and storage_options is None and filter is None:
            path = self.broadcast(path)
            keys = {key: isinstance(value, Module | Optimizer) for key, value in state.items()}
            if self._io._capture(
                _state_dicts(state), path, sharded=True, writes_file=self.is_global_zero, keys=keys
            ):
                return
        super().save_checkpoint(path, state, storage_options, filter)

    def _find(self, path: Any, state: Mapping[str, Any]) -> _sharded.Found | None:
        """Only a job that goes on to train opens the run, and so may resume from memory."""
        local = local_path(self.broadcast(path))
        trains = any(isinstance(value, Optimizer) for value in state.values())
        try:
            root = _sharded.root_of(self, local) if trains else None
            return _sharded.find(self, local, self._io._open(root, sharded=True) if root else None)
        except checkpointers.RunHeldError:
            return _sharded.find(self, local, None)

    def load_checkpoint(
        self, path: Any, state: Any = None, strict: bool = True, weights_only: bool | None = None
    ) -> dict[str, Any]:
        from torch.distributed.checkpoint import state_dict as states

        found = self._find(path, state) if isinstance(state, dict) and state else None
        if found is None or "keys" not in found.info.metadata:
            load = super().load_checkpoint
            return load(path, state, strict, **_compat.weights_only_for(load, weights_only))
        saved_keys = found.info.metadata["keys"]  # each with whether it is sharded
        if strict and (missing := state.keys() - set(saved_keys)):
            raise KeyError(
                f'"{path}" lacks {", ".join(sorted(missing))}. To load the rest, pass strict=False'
            )
        sharded = _state_dicts({key: v for key, v in state.items() if isinstance(v, Module | Optimizer)})
        others = [key for key in saved_keys if key not in sharded and not saved_keys[key]]
        into = {key: value for key, value in sharded.items() if key in saved_keys} | dict.fromkeys(others)
        stored = found.read(into, None if len(into) == len(saved_keys) else list(into), strict)
        loaded: dict[str, Any] = _layout.decode(stored, "cpu", weights_only)
        for key in [key for key in state if key in loaded]:
            target, value = state[key], loaded.pop(key)
            if isinstance(target, Module):
                fsdp.load_model_state(target, value, strict)
            elif isinstance(target, Optimizer):
                states.set_optimizer_state_dict(_module_of(target, state), target, value)
            elif _is_stateful(target):
                target.load_state_dict(value)
            else:
                state[key] = value
        return loaded


class ModelParallelStrategy(_Sharding, model_parallel.ModelParallelStrategy):
    """Fabric's, with each rank's shards captured by ckptd."""


class FSDPStrategy(_Sharding, StockFSDPStrategy):
    """Fabric's. With `state_dict_type="sharded"`, its default, each rank's shards are captured by ckptd."""
