"""What a listing reads, and what a commit writes, grow no faster than the job."""

import ckptd
import numpy as np
import pytest
from programs import ckpt, ckpt_json
from threaded_job import on_ranks
from trainers import history, noise, pack_bytes

KEEP_ALL = {"retention": {"keep_last": 1000}, "storage": {"compression": "off"}}


def record_bytes(info):
    return (info.path / "metadata.json").stat().st_size


def test_a_joint_record_does_not_grow_with_the_tensors(run):
    def names(rank, count):
        return [f"layers.{rank}.experts.{i}.weight" for i in range(count)]

    def train(rank):
        with ckptd.Checkpointer(run, rank=rank, world_size=2) as checkpointer:
            for step, count in enumerate((1, 2000)):
                state = {
                    name: np.full(1, 2 * i + rank + 9 * step) for i, name in enumerate(names(rank, count))
                }
                checkpointer.save(step, state, persist=True).wait()

    on_ranks(2, train)
    few, many = history(run)
    assert record_bytes(many) < record_bytes(few) + 50
    tensors = ckptd.DistributedCheckpoint.open(run).tensors
    assert {name: [box.rank for box in tensor.boxes] for name, tensor in tensors.items()} == {
        name: [rank] for rank in range(2) for name in names(rank, 2000)
    }


@pytest.mark.parametrize("size", [1, 3])
def test_a_state_that_only_grows_keeps_few_bases_and_is_seldom_written_again(run, size):
    steps, array_bytes = 40, 4096

    def state_at(step, rank):
        # Of several ranks, the last adds nothing of its own.
        own = [noise((rank, i), array_bytes) for i in range(step if rank < 2 else 0)]
        return {"own": ckptd.PerRank(own), "replicas": [noise((9, i), array_bytes) for i in range(step)]}

    def train(rank):
        with ckptd.Checkpointer(run, rank=rank, world_size=size, config=KEEP_ALL) as checkpointer:
            for step in range(1, steps + 1):
                checkpointer.save(step, state_at(step, rank), persist=True).wait()

    on_ranks(size, train)
    infos = history(run)
    assert (len(infos), max(len(info.bases) for info in infos)) == (steps, 10)
    assert pack_bytes(run) < 3 * infos[-1].raw_bytes
    ckpt("verify", run)

    ckpt("prune", run, "--keep-last", 1)
    assert pack_bytes(run) == infos[-1].raw_bytes and not ckpt_json("verify", run)["leftovers"]
    for rank in range(size):
        found, saved = ckptd.load(run, rank=rank).state, state_at(steps, rank)
        assert np.array_equal(found["own"], saved["own"].value)
        assert np.array_equal(found["replicas"], saved["replicas"])


def test_many_ranks_on_one_daemon_commit_and_resume(run):
    size = 40

    def train(rank):
        with ckptd.Checkpointer(run, rank=rank, world_size=size) as checkpointer:
            for step in (1, 2):
                own = ckptd.Shard(np.full(2, step * rank), (2 * size,), (2 * rank,))
                checkpointer.save(step, {"own": own, "replica": np.arange(5)}, persist=True)

    on_ranks(size, train)
    for step in (1, 2):
        state = ckptd.load(run, step=step).state
        assert np.array_equal(state["own"], step * np.arange(size).repeat(2))
        assert np.array_equal(state["replica"], np.arange(5))
