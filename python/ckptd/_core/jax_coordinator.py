"""The ranks' reductions, through the key-value store of JAX's coordinator."""

import array
import itertools
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any

_jax_groups = itertools.count()


class JaxReduce:
    """The coordinator has only blocking reads, so a thread makes them, in order."""

    _TIMEOUT_MS = 24 * 3600 * 1000  # the native code keeps the deadlines

    def __init__(self, coordinator: Any) -> None:
        self._rounds: queue.SimpleQueue[tuple[bytes, Future[bytes]] | None] = queue.SimpleQueue()
        arguments = (coordinator, f"ckptd/{next(_jax_groups)}", self._rounds)
        threading.Thread(target=self._serve, args=arguments, daemon=True).start()

    def __del__(self) -> None:
        self._rounds.put(None)

    def __call__(self, values: bytes) -> Callable[[], bytes | None]:
        future: Future[bytes] = Future()
        self._rounds.put((values, future))
        return lambda: future.result() if future.done() else None

    @classmethod
    def _serve(cls, coordinator: Any, prefix: str, rounds: Any) -> None:
        client, rank = coordinator.client, coordinator.process_id

        def read(key: str) -> bytes:
            return bytes(client.blocking_key_value_get_bytes(key, cls._TIMEOUT_MS))

        for number, (values, future) in enumerate(iter(rounds.get, None)):
            try:
                if rank == 0:
                    others = [
                        read(f"{prefix}/{number}/{other}") for other in range(1, coordinator.num_processes)
                    ]
                    rows = [array.array("q", row) for row in (values, *others)]
                    result = array.array("q", map(max, *rows)).tobytes()
                    client.key_value_set_bytes(f"{prefix}/{number}/all", result)
                    client.key_value_delete(f"{prefix}/{number - 1}/")  # every rank is past it
                else:
                    client.key_value_set_bytes(f"{prefix}/{number}/{rank}", values)
                    result = read(f"{prefix}/{number}/all")
                future.set_result(result)
            except Exception as error:
                future.set_exception(error)
