"""Which snapshots reach the disk, and why."""

import math

import ckptd
import pytest
from programs import ckpt, wait_until
from trainers import assert_holds, history, state_at, steps_in

KEEP_ALL = {"keep_last": 1000}
CALM = {"loss": 1.0, "grad_norm": 1.0, "throughput": 100.0, "step_time": 1.0}


def reasons_in(run):
    return {info.step: info.reason for info in history(run)}


@pytest.mark.parametrize(
    ("policy", "offered", "scheduled"),
    [
        ({}, range(998, 1003), [1000]),
        ({"every": 3}, range(11), [3, 6, 9]),
        ({"every": 10}, range(0, 36, 7), [14, 21, 35]),  # the first offer at or after each multiple
        ({"every": "off"}, range(998, 1003), []),
        ({"schedule": [{"every": 2, "until": 6}, {"every": 5}]}, range(17), [2, 4, 6, 10, 15]),
    ],
)
def test_scheduled_steps_reach_the_disk_and_no_others(run, policy, offered, scheduled):
    with ckptd.Checkpointer(run, config={"policy": policy, "retention": KEEP_ALL}) as checkpointer:
        for step in offered:
            checkpointer.save(step, state_at(step))
        checkpointer.flush()
        assert reasons_in(run) == dict.fromkeys(scheduled, "scheduled")


def test_a_resumed_run_does_not_repeat_a_scheduled_step(run):
    for steps in (range(1, 5), range(5, 7)):
        with ckptd.Checkpointer(run, config={"policy": {"every": 3}}) as checkpointer:
            checkpointer.restore()
            for step in steps:
                checkpointer.save(step, state_at(step))
    assert reasons_in(run) == {3: "scheduled", 4: "closing", 6: "scheduled"}


@pytest.mark.parametrize("policy", [{"interval": "0.2s"}, {"mtbf": "1s", "min_interval": "0.2s"}])
def test_a_timed_checkpoint_is_temporary_and_goes_once_a_newer_one_is_durable(run, policy):
    with ckptd.Checkpointer(run, config={"policy": policy}) as checkpointer:
        checkpointer.save(1, state_at(1)).wait()
        for step in (2, 3):
            checkpointer.save(step, state_at(step))
            wait_until(lambda: steps_in(run) == [1, step])  # noqa: B023
            assert (checkpointer.latest().reason, checkpointer.latest().temporary) == ("timed", True)
        checkpointer.save(4, state_at(4), persist=True)
    assert reasons_in(run) == {1: "demanded", 4: "demanded"}


def test_closing_on_a_temporary_checkpoint_makes_it_regular(run):
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state_at(1))
        ckpt("persist", run)
        assert checkpointer.latest().temporary
    assert [info.temporary for info in history(run)] == [False]


@pytest.mark.parametrize(
    ("metrics", "detail"),
    [
        ({"gpu_utilization": [1.0, 0.6]}, "uneven"),
        ({"gpu_utilization": [0.4, 0.4]}, "low"),
        ({"memory_usage": [0.5, 0.99]}, "memory"),
        ({"throughput": 10}, "throughput"),
        ({"step_time": 10}, "throughput"),
        ({"communication_overhead": 0.9}, "communication"),
        ({"bandwidth_utilization": 0.99}, "communication"),
    ],
)
def test_a_lasting_bad_sign_persists_one_temporary_checkpoint(run, metrics, detail):
    with ckptd.Checkpointer(run) as checkpointer:
        for step in range(1, 30):
            checkpointer.save(step, state_at(step), metrics=CALM | (metrics if step >= 20 else {}))
        checkpointer.flush()
        (info,) = checkpointer.history()
    assert (info.step, info.reason, info.temporary, info.healthy) == (20, "health", True, True)
    assert detail in info.detail


@pytest.mark.parametrize("config", [{"policy": {"health": False}}, {"health": {"memory_usage_max": 1.0}}])
def test_health_triggers_can_be_tuned_or_turned_off(run, config):
    with ckptd.Checkpointer(run, config=config) as checkpointer:
        checkpointer.save(1, state_at(1), metrics={"memory_usage": [0.99]})
        checkpointer.flush()
        assert checkpointer.history() == []


@pytest.mark.parametrize("trouble", [{"loss": 50.0}, {"loss": math.nan}, {"grad_norm": 1e3}])
def test_the_snapshots_before_trouble_are_persisted_and_protected(run, trouble):
    with ckptd.Checkpointer(run, config={"retention": {"keep_last": 1}}) as checkpointer:
        for step in range(1, 20):
            checkpointer.save(step, state_at(step), metrics=CALM)
        checkpointer.save(20, state_at(20), metrics=CALM | trouble)
        for step in range(21, 24):
            checkpointer.save(step, state_at(step), metrics=CALM, persist=True)
    assert reasons_in(run) == {18: "health", 19: "health", 23: "demanded"}
    assert_holds(ckptd.load(run, step=19), 19)


def test_a_nan_loss_is_saved_and_flagged_and_neither_ranks_best_nor_evicts_the_healthy(run):
    config = {"policy": {"health": False}, "retention": {"keep_last": 1}}
    with ckptd.Checkpointer(run, config=config) as checkpointer:
        for step, loss in enumerate([2.0, 1.0, math.nan, -math.inf, math.nan], 1):
            checkpointer.save(step, state_at(step), metrics={"loss": loss}, persist=True)
        checkpointer.flush()
        assert [(info.step, info.healthy) for info in checkpointer.history()] == [(2, True), (5, False)]
        assert math.isnan(checkpointer.latest().metrics["loss"])
        assert_holds(checkpointer.restore(step="best"), 2)
        assert_holds(checkpointer.restore(step="healthy"), 2)
        with pytest.warns(UserWarning, match="step 5 is unhealthy"):
            assert_holds(checkpointer.restore(), 5)


def ruined(step):
    state = state_at(step)
    state["weights"][-1] = math.nan
    return state


def test_nan_weights_under_a_finite_loss_are_flagged_too(run):
    with ckptd.Checkpointer(run, config={"retention": {"keep_last": 1}}) as checkpointer:
        checkpointer.save(1, state_at(1), metrics={"loss": 1.0}, persist=True)
        for step in (2, 3):
            assert not checkpointer.save(step, ruined(step), metrics={"loss": 0.1}).wait().healthy
        checkpointer.save(4, ruined(4), metrics={"loss": 0.1})
        assert_holds(checkpointer.restore(step="healthy"), 1)  # past one that is only in memory
    assert steps_in(run) == [1, 4]
    assert_holds(ckptd.load(run, step="best"), 1)
    with pytest.warns(UserWarning, match="unhealthy"):
        ckptd.load(run)


def test_the_last_healthy_state_is_rescued_from_the_ring_when_weights_turn_nan_a_step_early(run):
    with ckptd.Checkpointer(run) as checkpointer:
        for step in range(1, 5):
            checkpointer.save(step, state_at(step), metrics={"loss": 1.0})
        checkpointer.save(5, ruined(5), metrics={"loss": 1.0})
        for step in range(6, 9):
            checkpointer.save(step, ruined(step), metrics={"loss": math.nan}, persist=True)
    assert_holds(ckptd.load(run, step="healthy"), 4)


def test_a_mask_that_always_held_infinities_is_healthy(run):
    with ckptd.Checkpointer(run) as checkpointer:
        for step in (1, 2):
            state = state_at(step) | {"mask": state_at(0)["weights"] * math.inf}
            assert checkpointer.save(step, state).wait().healthy


def test_should_checkpoint_is_true_for_the_schedule_and_for_trouble_without_asking_the_daemon(
    run, start_daemon
):
    daemon = start_daemon()
    with ckptd.Checkpointer(run, config={"policy": {"every": 5, "overhead": 0}}) as checkpointer:
        checkpointer.save(0, state_at(0))
        daemon.freeze()
        try:
            assert [checkpointer.should_checkpoint(step) for step in range(1, 6)] == [False] * 4 + [True]
        finally:
            daemon.thaw()
        checkpointer.save(5, state_at(5))
        assert not checkpointer.should_checkpoint(6, {"memory_usage": [0.5]})
        assert checkpointer.should_checkpoint(7, {"memory_usage": [0.99]})
        checkpointer.save(7, state_at(7))
        checkpointer.flush()
        assert reasons_in(run) == {5: "scheduled", 7: "health"}


def test_should_checkpoint_turns_true_when_the_timer_wants_a_snapshot(run):
    with ckptd.Checkpointer(run, config={"policy": {"interval": "0.2s", "overhead": 0}}) as checkpointer:
        wait_until(lambda: checkpointer.should_checkpoint(1))
        checkpointer.save(1, state_at(1))
        assert wait_until(checkpointer.latest).reason == "timed"


@pytest.mark.parametrize(("overhead", "affordable"), [(0.5, True), (1e-12, False)])
def test_should_checkpoint_keeps_within_the_overhead_budget(run, overhead, affordable):
    with ckptd.Checkpointer(run, config={"policy": {"overhead": overhead}}) as checkpointer:
        assert checkpointer.should_checkpoint(1)  # nothing is known of the cost yet
        checkpointer.save(1, state_at(1))
        wait_until(lambda: checkpointer.should_checkpoint(2) == affordable)
