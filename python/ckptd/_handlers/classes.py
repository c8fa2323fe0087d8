"""How a checkpoint names a Python class, and what a restore makes of that name."""

from typing import Any

from ckptd._core.frameworks import imported


def class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def find_class(name: str) -> type | None:
    """Looks among the imported modules only, since an import would run code that the checkpoint chose."""
    module, _, qualified = name.partition(":")
    found: Any = imported(module)
    for part in qualified.split("."):
        found = getattr(found, "__dict__", {}).get(part)
    return found if isinstance(found, type) else None


def short_name(name: str) -> str:
    return name.partition(":")[2].rpartition(".")[2]


def renamed(cls: type, name: str) -> type:
    """Gives a substitute the full name of the class that it replaces, so that a later save keeps it."""
    cls.__module__, _, cls.__qualname__ = name.partition(":")
    return cls
