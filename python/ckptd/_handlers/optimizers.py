"""PyTorch's optimizers. libclient/restore/optimizers.hpp says how their parameters are matched."""

from collections.abc import Callable, Mapping
from typing import Any

from ckptd._core.frameworks import is_dtensor, is_torch
from ckptd._core.shards import Shard
from ckptd._errors import Error
from ckptd._handlers import dtensor as _dtensor
from ckptd._nodes import EXACT, LIKE, OPEN, Node

NAMES = "parameter_names"


# How many tensors of a parameter's size each of PyTorch's optimizers always keeps. Options add more.
_MOMENTS = dict.fromkeys(("Adadelta", "Adam", "Adamax", "AdamW", "NAdam", "RAdam", "Rprop", "SparseAdam"), 2)
_MOMENTS |= {"ASGD": 1, "Muon": 0, "RMSprop": 1, "SGD": 0}


def unwrapped(optimizer: Any) -> Any:
    """Without wrappers such as Accelerate's and Lightning's."""
    while (
        is_torch(inner := getattr(optimizer, "optimizer", None), "optim.Optimizer") and inner is not optimizer
    ):
        optimizer = inner
    return optimizer


def growth_bytes(optimizer: Any) -> int:
    """What its first step will add to its state, as far as that is known."""
    optimizer = unwrapped(optimizer)
    known = (cls.__name__ for cls in type(optimizer).__mro__ if cls.__module__.startswith("torch.optim."))
    moments = _MOMENTS.get(next(known, ""))
    if moments is None or optimizer.state:
        return 0
    total = 0
    for group in optimizer.param_groups:
        count = moments + sum(bool(group.get(option)) for option in ("amsgrad", "centered", "momentum"))
        for parameter in group["params"]:
            local = parameter._local_tensor if is_dtensor(parameter) else parameter
            total += count * local.numel() * local.element_size() if parameter.requires_grad else 0
    return total


def _keyed_parameters(optimizer: Any, state: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    return [
        pair
        for saved, group in zip(state.get("param_groups", ()), optimizer.param_groups, strict=False)
        for pair in zip(saved["params"], group["params"], strict=False)
    ]


def _names(optimizer: Any, state: Mapping[str, Any], known: Mapping[int, str]) -> dict[Any, str]:
    """By key. Empty unless every parameter has a name of its own."""
    parameters = _keyed_parameters(optimizer, state)
    names = {key: known[id(parameter)] for key, parameter in parameters if id(parameter) in known}
    complete = len(set(names.values())) == len(parameters) and "state" in state
    return names if complete and names.keys() >= state["state"].keys() else {}


def pack(optimizer: Any, known: Mapping[int, str], by_name: bool) -> Node:
    state = dict(optimizer.state_dict())
    names = _names(optimizer, state, known)
    if names and by_name:
        state["state"] = {names[key]: value for key, value in state["state"].items()}
        state["param_groups"] = [
            {
                **{k: v for k, v in group.items() if k != "param_names"},
                "params": [names[key] for key in group["params"]],
            }
            for group in state["param_groups"]
        ]
    elif names:
        state[NAMES] = list(names.values())
    return Node(f"optimizer:{type(optimizer).__name__}", state)


def target(optimizer: Any, known: Mapping[int, str], stage: Callable[[Any], Any]) -> Node:
    """The groups must match in number and size. All else comes from the checkpoint."""
    state = dict(optimizer.state_dict())
    if names := _names(optimizer, state, known):
        state[NAMES] = list(names.values())
    if "state" in state:
        state["state"] = dict(state["state"])
        for key, parameter in _keyed_parameters(optimizer, state):
            if not state["state"].get(key) and (is_dtensor(parameter) or parameter.is_cuda):
                state["state"][key] = Node(LIKE, stage(parameter))
    if "param_groups" in state:
        groups = [
            Node(OPEN, {**group, "params": Node(EXACT, group["params"])}) for group in state["param_groups"]
        ]
        state["param_groups"] = Node(EXACT, groups)
    return Node(OPEN, state)


def _split_as(parameter: Any, name: str, value: Any) -> Any:
    if isinstance(value, Shard):
        if not is_dtensor(parameter) or value.global_shape != parameter.shape:
            raise Error(
                f"the optimizer's {name!r} is sharded, but not as its parameter is. "
                "Step the optimizer once before restoring, so that it has a place for it"
            )
        return _dtensor.like(parameter, value.local)
    plain = is_torch(value, "Tensor") and not is_dtensor(value) and name != "step"
    replicated = plain and is_dtensor(parameter) and value.shape == parameter._local_tensor.shape
    return _dtensor.like(parameter, value) if replicated else value


def load(optimizer: Any, state: dict[str, Any]) -> None:
    entries = [
        (parameter, entry)
        for key, parameter in _keyed_parameters(optimizer, state)
        if isinstance(entry := state.get("state", {}).get(key), dict)
    ]
    for parameter, entry in entries:
        entry.update({name: _split_as(parameter, name, value) for name, value in entry.items()})
    optimizer.load_state_dict(state)
    # PyTorch casts the state to its parameter's dtype, which would round float32 moments of bfloat16 weights.
    for parameter, entry in entries:
        for name, saved in entry.items():
            loaded = optimizer.state.get(parameter, {}).get(name)
            if is_torch(saved, "Tensor") and is_torch(loaded, "Tensor") and loaded.dtype != saved.dtype:
                optimizer.state[parameter][name] = saved.to(loaded.device)
