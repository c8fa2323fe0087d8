"""DLRover's Flash Checkpoint, which keeps one snapshot in shared memory and has a process write it."""

import os
import shutil
import signal
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from bench.contender import Trials
from bench.harness import (
    copy_state,
    gpt2_with_moments,
    refill,
    require_same_bits,
    shared_bytes,
    size_bytes,
    stir,
    timed,
)
from bench.peers import sync


@contextmanager
def trials(directory: Path) -> Iterator[Trials]:
    """It forks and sets signal handlers, so it needs a process of its own."""
    os.environ["TORCHELASTIC_RUN_ID"] = job = f"bench-{uuid.uuid4().hex}"  # names its memory and sockets
    from dlrover.python.common.multi_process import SOCKET_TMP_DIR
    from dlrover.trainer.torch.flash_checkpoint.checkpointer import StorageType
    from dlrover.trainer.torch.flash_checkpoint.ddp import DdpCheckpointer

    before = shared_bytes()
    checkpointer = DdpCheckpointer(str(directory))
    saver = checkpointer._engine.saver_proc
    state = gpt2_with_moments("cpu")
    steps = iter(range(1, 2**31))

    def stall() -> float:
        stir(state)
        return timed(
            lambda: checkpointer.save_checkpoint(next(steps), state, storage_type=StorageType.MEMORY)
        )

    def restore() -> float:
        return timed(lambda: copy_state(checkpointer.load_checkpoint(), state))

    def durable() -> float:
        step = next(steps)
        refill(state)
        for earlier in directory.glob("[0-9]*"):
            shutil.rmtree(earlier)
        os.sync()
        start = time.perf_counter()
        checkpointer.save_checkpoint(step, state, storage_type=StorageType.DISK)
        # Its own wait looks only every three seconds.
        newest = directory / "dlrover_latest.txt"
        while not (newest.exists() and newest.read_text() == str(step)):
            if not saver.is_alive():
                raise RuntimeError("DLRover's saver has died")
            time.sleep(0.005)
        sync(directory)
        return time.perf_counter() - start

    try:
        stall()
        require_same_bits(checkpointer.load_checkpoint(), state)
        memory = (shared_bytes() - before) / size_bytes(state)
        yield {"stall": stall, "restore": restore, "durable": durable, "memory": lambda: memory}
    finally:
        os.kill(saver.pid, signal.SIGINT)  # on which it frees its memory
        saver.join(10)
        saver.kill()
        shutil.rmtree(Path(SOCKET_TMP_DIR, job), ignore_errors=True)
