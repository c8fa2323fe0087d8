"""The wrappers that PyTorch puts around modules, and the prefixes that they add to keys.

Keys are stored without them, so that a checkpoint loads however the model is compiled or distributed.
"""

import functools
from collections import OrderedDict
from collections.abc import Mapping
from typing import Any

from ckptd._core.frameworks import is_torch

# Of torch.compile and of activation checkpointing, which may wrap any submodule. DDP's "module" is not
# among them, since a model may have a submodule of that name. Only the wrapper's type tells those apart.
_INNER_NAMES = ("_orig_mod", "_checkpoint_wrapped_module")
_PARALLEL_NAME = "module"


def _is_parallel(module: Any) -> bool:
    return is_torch(module, "nn.parallel.DistributedDataParallel") or is_torch(module, "nn.DataParallel")


def _may_have_prefix(text: str) -> bool:
    return "_orig_mod." in text or "module." in text


def unwrapped(value: Any) -> Any:
    """The module within any wrappers of DDP, DataParallel and torch.compile. Anything else stays as it is."""
    while is_torch(value, "nn.Module"):
        if _is_parallel(value):
            value = value.module
        elif type(value).__name__ == "OptimizedModule":
            value = value._orig_mod
        else:
            break
    return value


def _without(names: tuple[str, ...], key: str) -> str:
    if not _may_have_prefix(key):
        return key
    *path, last = key.split(".")
    return ".".join([*(name for name in path if name not in names), last])


def without_prefixes(key: str) -> str:
    """Without those that show in the key itself, which DDP's does not."""
    return _without(_INNER_NAMES, key)


def without_likely_prefixes(key: str) -> str:
    """For a key from another model, where any "module." may be DDP's."""
    return _without((*_INNER_NAMES, _PARALLEL_NAME), key)


class PlainNames:
    """The keys of an unwrapped module, as they would be if none of its submodules were wrapped either."""

    def __init__(self, module: Any) -> None:
        self._module = module

    @functools.cached_property
    def _parallel_prefixes(self) -> set[str]:
        modules = self._module.named_modules(remove_duplicate=False)
        return {without_prefixes(f"{path}.") for path, module in modules if _is_parallel(module)}

    def of_key(self, key: Any) -> Any:
        if not isinstance(key, str) or not _may_have_prefix(key):
            return key
        kept, prefix = [], ""
        for name in without_prefixes(key).split("."):
            if name != _PARALLEL_NAME or prefix not in self._parallel_prefixes:
                kept.append(name)
            prefix += f"{name}."
        return ".".join(kept)

    def of_path(self, path: str) -> str:
        """For a submodule's name."""
        return str(self.of_key(f"{path}.")[:-1])

    def of_state(self, state: Any) -> Any:
        """A state dict with such keys. It stays as it is if two of them would be the same."""
        if not isinstance(state, Mapping) or not _may_have_prefix(" ".join(map(str, state))):
            return state
        plain: Any = OrderedDict((self.of_key(key), value) for key, value in state.items())
        if len(plain) < len(state) or plain.keys() == state.keys():
            return state
        if (versions := getattr(state, "_metadata", None)) is not None:
            plain._metadata = OrderedDict((self.of_path(path), entry) for path, entry in versions.items())
        return plain
