"""The run in the directory of a Ray Train experiment."""

import numbers
import uuid
import warnings
from collections.abc import Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

import ray.train

from ckptd import _checkpointer
from ckptd._core.errors import Error
from ckptd._restore import Restored
from ckptd.integrations._kit import checkpointers, folders, named_saves, options, ranks
from ckptd.integrations._kit.files import RUN


class Checkpointer(_checkpointer.Checkpointer):
    """`ckptd.Checkpointer` for the workers of a TorchTrainer, which all open it in their training function.

    The options are `config` (a dict), `run_id`, `settings` and `allow_pickle`.
    """

    def __init__(self, **ckptd_options: Any) -> None:
        context = ray.train.get_context()
        storage = context.get_storage()
        if storage.storage_filesystem.type_name != "local":
            raise Error(
                "ckptd needs a storage_path on a mounted file system. "
                "To reach object storage too, give its config a remote"
            )
        if context.get_world_size() != ranks.job_size():
            raise Error("ckptd's ranks talk over torch.distributed, which these workers have not set up")
        given = options.checked(ckptd_options, "The calls of report, and Ray's CheckpointConfig,")
        given["config"] = options.with_retention(given["config"], options.REMOTE_KEEP_LAST)
        self._experiment = Path(storage.experiment_fs_path).resolve()
        super().__init__(self._experiment / RUN, world_size=ranks.job_size(), **given)
        self._named = named_saves.NamedSaves(self)

    def report(self, step: int, state: Any, metrics: Mapping[str, Any]) -> _checkpointer.Save:
        """`ray.train.report` with a checkpoint. The save becomes durable, and lives until Ray removes it."""
        # Ray takes two reports of one path for one checkpoint, and a step is done again after a restart.
        folder = self._experiment / f"checkpoint_{step:06d}_{uuid.uuid4().hex[:8]}"
        known = {name: value for name, value in metrics.items() if isinstance(value, numbers.Real)}
        saved = self._named.save(folder, step, state, {}, known)
        checkpoint = ray.train.Checkpoint.from_directory(folder) if ranks.is_first() else None
        ray.train.report(
            {**checkpointers.stats_to_log(self), **metrics},
            checkpoint,
            checkpoint_upload_mode=ray.train.CheckpointUploadMode.NO_UPLOAD,
        )
        return saved

    def restore(self, into: Any = None, **arguments: Any) -> Restored | None:
        """The newest state, even if it was never reported. It warns if only Ray's own checkpoints exist."""
        restored = super().restore(into, **arguments)
        own = None if restored else ray.train.get_checkpoint()
        if own and folders.Marker.read(Path(own.path)) is None:
            warnings.warn(
                f'"{own.path}" was not saved through ckptd. Load it once as you did before', stacklevel=2
            )
        return restored

    def close(self) -> None:
        self._named.stop(waits=True)
        super().close()

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        self._named.stop(waits=error is None)
        super().__exit__(kind, error, traceback)
