"""PyTorch's modules, whole or only their trainable part."""

import functools
from typing import Any

from ckptd._core.errors import Error
from ckptd._core.frameworks import is_torch
from ckptd._core.nodes import EXACT, OPEN, Node, callback, has_skipped, hint
from ckptd._core.shards import Replicated
from ckptd._handlers import absent, module_trial, peft_configs, registry, wrappers
from ckptd._handlers.base import Packing, ParameterNames, Unpacking
from ckptd._handlers.kinds import tensors
from ckptd._handlers.kinds.stateful import StatefulHandler
from ckptd._handlers.module_loading import ModuleLoader, prefixes_of

_SEARCH_DEPTH = 8  # how many levels of a state are searched for modules


class Trainable:
    """Put this into a state in place of `module`, to save only its trainable parameters and its buffers.

    Use it for LoRA and the like. Your code must load the frozen parameters itself, as at the first start.
    """

    def __init__(self, module: Any) -> None:
        self.module = module

    def _holds(self, name: str, value: Any) -> bool:
        return not is_torch(value, "nn.Parameter") or value.requires_grad

    def state_dict(self) -> dict[str, Any]:
        """The module's state dict, without the frozen parameters."""
        module = wrappers.unwrapped(self.module)
        return {
            name: value.detach() if is_torch(value, "Tensor") and not tensors.is_lazy(value) else value
            for name, value in wrappers.PlainNames(module).of_state(module.state_dict(keep_vars=True)).items()
            if self._holds(name, value)
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Loads such a state dict, and leaves the frozen parameters as they are."""
        if differences := ModuleLoader(wrappers.unwrapped(self.module)).load(dict(state), is_partial=True):
            raise Error(
                f"the state was changed, but {differences[0]}. Build the frozen part as it was before"
            )


def _module_of(value: Any) -> Any:
    return wrappers.unwrapped(value.module if isinstance(value, Trainable) else value)


def parameter_names(state: Any) -> ParameterNames:
    """A shared parameter has its first path."""
    names = ParameterNames({}, {})

    seen: dict[tuple[int, int], Any] = {}  # it holds each value, so that no other gets its id

    def search(value: Any, prefix: str, depth: int) -> None:
        if (id(value), depth) in seen:
            return
        seen[id(value), depth] = value
        if isinstance(value, Replicated):
            search(value.value, prefix, depth)
        elif registry.in_family(value, ModuleHandler):
            module = _module_of(value)
            plain = wrappers.PlainNames(module)
            for name, parameter in module.named_parameters():
                if id(parameter) not in names.current:
                    key = plain.of_key(name)
                    names.current[id(parameter)] = prefix + key
                    if key is not name:
                        names.former[id(parameter)] = prefix + wrappers.without_prefixes(name)
        elif depth > 0:
            for key, item in registry.children_of(value):
                if not isinstance(item, int | float | str) and not hasattr(item, "dtype"):
                    search(item, f"{prefix}{key}.", depth - 1)

    search(state, "", _SEARCH_DEPTH)
    return names


def _forget_versions_of_skipped(state: Any, node: Any) -> None:
    """A submodule that keeps some of its own values must not take them for those of an earlier version."""
    versions = getattr(state, "_metadata", None)
    for key, item in node.payload if versions else ():
        if has_skipped(item):
            for prefix in prefixes_of(str(key)):
                state._metadata.pop(prefix[:-1], None)


class ModuleHandler(StatefulHandler):
    def matches(self, value: Any) -> bool:
        return isinstance(value, Trainable) or is_torch(value, "nn.Module")

    def state_dict(self, value: Any) -> Any:
        module = _module_of(value)
        is_whole = not isinstance(value, Trainable)
        state = wrappers.PlainNames(module).of_state(module.state_dict()) if is_whole else value.state_dict()
        absent.refuse_hollow_module(module, state)
        return state

    def pack(self, value: Any, packer: Packing) -> object:
        return peft_configs.added_to(self.state_dict(value), _module_of(value))

    def describe_state(self, target: Any, state: Any, packer: Packing) -> object:
        """Every key must match, unless the module's loader says otherwise. Extra state may take any form."""
        module = _module_of(target)
        entries = {key: Node(OPEN, v) if str(key).endswith("_extra_state") else v for key, v in state.items()}
        if isinstance(target, Trainable):
            # What describes a frozen parameter, such as its quantization scales, is compared and not filled.
            frozen = {f"{name}." for name in ModuleLoader(module).tensors.keys() - state.keys()}
            entries.update((key, None) for key in state if not frozen.isdisjoint(prefixes_of(key)))
        entries[hint("module")] = callback(functools.partial(module_trial.answer, module, state))
        return Node(EXACT, entries)

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        state = unpacker.build(node, self.own_state(target, unpacker))
        if isinstance(target, Trainable):
            target.load_state_dict(state)
        else:
            _forget_versions_of_skipped(state, node)
            unpacker.differences += ModuleLoader(wrappers.unwrapped(target)).load(state)
        return target


HANDLER = ModuleHandler()
