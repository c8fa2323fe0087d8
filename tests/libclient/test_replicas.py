"""A node's ranks capture their replicas once."""

import os
import signal
import socket
import threading
import warnings

import ckptd
import numpy as np
import pytest
from programs import ckpt, ckpt_json, copied_bytes, wait_until
from threaded_job import on_ranks
from trainers import MIB, assert_same, history, noise

SIZE = 8 * MIB


def state_of(step, rank):
    return {"weights": noise(step, SIZE), "bias": noise(step, 64), "own": noise(1000 * step + rank, 4096)}


def open_rank(run, rank, size, **options):
    return ckptd.Checkpointer(run, rank=rank, world_size=size, **options)


def copied_shares(state_bytes):
    return [copied / state_bytes for copied in copied_bytes()]


@pytest.fixture
def warned():
    """The texts of all threads' warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield lambda: [str(warning.message) for warning in caught]


def test_each_rank_copies_its_share_and_gets_all_back_from_memory_and_from_disk(run, warned):
    together = threading.Barrier(4, timeout=60)

    def train(rank):
        with open_rank(run, rank, 4) as checkpointer:
            checkpointer.restore(state_of(0, rank))
            for step in range(1, 6):
                checkpointer.save(step, state_of(step, rank))
            together.wait()
            assert max(copied_shares(SIZE)) <= 0.3
            assert ckpt_json("status")["memory_reserved"] < 5 * SIZE  # and not 12 times
            together.wait()

    def resume(rank):
        with open_rank(run, rank, 4) as checkpointer:
            restored = checkpointer.restore()
            assert_same(restored.state, state_of(5, rank))
            return restored.source

    on_ranks(4, train)
    assert on_ranks(4, resume) == ["memory"] * 4
    ckpt("stop")
    assert on_ranks(4, resume) == ["disk"] * 4
    assert history(run)[-1].written_bytes < 1.1 * SIZE
    assert not warned()


@pytest.mark.parametrize("name", ["weights", "bias"])
def test_one_odd_bit_comes_back_to_its_rank_and_raises_one_alarm(run, warned, name):
    def state_at(step, rank):
        state = state_of(step, rank)
        if step in (4, 5) and rank == 2:
            state[name].view(np.uint32)[-3] ^= 1
        return state

    def train(rank):
        with open_rank(run, rank, 3) as checkpointer:
            for step in range(1, 13):
                checkpointer.save(step, state_at(step, rank), persist=step == 5)
                if step in (4, 5):
                    restored = checkpointer.restore()
                    assert restored.source == "memory"
                    assert_same(restored.state, state_at(step, rank))
                    checkpointer.flush()
            return copied_shares(SIZE)[rank]

    assert max(on_ranks(3, train)) < 0.4  # they are dealt again
    (alarm,) = {text for text in warned() if "saved during trouble" not in text}
    assert f'at step 4: "{name}" differs from the others on rank 2.' in alarm
    assert {info.step: info.reason for info in history(run)}[3] == "health"
    for rank in range(3):
        assert_same(ckptd.load(run, step=5, rank=rank).state, state_at(5, rank))


def test_what_never_agreed_or_agreed_only_untrained_raises_no_alarm(run, warned):
    def state_at(step, rank):
        running_mean = np.full(64, step * rank, np.float32)
        return {**state_of(step, rank), "running_mean": running_mean, "stage": noise(rank, 2 * MIB)}

    def train(rank):
        with open_rank(run, rank, 2) as checkpointer:
            for step in range(6):
                checkpointer.save(step, state_at(step, rank))
            assert_same(checkpointer.restore().state, state_at(5, rank))

    on_ranks(2, train)
    assert not warned()


def test_a_marked_value_is_compared_however_small_and_is_restored_in_place(run, warned):
    def train(rank):
        state = {"scale": ckptd.Replicated(np.ones(4)), "own": ckptd.PerRank(np.ones(4))}
        with open_rank(run, rank, 2) as checkpointer:
            checkpointer.save(1, state)
            state["scale"].value[0] += rank
            state["own"].value[0] += rank
            checkpointer.save(2, state)
            target = {"scale": ckptd.Replicated(np.zeros(4)), "own": ckptd.PerRank(np.zeros(4))}
            checkpointer.restore(target)
            return target["scale"].value[0]

    assert on_ranks(2, train) == [1, 2]
    (alarm,) = {text for text in warned() if "saved during trouble" not in text}
    assert '"scale" differs between rank 0 and rank 1. ' in alarm


def test_a_rank_that_saves_before_another_can_keeps_everything_itself(run):
    has_saved = threading.Event()

    def train(rank):
        with open_rank(run, rank, 2, config={"ring": {"timeout": "2s"}}) as checkpointer:
            assert rank == 0 or has_saved.wait(60)
            checkpointer.save(1, state_of(1, rank))
            has_saved.set()
            restored = checkpointer.restore()
            assert_same(restored.state, state_of(1, rank))
            return restored.source

    assert on_ranks(2, train) == ["memory"] * 2
    assert_same(ckptd.load(run, rank=1).state, state_of(1, 1))


def test_a_daemon_that_stops_delivers_dealt_parts_without_the_other_node(
    run, start_daemon, start_job, tmp_path
):
    sockets = [tmp_path / f"{name}.sock" for name in "ab"]
    daemons = [start_daemon(socket=path) for path in sockets]
    script = f"""
        from trainers import noise
        checkpointer = ckptd.Checkpointer(run)
        checkpointer.save(1, {{"weights": noise(1, {SIZE})}})
        checkpointer.restore()
        wait_for_kill()
    """
    job = start_job(4, script, sockets=sockets)
    wait_until(lambda: all(job.reports()))
    for process in job.processes:
        os.kill(process.pid, signal.SIGSTOP)  # or they would start new daemons
    daemons[1].freeze()
    daemons[0].process.terminate()
    daemons[0].process.wait(60)
    daemons[1].thaw()
    daemons[1].process.terminate()
    daemons[1].process.wait(60)
    assert_same(ckptd.load(run, rank=3).state, {"weights": noise(1, SIZE)})
    ckpt("verify", run)


TRAINING = """
from programs import copied_bytes
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer

def build(seed):
    torch.manual_seed(seed)
    model = nn.Sequential(*[nn.Linear(256, 256) for _ in range(16)])
    if layout == "hsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (2, 2), mesh_dim_names=("copies", "dp")))
    elif layout != "local":
        model = nn.parallel.DistributedDataParallel(model)
    if layout == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
        return {"model": model, "optimizer": ckptd.PerRank(optimizer.optim)}, optimizer
    optimizer = torch.optim.AdamW(model.parameters())
    return {"model": model, "optimizer": optimizer}, optimizer

def train(state, optimizer, step):
    torch.manual_seed(100 * step + rank)
    state["model"](torch.randn(4, 256)).square().sum().backward()
    optimizer.step()
    optimizer.zero_grad()
    for parameter in state["model"].parameters() if layout == "local" and step % 2 == 0 else ():
        dist.all_reduce(parameter.data.div_(size))

def bits(state):
    tensors = [getattr(each, "_local_tensor", each) for each in state["model"].state_dict().values()]
    return [tensor.numpy().tobytes() for tensor in tensors]

with ckptd.Checkpointer(run) as checkpointer:
    first = build(0)
    for step in range(1, 6):
        train(*first, step)
        checkpointer.save(step, first[0])
    own = copied_bytes()[rank]
    second = build(1)
    train(*second, 0)  # DDP regroups its gradients after one step, which changes the order of its sums
    source = checkpointer.restore(second[0]).source
    for each in (first, second):
        train(*each, 6)
    report(share=own / (3 * 16 * 256 * 257 * 4), source=source, is_exact=bits(first[0]) == bits(second[0]))
"""


@pytest.mark.parametrize(("layout", "most"), [("ddp", 0.3), ("hsdp", 0.3), ("zero", 0.3), ("local", 1.01)])
def test_real_training_resumes_exactly_from_dealt_snapshots(start_job, layout, most):
    job = start_job(4, TRAINING, layout=layout)
    for report in job.wait():
        assert (report["source"], report["is_exact"]) == ("memory", True)
        assert report["share"] <= most
    assert "replicas that had agreed" not in job.log.read_text()


def test_a_replicated_jax_array_is_divided_among_the_processes(start_job):
    script = """
    import jax, jax.numpy as jnp
    from programs import copied_bytes
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, size, rank, coordinator_bind_address=address, cluster_detection_method="deactivate"
    )
    everywhere = jax.sharding.NamedSharding(jax.make_mesh((size,), ("x",)), jax.sharding.PartitionSpec())
    make = jax.jit(lambda step: jnp.arange(2.0**20) + step, out_shardings=everywhere)
    with ckptd.Checkpointer(run) as checkpointer:
        for step in range(4):
            checkpointer.save(step, {"w": make(step)})
        share = copied_bytes()[rank] / 2**22
        restored = checkpointer.restore({"w": make(0)})
        assert np.array_equal(restored.state["w"], make(3))
        report(share=share, source=restored.source)
    """
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    reports = start_job(2, script, launcher="plain", port=port).wait()
    assert reports == [{"share": 0.5, "source": "memory"}] * 2
