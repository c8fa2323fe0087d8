"""A follower gets each newer state of a live run whole, and the job does not notice it."""

import importlib
import itertools
import os
import runpy
import shutil
import signal
import sys
import textwrap
import threading
from concurrent.futures import ThreadPoolExecutor

import ckptd
import numpy as np
import pytest
from damage import FILES, flip
from programs import ROOT, ckpt, ckpt_json, run_status, wait_for_slots, wait_until
from threaded_job import on_ranks
from trainers import MIB, assert_holds, assert_same, noise, persist_steps, state_at

QUIET = {"policy": {"every": 0, "interval": "off"}}
PATIENCE_S = 60


def follow(run, into=None, **options):
    return ckptd.follow(run, into, timeout=PATIENCE_S, **options)


def assert_next(states, step, source="memory", size=1 << 16):
    restored = next(states)
    assert_holds(restored, step, size)
    assert restored.source == source
    return restored


@pytest.fixture
def checkpointer(run):
    with ckptd.Checkpointer(run, config=QUIET) as opened:
        yield opened


@pytest.mark.parametrize("in_place", [True, False])
def test_it_yields_the_newest_state_each_time_and_ends_with_the_run(run, checkpointer, in_place):
    into = state_at(0) if in_place else None
    weights = into and into["weights"]
    states = follow(run, into)
    checkpointer.save(1, state_at(1), metrics={"loss": 0.5}, metadata={"epoch": 7})
    first = assert_next(states, 1)
    assert (first.info.metrics, first.info.metadata, first.info.path) == ({"loss": 0.5}, {"epoch": 7}, None)
    for step in (2, 3, 4):
        checkpointer.save(step, state_at(step))
    assert (assert_next(states, 4).state["weights"] is weights) == in_place
    assert_same(first.state, state_at(4 if in_place else 1))
    path = checkpointer.finish(5, state_at(5)).checkpoint_path
    (last,) = states
    assert_holds(last, 5)
    assert last.info.path == path
    assert [restored.step for restored in follow(run)] == [5]


def test_it_may_start_before_the_run_and_the_daemon_exist(run):
    seen = []
    follower = threading.Thread(target=lambda: seen.extend((r.step, r.source) for r in follow(run)))
    follower.start()
    with ckptd.Checkpointer(run, config=QUIET) as checkpointer:
        checkpointer.save(1, state_at(1))
        wait_until(lambda: seen)
        checkpointer.finish()
    follower.join()
    assert seen == [(1, "memory")]


def test_without_a_daemon_it_follows_the_disk_and_starts_none(run, monkeypatch, tmp_path):
    into = state_at(0)
    states = follow(run, into)
    for steps in ([1], [2, 3]):
        persist_steps(run, steps)
        with monkeypatch.context() as elsewhere:
            elsewhere.setenv("CKPTD_SOCKET", str(tmp_path / "none.sock"))
            assert assert_next(states, steps[-1], "disk").state is into
    assert not list(tmp_path.glob("none*"))


def test_a_timeout_says_what_it_waited_for(run):
    with pytest.raises(TimeoutError, match="no such directory"):
        next(ckptd.follow(run, timeout=0))
    assert not run.exists()
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state_at(1))
        states = ckptd.follow(run, timeout=0.05)
        assert_next(states, 1)
        with pytest.raises(ckptd.Error, match="a state after step 1 ") as raised:
            next(states)
    assert isinstance(raised.value, TimeoutError)


@pytest.mark.parametrize(
    "options, complaint",
    [({"timeout": bad}, "timeout must be") for bad in (-1, float("nan"), "1")]
    + [({"keys": []}, "keys must")],
)
def test_bad_arguments_are_refused_at_the_call(run, options, complaint):
    with pytest.raises(ckptd.Error, match=complaint):
        ckptd.follow(run, **options)


def test_a_checkpoint_s_folder_is_not_taken_for_a_run_that_is_yet_to_come(run):
    (info,) = persist_steps(run, [1])
    with pytest.raises(ckptd.Error, match="is not a run"):
        ckptd.follow(info.path)


def test_a_signal_interrupts_the_wait(run, start_trainer, checkpointer):
    script = """
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.3)
        try:
            next(ckptd.follow(run, timeout=60))
        except KeyboardInterrupt:
            report("interrupted")
    """
    assert start_trainer(script).next_report() == "interrupted"


def test_keys_choose_a_part_and_a_target_that_does_not_fit_is_left_as_it_was(run, checkpointer):
    checkpointer.save(1, {"model": state_at(1), "optimizer": state_at(2)})
    assert list(next(follow(run, keys=["model"])).state) == ["model"]
    into = {"model": state_at(0), "mine": state_at(9)}
    next(follow(run, into, keys=iter(["model"])))
    assert_same(into["model"], state_at(1))
    assert_same(into["mine"], state_at(9))
    with pytest.raises(ckptd.Error, match="nothing"):
        next(follow(run, keys=["nothing"]))
    into = {"model": state_at(0), "optimizer": state_at(0, 64)}
    with pytest.raises(ckptd.StateMismatch, match="optimizer/weights"):
        next(follow(run, into))
    assert_same(into["model"], state_at(0))


def test_a_state_with_a_nan_is_yielded_and_marked_unhealthy(run, checkpointer):
    states = follow(run, state_at(0))
    for step, value in enumerate([1.0, np.nan, 2.0]):
        state = state_at(step)
        state["weights"][77] = value
        checkpointer.save(step, state)
        assert next(states).info.healthy == (step != 1)


@pytest.mark.parametrize("source", ["memory", "disk"])
def test_only_changed_chunks_are_written_and_the_follower_s_own_writes_are_undone(run, start_trainer, source):
    """A write to a chunk that has not changed ends the process."""
    script = f"""
        import ctypes, mmap
        weights = noise(1, 4 * MIB)
        into = {{"weights": np.frombuffer(mmap.mmap(-1, 4 * MIB), np.float32)}}
        checkpointer = ckptd.Checkpointer(run)
        if {source!r} == "disk":
            os.environ["CKPTD_SOCKET"] += ".none"
        states = ckptd.follow(run, into, timeout=60)

        def protect(chunk):
            address = ctypes.c_void_p(into["weights"].ctypes.data + chunk * MIB)
            assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(MIB), mmap.PROT_READ) == 0

        for step in range(1, 7):
            weights[MIB // 4 + 5000] = step
            if step == 4:
                protect(0), protect(3)
            if step == 5:
                into["weights"][MIB // 2 + 5000] += 1
            save = checkpointer.save(step, {{"weights": weights}})
            if {source!r} == "disk":
                save.wait()
            restored = next(states)
            assert (restored.step, restored.source) == (step, {source!r})
            assert (into["weights"] == weights).all()
        report("exact")
    """
    assert start_trainer(script).next_report() == "exact"


def test_a_target_with_gaps_or_a_shard_of_its_own_stays_exact_while_little_changes(run, checkpointer):
    weights = noise(1, 4 * MIB).reshape(1024, 1024)
    transposed, rows, columns = (
        np.zeros_like(weights).T,
        np.zeros_like(weights[100:900]),
        np.zeros_like(weights[:, 3:9]),
    )
    targets = [
        transposed,
        ckptd.Shard(rows, [1024, 1024], [100, 0]),
        ckptd.Shard(columns, [1024, 1024], [0, 3]),
    ]
    followers = [follow(run, {"weights": target}) for target in targets]
    for step in range(1, 7):
        weights[150 * step, 5] = step
        checkpointer.save(step, {"weights": weights})
        assert [next(states).step for states in followers] == [step] * 3
        assert (
            (transposed == weights).all()
            and (rows == weights[100:900]).all()
            and (columns == weights[:, 3:9]).all()
        )
        transposed[600, 600] = rows[300, 7] = -1


RACING_TRAINER = """
    checkpointer = ckptd.Checkpointer(run, config={config!r})
    state = {{"a": np.zeros(MIB // 2, np.int32), "b": np.zeros(MIB // 8, np.int32), "step": 0}}
    for step in range(1, 10**9):
        state["a"][:] = state["b"][:] = state["step"] = step
        checkpointer.save(step, state)
        if os.getppid() != {parent}:
            os._exit(1)
"""


@pytest.mark.parametrize("slots", [2, 3])
def test_no_state_is_torn_beside_a_trainer_that_does_nothing_but_save(run, start_trainer, slots):
    config = {"policy": {"every": 0, "interval": "300ms"}, "ring": {"slots": slots}}
    start_trainer(RACING_TRAINER.format(config=config, parent=os.getpid()))
    # The gaps make this follower's copy slower than the trainer's.
    into = {"a": np.zeros(MIB, np.int32)[::2], "b": np.zeros(MIB // 8, np.int32), "step": 0}
    steps = []
    for restored in itertools.islice(follow(run, into), 30 if slots == 3 else 4):
        assert (
            into["step"] == restored.step
            and (into["a"] == restored.step).all()
            and (into["b"] == restored.step).all()
        )
        steps.append(restored.step)
    assert steps == sorted(set(steps))


# It stops itself half-way through the last chunk of each state, so only a check after the copy can tell that
# the snapshot was replaced meanwhile.
STOPPING_FOLLOWER = """
    import ctypes, mmap
    libc = ctypes.CDLL(None)
    into = {{"weights": np.frombuffer(mmap.mmap(-1, {size}), np.float32), "step": 0}}
    address = into["weights"].ctypes.data + {size} - min({size}, MIB) // 2
    page = ctypes.c_void_p(address), ctypes.c_size_t(mmap.PAGESIZE)

    @ctypes.CFUNCTYPE(None, ctypes.c_int)
    def stop(_):
        libc.mprotect(*page, mmap.PROT_READ | mmap.PROT_WRITE)
        os.kill(os.getpid(), signal.SIGSTOP)

    libc.signal(signal.SIGSEGV, stop)
    states = ckptd.follow(run, into, timeout=60)
    while True:
        libc.mprotect(*page, mmap.PROT_READ)
        restored = next(states)
        assert_holds(restored, restored.step, {size})
        modes = {{line.split()[1] for line in open("/proc/self/maps") if "ckptd-slot" in line}}
        pause([restored.step, sorted(modes)])
"""


def has_stopped(follower):
    return os.WIFSTOPPED(os.waitpid(follower.process.pid, os.WUNTRACED)[1])


@pytest.mark.parametrize("slots", [2, 3])
def test_a_follower_that_is_stopped_in_its_copy_or_killed_costs_no_save_and_no_memory(
    run, start_trainer, slots
):
    steps = itertools.count(1)

    def save(count, persist=False):
        for step in itertools.islice(steps, count):
            assert not checkpointer.save(step, state_at(step, 3 * MIB), persist=persist).skipped
        checkpointer.flush()
        return step

    with ckptd.Checkpointer(run, config={**QUIET, "ring": {"slots": slots}}) as checkpointer:
        first = save(5)
        wait_for_slots(slots)
        reserved = ckpt_json("status")["memory_reserved"]
        follower = start_trainer(STOPPING_FOLLOWER.format(size=3 * MIB))
        assert has_stopped(follower)
        save(5)
        newest = save(4, persist=True)
        assert ckpt_json("status")["memory_reserved"] == reserved
        follower.process.send_signal(signal.SIGCONT)
        step, modes = follower.next_report()
        # A third slot can keep its snapshot, unless the writes have needed that one too.
        assert step in (first if slots == 3 else newest, newest) and modes == ["r--s"]
        save(1)
        follower.go_on()
        assert has_stopped(follower)
        follower.kill()
        save(5)
        assert run_status(run)["skips"] == 0 and ckpt_json("status")["memory_reserved"] == reserved


@pytest.mark.filterwarnings("ignore:.*roll(back|ed back)")
def test_a_slow_follower_does_not_cost_ranks_the_step_to_roll_back_to(run, start_trainer):
    """Rank 1 saves step 6 before it can have heard that rank 0's loss is no longer finite."""
    size = MIB // 4
    together = threading.Barrier(2, timeout=PATIENCE_S)

    def train(rank):
        with ckptd.Checkpointer(run, rank=rank, world_size=2, config=QUIET) as checkpointer:
            for step in range(1, 8):
                is_ruined = (rank, step) == (0, 6)
                if is_ruined:
                    together.wait()
                metrics = {"loss": np.nan if is_ruined else 1.0}
                save = checkpointer.save(step, state_at(step, size), metrics=metrics)
                if (rank, step) == (1, 6):
                    together.wait()
                if step == 2:
                    together.wait()
                    wait_for_slots(3)
                    assert rank == 1 or has_stopped(start_trainer(STOPPING_FOLLOWER.format(size=size)))
                    together.wait()
            assert save.alarms == ["loss_not_finite"]
            restored = checkpointer.rollback(state_at(0, size))
            assert_holds(restored, 4, size)
            return restored.source

    assert on_ranks(2, train) == ["memory"] * 2


def test_shards_and_dealt_replicas_come_whole_from_the_ranks_rings(run):
    def whole_at(step):
        return {
            "rows": noise(step, 2 * MIB),
            "replica": noise(-step % 99, 4 * MIB),
            "frozen": noise(0, 4 * MIB),
        }

    into = whole_at(0)
    in_place, anew = follow(run, into), follow(run)
    together = threading.Barrier(2, timeout=PATIENCE_S)

    def train(rank):
        with ckptd.Checkpointer(run, rank=rank, world_size=2, config=QUIET) as checkpointer:
            for step in range(1, 6):
                state = whole_at(step)
                state["rows"] = ckptd.Shard(np.split(state["rows"], 2)[rank], [MIB // 2], [rank * MIB // 4])
                checkpointer.save(step, state)
                together.wait()
                for states in (in_place, anew) if rank == 0 else ():
                    restored = next(states)
                    assert (restored.step, restored.source) == (step, "memory")
                    assert_same(restored.state, whole_at(step))
                together.wait()
            return [entry["copied_bytes"] for entry in ckpt_json("status")["runs"]]

    assert on_ranks(2, train)[0] == [3 * MIB] * 2  # a shard, and half of the replica that changes


def test_a_node_with_some_of_the_ranks_serves_their_replicas_and_leaves_the_rest_to_the_disk(
    run, make_nodes, monkeypatch
):
    nodes = make_nodes()
    job = nodes.start([0, 1], "train(opened := open_run(), [1, 2], persist=[1]); wait_for_kill()")
    wait_until(lambda: all("waiting" in each for each in job.reports()), timeout=240)
    monkeypatch.setenv("CKPTD_SOCKET", str(nodes.socket(1)))
    into = {"w": np.zeros(6 * MIB // 4, np.float32), "replica": np.zeros(1024, np.float32)}

    restored = next(follow(run, into, keys=["replica"]))
    assert (restored.step, restored.source) == (2, "memory") and (into["replica"] == noise(502, 4096)).all()
    restored = next(follow(run, into))
    assert (restored.step, restored.source) == (1, "disk") and (into["w"] == noise(1, 6 * MIB)).all()
    assert next(follow(run, keys=["replica"])).source == "disk"  # nothing shows what the other node would add


def test_it_goes_on_across_a_crash_going_back_and_a_finish_at_an_earlier_step(run, start_trainer):
    script = """
        checkpointer = ckptd.Checkpointer(run)
        checkpointer.save(1, state_at(1), persist=True)
        checkpointer.save(9, state_at(9))
        pause()
    """
    states = follow(run, state_at(0))
    trainer = start_trainer(script)
    trainer.next_report()
    seen = [assert_next(states, 9)]
    trainer.kill()
    with ckptd.Checkpointer(run, config=QUIET) as checkpointer:
        checkpointer.restore()
        checkpointer.save(10, state_at(10))
        seen.append(assert_next(states, 10))
        checkpointer.restore(step=1)
        checkpointer.save(2, state_at(2))
        seen.append(assert_next(states, 2))
    assert [restored.info.attempt for restored in seen] == [1, 2, 3]
    with ckptd.Checkpointer(run, config=QUIET) as checkpointer:
        checkpointer.restore(step=1)
        checkpointer.finish()
    assert_next(states, 1, "disk")
    assert not list(states)


@pytest.mark.filterwarnings("ignore:the loss was not finite")
def test_what_a_rollback_has_abandoned_is_not_yielded_any_more(run, checkpointer, tmp_path):
    states = follow(run, state_at(0))
    for step in range(1, 6):
        checkpointer.save(
            step, state_at(step), metrics={"loss": np.nan if step == 5 else 1.0}, persist=True
        ).wait()
    assert not assert_next(states, 5).info.healthy
    with pytest.warns(UserWarning, match="rolled back"):
        good = checkpointer.rollback(state_at(0)).step
    assert good < 5
    assert_holds(next(follow(run)), good)
    assert ckpt_json("export", run, tmp_path / "out.safetensors", "--step", "newest")["step"] == good
    checkpointer.save(good + 1, state_at(good + 1))
    assert assert_next(states, good + 1).info.attempt == 2


def test_it_goes_on_across_a_restart_of_the_daemon(run, start_daemon):
    daemon = start_daemon()
    states = follow(run, state_at(0))
    with ckptd.Checkpointer(run, config=QUIET) as checkpointer:
        checkpointer.save(1, state_at(1))
        assert_next(states, 1)
        daemon.kill()
        checkpointer.save(2, state_at(2))
        assert_next(states, 2)


def test_a_daemon_that_does_not_answer_is_named_and_the_disk_is_followed(run, start_daemon):
    daemon = start_daemon()
    persist_steps(run, [1])
    daemon.freeze()
    states = ckptd.follow(run, timeout=0)
    with pytest.warns(UserWarning, match="the daemon at .* does not answer"):
        assert_next(states, 1, "disk")
    with pytest.raises(TimeoutError, match="does not answer"):
        next(states)
    daemon.thaw()


def test_a_follower_does_not_keep_an_idle_daemon_alive(run, socket):
    socket.with_name("empty.toml").write_text('daemon.idle_exit = "1s"')
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state_at(1))
        states = follow(run)
        assert_next(states, 1)
    wait_until(lambda: not socket.exists())


def test_a_copy_of_the_run_gets_none_of_its_memory_and_a_new_run_in_its_place_is_followed(run, tmp_path):
    states = follow(run)
    with ckptd.Checkpointer(run, config=QUIET) as checkpointer:
        checkpointer.save(5, state_at(5)).wait()
        checkpointer.flush()
        checkpointer.save(6, state_at(6))
        assert_next(follow(shutil.copytree(run, tmp_path / "copy")), 5, "disk")
        assert_next(states, 6)
    run.rename(tmp_path / "old")
    with ckptd.Checkpointer(run, config=QUIET) as checkpointer:
        checkpointer.save(1, state_at(1))
        assert_next(states, 1)


@pytest.mark.parametrize("file", FILES)
def test_a_damaged_checkpoint_is_passed_over_unless_it_is_a_finished_run_s_last(run, file):
    damaged = persist_steps(run, [1, 2])[1]
    ckpt("stop")
    flip(FILES[file](damaged))
    states = follow(run, state_at(0))
    with pytest.warns(UserWarning, match="step 2 is damaged"):
        assert_next(states, 1, "disk")
    with ckptd.Checkpointer(run, fresh=True) as checkpointer:
        last = checkpointer.finish(3, state_at(3)).history.latest()
    ckpt("stop")
    flip(FILES[file](last))
    with pytest.raises(ckptd.CorruptCheckpoint, match="step 3 is damaged") as raised:
        next(states)
    assert ("parts of several steps" in str(raised.value)) == (file == "pack")


def test_a_forked_child_follows_on_by_itself(run, start_trainer, checkpointer):
    script = """
        states = ckptd.follow(run, timeout=60)
        pause(next(states).step)
        child = os.fork()
        assert_holds(restored := next(states), 2)
        if child == 0:
            del states
            os._exit(0)
        report([restored.source, os.waitpid(child, 0)[1]])
    """
    checkpointer.save(1, state_at(1))
    follower = start_trainer(script)
    assert follower.next_report() == 1
    checkpointer.save(2, state_at(2))
    follower.go_on()
    assert follower.next_report() == ["memory", 0]


def test_the_example_s_evaluator_sees_the_model_improve(run, monkeypatch, capsys):
    importlib.import_module("torch._dynamo")  # which two threads must not import at once

    def run_example(name):
        runpy.run_path(str(ROOT / "examples/follow" / name))

    monkeypatch.setattr(sys, "argv", ["example", str(run), "300"])
    with ThreadPoolExecutor() as threads:
        evaluator = threads.submit(run_example, "evaluate.py")
        run_example("train.py")
        evaluator.result()
    last = capsys.readouterr().out.splitlines()[-1]
    assert last.startswith("step 300 from ") and float(last.split()[-1]) < 0.1


def test_a_plain_model_follows_one_that_fsdp_shards(run, start_job):
    import torch

    definition = """
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Embedding(701, 800), torch.nn.Linear(800, 701))
        model[1].weight = model[0].weight
    """
    script = """
        from torch.distributed.fsdp import fully_shard
        fully_shard(model, mesh=dist.device_mesh.init_device_mesh("cpu", (size,)))
        optimizer = torch.optim.Adam(model.parameters())
        checkpointer = ckptd.Checkpointer(run)
        for step in (1, 2):
            model(torch.arange(9) + rank).square().mean().backward()
            optimizer.step()
            checkpointer.save(step, {"model": model, "optimizer": optimizer})
        whole = {name: tensor.full_tensor() for name, tensor in model.state_dict().items()}
        torch.save(whole, run.with_name(f"whole-{rank}.pt"))
        wait_for_kill()
    """
    job = start_job(2, definition + script)
    wait_until(lambda: all("waiting" in each for each in job.reports()), timeout=240)
    exec(textwrap.dedent(definition), names := {"torch": torch})
    restored = next(follow(run, {"model": names["model"]}, keys=["model"]))
    assert (restored.step, restored.source) == (2, "memory")
    torch.testing.assert_close(
        names["model"].state_dict(), torch.load(run.with_name("whole-0.pt")), rtol=0, atol=0
    )


def test_a_node_s_own_disk_serves_what_it_has_and_says_what_it_lacks(make_nodes):
    nodes = make_nodes({"storage": {"shared": False}})
    nodes.run([0, 1], "open_run().finish(1, state_at(1))")
    into = {"w": np.zeros(6 * MIB // 4, np.float32), "replica": np.zeros(1024, np.float32)}
    for node in (0, 1):
        assert [restored.step for restored in follow(nodes.directory(node), into, keys=["replica"])] == [1]
    assert (into["replica"] == noise(501, 4096)).all()
    with pytest.raises(ckptd.Error, match="has the parts of only rank 1"):
        next(follow(nodes.directory(1), into))
