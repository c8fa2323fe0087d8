"""The wrappers that PyTorch puts around modules, and the prefixes that they add to keys.

Keys are stored without them, so that a checkpoint loads however the model is compiled or distributed.
"""

from typing import Any

from ckptd._core.frameworks import is_torch

# Of torch.compile and of activation checkpointing, which may wrap any submodule. DDP's "module." is not
# among them, since a model may have a submodule of that name: `unwrapped` removes it, by the wrapper's type.
_INNER_PREFIXES = ("_orig_mod.", "_checkpoint_wrapped_module.")


def unwrapped(value: Any) -> Any:
    """The module within any wrappers of DDP, DataParallel and torch.compile. Anything else stays as it is."""
    while is_torch(value, "nn.Module"):
        if is_torch(value, "nn.parallel.DistributedDataParallel") or is_torch(value, "nn.DataParallel"):
            value = value.module
        elif type(value).__name__ == "OptimizedModule":
            value = value._orig_mod
        else:
            break
    return value


def without_prefixes(key: str) -> str:
    """A key of an unwrapped module, as it would be if none of its submodules were wrapped either."""
    for prefix in _INNER_PREFIXES:
        key = key.replace(prefix, "")
    return key
