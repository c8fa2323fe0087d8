"""What a run has committed."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from ckptd import _native

PathLike = str | os.PathLike[str]


@dataclass(frozen=True)
class CheckpointInfo:
    step: int
    attempt: int
    time: float
    """Of the capture, in seconds since the Unix epoch."""
    path: Path | None
    """None for a snapshot that is not durable yet."""
    reason: str
    """scheduled, demanded, closing, timed, health or emergency."""
    detail: str
    metrics: dict[str, Any]
    metadata: Any
    raw_bytes: int
    written_bytes: int
    is_differential: bool
    bases: list[str]
    """The names of the checkpoints that wrote the chunks which this one shares."""
    validated: bool
    temporary: bool
    pinned: bool
    healthy: bool
    checksum: str


Step = int | CheckpointInfo | Literal["best", "healthy"] | None


def info_from(native: tuple[str, bytes]) -> CheckpointInfo:
    """From the native code's JSON and path. A metric that is not finite comes as text."""
    fields = json.loads(native[0])
    fields["path"] = Path(os.fsdecode(native[1])) if native[1] else None
    fields["metrics"] = {
        name: [float(item) for item in value] if isinstance(value, list) else float(value)
        for name, value in fields["metrics"].items()
    }
    return CheckpointInfo(**fields)


class RunHistory:
    """A handle on a run's checkpoints. It reads the directory at each call, and needs no daemon."""

    def __init__(self, directory: PathLike) -> None:
        self.directory = Path(directory).absolute()

    def history(self) -> list[CheckpointInfo]:
        """Oldest first."""
        return [info_from(native) for native in _native.history(os.fsencode(self.directory))]

    def latest(self) -> CheckpointInfo | None:
        native = _native.latest(os.fsencode(self.directory))
        return info_from(native) if native else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RunHistory) and other.directory == self.directory

    def __hash__(self) -> int:
        return hash(self.directory)

    def __repr__(self) -> str:
        return f"RunHistory({str(self.directory)!r})"
