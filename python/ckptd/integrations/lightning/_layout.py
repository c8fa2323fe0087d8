"""Where the parts of Lightning's checkpoint dict lie in a state tree."""

import re
from collections.abc import Mapping
from typing import Any

import torch

from ckptd._core.group import Place
from ckptd._core.history import CheckpointInfo
from ckptd.integrations._kit import checkpointers, objects
from ckptd.integrations.lightning import _compat

WEIGHTS, OPTIMIZERS = "state_dict", "optimizer_states"
REST = "trainer"  # all other keys of the checkpoint, under one so that they can be read alone
_VERSIONS = "ckptd.module_versions"  # within REST, in format version 1: the `_metadata` of the weights


def step_of(checkpoint: dict[str, Any], name: str) -> int | None:
    """Fabric knows no step, so it is a usual key's value, or else the last number in the file's name."""
    counts = (checkpoint.get(key) for key in ("global_step", "step", "step_count", "iter_num", "iteration"))
    in_name = map(int, re.findall(r"(?<![\d.])\d{1,18}(?!\.?\d)", name)[-1:])
    return next((count for count in (*counts, *in_name) if type(count) is int and count >= 0), None)


def to_state(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """It shares the checkpoint's tensors."""
    rest = dict(checkpoint)
    state = {key: rest.pop(key) for key in (WEIGHTS, OPTIMIZERS) if key in rest}
    encoded: dict[str, Any] = objects.encode({**state, REST: rest})
    return encoded


def decode(state: Any, map_location: Any, weights_only: bool | None) -> Any:
    weights_only = _compat.weights_only_by_default() if weights_only is None else weights_only
    return objects.decode(state, weights_only, "pass weights_only=False", map_location)


def to_checkpoint(state: dict[str, Any], map_location: Any, weights_only: bool | None) -> dict[str, Any]:
    """Undoes `to_state`, in place. The other arguments apply to pickled objects, as in torch.load."""
    state.update(state.pop(REST))
    checkpoint: dict[str, Any] = decode(state, map_location, weights_only)
    versions = checkpoint.pop(_VERSIONS, None)
    if versions is not None and hasattr(checkpoint[WEIGHTS], "__dict__"):
        checkpoint[WEIGHTS]._metadata = versions
    return checkpoint


def to_trained_parts(state: dict[str, Any], scaler: str) -> dict[str, Any]:
    """As `to_checkpoint`, with only the weights, the optimizers and the key `scaler`."""
    rest = {key: value for key, value in state[REST].items() if key in (scaler, _VERSIONS)}
    return to_checkpoint({**state, REST: rest}, "cpu", None)


def load_whole(info: CheckpointInfo, map_location: Any, weights_only: bool | None) -> dict[str, Any]:
    """The checkpoint dict with whole tensors and rank 0's values, on any rank."""
    state = checkpointers.load_checkpoint(info, Place(0, None), lambda device: _device(device, map_location))
    if info.metadata.get("fabric"):
        return dict(decode(state, map_location, weights_only))
    return to_checkpoint(state, map_location, weights_only)


def _device(recorded: str, map_location: Any) -> str:
    """Where torch.load would put a tensor."""
    if callable(map_location):
        moved = map_location(torch.empty(1, device="cpu").untyped_storage(), recorded)
        return recorded if moved is None else str(moved.device)
    if isinstance(map_location, Mapping):
        return str(map_location.get(recorded, recorded))
    return str(map_location or recorded)
