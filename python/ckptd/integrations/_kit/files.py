"""For adapters that keep a run inside the framework's own folder, with small files that refer to it."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

RUN = "_ckptd"  # the run's name there. Hugging Face's `push_to_hub` leaves out names with a leading "_"


def uuid_of(run: Path) -> str:
    """A file records it, so that it is never taken to refer to another run of the same name."""
    return str(json.loads((run / "run.json").read_bytes())["uuid"])


def sync(paths: Iterable[Path]) -> None:
    """Makes files durable, or for directories, the names in them."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
