"""Hands a restored state dict to a PyTorch module's own `load_state_dict`, and checks what that took."""

import functools
import inspect
import itertools
import warnings
from collections import OrderedDict
from collections.abc import Iterator, Mapping
from typing import Any

from ckptd._core.frameworks import imported, is_torch
from ckptd._handlers import registry
from ckptd._handlers.kinds import dtensors, tensor_subclasses, tensors
from ckptd._handlers.wrappers import PlainNames

# The hooks of these wrappers and mixins leave keys and shapes as they seem from outside.
_NEUTRAL_HOOKS = ("torch.distributed.", "torch.nn.modules.lazy")


def load_hooks(module: Any) -> list[Any]:
    hooks = (getattr(hook, "hook", hook) for hook in module._load_state_dict_pre_hooks.values())
    return [
        hook for hook in hooks if not (getattr(hook, "__module__", None) or "").startswith(_NEUTRAL_HOOKS)
    ]


def _overrides(module: Any, method: str) -> bool:
    return getattr(getattr(module, method), "__func__", None) is not getattr(
        imported("torch").nn.Module, method
    )


def prefixes_of(key: str) -> Iterator[str]:
    """Those of the modules that enclose a key, outermost first: "", "a." and "a.b." for "a.b.c"."""
    return itertools.accumulate((f"{name}." for name in key.split(".")[:-1]), initial="")


def call_loader(module: Any, state: Any) -> list[str]:
    """Returns the keys that it did not take."""
    parameters = inspect.signature(module.load_state_dict).parameters.values()
    takes_strict = any(each.name == "strict" or each.kind is each.VAR_KEYWORD for each in parameters)
    result = module.load_state_dict(state, strict=False) if takes_strict else module.load_state_dict(state)
    return list(getattr(result, "unexpected_keys", ()))


def _is_same(a: Any, b: Any) -> bool:
    """Bit for bit."""
    if a is b:
        return True
    if is_torch(a, "Tensor") and is_torch(b, "Tensor"):
        if (a.dtype, a.shape, a.layout) != (b.dtype, b.shape, b.layout):
            return False
        a, b = (dtensors.local_tensor(each).detach().to_dense().cpu() for each in (a, b))
        as_bytes = (each.reshape(-1).contiguous().view(imported("torch").uint8) for each in (a, b))
        return bool(
            a.equal(b)
            if a.is_quantized or tensors.has_own_dispatch(a)
            else next(as_bytes).equal(next(as_bytes))
        )
    if hasattr(a, "tobytes") and hasattr(b, "tobytes"):
        return bool(a.tobytes() == b.tobytes())
    if registry.for_container(a) and registry.for_container(b):
        own, other = dict(registry.children_of(a)), dict(registry.children_of(b))
        if own or other:
            return own.keys() == other.keys() and all(_is_same(own[key], other[key]) for key in own)
    return type(a) is type(b) and (a == b or repr(a) == repr(b))


class ModuleLoader:
    """For one unwrapped module. All keys are `PlainNames`, unless they are called actual."""

    def __init__(self, module: Any) -> None:
        self.module = module
        self.names = PlainNames(module)

    @functools.cached_property
    def tensors(self) -> dict[str, Any]:
        """The parameters and buffers themselves, of which a state dict has only detached views."""
        named = itertools.chain(
            self.module.named_parameters(remove_duplicate=False),
            self.module.named_buffers(remove_duplicate=False),
        )
        return {self.names.of_key(name): tensor for name, tensor in named}

    @functools.cached_property
    def custom(self) -> dict[str, Any]:
        """By their prefixes, the submodules that have a way of their own to load."""
        found = {"": self.module} if _overrides(self.module, "load_state_dict") else {}
        for path, module in self.module.named_modules(remove_duplicate=False):
            if _overrides(module, "_load_from_state_dict") or load_hooks(module):
                found.setdefault(self.names.of_key(f"{path}.") if path else "", module)
        return found

    def custom_prefix_of(self, key: str) -> str | None:
        """That of the outermost submodule with a loader of its own that sees this key."""
        return next((prefix for prefix in prefixes_of(key) if prefix in self.custom), None)

    def as_actual(self, state: Mapping[Any, Any], own: Any) -> Any:
        """`state` with the keys and the versions that the module expects, whose own state dict is `own`."""
        actual = dict(zip(self.names.of_state(own), own, strict=True))
        renamed = [(plain, key) for plain, key in actual.items() if plain != key]
        parents = {plain.rpartition(".")[0]: key.rpartition(".")[0] for plain, key in renamed}

        def actual_key(key: Any) -> Any:
            parent, dot, name = str(key).rpartition(".")
            return actual.get(key, parents[parent] + dot + name if parent in parents else key)

        result: Any = OrderedDict((actual_key(key), value) for key, value in state.items())
        saved = getattr(state, "_metadata", None) or {}
        own_versions = getattr(own, "_metadata", None) or {}
        versions = {path: saved.get(self.names.of_path(path), entry) for path, entry in own_versions.items()}
        # PyTorch leaves that flag in a state dict that was once loaded with `assign=True`.
        result._metadata = {
            path: {name: value for name, value in entry.items() if name != "assign_to_params_buffers"}
            for path, entry in {**saved, **versions}.items()
        }
        return result

    def load(self, state: Any, *, is_partial: bool = False) -> list[str]:
        """Returns the differences that are left. With `is_partial`, what `state` lacks stays as it is."""
        was_on_meta = False
        for key, value in list(state.items()):
            tensor = self.tensors.get(key)
            if tensor is None or not is_torch(value, "Tensor"):
                continue
            was_on_meta = was_on_meta or tensor.is_meta
            if tensors.lacks_memory(tensor):
                if tensors.materialise(tensor, value):
                    state[key] = tensor.detach()
            elif tensor_subclasses.take_over(tensor, value):
                if self.custom_prefix_of(key) is None:
                    del state[key]  # its `copy_` might quantize it anew
            elif tensors.is_broadcast(tensor) and tensors.copy_into(tensor, value):
                # PyTorch refuses to copy into a broadcast tensor, but skips a copy of a tensor onto itself.
                state[key] = tensor
        own = self.module.state_dict()
        given = self.as_actual(state, own)
        if is_partial:  # some loaders need all their keys
            given.update((key, value) for key, value in own.items() if key not in given)
        untaken = call_loader(self.module, given)
        if was_on_meta:
            self._warn_of_meta_tensors()
        now = self.module.state_dict() if untaken else {}
        name = type(self.module).__qualname__
        return [
            f"the {name}'s load_state_dict does not take {key!r}, which has another value in the checkpoint"
            for key in untaken
            if key in given
            and given[key] is not own.get(key)
            and not (key in now and _is_same(given[key], now[key]))
        ]

    def _warn_of_meta_tensors(self) -> None:
        if left := [key for key, tensor in self.tensors.items() if tensor.is_meta]:
            warnings.warn(
                f"{len(left)} of the module's tensors were not restored, and are still on the meta device, "
                f"such as {left[0]!r}. Give them their values",
                stacklevel=1,
            )
