"""Other lossless coders, as stored over raw bytes of one checkpoint, a tensor at a time."""

from unittest import mock

import torch
import zstandard

from bench.harness import size_bytes
from bench.training import State


def zstd_share(state: State) -> float:
    compressor = zstandard.ZstdCompressor(level=1)
    stored = sum(
        len(compressor.compress(t.reshape(-1).view(torch.uint8).numpy().data)) for t in state.values()
    )
    return stored / size_bytes(state)


def zipnn_share(state: State) -> float:
    # ZipNN decorates its lossy helpers, which are not used here, with a function that PyTorch has dropped.
    with mock.patch.object(torch.jit, "script", lambda function: function, create=True):
        from zipnn import ZipNN  # type: ignore[import-untyped]

    # Clones, because it reorders the bits of its input in place.
    stored = sum(len(ZipNN(input_format="torch").compress(t.reshape(-1).clone())) for t in state.values())
    return stored / size_bytes(state)
