"""The usual ways to checkpoint, each synced like ckptd and each restoring into existing tensors."""

import os
import shutil
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import safetensors.torch
import torch
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from bench.harness import copy_state, evict, timed
from bench.training import State

warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")


@dataclass(frozen=True)
class Peer:
    directory: Path
    save: Callable[[Any, Path], object]
    load: Callable[[Any, Path], object]
    convert: Callable[[State], Any] = lambda state: state  # to the peer's own arrays, which is not timed

    def persist(self, state: State) -> float:
        own = self.convert(state)
        empty(self.directory)
        return timed(lambda: self.save_and_sync(own))

    def save_and_sync(self, own: Any) -> None:
        self.save(own, self.directory)
        sync(self.directory)

    def load_cold(self, into: State) -> float:
        evict(self.directory)
        return timed(lambda: self.load(into, self.directory))

    def load_warm(self, into: State) -> float:
        self.load(into, self.directory)
        return timed(lambda: self.load(into, self.directory))


def peers(scratch: Path) -> dict[str, Peer]:
    return {
        "torch.save": Peer(
            scratch / "torch",
            save=lambda state, path: torch.save(state, path / "state"),
            load=lambda into, path: copy_state(torch.load(path / "state"), into),
        ),
        "safetensors": Peer(
            scratch / "safetensors",
            save=lambda state, path: safetensors.torch.save_file(state, path / "state"),
            load=lambda into, path: copy_state(
                safetensors.torch.load_file(path / "state", _device_of(into)), into
            ),
        ),
        "DCP": Peer(
            scratch / "dcp",
            save=lambda state, path: state_dict_saver.save(state, checkpoint_id=path, no_dist=True),
            load=lambda into, path: state_dict_loader.load(into, checkpoint_id=path, no_dist=True),
        ),
    }


class TunedStager(DefaultStager):
    """DCP's stager, with buffers that are kept from save to save."""

    def __init__(self, *, cuda: bool) -> None:
        super().__init__(
            StagingOptions(
                use_pinned_memory=cuda,
                use_shared_memory=cuda,
                use_async_staging=False,
                use_non_blocking_copy=cuda,
            )
        )

    def close(self) -> None:
        """Does nothing: some versions of DCP call it after every save, which would drop the buffers."""


def start_dcp(state: State, directory: Path, stager: TunedStager | None) -> Future[Any]:
    """Returns once the state is staged. DCP syncs its files itself."""
    written = state_dict_saver.async_save(state, checkpoint_id=directory, async_stager=stager, no_dist=True)
    assert isinstance(written, Future), "staging is synchronous"
    return written


def dcp_in_background(state: State, directory: Path, stager: TunedStager | None) -> tuple[float, float]:
    """Seconds until `async_save` returns, and from its start until it is durable."""
    empty(directory)
    start = time.perf_counter()
    written = start_dcp(state, directory, stager)
    stall = time.perf_counter() - start
    written.result()
    sync(directory)
    return stall, time.perf_counter() - start


def _device_of(state: State) -> str:
    return str(next(iter(state.values())).device)


def empty(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    os.sync()


def sync(directory: Path) -> None:
    for path in [*directory.rglob("*"), directory]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
