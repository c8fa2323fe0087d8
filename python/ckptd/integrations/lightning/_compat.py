"""What the adapter needs of Lightning and of torch.load beyond their public hooks.

tests/python/integrations/test_compat.py fails when one of them changes it.
"""

import inspect
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from lightning.fabric.plugins import TorchCheckpointIO

from ckptd._core.frameworks import imported
from ckptd.integrations._kit.compat import locals_of_caller


class LoadCall(NamedTuple):
    path: Path | None  # None for a buffer
    map_location: Any
    weights_only: bool


def current_torch_load() -> LoadCall:
    """The arguments of the `torch.load` on this thread's stack.

    `load_from_checkpoint` calls torch.load and no plug-in, so a pointer file must find its data while it is
    unpickled. That lies beside the file, wherever the folder has been moved, and no hook tells a pickle which
    file it is in.
    """
    arguments = locals_of_caller("torch.serialization", "load")
    # Lightning reads FSDP's full checkpoints with an unpickler of its own.
    file = arguments.get("f") or locals_of_caller("lightning.fabric.utilities.load", "_lazy_load").get(
        "filename"
    )
    name = file if isinstance(file, str | os.PathLike) else getattr(file, "name", None)
    path = Path(name) if isinstance(name, str | os.PathLike) else None
    return LoadCall(path, arguments.get("map_location"), bool(arguments.get("weights_only")))


def is_fabric_saving() -> bool:
    """Whether `Fabric.save` is on this thread's stack. Fabric and the Trainer call a plug-in alike."""
    return any(
        locals_of_caller(f"{name}.fabric", "save") for name in ("lightning.fabric", "lightning_fabric")
    )


def saves_shards(strategy: Any) -> bool:
    """Its argument `state_dict_type` or `save_distributed_checkpoint`, which has no public attribute."""
    if hasattr(strategy, "_state_dict_type"):
        return bool(strategy._state_dict_type == "sharded")
    return bool(strategy._save_distributed_checkpoint)


def weights_only_for(load: Callable[..., Any], weights_only: bool | None) -> dict[str, Any]:
    """The argument for one of Lightning's loaders, which take it from 2.6 on."""
    return {"weights_only": weights_only} if "weights_only" in inspect.signature(load).parameters else {}


def weights_only_by_default() -> bool | None:
    """Before 2.6, Lightning unpickles anything. Since then it leaves that to torch.load."""
    return None if weights_only_for(TorchCheckpointIO.load_checkpoint, None) else False


def intercept_ckpt_path(trainer: Any, choose: Callable[[Any], Any]) -> None:
    """Has the Trainer restore `choose(ckpt_path)`, once.

    Each rank resolves "last" by itself, before it can reach the others, and a rank that finds no file calls
    no hook at all.
    """
    connector = trainer._checkpoint_connector

    def restore(checkpoint_path: Any = None, *args: Any, **kwargs: Any) -> None:
        del connector._restore_modules_and_callbacks
        connector._restore_modules_and_callbacks(choose(checkpoint_path), *args, **kwargs)

    connector._restore_modules_and_callbacks = restore


def last_saved_step(callback: Any) -> int:
    """Of a ModelCheckpoint."""
    return int(callback._last_global_step_saved)


def is_for_requeue(path: Path) -> bool:
    """Whether Lightning saves this file just before Slurm ends the job. Only its name says so."""
    return path.name.startswith("hpc_ckpt_")


def register_with_pytorch_lightning(plugin_class: type) -> None:
    """That package has its own copy of the plug-ins' base class, and refuses any that is not an instance."""
    if plugins := imported("lightning_fabric.plugins"):
        plugins.CheckpointIO.register(plugin_class)
