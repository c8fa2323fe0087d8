"""PyTorch's modules, whole or only their trainable part."""

from collections import OrderedDict
from typing import Any

from ckptd._core.frameworks import imported, is_torch
from ckptd._core.nodes import EXACT, OPEN, Node
from ckptd._handlers import registry, wrappers
from ckptd._handlers.base import Packing
from ckptd._handlers.kinds import tensors
from ckptd._handlers.kinds.stateful import StatefulHandler

_SEARCH_DEPTH = 8  # how many levels of a state are searched for modules


class Trainable:
    """Stands for a module's trainable parameters and its buffers, leaving out the frozen parameters."""

    def __init__(self, module: Any) -> None:
        self.module = module

    def state_dict(self) -> dict[str, Any]:
        torch = imported("torch")
        return {
            name: value.detach() if isinstance(value, torch.Tensor) else value
            for name, value in wrappers.unwrapped(self.module).state_dict(keep_vars=True).items()
            if not isinstance(value, torch.nn.Parameter) or value.requires_grad
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        _load(self.module, state)


def _load(module: Any, state: dict[str, Any]) -> None:
    """`state` may lack keys. Those that it has were checked before."""
    module = wrappers.unwrapped(module)
    current = module.state_dict()
    complete: Any = OrderedDict(current)
    complete._metadata = getattr(current, "_metadata", None)
    for name, value in state.items():
        old = current.get(name)
        # PyTorch refuses to copy into a broadcast tensor, but skips a copy of a tensor onto itself.
        is_filled = is_torch(old, "Tensor") and tensors.is_broadcast(old) and tensors.copy_into(old, value)
        complete[name] = old if is_filled else value
    module.load_state_dict(complete, strict=False)


def parameter_names(state: Any) -> dict[int, str]:
    """By id, the dotted path of each parameter of the state's modules. A shared one has its first path."""
    names: dict[int, str] = {}

    def search(value: Any, prefix: str, depth: int) -> None:
        if registry.in_family(value, ModuleHandler):
            module = wrappers.unwrapped(value.module if isinstance(value, Trainable) else value)
            for name, parameter in module.named_parameters():
                names.setdefault(id(parameter), prefix + wrappers.without_prefixes(name))
        elif depth > 0:
            for key, item in registry.children_of(value):
                if not isinstance(item, int | float | str) and not hasattr(item, "dtype"):
                    search(item, f"{prefix}{key}.", depth - 1)

    search(state, "", _SEARCH_DEPTH)
    return names


class ModuleHandler(StatefulHandler):
    def matches(self, value: Any) -> bool:
        return isinstance(value, Trainable) or is_torch(value, "nn.Module")

    def state_dict(self, value: Any) -> Any:
        return wrappers.unwrapped(value).state_dict()

    def describe(self, target: Any, packer: Packing) -> object:
        """Every key must match, but extra state may take any form."""
        state = self.state_dict(target)
        return Node(EXACT, {k: Node(OPEN, v) if k.endswith("_extra_state") else v for k, v in state.items()})

    def load(self, target: Any, state: Any) -> None:
        if is_torch(target, "nn.Module"):
            _load(target, state)
        else:
            target.load_state_dict(state)


HANDLER = ModuleHandler()
