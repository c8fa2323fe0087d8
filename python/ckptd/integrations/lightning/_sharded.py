"""What the Trainer's and Fabric's strategies share when each rank captures its own shards."""

from pathlib import Path
from typing import Any, NamedTuple

from ckptd._core.group import place_of_reader
from ckptd._core.history import CheckpointInfo
from ckptd.integrations._kit import checkpointers, objects
from ckptd.integrations.lightning import _folders, _pointers


class Found(NamedTuple):
    info: CheckpointInfo
    folder: _folders.Folder | None  # None for a checkpoint that is read from disk

    def read(self, into: dict[str, Any], keys: list[str] | None, strict: bool) -> dict[str, Any]:
        """The objects within it are still encoded."""
        wanted: dict[str, Any] = {"into": objects.encode(into), "keys": keys, "strict": strict}
        if self.folder is None:
            place = place_of_reader(None, None)
            return dict(checkpointers.load_checkpoint(self.info, place, lambda _: "cpu", **wanted))
        restored = self.folder.checkpointer.restore(step=self.info, **wanted)
        assert restored is not None
        self.folder.last_step = restored.step
        return dict(restored.state)


def find(strategy: Any, path: Path | None, folder: _folders.Folder | None) -> Found | None:
    """The sharded checkpoint of a file, if it has one. Through the open `folder`, it may come from memory."""
    if path is None:
        return None
    if folder is not None:
        saves = folder.saves()
        pointer = strategy.broadcast(_pointers.Pointer.read(path))
        own = [info for info in saves if pointer and info.metadata["token"] == pointer.token]
        if own and own[0].metadata["sharded"]:
            return Found(own[0], folder)
    info = _pointers.locate(path)
    return Found(info, None) if info and info.metadata["sharded"] else None


def root_of(strategy: Any, path: Path | None) -> Path | None:
    """The folder whose run a file points into. All ranks call this together."""
    pointer = _pointers.Pointer.read(path) if path else None
    run = pointer.run_of(path) if pointer and path else None
    root: Path | None = strategy.broadcast(run.parent if run and run.is_dir() else None)
    return root
