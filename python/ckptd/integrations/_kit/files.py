"""What the adapters share in keeping files beside a run."""

import json
import os
from collections.abc import Iterable
from pathlib import Path


def uuid_of(run: Path) -> str:
    return str(json.loads((run / "run.json").read_bytes())["uuid"])


def sync(paths: Iterable[Path]) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
