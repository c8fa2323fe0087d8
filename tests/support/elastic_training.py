"""Trains under FSDP2 and saves at every step, until the file FOLDER/stop exists or LAST_STEP is reached.

usage: elastic_training.py RUN FOLDER TIMEOUT_S [LAST_STEP]. With a RUN of "none" it does without ckptd.
"""

import contextlib
import json
import os
import socket
import sys
import time
from datetime import timedelta
from pathlib import Path

import ckptd
import torch
import torch.distributed as dist
from sharded_training import build, train_step


def train(run, folder, last_step=None):
    def note(kind, **values):
        where = {"node": socket.gethostname(), "pid": os.getpid(), "rank": rank, "size": size}
        with (folder / "events").open("a") as events:
            events.write(json.dumps({"kind": kind, "time": time.time(), **where, **values}) + "\n")

    rank, size = dist.get_rank(), dist.get_world_size()
    state = build("fsdp")
    dist.barrier()
    opening = ckptd.Checkpointer(run, config={"policy": {"every": 20}}) if run != "none" else None
    with contextlib.ExitStack() as stack:
        stack.callback(note, "closed")
        checkpointer = opening and stack.enter_context(opening)
        resumed = checkpointer and checkpointer.restore(state)
        step = resumed.step if resumed else 0
        note("resumed", step=step, source=resumed and resumed.source)
        stop = torch.zeros(1)
        while not stop and step != last_step:
            step += 1
            loss = train_step(state)
            skipped = bool(checkpointer) and checkpointer.save(step, state, metrics={"loss": loss}).skipped
            note("step", step=step, loss=loss, skipped=skipped)
            time.sleep(0 if last_step else 0.1)
            dist.all_reduce(stop.add_((folder / "stop").exists()))
        if checkpointer:
            checkpointer.finish(step, state)


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=float(sys.argv[3])))
    train(sys.argv[1], Path(sys.argv[2]), *map(int, sys.argv[4:]))
    dist.destroy_process_group()
