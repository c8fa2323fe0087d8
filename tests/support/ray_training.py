"""Runs the Ray example's job on a cluster of its own, and prints what happened: ray_training.py STORAGE"""

import json
import os
import signal
import sys
import tempfile
from pathlib import Path

import pytest
import ray
import train as example
from adapter_jobs import digest
from ckptd.integrations.ray import Checkpointer


def work(config):
    """The example's function, after an unbroken loop without ckptd. Rank 1 dies once, in step 7."""
    import ckptd
    import on_cpu  # noqa: F401
    import torch.distributed as dist

    storage, rank = Path(config["storage"]), dist.get_rank()
    make_state, train_step, restore, state = (
        example.make_state,
        example.train_step,
        ckptd.Checkpointer.restore,
        {},
    )

    def note(**values):
        if rank == 0:
            with (storage / "notes").open("a") as file:
                file.write(json.dumps(values) + "\n")

    def dying_step(state, step):
        if step == 7 and not (storage / "died").exists():
            ray.train.get_all_reported_checkpoints()  # Ray never removes a folder whose report it has missed
            dist.barrier()
            if rank == 1:
                (storage / "died").touch()
                os.kill(os.getpid(), signal.SIGKILL)
        if step == config["steps"]:
            ray.train.get_all_reported_checkpoints()  # so that the last save finds what Ray has removed
        return train_step(state, step)

    def watched_restore(*args, **kwargs):
        if restored := restore(*args, **kwargs):
            note(step=restored.step, source=restored.source)
        return restored

    if not (storage / "died").exists():
        move_over()
    unbroken = make_state()
    for step in range(1, config["steps"] + 1):
        train_step(unbroken, step)
    ckptd.Checkpointer.restore, example.train_step = watched_restore, dying_step
    example.make_state = lambda: state.update(make_state()) or state
    example.train(config)
    note(ours=digest(state["model"].state_dict()), unbroken=digest(unbroken["model"].state_dict()))


def move_over():
    """The job has so far made a checkpoint of Ray's own."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "model.pt").touch()
        ray.train.report({}, ray.train.Checkpoint.from_directory(folder))
    with Checkpointer() as checkpointer, pytest.warns(UserWarning, match="not saved through ckptd"):
        assert checkpointer.restore() is None


if __name__ == "__main__":
    storage = sys.argv[1]
    with tempfile.TemporaryDirectory(dir="/tmp") as short:  # for the paths of its sockets
        ray.init(
            "local",
            num_cpus=3,
            include_dashboard=False,
            object_store_memory=100 << 20,
            _node_ip_address="127.0.0.1",
            _temp_dir=short,
        )
        try:
            result = example.fit(work, storage, "job", {"storage": storage, "steps": 16})
            assert result.metrics["ckptd/saves"] > 0
            notes = [json.loads(line) for line in Path(storage, "notes").read_text().splitlines()]
        finally:
            ray.shutdown()
    Path(storage, "result").write_text(json.dumps([result.checkpoint.path, *notes]))
