"""The parts of an Accelerator that a checkpoint holds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from accelerate import DistributedType
from accelerate.data_loader import IterableDatasetShard, SeedableRandomSampler
from accelerate.optimizer import AcceleratedOptimizer
from accelerate.utils import DeepSpeedSchedulerWrapper

from ckptd._core.shards import PerRank
from ckptd._handlers import wrappers
from ckptd._handlers.kinds.engines import Progress, Weights
from ckptd._handlers.kinds.global_rng import Rng
from ckptd.integrations._kit import fsdp, objects
from ckptd.integrations.accelerate import _compat

ENGINE_FLAGS = ("load_module_only", "load_optimizer_states", "load_lr_scheduler_states")


@dataclass
class _Attributes:
    owner: Any
    names: tuple[str, ...]

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self.owner, name) for name in self.names}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.names:
            setattr(self.owner, name, state[name])


def _numbered(name: str, parts: Iterable[Any]) -> dict[str, Any]:
    """Named as Accelerate names its files. None holds a place."""
    return {f"{name}_{i}" if i else name: part for i, part in enumerate(parts) if part is not None}


def is_sharded(accelerator: Any) -> bool:
    """Accelerate then shows its hooks no weights, and lets them take none over."""
    return accelerator.distributed_type in (DistributedType.FSDP, DistributedType.DEEPSPEED)


def call_save_hooks(accelerator: Any, folder: str) -> list[Any]:
    """Returns the models, or the state dicts, that the hooks have left to be saved."""
    prepared = _compat.prepared_by(accelerator)
    if not prepared.save_hooks:
        return list(prepared.models)
    models = [] if is_sharded(accelerator) else list(prepared.models)
    weights = [accelerator.get_state_dict(model, unwrap=False) for model in models]
    for hook in prepared.save_hooks:
        hook(prepared.models, weights, folder)
    if is_sharded(accelerator):
        return list(prepared.models)
    if not accelerator.is_main_process:  # hooks often take the weights over only where they would be written
        return []
    return [_plain(model, state) for model, state in zip(models, weights, strict=False)]


def _plain(model: Any, state: Any) -> Any:
    """Without DDP's prefix, as the model itself would be stored."""
    if wrappers.unwrapped(model) is model or not all(key.startswith("module.") for key in state):
        return state
    return {key.removeprefix("module."): value for key, value in state.items()}


def call_load_hooks(accelerator: Any, folder: str) -> list[Any]:
    """Returns the models that the hooks have left to be loaded."""
    prepared = _compat.prepared_by(accelerator)
    models = [] if is_sharded(accelerator) else list(prepared.models)
    for hook in prepared.load_hooks:
        hook(models, folder)
    return list(prepared.models) if is_sharded(accelerator) else models


def _inner(optimizer: Any) -> Any:
    return _inner(optimizer.optimizer) if isinstance(optimizer, AcceleratedOptimizer) else optimizer


def _models_and_optimizers(accelerator: Any, models: list[Any], without_frozen: bool) -> dict[str, Any]:
    if accelerator.distributed_type == DistributedType.DEEPSPEED:
        weights = (Weights.without_frozen(each) if without_frozen else Weights(each) for each in models)
        return _numbered("model", weights) | _numbered("optimizer", map(Progress, models))
    optimizers = [_inner(each) for each in _compat.prepared_by(accelerator).optimizers]
    if accelerator.distributed_type == DistributedType.FSDP:
        optimizers[: len(models)] = map(fsdp.optimizer_part, models, optimizers)
        models = [fsdp.model_part(model) for model in models]
    return _numbered("model", models) | _numbered("optimizer", optimizers)


def _sampler_of(loader: Any) -> _Attributes | None:
    sampler = loader.get_sampler() if isinstance(loader.dataset, IterableDatasetShard) else None
    return (
        _Attributes(sampler, ("epoch", "initial_seed"))
        if isinstance(sampler, SeedableRandomSampler)
        else None
    )


def parts(accelerator: Any, models: list[Any], without_frozen: bool) -> dict[str, Any]:
    prepared = _compat.prepared_by(accelerator)
    weights_only = not accelerator.ckptd_options.get("allow_pickle")

    def encoded(owner: Any) -> Any:
        if isinstance(owner, torch.nn.Module):
            return owner
        return objects.Encoded(owner, weights_only, 'put "allow_pickle": True into ckptd_options')

    # An engine holds its own scheduler.
    schedulers = (
        None if isinstance(s, DeepSpeedSchedulerWrapper) else encoded(s) for s in prepared.schedulers
    )
    positions = (
        PerRank(encoded(loader)) if getattr(loader, "use_stateful_dataloader", False) else None
        for loader in prepared.loaders
    )
    return {
        **_models_and_optimizers(accelerator, models, without_frozen),
        **_numbered("scheduler", schedulers),
        **_numbered("sampler", map(_sampler_of, prepared.loaders)),
        **_numbered("loader", positions),
        **_numbered("scaler", [accelerator.scaler]),
        **_numbered("registered", map(encoded, prepared.registered)),
        "accumulation": _Attributes(accelerator, ("step",)),
        "rng": Rng(),  # last, since a loader may draw from the generators as it is restored
    }


def select(into: dict[str, Any], flags: Mapping[str, Any]) -> list[str]:
    """The `keys` that DeepSpeed's flags leave to be restored. It takes what they rule out from `into`."""
    module_only, optimizer, scheduler = map(flags.get, ENGINE_FLAGS, (False, True, True))
    keys = []
    for name, part in list(into.items()):
        if not isinstance(part, Progress) or (optimizer and scheduler and not module_only):
            keys.append(name)
        elif module_only:
            del into[name]
        else:
            keys += [f"{name}/{key}" for key in part.keys(bool(optimizer), bool(scheduler))]
    return keys
