"""An open run."""

import os
import sys
import warnings
import weakref
from collections import deque
from collections.abc import Iterable, Mapping
from pathlib import Path
from types import TracebackType
from typing import Any

from ckptd import _native, _overlap
from ckptd._core import group as groups
from ckptd._core.arguments import to_json, to_toml, whole_number
from ckptd._core.errors import Error, with_warnings
from ckptd._core.frameworks import imported
from ckptd._core.history import CheckpointInfo, PathLike, RunHistory, Step, info_from
from ckptd._core.metrics import Reading
from ckptd._core.programs import daemon_program
from ckptd._core.shards import DeviceMesh
from ckptd._handlers.pack import Packer
from ckptd._output import RunOutput
from ckptd._restore import Request, Restored


def _close_and_warn(client: _native.Client, abandon: bool) -> None:
    try:
        with_warnings(client.close, abandon)
    except Error as error:
        warnings.warn(f"closing the run failed: {error}", stacklevel=3)


def _close_forgotten(client: _native.Client, among_ranks: bool) -> None:
    """For a handle that is collected, or still open at exit. Python notes the exception that ends it."""
    _close_and_warn(client, abandon=among_ranks and hasattr(sys, "last_value"))


class Save:
    """What `Checkpointer.save` returns: a handle on one snapshot."""

    def __init__(self, native: _native.Save) -> None:
        self._native = native

    @property
    def skipped(self) -> bool:
        """Whether nothing was captured, because the ring had no room. Never true with `persist=True`."""
        return self._native.skipped

    @property
    def alarms(self) -> list[str]:
        """The names of the alarms that this save raised, such as "loss_spike", gravest first.

        They are alike on all ranks. With several ranks they come one save late.
        """
        return self._native.alarms

    def wait(self, timeout: float | None = None) -> CheckpointInfo:
        """Has this snapshot written to disk, waits until it is durable, and returns its `CheckpointInfo`.

        Call it before the next `save`, or save with `persist=True`: otherwise a newer snapshot may have
        replaced this one, and it raises. So it does for a skipped snapshot, and after `timeout` seconds.
        """
        return info_from(self._native.wait(timeout))


class Checkpointer:
    """An open run, to which a training job saves and from which it resumes. Use it in a `with` block.

    It creates the run if need be, and starts a daemon if none is running. A run that another live job has
    open is refused. Opening it again in the same process closes the older handle.

    - `directory`: where the run's checkpoints are kept.
    - `config`: a TOML file, or a dict of the same shape, such as `{"retention": {"keep_last": 3}}`.
    - `run_id`: the run's name. It must be given if the config has a remote.
    - `settings`: hyper-parameters to record. A resume with other settings warns, and says what differs.
    - `fresh`: allows saving into a run that has checkpoints without restoring first. They stay until
      retention removes them.
    - `rank`, `world_size`: found by themselves under torch.distributed and JAX. Pass `world_size=1` to save
      from one rank alone.
    - `group`: the torch.distributed process group that saves, if that is not all ranks.
    - `allow_pickle`: pickles values of types that ckptd does not know, and unpickles them at a restore.
      Unpickling runs code from the checkpoint.

    All ranks open the run together, and call `save`, `restore`, `should_checkpoint` and `finish` together.
    """

    def __init__(
        self,
        directory: PathLike,
        *,
        config: PathLike | Mapping[str, Any] | None = None,
        run_id: str | None = None,
        settings: Any = None,
        fresh: bool = False,
        rank: int | None = None,
        world_size: int | None = None,
        group: Any = None,
        allow_pickle: bool = False,
    ) -> None:
        if not isinstance(config, str | os.PathLike | Mapping | None):
            raise Error(f"config must be a TOML file's path or a dict, not a {type(config).__qualname__}")
        self._place = groups.join(rank, world_size, group)
        self._client = with_warnings(
            _native.open,
            os.fsencode(directory),
            b"" if config is None or isinstance(config, Mapping) else os.fsencode(config),
            to_toml(config) if isinstance(config, Mapping) else "",
            "" if run_id is None else str(run_id),
            to_json(settings, "settings", lenient=True),
            bool(fresh),
            self._place.rank,
            self._place.world_size,
            self._place.reduce,
            self._place.connect,
            self._place.timeout_s,
            daemon_program(),
        )
        self._allow_pickle = allow_pickle
        self._mesh: DeviceMesh | None = None
        self._late: deque[tuple[int, Reading]] = deque(maxlen=64)
        weakref.finalize(self, _close_forgotten, self._client, self._place.reduce is not None)
        if self._client.overlaps and imported("torch") is not None:
            _overlap.install_hooks()

    def save(
        self,
        step: int,
        state: Any,
        *,
        metrics: Mapping[str, Any] | None = None,
        metadata: Any = None,
        persist: bool = False,
    ) -> Save:
        """Takes a snapshot of `state`: copies it into shared memory, where it outlives this process.

        The state may change as soon as this returns. The policy decides whether the snapshot is also written
        to disk. If an earlier write has failed, its error is raised here, after the copy.

        - `step`: the training step that has just been completed.
        - `state`: usually a dict of the model, the optimizer and whatever else a resume needs.
        - `metrics`: numbers, lists of numbers or tensors, by name. "loss" ranks checkpoints, and is watched.
        - `metadata`: anything JSON-like, to be kept with the checkpoint.
        - `persist`: demands that this snapshot is written. It does not wait for that: `Save.wait` does.
        """
        step, reading = whole_number(step, "step"), Reading(metrics)
        self._observe_arrivals()
        late = reading.late if reading.has_late else None
        described = to_json(metadata, "metadata")
        packer = self._packer(state)
        packer.guard = _overlap.Guard() if self._client.overlaps else None
        try:
            native = with_warnings(
                self._client.save, step, state, packer, reading.known, late, described, bool(persist), False
            )
        finally:  # an earlier write's error comes with this snapshot under way
            if packer.guard is not None and packer.guard.ranges:
                _overlap.fence_before_next_step(self._client)
        self._mesh = packer.mesh
        if late and native.skipped:
            self._late.append((step, reading))
        return Save(native)

    def fence(self) -> None:
        """Waits for a snapshot that is being copied in the background, and raises if it had to be dropped.

        With `capture = "overlap"`, call it before anything but an optimizer's step writes the parameters.
        """
        self._client.fence()

    def reserve(self, state: Any) -> None:
        """Prepares the shared memory in the background, so that the first `save` is as quick as later ones.

        `restore(state)` does the same. Warns if the memory budget holds fewer snapshots than `ring.slots`.
        """
        with_warnings(self._client.reserve, state, self._packer(state))

    @property
    def _history(self) -> RunHistory:
        """Under the run's present name, which a rename changes."""
        return RunHistory(os.fsdecode(self._client.directory))

    def _packer(self, state: Any) -> Packer:
        among_ranks = self._place.reduce is not None
        return Packer(state, allow_pickle=self._allow_pickle, target=False, among_ranks=among_ranks)

    def restore(
        self, into: Any = None, *, step: Step = None, keys: Iterable[str] | None = None, strict: bool = True
    ) -> Restored | None:
        """Loads the newest whole state, from memory if it can. Returns None if the run is new.

        - `into`: the state to fill in place, as it is passed to `save`. Without it, a new tree is built.
        - `step`: a number, a `CheckpointInfo`, "best" or "healthy", in place of the newest.
        - `keys`: path prefixes such as `["model/lm_head"]`, to read only those parts.
        - `strict`: if keys, shapes or dtypes differ, `StateMismatch` is raised before anything is changed.
          With False, it warns and loads the rest.

        If the newest checkpoint is damaged and no step was named, it warns and takes the one before.
        """
        request = Request(into, step, keys, strict, self._allow_pickle, self._place)
        result = with_warnings(self._client.restore, request)
        if not request.keys:  # a look at a part does not interrupt training
            self._late.clear()
        return request.complete(result) if result else None

    def rollback(self, into: Any) -> Restored:
        """Restores the newest state from before the last trouble with the loss, the gradients or replicas.

        Call it on all ranks when `Save.alarms` names such an alarm, and train on from the step after the
        result's. It fills `into` in place, from memory where it can, and arms the alarms again. If trouble
        comes back no later than before, it goes further back. It raises, and changes nothing, when there has
        been no trouble or no earlier state is left.
        """
        request = Request(into, None, None, True, self._allow_pickle, self._place)
        # It always warns, and a filter that makes that an error must not leave the state half filled.
        return with_warnings(self._roll_back, request)

    def _roll_back(self, request: Request) -> Restored:
        self._observe_arrivals()
        result = self._client.rollback(request)
        self._late.clear()
        return request.complete(result)

    def stats(self) -> dict[str, float]:
        """This rank's figures since it opened the run, as a flat dict for a tracker. It waits for nothing.

        The keys are `saves`, `skips`, `stall_seconds`, `last_stall_seconds`, `stall_share`, `steps_at_risk`,
        `checkpoints`, `bytes_written`, `bytes_spared`, `alarms` and `rollbacks`.
        """
        return self._client.stats()

    def should_checkpoint(self, step: int, metrics: Mapping[str, Any] | None = None) -> bool:
        """Whether a snapshot is worth taking now, for loops in which one at every step would cost too much.

        It is true when the schedule, the timer or an alarm wants this step, or when another snapshot fits
        into `policy.overhead`. Metrics that are on a GPU count in a later call, once they have arrived.
        """
        step, reading = whole_number(step, "step"), Reading(metrics)
        if reading.has_late:
            self._late.append((step, reading))
        self._observe_arrivals()
        return with_warnings(self._client.should_checkpoint, step, reading.known)

    def _observe_arrivals(self) -> None:
        while self._late and self._late[0][1].has_arrived():
            step, reading = self._late.popleft()
            self._client.observe(step, reading.late())

    def latest(self) -> CheckpointInfo | None:
        """The newest durable checkpoint, or None if there is none."""
        native = self._client.latest()
        return info_from(native) if native else None

    def history(self) -> list[CheckpointInfo]:
        """The durable checkpoints, oldest first, with those that only the remote has."""
        return [info_from(native) for native in self._client.history()]

    def flush(self, timeout: float | None = None) -> None:
        """Waits until all that was due to be written is durable, and retention has run.

        It also waits for the newest snapshot's copies on other nodes. It raises after `timeout` seconds.
        """
        with_warnings(self._client.flush, timeout)

    def close(self) -> None:
        """Makes the newest snapshot durable, waits for any upload, and lets other jobs open the run.

        It raises any error that has not been raised yet. Leaving the `with` block calls it.
        """
        # In a `finally` or an `except`, the cause may be a rank that is lost.
        with_warnings(self._client.close, False, alone=isinstance(sys.exc_info()[1], Exception))

    def finish(self, step: int | None = None, state: Any = None) -> RunOutput:
        """Ends the training: makes the final state durable, closes the run and marks it as finished.

        Without arguments, the newest snapshot is the final state.
        """
        if (step is None) != (state is None):
            raise Error("finish takes both the final step and the final state, or neither")
        if step is not None:
            packer = self._packer(state)
            self._client.save(whole_number(step, "step"), state, packer, {}, None, "null", True, True)
            self._mesh = packer.mesh
        path = Path(os.fsdecode(with_warnings(self._client.finish)[1]))
        output = RunOutput(
            history=self._history,
            checkpoint_path=path,
            state=state,
            mesh=self._mesh,
            allow_pickle=self._allow_pickle,
        )
        output._client = self._client
        return output

    def __enter__(self) -> "Checkpointer":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if error is None or (isinstance(error, SystemExit) and not error.code):
            with_warnings(self._client.close, False)
        else:
            _close_and_warn(self._client, abandon=True)  # a second error must not hide the first
