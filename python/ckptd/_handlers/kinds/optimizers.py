"""PyTorch's optimizers: everything that ckptd knows about their state and their parameter groups.

An optimizer numbers its parameters, and the numbers change with the number of ranks. So where the state's
modules give every parameter a name, the names are stored, and the native code matches parameters by them.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from ckptd._core.errors import Error
from ckptd._core.frameworks import is_dtensor, is_torch
from ckptd._core.nodes import EXACT, LIKE, OPEN, Node, Staged, callback, hint
from ckptd._core.shards import Shard
from ckptd._handlers.base import Packing, Unpacking
from ckptd._handlers.kinds import dtensors, shards, tensors
from ckptd._handlers.kinds.stateful import StatefulHandler

_TAG = "optimizer"
_NAMES = "parameter_names"  # an extra key of the state dict, for when the parameters keep their numbers
_SHAPES = "parameter_shapes"  # another, for when the state does not show them

# How many tensors of a parameter's size each of PyTorch's optimizers always keeps. Options add more.
_MOMENTS = dict.fromkeys(("Adadelta", "Adam", "Adamax", "AdamW", "NAdam", "RAdam", "Rprop", "SparseAdam"), 2)
_MOMENTS |= {"Adagrad": 1, "ASGD": 1, "Muon": 0, "RMSprop": 1, "SGD": 0}


def _unwrapped(optimizer: Any) -> Any:
    """Without wrappers such as Accelerate's and Lightning's."""
    inner = getattr(optimizer, "optimizer", None)
    return _unwrapped(inner) if is_torch(inner, "optim.Optimizer") and inner is not optimizer else optimizer


def _is_elementwise(optimizer: Any) -> bool:
    """Whether its state for a parameter is known to have that parameter's shape."""
    cls = type(_unwrapped(optimizer))
    return cls.__module__.startswith("torch.optim.") and cls.__name__ in _MOMENTS


@functools.lru_cache(maxsize=4096)
def _shape_text(shape: tuple[int, ...]) -> str:
    return f"({', '.join(map(str, shape))})"


def _shape_of(parameter: Any) -> str:
    """As the native code writes a shape. Empty for a lazy parameter."""
    return "" if tensors.is_lazy(parameter) else _shape_text(parameter.shape)


def _growth_bytes(optimizer: Any) -> int:
    """What its first step will add to its state, as far as that is known."""
    known = (cls.__name__ for cls in type(optimizer).__mro__ if cls.__module__.startswith("torch.optim."))
    moments = _MOMENTS.get(next(known, ""))
    if moments is None or optimizer.state:
        return 0
    total = 0
    for group in optimizer.param_groups:
        count = moments + sum(bool(group.get(option)) for option in ("amsgrad", "centered", "momentum"))
        for parameter in group["params"]:
            if parameter.requires_grad and not tensors.is_lazy(parameter):
                local = dtensors.local_tensor(parameter)
                total += count * local.numel() * local.element_size()
    return total


def _written_by_step(optimizer: Any, names: Mapping[int, str]) -> Iterator[tuple[Any, str]]:
    """The parameters and their state, each with a description for messages."""
    for group in optimizer.param_groups:
        # A step that is replayed from a CUDA graph runs no hook, so nothing could hold it back for a copy.
        for parameter in () if group.get("capturable") else group["params"]:
            name = f"the parameter {names[id(parameter)]!r}" if id(parameter) in names else "a parameter"
            yield parameter, name
            entries = optimizer.state.get(parameter)
            for value in entries.values() if isinstance(entries, dict) else ():
                yield value, f"the optimizer's state for {name}"


def _keyed_parameters(optimizer: Any, state: Mapping[str, Any]) -> list[tuple[Any, Any]]:
    """Each parameter, after the key that it has in `state`, a state dict."""
    return [
        pair
        for saved, group in zip(state.get("param_groups", ()), optimizer.param_groups, strict=False)
        for pair in zip(saved["params"], group["params"], strict=False)
    ]


def _names(optimizer: Any, state: Mapping[str, Any], known: Mapping[int, str]) -> dict[Any, str]:
    """Each parameter's name by its key in `state`. Empty unless every one has a name of its own."""
    parameters = _keyed_parameters(optimizer, state)
    names = {key: known[id(parameter)] for key, parameter in parameters if id(parameter) in known}
    complete = len(set(names.values())) == len(parameters) and "state" in state
    return names if complete and names.keys() >= state["state"].keys() else {}


def _split_as(parameter: Any, name: str, value: Any) -> Any:
    """A restored entry of a parameter's state, as a DTensor if the parameter is one."""
    if isinstance(value, shards.Boxes):
        local = dtensors.own_box(parameter, value) if is_dtensor(parameter) else None
        if local is None:
            raise Error(
                f"the state was changed, but the optimizer's {name!r} did not come back: "
                "a tensor subclass cannot be resharded. Resume with the layout that saved it, "
                "or leave it out with `keys`"
            )
        return dtensors.split_like(parameter, local)
    if isinstance(value, Shard):
        if not is_dtensor(parameter) or value.global_shape != parameter.shape:
            raise Error(
                f"the optimizer's {name!r} is sharded, but not as its parameter is. "
                "Step the optimizer once before restoring, so that it has a place for it"
            )
        return dtensors.split_like(parameter, value.local)
    plain = is_torch(value, "Tensor") and not is_dtensor(value) and name != "step"
    replicated = plain and is_dtensor(parameter) and value.shape == dtensors.local_tensor(parameter).shape
    return dtensors.split_like(parameter, value) if replicated else value


class OptimizerHandler(StatefulHandler):
    tags = (_TAG,)

    def matches(self, value: Any) -> bool:
        return is_torch(value, "optim.Optimizer")

    def pack(self, value: Any, packer: Packing) -> object:
        inner = _unwrapped(value)
        packer.growth_bytes += _growth_bytes(inner)
        if packer.guard is not None:
            packer.guard.watch(inner, _written_by_step(inner, packer.parameter_names.current))
        state = dict(value.state_dict())
        names = _names(value, state, packer.parameter_names.current)
        if not _is_elementwise(value) and "state" in state:
            keyed = _keyed_parameters(value, state)
            state[_SHAPES] = {key: _shape_of(parameter) for key, parameter in keyed if key in state["state"]}
        if names and packer.among_ranks:  # the ranks' trees are merged by key, and their numbers may clash
            for part in state.keys() & {"state", _SHAPES}:
                state[part] = {names[key]: entry for key, entry in state[part].items()}
            state["param_groups"] = [
                {
                    **{k: v for k, v in group.items() if k != "param_names"},
                    "params": [names[key] for key in group["params"]],
                }
                for group in state["param_groups"]
            ]
        elif names:
            state[_NAMES] = list(names.values())
        return Node(f"{_TAG}:{type(value).__name__}", state)

    def describe_state(self, target: Any, state: Any, packer: Packing) -> object:
        """The groups must hold the same parameters. All else comes from the checkpoint."""
        packer.growth_bytes += _growth_bytes(_unwrapped(target))
        state, known = dict(state), packer.parameter_names
        parameters = _keyed_parameters(target, state)
        if names := _names(target, state, known.current):
            state[_NAMES] = list(names.values())
        if "state" in state:
            state["state"] = dict(state["state"])
            for key, parameter in parameters:
                # Before its first step it has no state to fill, so the parameter shows the split and device.
                if not state["state"].get(key) and (is_dtensor(parameter) or parameter.is_cuda):
                    handler = dtensors.HANDLER if is_dtensor(parameter) else tensors.HANDLER
                    if isinstance(like := handler.describe(parameter, packer), Staged):
                        state["state"][key] = Node(LIKE, like)
        if "param_groups" in state:
            groups = [{**group, "params": Node(EXACT, group["params"])} for group in state["param_groups"]]
            state["param_groups"] = Node(EXACT, [Node(OPEN, group) for group in groups])
        all_names = functools.cache(lambda: set(known.current.values()))
        state[hint("optimizer")] = {
            "shapes": [_shape_of(parameter) for _, parameter in parameters],
            "former_names": [known.former.get(id(parameter), "") for _, parameter in parameters],
            "is_elementwise": _is_elementwise(target),
            "has_parameter": callback(lambda name: name in all_names()),
        }
        return Node(OPEN, state)

    def load(self, target: Any, state: Any, unpacker: Unpacking) -> None:
        own = self.own_state(target, unpacker)
        for extra in (_NAMES, _SHAPES):
            state.pop(extra, None)
        for group, own_group in zip(state.get("param_groups", ()), own.get("param_groups", ()), strict=False):
            group["params"] = own_group["params"]  # the native code has given the state these keys
        # PyTorch moves the state to its parameter's device, which a parameter without memory has yet to get.
        if any(tensors.lacks_memory(parameter) for _, parameter in _keyed_parameters(target, state)):
            unpacker.last_steps.append(lambda: self._load(target, state))
        else:
            self._load(target, state)

    @staticmethod
    def _load(target: Any, state: Any) -> None:
        entries = [
            (parameter, entry)
            for key, parameter in _keyed_parameters(target, state)
            if isinstance(entry := state.get("state", {}).get(key), dict)
        ]
        for parameter, entry in entries:
            entry.update({name: _split_as(parameter, name, value) for name, value in entry.items()})
        target.load_state_dict(state)
        # PyTorch casts the state to its parameter's dtype, which rounds float32 moments of bfloat16 weights.
        for parameter, entry in entries:
            for name, saved in entry.items():
                loaded = target.state.get(parameter, {}).get(name)
                if is_torch(saved, "Tensor") and is_torch(loaded, "Tensor") and loaded.dtype != saved.dtype:
                    target.state[parameter][name] = saved.to(loaded.device)

    def build(self, node: Node, unpacker: Unpacking, like: Any) -> Any:
        payload = node.payload
        if isinstance(payload, tuple):
            payload = tuple(pair for pair in payload if pair[0] not in (_NAMES, _SHAPES))
        return unpacker.build_as_stored(payload, like)


HANDLER = OptimizerHandler()


def is_state_dict(value: Any) -> bool:
    """Whether a value from another program's file is an optimizer's state dict."""
    groups = value.get("param_groups") if isinstance(value, dict) else None
    return (
        isinstance(groups, list)
        and all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups)
        and isinstance(value.get("state", {}), dict)
    )


def pack_state_dict(state: dict[Any, Any]) -> Node:
    """As a save packs an optimizer, for a state dict whose optimizer's class is not known."""
    return Node(f"{_TAG}:Optimizer", dict(state))


def name_parameters_by_path(state: dict[Any, Any], modules: Sequence[tuple[str, dict[Any, Any]]]) -> None:
    """Changes a state dict from PyTorch's files, which names each parameter within its module, in place.

    `modules` are the dicts that may be that module's state, each after its dotted path in the whole state.
    """
    keys = [key for group in state["param_groups"] for key in group["params"]]
    owners = [prefix for prefix, module in modules if all(key in module for key in keys)]
    # A moving average has the model's keys too, so a dict that is called "model" goes first.
    owner = min(owners, key=lambda prefix: not f".{prefix}".endswith(".model."), default="model.")
    # DCP turns every key into text, and drops a dict that is empty.
    new = {str(key): owner + key if isinstance(key, str) else key for key in keys}
    state["state"] = {new.get(str(key), key): item for key, item in state.get("state", {}).items()}
    for group in state["param_groups"]:
        group["params"] = [new[str(key)] for key in group["params"]]
