"""Keeps the caller of `dcp.async_save` waiting for the capture, so that nothing need be copied before it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from torch.distributed.checkpoint.api import CheckpointException

from ckptd._errors import Error
from ckptd.integrations._kit.frames import locals_of_caller

_PATIENCE_S = 120
_UNSUPPORTED = "this PyTorch's async_save does not wait for the capture. Use dcp.save"


def _future_of_async_save() -> Future[Any]:
    """Only it shows that the save failed in a planner or on another rank, and no hook is given it."""
    for value in locals_of_caller("torch.distributed.checkpoint.state_dict_saver", "async_save").values():
        if isinstance(value, Future):
            return value
    raise Error(_UNSUPPORTED)


def _describe(failure: BaseException) -> str:
    if not isinstance(failure, CheckpointException):
        return f"dcp.async_save failed: {failure}"
    rank = min(failure.failures)
    return f"dcp.async_save failed on rank {rank}: {failure.failures[rank][0]}"


class Handover:
    """Serves one save. DCP's thread plans it, and the caller's captures, on its own device and stream."""

    def __init__(self) -> None:
        self.has_ended = False
        self._serving = threading.Event()
        self._asked_or_ended = threading.Event()
        self._capture: Callable[[], None] = lambda: None
        self._outcome: Future[None] = Future()

    def begin(self) -> None:
        """On DCP's thread, before it reads the state."""
        if not self._serving.wait(_PATIENCE_S):
            raise Error(_UNSUPPORTED)

    def call(self, capture: Callable[[], None]) -> None:
        """On DCP's thread."""
        self._capture = capture
        self._asked_or_ended.set()
        self._outcome.result()

    def serve(self) -> None:
        """On the caller's thread, within `async_save`. It raises on every rank if the save fails on any.

        It outlasts DCP's thread, whose collectives thus never meet those of training.
        """
        self._serving.set()
        save: Future[Any] | None = None
        try:
            save = _future_of_async_save()
            wake = self._asked_or_ended.set  # through `self`, the future would keep the state alive
            save.add_done_callback(lambda _: wake())
            self._asked_or_ended.wait()
            self._capture()
        except BaseException as error:
            self._outcome.set_exception(error)
            if save is None or not isinstance(error, Exception):  # an interrupt waits for nobody
                raise
        else:
            self._outcome.set_result(None)
        of_any_rank = save.exception()
        self.has_ended = True
        if (failure := self._outcome.exception() or of_any_rank) is not None:
            raise Error(_describe(failure)) from failure
