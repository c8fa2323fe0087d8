"""What ranks agree on, and what becomes of a checkpoint when one of them fails."""

import os
import signal
import socket as sockets

import ckptd
import numpy as np
import pytest
from programs import ckpt, ckpt_json, wait_until
from sharded_states import all_waiting, assert_whole, sharded
from trainers import MIB, SLOW_DISK, history, noise, pack_bytes, steps_in


def test_five_rows_from_eight_ranks_load_on_three(start_job, run):
    script = """
    whole = np.arange(15.0).reshape(5, 3)
    start, rows = ckptd.even_split(5, size, rank)
    state = {"w": ckptd.Shard(whole[start : start + rows] * (size == 8), (5, 3), (start, 0))}
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.restore(state)
        output = checkpointer.finish(1, state)
    assert np.array_equal(output.gather_fns["w"](state["w"]), whole)
    assert np.array_equal(output.shard_fns["w"](whole), state["w"].local)
    report(rows=state["w"].local[:, 0].tolist())
    """
    start_job(8, script).wait()
    layout = ckptd.DistributedCheckpoint.open(history(run)[0].path)
    assert (layout.num_ranks, layout.tensors["w"].full_shape, layout.tensors["w"].dtype) == (
        8,
        (5, 3),
        "float64",
    )
    assert [box.shape[0] for box in layout.tensors["w"].boxes] == [1, 1, 1, 1, 1, 0, 0, 0]
    assert [report["rows"] for report in start_job(3, script).wait()] == [[0, 3], [6, 9], [12]]


def test_a_gap_or_a_conflict_names_the_tensor_and_changes_nothing(start_job, run):
    script = """
    state = {
        "gap": ckptd.Shard(np.ones(2), [6], [4 * rank]),
        "conflict": ckptd.Shard(np.full(4, rank), [6], [2 * rank]),
        "overlap": ckptd.Shard(np.arange(6)[2 * rank :][:4], [6], [2 * rank]),
        "shapes": ckptd.Shard(np.ones(3), [6 + rank], [3 * rank]),
    }
    ckptd.Checkpointer(run).finish(1, state)
    """
    start_job(2, script).wait()
    into = {"overlap": np.zeros(6, int), "gap": np.zeros(6)}
    with pytest.raises(ckptd.Error, match=r'"gap" has a gap: no rank saved \[2:4\]'):
        ckptd.load(run, into, keys=list(into))
    assert not into["overlap"].any()
    with pytest.raises(ckptd.Error, match=r'"conflict" has a conflict: ranks 0 and 1 .* \[2:4\]'):
        ckptd.load(run, keys=["conflict"])
    with pytest.raises(ckptd.Error, match='"shapes" does not have the same dtype and full shape'):
        ckptd.load(run, keys=["shapes"])
    assert ckptd.load(run, keys=["overlap"]).state["overlap"].tolist() == list(range(6))


def test_replicas_are_written_once_by_all_and_what_differs_goes_back_to_its_rank(start_job, run):
    script = """
    from trainers import MIB, noise
    state = {"frozen": noise(0, 4 * MIB), "weights": noise(1, 8 * MIB), "mean": np.full(3, rank)}
    into = {**{key: 0 * value for key, value in state.items()}, "seen": 0, "own": ckptd.PerRank(None)}
    state.update(seen=10 * rank, own=ckptd.PerRank([rank]))
    with ckptd.Checkpointer(run, config={"storage": {"compression": "off"}}) as checkpointer:
        checkpointer.save(1, state, persist=True).wait()
        for step in (2, 3):
            state["weights"] += 1
            checkpointer.save(step, state, persist=True).wait()
    ckptd.load(run, into)
    assert all(np.array_equal(into[key], state[key]) for key in ("frozen", "weights", "mean", "seen"))
    assert into["own"] == state["own"]
    """
    start_job(4, script).wait()
    first, second, _ = history(run)
    assert first.raw_bytes == 12 * MIB + 4 * 24
    assert 12 * MIB < first.written_bytes < 12.1 * MIB and 8 * MIB < second.written_bytes < 8.1 * MIB
    shares = [
        sum(p.stat().st_size for p in run.glob(f"packs/{first.path.name}.r{rank}.*")) for rank in range(4)
    ]
    assert [round(share / MIB) for share in shares] == [3] * 4
    with pytest.warns(UserWarning) as caught:
        state = ckptd.load(run).state
    assert "own" not in state and state["seen"] == 0
    assert 'not restored: "own"' in str(caught[0].message) and 'used: "mean", "seen"' in str(
        caught[1].message
    )
    assert ckptd.load(run, rank=2, keys=["own", "seen"]).state == {"seen": 20, "own": [2]}
    ckpt("rm", run, 1, 2)
    ckpt("verify", run)
    assert pack_bytes(run) < 12.1 * MIB


def test_when_one_rank_dies_and_the_others_hang_the_newest_common_step_is_committed(start_job, run):
    script = """
    checkpointer = ckptd.Checkpointer(run)
    for step in range(1, 6 if rank == 1 else 7):
        checkpointer.save(step, state_at(step))
    dist.barrier()
    die() if rank == 1 else wait_for_kill()
    """
    job = start_job(3, sharded(script))
    all_waiting(job, [0, 2])
    wait_until(lambda: steps_in(run)[-1:] == [5])
    assert history(run)[-1].reason == "emergency"
    assert_whole(run, 5, 3)
    job.kill()
    # Two ranks offer step 6, which the third never delivers.
    wait_until(lambda: list(run.glob("attempts/*/*6.given-up")) and not list(run.glob("checkpoints/*6")))
    wait_until(lambda: not ckpt_json("verify", run)["leftovers"])
    assert steps_in(run) == [5]


def test_a_node_that_is_told_to_stop_leaves_a_part_that_the_other_completes(
    start_job, start_daemon, socket, run
):
    nodes = [socket, socket.with_name("second.sock")]
    daemons = [start_daemon(socket=node) for node in nodes]
    script = """
    checkpointer = ckptd.Checkpointer(run)
    checkpointer.save(1, state_at(1))
    checkpointer.flush()
    wait_for_kill()
    """
    job = start_job(2, sharded(script), sockets=nodes)
    all_waiting(job, [0, 1])
    daemons[1].freeze()
    job.kill()
    daemons[0].process.send_signal(signal.SIGTERM)
    assert daemons[0].process.wait(60) == 0 and steps_in(run) == []
    daemons[1].thaw()
    wait_until(lambda: steps_in(run) == [1])
    assert_whole(run, 1, 2)


def test_a_step_that_a_lost_node_never_delivers_is_given_up_and_can_be_saved_again(
    start_job, start_daemon, socket, run
):
    nodes = [socket, socket.with_name("second.sock")]
    start_daemon(socket=nodes[0])
    slow = start_daemon('storage.max_write_rate = "1MiB/s"', socket=nodes[1])
    script = """
    with ckptd.Checkpointer(run) as checkpointer:
        resumed = checkpointer.restore()
        report(resumed=resumed and resumed.step)
        if not resumed:
            checkpointer.save(1, state_at(1)).wait()
        checkpointer.save(2, state_at(2, 8 * MIB), persist=True)
        if not resumed:
            wait_for_kill()
    """
    job = start_job(2, sharded(script), sockets=nodes)
    wait_until(lambda: list(run.glob("checkpoints/*2/rank-0.manifest")))
    slow.freeze()
    job.kill()
    slow.kill()
    start_daemon(socket=nodes[1])
    reports = start_job(2, sharded(script), sockets=nodes).wait()
    assert [report["resumed"] for report in reports] == [1, 1]
    assert [(info.attempt, info.step) for info in history(run)] == [(1, 1), (2, 2)]
    assert_whole(run, 2, 2, 8 * MIB)
    wait_until(lambda: not ckpt_json("verify", run)["leftovers"])


def test_a_daemon_that_is_killed_in_mid_commit_is_replaced(start_job, start_daemon, socket, run):
    nodes = [socket, socket.with_name("second.sock")]
    slow = start_daemon('storage.max_write_rate = "1MiB/s"', socket=nodes[0])
    start_daemon(socket=nodes[1])
    job = start_job(2, sharded("ckptd.Checkpointer(run).finish(1, state_at(1, 8 * MIB))"), sockets=nodes)
    wait_until(lambda: list(run.glob("checkpoints/*/rank-1.manifest")))
    slow.kill()
    job.wait()
    assert_whole(run, 1, 2, 8 * MIB)


def test_timed_and_health_triggers_persist_one_step_on_all_ranks(start_job, run):
    script = """
    import time
    with ckptd.Checkpointer(run, config={"policy": {"interval": "0.3s"}}) as checkpointer:
        step, timed = 0, torch.zeros(1)
        while not timed:
            step += 1
            checkpointer.save(step, state_at(step), metrics={"loss": 1.0})
            timed += len(checkpointer.history())
            dist.all_reduce(timed)
            time.sleep(0.01)
        first = checkpointer.history()[0]
        assert first.reason == "timed"
        assert ckptd.load(run, state_at(0)).state["step"] >= first.step
    with ckptd.Checkpointer(run / "second", config={"policy": {"interval": "off"}}) as checkpointer:
        for step in range(1, 7):
            loss = float("nan") if (step, rank) == (5, 2) else 1.0
            checkpointer.save(step, state_at(step), metrics={"loss": loss})
            checkpointer.flush()
            if step == 5:
                report(history=[[info.step, info.reason, info.healthy] for info in checkpointer.history()])
    """
    reports = start_job(3, sharded(script)).wait()
    expected = [[3, "health", True], [4, "health", True], [5, "health", False]]
    assert [report["history"] for report in reports] == [expected] * 3
    assert_whole(run / "second", 4, 3)


def test_should_checkpoint_answers_alike_and_a_save_waits_for_no_rank(start_job):
    script = """
    from programs import wait_until
    config = {"policy": {"every": 6, "interval": "off", "overhead": 0}}
    with ckptd.Checkpointer(run, config=config) as checkpointer:
        answers = []
        for step in range(1, 9):
            # Rank 0 makes this step's calls before the other begins them.
            if rank == 1:
                wait_until((run / f"passed-{step}").exists)
            metrics = {"memory_usage": [0.99 if (step, rank) == (2, 1) else 0.5]}
            if checkpointer.should_checkpoint(step, metrics):
                answers.append(step)
                checkpointer.save(step, state_at(step))
            (run / f"passed-{step}").touch()
            dist.barrier()
        checkpointer.flush()
    report(answers=answers)
    """
    assert [report["answers"] for report in start_job(2, sharded(script)).wait()] == [[3, 6]] * 2


def test_ranks_go_back_together_and_skip_a_damaged_checkpoint_together(start_job, run):
    save = """
    with ckptd.Checkpointer(run) as checkpointer:
        for step in (1, 2, 3):
            checkpointer.save(step, state_at(step), persist=True)
        assert checkpointer.restore(state_at(0), step=1).step == 1
        checkpointer.save(2, state_at(2), persist=True)
    """
    start_job(2, sharded(save)).wait()
    assert [(info.attempt, info.step) for info in history(run)] == [(1, 1), (1, 2), (1, 3), (2, 2)]
    ckpt("stop")
    (pack,) = run.glob("packs/0002-*.r1.*")
    os.truncate(pack, 10)
    restore = """
    state = state_at(0)
    with ckptd.Checkpointer(run) as checkpointer, pytest.warns(UserWarning, match="damaged.*Using step 3"):
        assert checkpointer.restore(state).step == 3
    assert np.array_equal(state["w"].local, state_at(3)["w"].local)
    """
    start_job(2, sharded(restore)).wait()


def test_one_rank_s_mistake_is_an_error_on_all(start_job, tmp_path):
    script = """
    with pytest.raises(ckptd.Error, match="not the directory that rank 0 has opened"):
        ckptd.Checkpointer(run / str(rank))
    with pytest.raises(ckptd.Error, match="slots"):
        ckptd.Checkpointer(run / "a", config={"ring": {"slots": 3 - 3 * rank}})
    with pytest.raises(ckptd.Error, match="Leave out rank and world_size"):
        ckptd.Checkpointer(run / "a", world_size=3)
    with pytest.warns(UserWarning, match="out of step"), ckptd.Checkpointer(run / "b") as checkpointer:
        checkpointer.save(1, state_at(1))
        with pytest.raises(ckptd.StateMismatch, match="extra"):
            checkpointer.restore({**state_at(0), **({"extra": np.ones(1)} if rank else {})})
        with pytest.raises(ckptd.Error, match="cannot store"):
            (loop := []).append(loop if rank else 0)
            checkpointer.restore({"w": loop})
        checkpointer.save(2 + rank, state_at(2))
        with pytest.raises(ckptd.Error, match="out of step.* from 2 to 3"):
            checkpointer.save(4, state_at(4))
    assert checkpointer.latest().step == 1
    alone = ckptd.Checkpointer(run / f"alone-{rank}", world_size=1).finish(1, {"rank": rank})
    assert ckptd.DistributedCheckpoint.open(alone.checkpoint_path).num_ranks == 1
    """
    start_job(2, sharded(script)).wait()


def test_an_exception_on_one_rank_runs_no_collective_and_keeps_the_last_step(start_job, run):
    script = """
    with pytest.raises(KeyError), ckptd.Checkpointer(run) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, state_at(step))
        dist.barrier()
        wait_for_kill() if rank == 0 else {}["oops"]
    report(waiting=True)
    """
    job = start_job(2, sharded(script))
    all_waiting(job, [0, 1])
    wait_until(lambda: steps_in(run)[-1:] == [2])
    assert_whole(run, 2, 2)


def test_a_shard_outside_its_tensor_is_refused_by_its_path(run):
    with ckptd.Checkpointer(run) as checkpointer:
        with pytest.raises(ckptd.Error, match=r'"a/w".*does not lie within'):
            checkpointer.save(1, {"a": {"w": ckptd.Shard(np.ones(3), [4], [2])}})
        with pytest.raises(ckptd.Error, match="same number of dimensions"):
            ckptd.Shard(np.ones(3), [4, 1], [0])
        checkpointer.save(1, {"w": ckptd.Shard(np.ones(3), [4], [1])})
        shard = checkpointer.restore().state["w"]
    assert (shard.local.tolist(), shard.global_shape, shard.offset) == ([1, 1, 1], (4,), (1,))


JAX = """
os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={4 // size}"
import jax, jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec
if size > 1:
    address = f"127.0.0.1:{port}"
    options = {"coordinator_bind_address": address, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(address, size, rank, **options)
mesh = Mesh(np.array(jax.devices()).reshape(shape), ("x", "y"))
def make(scale):
    def build():
        weights = scale * jnp.arange(64.0).reshape(8, 8)
        return {"w": weights, "b": weights[0], "keys": jax.random.split(jax.random.key(scale), 4)}
    specs = {"w": PartitionSpec("x", "y"), "b": PartitionSpec(), "keys": PartitionSpec("x")}
    return jax.jit(build, out_shardings={name: NamedSharding(mesh, spec) for name, spec in specs.items()})()
def local(array):
    data = jax.random.key_data(array) if array.dtype != jnp.float32 else array
    return [shard.data.tolist() for shard in data.addressable_shards]
with ckptd.Checkpointer(run) as checkpointer:
    resumed = checkpointer.restore(make(0))
    if not resumed:
        state = make(3)
        checkpointer.save(1, state)
        jax.jit(lambda w: w + 1, donate_argnums=0)(state["w"]).block_until_ready()
        assert state["w"].is_deleted()
        resumed = checkpointer.restore(state)
    for name, expected in make(3).items():
        assert resumed.state[name].sharding == expected.sharding
        assert local(resumed.state[name]) == local(expected)
    output = checkpointer.finish(2, resumed.state)
whole = np.asarray(output.gather_fns["w"](resumed.state["w"]))
assert whole.tolist() == (3 * np.arange(64.0)).reshape(8, 8).tolist()
assert local(output.shard_fns["w"](whole)) == local(resumed.state["w"])
assert output.mesh == ckptd.DeviceMesh(("x", "y"), shape)
report(source=resumed.source)
"""


def test_sharded_jax_arrays_and_keys_survive_donation_and_a_new_mesh(start_job):
    with sockets.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    reports = start_job(2, JAX, launcher="plain", port=port, shape=(2, 2)).wait()
    assert [report["source"] for report in reports] == ["memory"] * 2
    assert start_job(1, JAX, launcher="plain", shape=(4, 1)).wait()[0]["source"] == "disk"


def test_an_object_s_own_keys_come_back_and_so_do_those_that_it_asks_for(start_job):
    script = """
    class Holder:
        def __init__(self, names, value):
            self.held = {name: np.full(2, value or int(name[-1])) for name in names}
        def state_dict(self):
            return self.held
        def load_state_dict(self, held):
            self.held = held
    saved = {"stage": Holder([["l1", "l2"], ["l3", "l4"]][rank], 0), "cache": Holder([f"sample{rank}"], 0)}
    into = {"stage": Holder([["l1"], ["l2", "l3", "l4"]][rank], -1), "cache": Holder([], -1)}
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, saved)
        checkpointer.restore(into)
    report(**{key: {name: int(value[0]) for name, value in into[key].held.items()} for key in into})
    """
    assert start_job(2, script).wait() == [
        {"stage": {"l1": 1, "l2": 2}, "cache": {"sample0": 0}},
        {"stage": {"l2": 2, "l3": 3, "l4": 4}, "cache": {"sample1": 1}},
    ]


def test_ctrl_c_on_all_ranks_still_waits_for_the_last_save(start_job):
    script = """
    with pytest.raises(KeyboardInterrupt), ckptd.Checkpointer(run, config=config) as checkpointer:
        checkpointer.save(1, state_at(1, MIB))
        dist.barrier()
        raise KeyboardInterrupt
    assert checkpointer.latest().step == 1
    """
    start_job(2, sharded(script), config=SLOW_DISK).wait()


def test_a_step_that_was_given_up_does_not_keep_the_ring_from_growing(start_job, run):
    script = """
    checkpointer = ckptd.Checkpointer(run, config={"ring": {"slots": 2}})
    for step in range(1, 3 - rank):
        checkpointer.save(step, state_at(step))
    dist.barrier()
    die()
    """
    start_job(2, sharded(script)).wait(succeeds=False)
    with ckptd.Checkpointer(run, config={"ring": {"slots": 2, "timeout": "20s"}}) as checkpointer:
        assert checkpointer.restore().step == 1
        assert checkpointer.save(2, {"w": noise(0, MIB)}, persist=True).wait().step == 2


def test_no_snapshot_is_skipped_for_a_timed_write(start_job):
    script = """
    import time
    with ckptd.Checkpointer(run, config=config) as checkpointer:
        step, done = 0, torch.zeros(1)
        while not done:
            assert not checkpointer.save(step := step + 1, state_at(1, 2 * MIB)).skipped
            dist.all_reduce(done.add_(len(checkpointer.history())))
            time.sleep(0.02)
        assert checkpointer.history()[0].reason == "timed"
    """
    start_job(2, sharded(script), config={**SLOW_DISK, "policy": {"interval": "0.2s", "every": "off"}}).wait()


def test_ckpt_persist_on_a_live_job_commits_one_step_and_troubles_no_trainer(start_job, run):
    script = """
    import subprocess
    with ckptd.Checkpointer(run, config=config) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, state_at(step, MIB))
        dist.barrier()
        assert rank or subprocess.run(["ckpt", "persist", run]).returncode == 0
        dist.barrier()
        assert checkpointer.latest().step == 2
        for step in range(3, 9):
            checkpointer.save(step, state_at(step), persist=step == 8)
    """
    start_job(2, sharded(script), config=SLOW_DISK).wait()
    assert steps_in(run) == [8]


def test_some_ranks_save_as_a_group_and_leave_the_job_s_groups_and_descriptors_alone(start_job):
    script = """
    pair, counts = dist.new_group([1, 2]), []
    for step in range(1, 9) if rank else ():
        ckptd.Checkpointer(run, group=pair, fresh=True).finish(step, {"own": ckptd.PerRank(rank)})
        counts.append(len(os.listdir("/proc/self/fd")))
    dist.barrier(dist.new_group())
    assert counts[-1:] == counts[4:5] and ckptd.load(run, rank=1).state == {"own": 2}
    """
    start_job(3, script).wait()
