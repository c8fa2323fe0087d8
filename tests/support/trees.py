"""Compares state trees bit for bit, and round-trips them through the real daemon."""

import dataclasses
import struct
from collections import deque

import ckptd
import numpy as np
import torch


def bits(array):
    if isinstance(array, torch.Tensor):
        flat = array.detach().resolve_conj().resolve_neg().cpu().reshape(-1)
        return (
            flat.clone(memory_format=torch.contiguous_format).view(torch.uint8).numpy().tobytes()
            if len(flat)
            else b""
        )
    return np.asarray(array).tobytes()


def assert_same(got, want, path="state"):
    assert type(got) is type(want), f"{path}: {type(got)} is not {type(want)}"
    if hasattr(want, "shape"):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), path
        assert getattr(got, "requires_grad", None) == getattr(want, "requires_grad", None), path
        assert bits(got) == bits(want), path
    elif isinstance(want, dict):
        assert_same(list(got), list(want), f"the keys of {path}")
        for key in want:
            assert_same(got[key], want[key], f"{path}/{key}")
    elif isinstance(want, list | tuple | deque):
        assert len(got) == len(want), path
        for index, (a, b) in enumerate(zip(got, want, strict=True)):
            assert_same(a, b, f"{path}/{index}")
    elif dataclasses.is_dataclass(want):
        assert_same(vars(got), vars(want), path)
    elif isinstance(want, float):
        assert struct.pack("d", got) == struct.pack("d", want), path
    else:
        assert got == want, path


def round_trip(run, state, **options):
    """The state as a new tree from memory, and from disk."""
    with ckptd.Checkpointer(run, fresh=True, **options) as checkpointer:
        checkpointer.save(1, state)
        from_memory = checkpointer.restore()
    from_disk = ckptd.load(run, allow_pickle=options.get("allow_pickle", False))
    assert (from_memory.source, from_disk.source) == ("memory", "disk")
    return from_memory.state, from_disk.state


def assert_round_trips(run, state):
    for restored in round_trip(run, state):
        assert_same(restored, state)


def store(run, state, **options):
    with ckptd.Checkpointer(run, fresh=True, **options) as checkpointer:
        checkpointer.save(1, state)
