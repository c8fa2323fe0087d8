"""States that the budget holds only once, or not at all."""

import math
import os
import signal
import time

import ckptd
import numpy as np
import pytest
from programs import ckpt, ckpt_json, run_status, wait_until, with_tmpfs
from threaded_job import on_ranks
from trainers import MIB, assert_holds, assert_same, history, noise, state_at, steps_in

BUDGET = 10 * MIB
CONFIG = '[daemon]\nmemory_budget = "10MiB"'
quiet = pytest.mark.filterwarnings("ignore:the state does not fit|the ring has|step .* was offered")


@pytest.fixture
def daemon(start_daemon):
    return start_daemon(CONFIG)


def reserved():
    return ckpt_json("status")["memory_reserved"]


@pytest.mark.parametrize(
    ("share", "mode", "loss"),
    [
        (0.4, "ring", "has only 2 slots"),
        (0.6, "one slot", "room for only one snapshot"),
        (1.2, "streaming", "does not fit in memory"),
        (4, "streaming", "does not fit in memory"),
    ],
)
def test_any_size_is_exact_within_the_budget_and_one_warning_says_what_is_lost(
    run, daemon, share, mode, loss
):
    size = int(share * BUDGET)
    with (
        pytest.warns(UserWarning) as caught,
        ckptd.Checkpointer(run, config={"policy": {"every": 2}}) as checkpointer,
    ):
        for step in range(1, 7):
            checkpointer.save(step, state_at(step, size))
            assert reserved() <= BUDGET
        assert_holds(checkpointer.restore(), 6, size)
        status = run_status(run)
        assert status["ring_mode"] == mode
        assert status["crash_cost"] in ckpt("status").stdout
        assert status["crash_cost"] in ckpt("doctor", run).stdout
    (warning,) = [str(each.message) for each in caught]
    assert loss in warning and "A crash costs" in warning and "memory_budget is 10.0 MiB" in warning
    for step in (2, 4, 6):
        assert_holds(ckptd.load(run, step=step), step, size)
    ckpt("verify", run)


def test_one_slot_is_replaced_only_when_it_is_durable(run, start_trainer):
    trainer = start_trainer("""
        checkpointer = ckptd.Checkpointer(run, config={**SLOW_DISK, "ring": {"slots": 1}})
        first = checkpointer.save(1, state_at(1, 2 * MIB))
        early = [checkpointer.should_checkpoint(2), checkpointer.save(2, state_at(2, 2 * MIB)).skipped]
        checkpointer.save(3, state_at(3, 2 * MIB), persist=True)
        pause([early, [info.step for info in checkpointer.history()]])
    """)
    assert trainer.kill_at_pause() == [[False, True], [1]]
    assert run_status(run)["ring_bytes"] < 2.5 * MIB
    with ckptd.Checkpointer(run) as checkpointer:
        restored = checkpointer.restore()
    assert restored.source == "memory"
    assert_holds(restored, 3, 2 * MIB)


@quiet
def test_a_state_that_outgrows_the_budget_and_shrinks_again_loses_no_step(run, daemon):
    sizes = [MIB, 6 * MIB, 16 * MIB, 6 * MIB, MIB]
    with ckptd.Checkpointer(run, config={"retention": {"keep_last": 10}}) as checkpointer:
        checkpointer.save(0, state_at(0, MIB))
        for step, size in enumerate(sizes, 1):
            checkpointer.save(step, state_at(step, size), persist=True)
            assert_holds(checkpointer.restore(), step, size)
        wait_until(
            lambda: not checkpointer.save(9, state_at(9, MIB)).skipped and run_status(run)["slots"] == 3
        )
        assert reserved() <= BUDGET
    for step, size in enumerate(sizes, 1):
        assert_holds(ckptd.load(run, step=step), step, size)


@quiet
def test_a_mostly_frozen_state_that_fits_once_gets_all_its_slots(run, daemon):
    state = {"base": noise(0, 7 * MIB), "adapter": noise(1, 4096)}
    with ckptd.Checkpointer(run) as checkpointer:
        for step in range(6):
            state["adapter"] += 1
            checkpointer.save(step, state, persist=True).wait()
        wait_until(lambda: run_status(run)["slots"] == 3)
        assert not any(checkpointer.save(step, state).skipped for step in range(6, 12))
        assert reserved() <= BUDGET


@quiet
def test_a_second_run_streams_until_the_first_has_closed(tmp_path, daemon):
    with ckptd.Checkpointer(tmp_path / "gpt2") as second:
        with ckptd.Checkpointer(tmp_path / "bert") as first:
            first.save(1, state_at(1, 3 * MIB))
            with pytest.warns(UserWarning, match='does not fit.*"bert" holds'):
                second.save(2, state_at(2, 4 * MIB), persist=True)
            assert second.save(3, state_at(3, 4 * MIB)).skipped
        wait_until(lambda: not second.save(4, state_at(4, 4 * MIB)).skipped)
        wait_until(lambda: reserved() <= BUDGET)
    assert_holds(ckptd.load(tmp_path / "bert"), 1, 3 * MIB)
    assert_holds(ckptd.load(tmp_path / "gpt2", step=2), 2, 4 * MIB)
    assert_holds(ckptd.load(tmp_path / "gpt2"), 4, 4 * MIB)


@quiet
def test_a_window_replaces_segments_that_are_too_small_for_its_cells(tmp_path, daemon):
    with ckptd.Checkpointer(tmp_path / "small") as small, ckptd.Checkpointer(tmp_path / "large") as large:
        for step in range(1, 5):
            small.save(step, state_at(step, step * MIB // 5), persist=True).wait()
        large.save(1, state_at(1, 6 * MIB), persist=True).wait()
        small.save(5, state_at(5, 6 * MIB), persist=True).wait()
        assert run_status(tmp_path / "small")["ring_mode"] == "streaming"
    assert_holds(ckptd.load(tmp_path / "small"), 5, 6 * MIB)


@quiet
@pytest.mark.parametrize("cause", ["a late rank", "shards that turn out to be replicas"])
def test_ranks_that_stream_since_replicas_were_counted_whole_get_their_rings_back(run, start_daemon, cause):
    start_daemon('[daemon]\nmemory_budget = "30MiB"')

    def train(rank):
        def state_at(step):
            return ckptd.Shard(noise(step, 8 * MIB).view(np.uint8), [16 * MIB], [0])

        with ckptd.Checkpointer(run, rank=rank, world_size=4) as checkpointer:
            if cause == "a late rank":
                checkpointer.save(0, state_at(0))
                checkpointer.should_checkpoint(1)
                time.sleep(6 if rank == 0 else 0)
            else:
                checkpointer.reserve(state_at(0))
            for step in range(1, 40):
                checkpointer.save(step, state_at(step))
                time.sleep(0.05)
            assert checkpointer.restore().step > 30

    on_ranks(4, train)


@quiet
@pytest.mark.parametrize("size", [1, 3])
@pytest.mark.parametrize("asks", [False, True])
def test_the_schedule_the_timer_and_alarms_all_reach_a_run_that_streams(run, daemon, size, asks):
    config = {"policy": {"every": 100_000, "interval": "1s", "disk_share": "100%"}}
    reasons = set()

    def train(rank):
        state = {"own": ckptd.PerRank(noise(rank, 11 * MIB))}
        with ckptd.Checkpointer(run, rank=rank, world_size=size, config=config) as checkpointer:
            checkpointer.reserve(state)

            def offer(step, **metrics):
                is_wanted = not asks or checkpointer.should_checkpoint(step, metrics)
                is_taken = is_wanted and not checkpointer.save(step, state, metrics=metrics).skipped
                assert is_taken == is_wanted or not asks
                return is_taken

            step = 100_000
            assert offer(step)
            while not offer(step := step + 1):
                time.sleep(0.01)
            reasons.update(info.reason for info in history(run))
            assert offer(step + 1, loss=math.nan if rank == size - 1 else 1) or offer(step + 2)
            reasons.update(info.reason for info in history(run))

    on_ranks(size, train) if size > 1 else train(0)
    assert reasons == {"scheduled", "timed", "health"}


@quiet
def test_ranks_whose_nodes_differ_in_memory_commit_together(run, start_daemon, start_job, tmp_path):
    sockets = [tmp_path / f"{name}.sock" for name in "abc"]
    for socket, config in zip(sockets, ["", CONFIG, '[daemon]\nmemory_budget = "20MiB"'], strict=True):
        start_daemon(config, socket=socket)
    script = """
        from trainers import MIB, assert_same, noise
        state_at = lambda step: {"replica": noise(step, 8 * MIB), "own": noise(10 * step + rank, 4 * MIB)}
        with ckptd.Checkpointer(run, config={"policy": {"every": 3}}) as checkpointer:
            taken = [step for step in range(1, 10) if not checkpointer.save(step, state_at(step)).skipped]
            restored = checkpointer.restore()
            assert_same(restored.state, state_at(9))
            # It takes the ranks two saves to learn what the others can hold.
            report(taken=[step for step in taken if step > 2], source=restored.source)
    """
    reports = start_job(3, script, sockets=sockets).wait()
    assert [report["taken"] for report in reports] == [[3, 6, 9]] * 3
    assert [report["source"] for report in reports] == ["memory", "disk", "memory"]
    assert steps_in(run) == [3, 6, 9]


@quiet
def test_many_small_tensors_and_ones_with_gaps_stream_too(run, daemon):
    state = {f"t{i}": noise(i, 4 * i) for i in range(2500)} | {
        "gaps": noise(0, 8 * MIB).reshape(-1, 4)[::-1, 1]
    }
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state, persist=True)
        assert run_status(run)["ring_mode"] == "streaming"
        target = {name: np.zeros_like(array) for name, array in state.items()}
        checkpointer.restore(target)
    assert_same(target, state)


STREAMER = """
    import warnings
    warnings.simplefilter("ignore")
    checkpointer = ckptd.Checkpointer(run, config={"storage": {"max_write_rate": "12MiB/s"}})
    checkpointer.save(1, state_at(1), persist=True).wait()
    state = state_at(2, 24 * MIB)
"""


def wait_for_the_stream(run):
    wait_until(lambda: (status := run_status(run))["captured_step"] == 2 and status["writing"])


def test_a_stream_whose_trainer_dies_leaves_the_step_before_and_no_memory(run, daemon, start_trainer):
    trainer = start_trainer(STREAMER + "    report(); checkpointer.save(2, state, persist=True)")
    trainer.next_report()
    wait_for_the_stream(run)
    trainer.kill()
    with ckptd.Checkpointer(run) as checkpointer:
        assert_holds(checkpointer.restore(), 1)
    wait_until(lambda: reserved() == 0)
    assert "left" not in ckpt("verify", run).stdout


def test_a_stream_does_not_displace_a_snapshot_that_is_only_in_memory(run, daemon, start_trainer):
    trainer = start_trainer("""
        from programs import run_status, wait_until
        checkpointer = ckptd.Checkpointer(run, config={"storage": {"max_write_rate": "12MiB/s"}})
        checkpointer.save(1, state_at(1))
        wait_until(lambda: run_status(run)["slots"] == 3)
        report()
        checkpointer.save(2, state_at(2, 24 * MIB), persist=True)
    """)
    trainer.next_report()
    wait_for_the_stream(run)
    trainer.kill()
    with ckptd.Checkpointer(run) as checkpointer:
        assert_holds(checkpointer.restore(), 1)


def test_a_stream_outlives_its_daemon(run, daemon, start_trainer):
    trainer = start_trainer(STREAMER + "    report(); checkpointer.save(2, state, persist=True); pause()")
    trainer.next_report()
    wait_for_the_stream(run)
    daemon.kill()
    trainer.kill_at_pause()
    assert_holds(ckptd.load(run), 2, 24 * MIB)


@pytest.mark.parametrize(
    ("handler", "steps"), [("1 / 0", [1, 3]), ("checkpointer.save(3, state, persist=True)", [1, 2, 3, 3])]
)
def test_a_signal_handler_may_interrupt_a_stream_or_save(run, daemon, start_trainer, handler, steps):
    trainer = start_trainer(f"""{STREAMER}
    signal.signal(signal.SIGUSR1, lambda *_: {handler})
    report()
    try:
        checkpointer.save(2, state, persist=True)
    except ZeroDivisionError:
        pass
    checkpointer.save(3, state, persist=True)
    pause()
    """)
    trainer.next_report()
    wait_for_the_stream(run)
    os.kill(trainer.process.pid, signal.SIGUSR1)
    trainer.kill_at_pause()
    assert steps_in(run) == steps
    assert_same(ckptd.load(run).state, state_at(2, 24 * MIB))


def test_a_stream_to_a_full_disk_raises_and_the_next_works(tmp_path, start_trainer, socket):
    (socket.parent / "empty.toml").write_text(CONFIG)
    (disk := tmp_path / "disk").mkdir()
    script = """
        import warnings
        warnings.simplefilter("ignore")
        with ckptd.Checkpointer(run) as checkpointer:
            try:
                checkpointer.save(1, state_at(1, 32 * MIB), persist=True)
            except ckptd.Error as error:
                report(str(error))
            checkpointer.save(2, state_at(2, 12 * MIB), persist=True)
        assert_holds(ckptd.load(run), 2, 12 * MIB)
        pause([info.step for info in history(run)])
    """
    trainer = start_trainer(script, run=disk / "run", launcher=with_tmpfs(disk, "20m"))
    message = trainer.next_report()
    assert "No space left" in message and "keeps the snapshot" not in message
    assert trainer.next_report() == [2]
