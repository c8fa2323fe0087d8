"""Keeps the caller of `dcp.async_save` waiting for the capture, so that nothing need be copied before it."""

import threading
from collections.abc import Callable
from concurrent.futures import Future

from ckptd._errors import Error

_PATIENCE_S = 120


class Handover:
    """Serves one save. DCP's thread plans it, and the caller's captures, on its own device and stream."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._begun = threading.Event()
        self._serving = threading.Event()
        self._asked = threading.Event()
        self._capture: Callable[[], None] = lambda: None
        self._outcome: Future[None] = Future()

    def begin(self) -> None:
        """On DCP's thread, before it does anything that may fail."""
        self._thread = threading.current_thread()
        self._begun.set()
        if not self._serving.wait(_PATIENCE_S):
            raise Error("this PyTorch's async_save did not wait for the capture. Use dcp.save")

    def call(self, capture: Callable[[], None]) -> None:
        """On DCP's thread."""
        self._capture = capture
        self._asked.set()
        self._outcome.result()

    def refuse(self, error: Error) -> None:
        def fail() -> None:
            raise error

        self._capture = fail
        self._asked.set()
        self._begun.set()

    def serve(self) -> None:
        """On the caller's thread. It outlasts DCP's, whose collectives thus never meet those of training."""
        self._serving.set()
        try:
            if not self._begun.wait(_PATIENCE_S):
                raise Error("dcp.async_save did not begin to save. Its future may say why")
            while not self._asked.wait(0.02):
                if self._thread is None or not self._thread.is_alive():
                    return  # the future has the error
            self._capture()
        except BaseException as error:
            self._outcome.set_exception(error)
            raise
        self._outcome.set_result(None)
        if self._thread is not None:
            self._thread.join()
