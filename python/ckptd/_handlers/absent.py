"""Notices parameters whose values live elsewhere, and that leave an empty tensor in the model."""

import warnings
from collections.abc import Iterator, Mapping
from typing import Any

from ckptd._core.frameworks import imported
from ckptd._core.nodes import UnstorableError

_CURE = "Put the DeepSpeed engine or the parameters' shards in the state, or a state dict with gathered ones"


def _empty_keys(state: Mapping[Any, Any]) -> Iterator[str]:
    if torch := imported("torch"):
        plain = (torch.Tensor, torch.nn.Parameter)
        for key, value in state.items():
            if type(value) in plain and value.numel() == 0 and value.dim() == 1:
                yield str(key)


def _is_partitioned(tensor: Any) -> bool:
    """DeepSpeed notes the true size on each parameter that ZeRO-3 has partitioned."""
    return bool(getattr(tensor, "ds_numel", 0) > tensor.numel())


def refuse_partitioned(tensor: Any) -> None:
    if _is_partitioned(tensor):
        raise UnstorableError(f"it is empty, since DeepSpeed's ZeRO-3 holds its values. {_CURE}")


def refuse_hollow_module(module: Any, state: Mapping[Any, Any]) -> None:
    """Raises where an empty parameter cannot be what the module computes with."""
    if next(_empty_keys(state), None) is None:
        return
    nn = imported("torch").nn
    with_matrices = (nn.Linear, nn.Embedding, nn.EmbeddingBag, nn.Conv1d, nn.Conv2d, nn.Conv3d)
    empty = set(
        map(id, filter(lambda each: type(each) is nn.Parameter and each.shape == (0,), module.parameters()))
    )
    for path, owner in module.named_modules():
        for name, parameter in owner.named_parameters(path, recurse=False):
            is_matrix = isinstance(owner, with_matrices) and parameter is owner.weight
            if id(parameter) in empty and (is_matrix or _is_partitioned(parameter)):
                raise UnstorableError(
                    f"its parameter {name!r} is empty, so its values live elsewhere, as under ZeRO-3. {_CURE}"
                )


def warn_of_empty_weights(state: Mapping[Any, Any]) -> None:
    """For a module's state dict, which no longer shows why a tensor is empty."""
    for key in _empty_keys(state):
        if key.endswith("weight"):
            warnings.warn(
                f"{key!r} is empty in the state. "
                "If its values live elsewhere, as under ZeRO-3, they are not saved",
                stacklevel=1,
            )
            return
