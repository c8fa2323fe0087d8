"""What the adapter needs of Accelerate beyond its public hooks.

A hook can keep `save_state` from writing the weights, but not the rest, and nothing public lists what has
been prepared or registered. tests/python/integrations/test_accelerate.py fails when these attributes move.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch.distributed as dist
from accelerate.data_loader import DataLoaderShard


class Prepared(NamedTuple):
    models: list[Any]
    optimizers: list[Any]
    schedulers: list[Any]
    loaders: list[Any]
    registered: list[Any]
    save_hooks: list[Callable[[list[Any], list[Any], str], None]]
    load_hooks: list[Callable[[list[Any], str], None]]


def prepared_by(accelerator: Any) -> Prepared:
    return Prepared(
        accelerator._models,
        accelerator._optimizers,
        accelerator._schedulers,
        accelerator._dataloaders,
        accelerator._custom_objects,
        list(accelerator._save_model_state_pre_hook.values()),
        list(accelerator._load_model_state_pre_hook.values()),
    )


def job_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def _keep_position() -> None:
    pass


def mend_positions(loaders: list[Any]) -> None:
    """Older releases, such as 1.10, set a loader's state back by a batch for each other process."""
    if "adjust_state_dict_for_prefetch" not in vars(DataLoaderShard):
        for loader in loaders:
            if type(loader) is DataLoaderShard:
                loader.adjust_state_dict_for_prefetch = _keep_position
