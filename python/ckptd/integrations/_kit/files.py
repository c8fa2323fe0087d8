"""For adapters that keep a run inside the framework's own folder, with small files that refer to it."""

import json
import os
from collections.abc import Iterable
from pathlib import Path

from ckptd import _native

RUN = "_ckptd"  # the run's name there. Hugging Face's `push_to_hub` leaves out names with a leading "_"


def uuid_of(run: Path) -> str:
    """A file records it, so that it is never taken to refer to another run of the same name."""
    return str(json.loads((run / "run.json").read_bytes())["uuid"])


def stems_from(run: Path, uuid: str) -> bool:
    """Whether it is that run, or `ckpt cp` made it from that run. A file that refers to one fits both."""
    fields = json.loads((run / "run.json").read_bytes())
    return uuid in (fields["uuid"], *fields.get("copied_from", ()))


def check_run_path(path: Path) -> None:
    """Raises for a part of a run, or a copy of only a part, and says what to open instead."""
    _native.check_run_path(os.fsencode(path))


def sync(paths: Iterable[Path]) -> None:
    """Makes files durable, or for directories, the names in them."""
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
