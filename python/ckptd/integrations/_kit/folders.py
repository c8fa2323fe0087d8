"""The folder that a framework names for a save. It holds a marker, which refers to a checkpoint of a run."""

import json
import os
from pathlib import Path
from typing import NamedTuple

from ckptd._core.history import CheckpointInfo
from ckptd.integrations._kit import files

MARKER = "ckptd.json"


class Marker(NamedTuple):
    call: str  # random, and also in the checkpoint's metadata. Empty if the marker is damaged
    step: int = -1
    run: str = f"../{files.RUN}"  # from the folder
    run_uuid: str = ""

    @classmethod
    def read(cls, folder: Path) -> "Marker | None":
        try:
            fields = json.loads((folder / MARKER).read_bytes())
            return cls(**{name: fields[name] for name in cls._fields if name != "run" or name in fields})
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (ValueError, KeyError, TypeError, PermissionError):
            return cls("")


def mark(folder: Path, run: Path, call: str, step: int) -> None:
    marker = Marker(call, step, os.path.relpath(run, folder), files.uuid_of(run))
    note = f"The state is in {marker.run}. Resume through ckptd, or take the weights with `ckpt export`."
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"{MARKER}.partial"
    partial.write_text(json.dumps({"note": note, "kind": "saved", **marker._asdict()}, indent=2) + "\n")
    partial.replace(folder / MARKER)


def has_extras(folder: Path) -> bool:
    """Whether a hook or the script has put files beside the marker."""
    return any(not name.startswith(MARKER) for name in os.listdir(folder))


def is_named(info: CheckpointInfo) -> bool:
    """Whether it was saved for a folder."""
    return isinstance(info.metadata, dict) and info.metadata.keys() >= {"call", "file"}


def folder_of(info: CheckpointInfo, run: Path) -> Path:
    return run.parent / str(info.metadata["file"])


def markers_near(run: Path, saves: list[CheckpointInfo]) -> dict[Path, Marker]:
    """Of the folders beside those of the saves, since one that the user has renamed keeps its checkpoint."""
    parents = {run.parent, *(folder_of(info, run).parent for info in saves)}
    paths = [path for parent in parents if parent.is_dir() for path in parent.iterdir() if path != run]
    return {path: marker for path in paths if (marker := Marker.read(path))}
