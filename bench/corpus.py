"""Real text that comes with every Python installation."""

import sysconfig
from pathlib import Path
from pydoc_data.topics import topics


def prose() -> str:
    """The language reference, in English."""
    return "\n".join(topics[name] for name in sorted(topics))


def source_code() -> str:
    """The top-level modules of the standard library."""
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    return "\n".join(module.read_text(encoding="utf-8", errors="replace") for module in modules)
