"""Orbax at its defaults, which compress. It saves JAX's arrays, and restores into new ones."""

import os
import time
from pathlib import Path
from typing import Any

from bench.peers import Peer, empty
from bench.training import State

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU


class Orbax:
    def __init__(self, directory: Path, device: str) -> None:
        # Slow to import, and JAX's threads should not be there in the other parts.
        import jax
        import orbax.checkpoint

        self._jax = jax
        # Without its CUDA plug-in, JAX has only the host, which spares Orbax a copy.
        self._device = jax.devices("cpu" if device == "cpu" else None)[0]
        self.name = "Orbax" if device == "cpu" or self._device.platform != "cpu" else "Orbax, on the host"
        self._checkpointer = orbax.checkpoint.StandardCheckpointer()
        self.peer = Peer(directory, self._save, self._load, self._convert)

    def stall(self, state: State) -> float:
        own = self._convert(state)
        empty(self.peer.directory)
        start = time.perf_counter()
        self._checkpointer.save(self.peer.directory / "state", own)
        seconds = time.perf_counter() - start
        self._checkpointer.wait_until_finished()
        return seconds

    def _convert(self, state: State) -> Any:
        arrays = {name: self._jax.device_put(t.cpu().numpy(), self._device) for name, t in state.items()}
        return self._jax.block_until_ready(arrays)

    def _save(self, own: Any, directory: Path) -> None:
        self._checkpointer.save(directory / "state", own)
        self._checkpointer.wait_until_finished()

    def _load(self, into: State, directory: Path) -> None:
        place = self._jax.sharding.SingleDeviceSharding(self._device)
        like = {
            name: self._jax.ShapeDtypeStruct(t.shape, "float32", sharding=place) for name, t in into.items()
        }
        self._jax.block_until_ready(self._checkpointer.restore(directory / "state", like))
