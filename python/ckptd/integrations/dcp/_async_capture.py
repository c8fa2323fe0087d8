"""Keeps the caller of `dcp.async_save` waiting for the capture, so that nothing need be copied before it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

from torch.distributed.checkpoint.api import CheckpointException

from ckptd._core.errors import Error
from ckptd.integrations.dcp import _compat

_CALLER_TIMEOUT_S = 120


def _describe(failure: BaseException) -> str:
    if not isinstance(failure, CheckpointException):
        return f"dcp.async_save failed: {failure}"
    rank = min(failure.failures)
    return f"dcp.async_save failed on rank {rank}: {failure.failures[rank][0]}"


class AsyncCapture:
    """Joins the two threads of one `async_save`.

    DCP's thread plans the save. The caller's thread then runs the capture, since its CUDA device and stream
    are those that the state was computed on.
    """

    def __init__(self) -> None:
        self.has_ended = False
        self._caller_is_waiting = threading.Event()
        self._submitted_or_ended = threading.Event()
        self._capture: Callable[[], None] = lambda: None
        self._outcome: Future[None] = Future()

    def wait_for_caller(self) -> None:
        """On DCP's thread, before it reads the state: the caller can then no longer change it."""
        if not self._caller_is_waiting.wait(_CALLER_TIMEOUT_S):
            raise Error(_compat.UNSUPPORTED_ASYNC_SAVE)

    def submit(self, capture: Callable[[], None]) -> None:
        """On DCP's thread: has the caller's thread run `capture`, and waits for it."""
        self._capture = capture
        self._submitted_or_ended.set()
        self._outcome.result()

    def run(self) -> None:
        """On the caller's thread, within `async_save`. It raises on every rank if the save fails on any.

        It returns only when DCP's thread is done, so that DCP's collectives never meet those of training.
        """
        self._caller_is_waiting.set()
        save: Future[Any] | None = None
        try:
            save = _compat.future_of_async_save()
            wake = self._submitted_or_ended.set  # through `self`, the future would keep the state alive
            save.add_done_callback(lambda _: wake())
            self._submitted_or_ended.wait()
            self._capture()
        except BaseException as error:
            self._outcome.set_exception(error)
            if save is None or not isinstance(error, Exception):  # Ctrl-C must not wait for other ranks
                raise
        else:
            self._outcome.set_result(None)
        failure_of_any_rank = save.exception()
        self.has_ended = True
        if (failure := self._outcome.exception() or failure_of_any_rank) is not None:
            raise Error(_describe(failure)) from failure
