"""Runs a framework's job on several ranks, forked from one process that has imported the framework."""

import functools
import hashlib
import itertools
import json
import os
import signal
import sys
import warnings
from pathlib import Path

import ckptd
import pytest
from ckptd.integrations._kit import open_runs
from forks import Forks

ON_CPU = {
    "CUDA_VISIBLE_DEVICES": "",
    "DS_ACCELERATOR": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
}


def long(*values):
    """A case of a test that only scripts/soak and scripts/test-oldest run."""
    return pytest.param(*values, marks=pytest.mark.soak)


def serve(module, folder):
    """The body of a fixture."""
    forks = Forks(module, TRITON_CACHE_DIR=str(folder), TORCH_EXTENSIONS_DIR=str(folder), **ON_CPU)
    yield forks
    forks.close()


class Jobs:
    def __init__(self, forks, folder):
        self._forks, self._folder, self._numbers = forks, folder, itertools.count()

    def run(self, function, ranks=2, status=0, nodes=None, **arguments):
        """Returns what rank 0 has told, with the `sources` of its restores and its `warnings`."""
        report = self._folder / f"report-{next(self._numbers)}"
        sizes = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1"}
        places = [
            {"RANK": str(r), "LOCAL_RANK": str(r), "REPORT": str(report), **sizes} for r in range(ranks)
        ]
        for node, place in zip(nodes[1], places, strict=True) if nodes else ():
            place.update(CKPTD_SOCKET=nodes[0].socket(node), OUTPUT_DIR=nodes[0].directory(node))
            place.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1")
        self._forks.call(self._folder, function, arguments, status, places)
        return json.loads(report.read_text()) if report.exists() else {}

    def killed(self, function, **arguments):
        return self.run(function, status=-signal.SIGKILL, **arguments)


_told = {"sources": [], "warnings": ""}


def tell(**values):
    """From rank 0 to its test."""
    _told.update(values)
    if os.environ["RANK"] == "0":
        Path(os.environ["REPORT"]).write_text(json.dumps(_told))


def die():
    sys.modules["torch.distributed"].barrier()
    os.kill(os.getpid(), signal.SIGKILL)


def on_rank(function):
    """For the functions that `Jobs` calls. It sets up the process group, and ends as a normal exit does."""

    @functools.wraps(function)
    def call(**arguments):
        import torch.distributed as dist

        rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        os.environ["MASTER_PORT"] = "0"  # frameworks ask for one, and never use it
        dist.init_process_group("gloo", f"file://{os.environ['REPORT']}.store", rank=rank, world_size=size)
        restore = ckptd.Checkpointer.restore

        def watched_restore(*args, **kwargs):
            if restored := restore(*args, **kwargs):
                tell(sources=sorted({*_told["sources"], restored.source}))
            return restored

        def show(message, category, filename, *_):
            if category is UserWarning and (
                Path(ckptd.__file__).parent in Path(filename).parents or "training" in Path(filename).name
            ):
                tell(warnings=f"{_told['warnings']}{message}\n")

        ckptd.Checkpointer.restore, warnings.showwarning = watched_restore, show
        warnings.simplefilter("always", UserWarning)
        function(**arguments)
        assert open_runs._close_all(False)
        tell()
        dist.barrier()

    return call


def digest(tensors):
    """Of a dict. With DTensors, all ranks call it together."""
    import torch

    result = hashlib.sha256()
    for name in sorted(tensors):
        whole = getattr(tensors[name], "full_tensor", tensors[name].detach)().detach()
        result.update(name.encode() + whole.reshape(-1).view(torch.uint8).numpy().tobytes())
    return result.hexdigest()


def assert_sharded(run, name):
    """No rank has saved all of the tensor, and together they have saved each element once."""
    import math

    layout = ckptd.DistributedCheckpoint.open(run).tensors[name]
    counts = [sum(math.prod(box.shape) for box in layout.boxes if box.rank == rank) for rank in (0, 1)]
    assert sum(counts) == math.prod(layout.full_shape) > max(counts), layout
