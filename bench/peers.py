"""The usual ways to checkpoint, each synced like ckptd and each restoring into existing tensors."""

import os
import shutil
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from pathlib import Path

import safetensors.torch
import torch
from torch.distributed.checkpoint import state_dict_loader, state_dict_saver
from torch.distributed.checkpoint.staging import DefaultStager, StagingOptions

from bench.harness import copy_state, evict, files, timed
from bench.training import State

warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")


@dataclass(frozen=True)
class Peer:
    directory: Path
    save: Callable[[State, Path], object]
    load: Callable[[State, Path], object]

    def persist(self, state: State) -> float:
        _empty(self.directory)
        return timed(lambda: self.save(state, self.directory)) + timed(lambda: _sync(self.directory))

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
            load=lambda into, path: copy_state(safetensors.torch.load_file(path / "state"), into),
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


def dcp_stall(state: State, directory: Path, stager: TunedStager | None) -> float:
    """Seconds until `async_save` returns. Its write is then awaited, so that it slows no other trial."""
    _empty(directory)
    start = time.perf_counter()
    written = state_dict_saver.async_save(state, checkpoint_id=directory, async_stager=stager, no_dist=True)
    seconds = time.perf_counter() - start
    assert isinstance(written, Future), "staging is synchronous"
    written.result()
    return seconds


def _empty(directory: Path) -> None:
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir()
    os.sync()


def _sync(directory: Path) -> None:
    for path in [*files(directory), directory]:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
