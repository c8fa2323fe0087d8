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
    """What is known about one checkpoint. Pass it as `step` to restore exactly that one.

    - `step`: the step at which it was saved.
    - `attempt`: which start of the job saved it. Going back to an older step begins a new attempt too.
    - `time`: when it was captured, in seconds since the Unix epoch.
    - `path`: its folder within the run, or None for a snapshot that is not durable yet.
    - `reason`: why it was written: "scheduled", "demanded", "closing", "timed", "health" or "emergency".
    - `detail`: that reason in words.
    - `metrics`, `metadata`: as they were passed to `save`.
    - `raw_bytes`, `written_bytes`: the size of the state, and what this checkpoint added on disk.
    - `is_differential`: whether it uses data that earlier checkpoints wrote.
    - `bases`: the names of those checkpoints. They can be removed without harm to this one.
    - `validated`: whether it was read back before it was committed, as `storage.validate` says.
    - `temporary`: whether it is normally removed once there is a newer one.
    - `pinned`: whether `ckpt pin` keeps it.
    - `healthy`: false if its loss is not finite, or a tensor has turned to NaN or infinity.
    - `checksum`: covers the state's structure and every byte of its tensors.
    """

    step: int
    attempt: int
    time: float
    path: Path | None
    reason: str
    detail: str
    metrics: dict[str, Any]
    metadata: Any
    raw_bytes: int
    written_bytes: int
    is_differential: bool
    bases: list[str]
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
    """Lists the checkpoints of the run in `directory`. Each call reads the disk, and needs no daemon."""

    def __init__(self, directory: PathLike) -> None:
        self.directory = Path(directory).absolute()

    def history(self) -> list[CheckpointInfo]:
        """The checkpoints on disk, oldest first."""
        return [info_from(native) for native in _native.history(os.fsencode(self.directory))]

    def latest(self) -> CheckpointInfo | None:
        """The newest checkpoint on disk, or None if there is none."""
        native = _native.latest(os.fsencode(self.directory))
        return info_from(native) if native else None

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RunHistory) and other.directory == self.directory

    def __hash__(self) -> int:
        return hash(self.directory)

    def __repr__(self) -> str:
        return f"RunHistory({str(self.directory)!r})"
