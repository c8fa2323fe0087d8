"""Alarms reach the trainer, and a rollback takes the run back to before the trouble."""

import math
import warnings

import ckptd
import numpy as np
import pytest
from programs import ckpt, ckpt_json, wait_until
from trainers import assert_holds, history, state_at, steps_in

pytestmark = pytest.mark.filterwarnings("ignore:.*roll(back|ed back)")
SPIKE = 45


def calm(step):
    return 2 - step / 1000


def train(checkpointer, steps, loss=calm, **options):
    """Returns the alarms by step. No save is skipped."""
    alarms = {}
    for step in steps:
        save = checkpointer.save(step, state_at(step), metrics={"loss": loss(step)}, **options)
        checkpointer.flush()
        if save.alarms:
            alarms[step] = save.alarms
    return alarms


def step_named(run, name):
    """As the command line picks it."""
    return ckpt_json("show", run, name)["info"]["step"]


def spiking_from(first, height=50.0):
    return lambda step: height if step >= first else calm(step)


@pytest.mark.parametrize(("height", "alarm"), [(50.0, "loss_spike"), (math.nan, "loss_not_finite")])
def test_the_save_names_the_alarm_and_a_rollback_takes_the_step_before_the_culprit(run, height, alarm):
    state = state_at(0)
    with ckptd.Checkpointer(run) as checkpointer:
        assert train(checkpointer, range(1, SPIKE + 1), spiking_from(SPIKE, height)) == {SPIKE: [alarm]}
        with pytest.warns(UserWarning, match="rolled back to step 43, since the loss .* at step 45: loss is"):
            restored = checkpointer.rollback(state)
        assert (restored.source, restored.state is state) == ("memory", True)
        assert_holds(restored, 43)
        assert train(checkpointer, range(44, 50)) == {}
    assert (history(run)[-1].attempt, history(run)[-1].step) == (2, 49)


def test_a_late_rollback_best_and_healthy_all_pass_over_the_ruined_steps(run):
    with ckptd.Checkpointer(run, config={"policy": {"every": 20}}) as checkpointer:
        train(checkpointer, range(1, 121), spiking_from(SPIKE))
        assert 44 in steps_in(run)
        for pick in ("healthy", "best"):
            assert_holds(checkpointer.restore(step=pick), 43)
            assert ckptd.load(run, step=pick).step == step_named(run, pick) == 43
        assert checkpointer.restore().step == 120
        assert_holds(checkpointer.rollback(state_at(0)), 43)


def test_a_spike_that_passes_spoils_only_its_own_steps(run):
    with ckptd.Checkpointer(run) as checkpointer:
        train(checkpointer, range(1, 61), lambda step: 50.0 if step == SPIKE else calm(step))
    assert [ckptd.load(run, step=pick).step for pick in ("healthy", "best")] == [60, 60]


def test_a_loss_that_stays_high_for_a_thousand_steps_is_the_new_level(run):
    with ckptd.Checkpointer(run) as checkpointer:
        train(checkpointer, [*range(1, 47), 500], spiking_from(SPIKE), persist=True)
        assert checkpointer.restore(step="healthy").step == 43  # which keep_last would have removed
        train(checkpointer, [1045, 3000], spiking_from(SPIKE), persist=True)
        assert checkpointer.restore(step="healthy").step == 3000
        with pytest.raises(ckptd.Error, match="nothing to roll back"):
            checkpointer.rollback(state_at(0))


def test_keep_best_keeps_a_sound_step_beside_the_suspected_one(run):
    config = {"retention": {"keep_last": 1, "keep_best": {"count": 1}, "keep_protected": 0}}
    with ckptd.Checkpointer(run, config=config) as checkpointer:
        train(checkpointer, range(1, 20))
        train(checkpointer, [20], persist=True)
        train(checkpointer, range(21, 60), lambda step: 50.0 if step == SPIKE else calm(min(step, 88 - step)))
        train(checkpointer, [60], lambda _: 2.0, persist=True)
    assert steps_in(run) == [43, 44, 60]


def test_an_overflow_after_an_evaluated_step_does_not_cost_it_its_rank(run):
    best = {"metric": "accuracy", "mode": "max", "count": 1}
    config = {"retention": {"keep_last": 1, "keep_best": best, "keep_protected": 0}}
    with ckptd.Checkpointer(run, config=config) as checkpointer:
        for step, metrics in enumerate(
            [{"accuracy": 0.9}, {"grad_norm": math.inf}, {}, {"accuracy": 0.8}], 1
        ):
            checkpointer.save(step, state_at(step), metrics={"loss": 2.0, **metrics}, persist=True)
    assert ckptd.load(run, step="best").step == 1


def test_a_loop_that_only_goes_forwards_is_stopped_and_a_restart_takes_the_new_level(run):
    state, rollbacks = state_at(0), 0
    with ckptd.Checkpointer(run) as checkpointer, pytest.raises(ckptd.Error, match="have not helped"):
        for step in range(1, 100):
            if train(checkpointer, [step], spiking_from(SPIKE)):
                assert checkpointer.rollback(state).step == 43
                checkpointer.save(step, state, persist=True)
                rollbacks += 1
    assert rollbacks == 32
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.restore(state)
        assert train(checkpointer, range(step + 1, 100), spiking_from(SPIKE)) == {}


def test_the_target_reaches_the_disk_although_its_trouble_raised_no_alarm(run):
    with ckptd.Checkpointer(run) as checkpointer:
        alarms = train(checkpointer, range(1, 201), lambda step: {20: 50.0, 200: 500.0}.get(step, 2.0))
        assert list(alarms) == [20] and checkpointer.rollback(state_at(0)).step == 198
    ckpt("stop")
    with ckptd.Checkpointer(run) as checkpointer:
        assert_holds(checkpointer.restore(state_at(0)), 198)


def test_the_same_trouble_goes_further_back_each_time_and_then_raises(run):
    config = {"policy": {"every": 10}, "retention": {"keep_last": 100}}
    state, targets = state_at(0), [0]
    with ckptd.Checkpointer(run, config=config) as checkpointer, pytest.raises(ckptd.Error) as raised:
        for _ in range(20):
            steps = range(targets[-1] + 1, SPIKE + 1)
            assert train(checkpointer, steps, spiking_from(SPIKE)) == {SPIKE: ["loss_spike"]}
            targets.append(checkpointer.rollback(state).step)
    assert targets[1:] == [43, 40, 30, 20, 10]
    assert "going back to step 10 has not helped" in str(raised.value)
    assert state["step"] == 10


def test_restarts_do_not_make_a_loop_of_it(run):
    targets = []
    with pytest.raises(ckptd.Error, match="cannot roll back"):
        for _ in range(10):
            with ckptd.Checkpointer(run, config={"policy": {"every": 20}}) as checkpointer:
                resumed = checkpointer.restore(state_at(0))
                assert (resumed and resumed.step) == (targets[-1] if targets else None)
                steps = range(resumed.step + 1 if resumed else 1, SPIKE + 1)
                train(checkpointer, steps, spiking_from(SPIKE, math.nan))
                targets.append(checkpointer.rollback(state_at(0)).step)
    assert targets == [43, 40, 20]


def test_a_second_call_at_once_goes_further_back(run):
    with ckptd.Checkpointer(run, config={"policy": {"every": 20}}) as checkpointer:
        train(checkpointer, range(1, SPIKE + 1), spiking_from(SPIKE))
        assert [checkpointer.rollback(state_at(0)).step for _ in range(3)] == [43, 40, 20]
        assert checkpointer.finish().state["step"] == 20
    assert ckptd.load(run).step == 20


def test_later_trouble_may_go_back_to_the_same_sparse_snapshot(run):
    targets = []
    with ckptd.Checkpointer(run, config={"policy": {"overhead": 0}}) as checkpointer:
        train(checkpointer, [30])
        for first in (45, 47):
            for step in range(31, first + 1):
                if checkpointer.should_checkpoint(step, {"loss": spiking_from(first)(step)}):
                    assert train(checkpointer, [step], spiking_from(first)) == {first: ["loss_spike"]}
            targets.append(checkpointer.rollback(state_at(0)).step)
    assert targets == [30, 30]


@pytest.mark.parametrize("looks_first", [False, True])
def test_a_step_counter_may_go_on_forwards_after_a_rollback(run, looks_first):
    with ckptd.Checkpointer(run) as checkpointer:
        train(checkpointer, range(1, SPIKE + 1), spiking_from(SPIKE))
        checkpointer.rollback(state_at(0))
        if looks_first:
            assert checkpointer.restore(state_at(0)).step == 43
        train(checkpointer, [46, 47])
    assert (ckptd.load(run).step, ckptd.load(run).info.attempt) == (47, 2)


def test_it_takes_no_state_from_a_branch_that_training_left(run):
    with ckptd.Checkpointer(run, config={"retention": {"keep_last": 100}}) as checkpointer:
        train(checkpointer, [10, 20, 30], persist=True)
        checkpointer.restore(state_at(0), step=10)
        checkpointer.should_checkpoint(11)
        train(checkpointer, [25], lambda _: math.nan)
        assert checkpointer.rollback(state_at(0)).step == 10


def test_without_trouble_or_a_state_before_it_nothing_is_changed(run):
    state = state_at(7)
    with ckptd.Checkpointer(run) as checkpointer:
        for steps in ([], [1]):
            train(checkpointer, steps)
            with pytest.raises(ckptd.Error, match="nothing to roll back"):
                checkpointer.rollback(state)
        assert train(checkpointer, [2], lambda _: math.inf) == {2: ["loss_not_finite"]}
        with pytest.raises(ckptd.Error, match="no healthy state from before step 1"):
            checkpointer.rollback(state)
    assert state["step"] == 7


def test_other_alarms_are_named_and_give_no_cause_to_roll_back(run):
    with ckptd.Checkpointer(run) as checkpointer, warnings.catch_warnings():
        warnings.simplefilter("error")
        metrics = {"memory_usage": [0.99], "gpu_utilization": [0.1]}
        assert checkpointer.save(1, state_at(1), metrics=metrics).alarms == ["gpus_idle", "memory_pressure"]
        assert checkpointer.save(2, state_at(2), metrics=metrics).alarms == []
        with pytest.raises(ckptd.Error, match="nothing to roll back"):
            checkpointer.rollback(state_at(0))


KILLED = """
with ckptd.Checkpointer(run) as checkpointer:
    for step in range(1, 46):
        checkpointer.save(step, state_at(step), metrics={{"loss": 50.0 if step == 45 else 2.0}})
    {last}
    pause()
"""


@pytest.mark.parametrize("loses_memory", [False, True])
def test_a_crash_right_after_a_rollback_resumes_where_that_went(run, start_trainer, loses_memory):
    start_trainer(KILLED.format(last="checkpointer.rollback(state_at(0))")).kill_at_pause()
    if loses_memory:
        ckpt("stop")
        assert 45 in steps_in(run)
        assert step_named(run, "latest") == 43
    with ckptd.Checkpointer(run) as checkpointer:
        assert_holds(checkpointer.restore(state_at(0)), 43)


def test_a_job_that_crashed_in_trouble_is_told_and_can_still_roll_back(run, start_trainer):
    start_trainer(KILLED.format(last="checkpointer.flush()")).kill_at_pause()
    with ckptd.Checkpointer(run) as checkpointer:
        with pytest.warns(UserWarning, match="step 45 was saved during trouble"):
            checkpointer.restore(state_at(0))
        assert_holds(checkpointer.rollback(state_at(0)), 43)


def test_a_copy_of_an_early_step_does_not_inherit_the_later_troubles(run, tmp_path):
    with ckptd.Checkpointer(run) as checkpointer:
        train(checkpointer, range(1, SPIKE + 1), spiking_from(SPIKE))
        checkpointer.rollback(state_at(0))
        train(checkpointer, range(44, 51), spiking_from(50))
        checkpointer.rollback(state_at(0))
        train(checkpointer, [49])
    copy = tmp_path / "copy"
    ckpt("cp", run, copy, "--step", history(run)[0].path.name)
    with ckptd.Checkpointer(copy) as checkpointer:
        checkpointer.restore(state_at(0))
        train(checkpointer, [60])
    assert ckptd.load(copy).step == ckptd.load(copy, step="healthy").step == 60


@pytest.mark.parametrize(
    ("ruin", "finding"),
    [
        (100, r'From step 43 to 45, these moved most: "model/b" by 9\d.* its size, "model/a" by 0.0'),
        (math.nan, r'By step 44, 1 tensor had turned non-finite: "model/b"\.'),
    ],
)
def test_the_warning_says_what_broke_first(run, ruin, finding):
    model = {name: np.ones(3 << 17, np.float32) for name in "ab"}
    state = {"model": model, "mask": np.full(4, -np.inf), "counter": np.zeros(1, int)}
    with ckptd.Checkpointer(run) as checkpointer:
        for step in range(1, SPIKE):
            model["a"] += 0.01
            model["b"] *= ruin if step == 44 else 1
            state["counter"] += 1000**3
            checkpointer.save(step, state, metrics={"loss": 2.0})
        model["a"] *= 1 if math.isfinite(ruin) else ruin
        with pytest.warns(UserWarning, match=f"spiked at step 45: loss is 50, and was about 2. {finding}"):
            checkpointer.save(SPIKE, state, metrics={"loss": 50.0})
        with pytest.warns(UserWarning, match=finding.removesuffix(r"\.")):
            checkpointer.rollback(state)
    assert model["b"][0] == 1


def test_all_ranks_hear_of_one_ranks_alarm_and_go_back_together(start_job, run):
    script = """
    import warnings
    state = {"w": ckptd.Shard(np.zeros(4), [8], [4 * rank])}
    heard, step = [], 0
    with ckptd.Checkpointer(run) as checkpointer, warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        while step < 60:
            step += 1
            state["w"].local[:] += 1
            is_spike = rank == 1 and (step, len(heard)) in [(45, 0), (50, 1)]
            if alarms := checkpointer.save(step, state, metrics={"loss": 50.0 if is_spike else 2.0}).alarms:
                restored = checkpointer.rollback(state)
                heard.append([step, alarms, restored.step, restored.source])
                step = restored.step
                checkpointer.flush()
    report(heard=heard, value=state["w"].local[0], warning=str(caught[0].message))
    """
    first, second = start_job(2, script).wait()
    expected = [[46, ["loss_spike"], 43, "memory"], [51, ["loss_spike"], 48, "memory"]]
    assert first["heard"] == second["heard"] == expected
    assert first["value"] == second["value"] == 60
    assert "at step 45, on rank 1" in first["warning"] and "loss is 50" in second["warning"]


def test_ranks_that_wait_for_each_save_skip_none_and_still_roll_back_from_memory(start_job, run):
    script = """
    state = {"w": ckptd.Shard(np.zeros(4), [8], [4 * rank])}
    with ckptd.Checkpointer(run) as checkpointer:
        for step in range(1, 17):
            checkpointer.save(step, state, metrics={"loss": 50.0 if (rank, step) == (1, 15) else 2.0}).wait()
        restored = checkpointer.rollback(state)
    report(step=restored.step, source=restored.source)
    """
    assert start_job(2, script).wait() == [{"step": 13, "source": "memory"}] * 2


def test_a_failed_write_keeps_no_rank_from_hearing_an_alarm(start_job, run):
    script = """
    import contextlib, time
    state = {"w": ckptd.Shard(np.zeros(4), [8], [4 * rank])}
    checkpointer = ckptd.Checkpointer(run)
    for step in range(1, 15):
        checkpointer.save(step, state, metrics={"loss": 2.0})
    if rank == 0:
        (run / "packs").rename(run / "away")
        (run / "packs").touch()
    dist.barrier()
    with contextlib.suppress(ckptd.Error):
        checkpointer.save(15, state, metrics={"loss": 50.0}, persist=True)
    time.sleep(1)  # for the failure to arrive
    report(alarms=checkpointer.save(16, state).alarms)
    with pytest.raises(ckptd.Error, match="packs"):
        checkpointer.save(17, state, persist=True).wait()
    os._exit(0)
    """
    assert start_job(2, script).wait() == [{"alarms": ["loss_spike"]}] * 2


def test_ranks_that_save_rarely_are_asked_for_the_save_that_tells_them(start_job, run):
    script = """
    state = {"w": np.zeros(4)}
    with ckptd.Checkpointer(run, config={"policy": {"every": 20, "overhead": 0}}) as checkpointer:
        for step in range(1, 60):
            metrics = {"loss": 50.0 if (rank, step) == (0, 45) else 2.0}
            is_wanted = checkpointer.should_checkpoint(step, metrics)
            if is_wanted and checkpointer.save(step, state, metrics=metrics).alarms:
                break
        report(heard=step, back=checkpointer.rollback(state).step)
    """
    assert start_job(2, script).wait() == [{"heard": 47, "back": 40}] * 2


def test_stats_are_flat_numbers_that_follow_the_run(run):
    with ckptd.Checkpointer(run) as checkpointer:
        assert set(checkpointer.stats().values()) == {0}
        infos = [checkpointer.save(step, state_at(1), persist=True).wait() for step in (1, 2)]
        train(checkpointer, range(3, 8))
        stats = checkpointer.stats()
        written = sum(info.written_bytes for info in infos)
        assert {key: stats[key] for key in stats if "stall" not in key} == {
            "saves": 7,
            "skips": 0,
            "steps_at_risk": 5,
            "checkpoints": 2,
            "bytes_written": written,
            "bytes_spared": sum(info.raw_bytes for info in infos) - written,
            "alarms": 0,
            "rollbacks": 0,
        }
        assert 0 < stats["last_stall_seconds"] < stats["stall_seconds"] and 0 < stats["stall_share"] <= 1
        train(checkpointer, [8], lambda _: math.nan)
        checkpointer.rollback(state_at(0))
        train(checkpointer, [7, 8, 9])
        assert [checkpointer.stats()[key] for key in ("alarms", "rollbacks", "steps_at_risk")] == [1, 1, 3]


def test_stats_outlast_the_daemon(run, start_daemon):
    daemon = start_daemon()
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state_at(1), persist=True).wait()
        daemon.kill()  # and the client starts another
        checkpointer.save(2, state_at(2), persist=True).wait()
        wait_until(lambda: checkpointer.stats()["checkpoints"] == 2)
        assert checkpointer.stats()["saves"] == 2
