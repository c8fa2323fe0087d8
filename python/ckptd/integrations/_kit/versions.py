"""The oldest release of each framework that works. pyproject.toml declares the same. Newer ones are tried."""

import importlib.metadata
import re


def _numbers(version: str) -> list[int]:
    return [int(number) for number in re.findall(r"\d+", version)[:2]]


def require(adapter: str, **oldest: str) -> None:
    """Call it before importing the frameworks, whose missing names would hide the cause."""
    for package, needed in oldest.items():
        try:
            found = importlib.metadata.version(package)
        except importlib.metadata.PackageNotFoundError:
            continue  # a source tree has no metadata, and the import says if there is none of it
        if _numbers(found) < _numbers(needed):
            raise ImportError(
                f"{adapter} works with {package} {needed} and later, and {found} is installed. "
                f"`pip install 'ckptd[{adapter.rpartition('.')[2]}]'` upgrades it"
            )
