"""Gives the optimizers in PyTorch's files the form in which a restore matches them to parameters."""

from collections.abc import Iterator
from typing import Any


def is_optimizer(node: Any) -> bool:
    groups = node.get("param_groups") if isinstance(node, dict) else None
    return (
        isinstance(groups, list)
        and all(isinstance(group, dict) and isinstance(group.get("params"), list) for group in groups)
        and isinstance(node.get("state", {}), dict)
    )


def _dicts(node: Any, prefix: str) -> Iterator[tuple[str, dict[Any, Any]]]:
    if isinstance(node, dict):
        yield prefix, node
    if isinstance(node, dict | list | tuple) and not is_optimizer(node):
        for key, child in node.items() if isinstance(node, dict) else enumerate(node):
            yield from _dicts(child, f"{prefix}{key}.")


def mend_optimizers(tree: Any, under: str) -> None:
    """PyTorch names a parameter within its module, and ckptd within the state, where `tree` is `under`."""
    dicts = list(_dicts(tree, "".join(f"{level}." for level in under.split("/") if level)))
    for _, optimizer in dicts:
        if not is_optimizer(optimizer):
            continue
        keys = [key for group in optimizer["param_groups"] for key in group["params"]]
        # A moving average has the model's keys too.
        owners = [prefix for prefix, module in dicts if all(key in module for key in keys)]
        owner = min(owners, key=lambda prefix: not f".{prefix}".endswith(".model."), default="model.")
        # DCP turns every key into text, and drops a dict that is empty.
        new = {str(key): owner + key if isinstance(key, str) else key for key in keys}
        optimizer["state"] = {
            new.get(str(key), key): item for key, item in optimizer.get("state", {}).items()
        }
        for group in optimizer["param_groups"]:
            group["params"] = [new[str(key)] for key in group["params"]]
