"""Weights that turn to NaN before the run has a checkpoint to compare them with."""

import ckptd
import numpy as np
import pytest
from programs import ckpt
from trainers import history


def save_steps(checkpointer, steps, ruined_from, value=np.nan):
    """The loss stays finite and falls. The mask and the placeholder never were finite."""
    for step in steps:
        state = {
            "w": np.array([step, value if step >= ruined_from else 0.0]),
            "mask": np.array([0, -np.inf]),
            "placeholder": np.array([np.nan]),
        }
        saved = checkpointer.save(step, state, metrics={"loss": 1 / step})
    return saved


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_healthy_takes_the_snapshot_before(run, value):
    with ckptd.Checkpointer(run) as checkpointer:
        save_steps(checkpointer, range(1, 7), 6, value)
        restored = checkpointer.restore(step="healthy")
        assert (restored.step, restored.source, restored.info.healthy) == (5, "memory", True)
        with pytest.warns(UserWarning, match="step 6 is unhealthy"):
            assert not checkpointer.restore().info.healthy
        assert checkpointer.history() == []


def test_it_shows_when_the_ring_holds_nothing_else_and_in_the_first_checkpoint(run):
    with ckptd.Checkpointer(run) as checkpointer:
        saved = save_steps(checkpointer, range(1, 13), 2)
        with pytest.raises(ckptd.Error, match="has no healthy checkpoint"):
            checkpointer.restore(step="healthy")
        assert not saved.wait().healthy
        assert not save_steps(checkpointer, [13], 2).wait().healthy
        for step in ("healthy", "best"):
            with pytest.raises(ckptd.Error, match="no healthy checkpoint"):
                checkpointer.restore(step=step)


def test_it_shows_in_what_the_daemon_persists_for_a_dead_trainer(run, start_trainer):
    start_trainer("""
        checkpointer = ckptd.Checkpointer(run)
        for step in range(1, 9):
            checkpointer.save(step, {"w": np.array([np.nan if step > 1 else 1.0])})
        pause()
    """).kill_at_pause()
    ckpt("stop")
    assert [(info.step, info.healthy) for info in history(run)] == [(8, False)]


def test_one_ranks_nan_takes_all_back(start_job):
    script = """
with ckptd.Checkpointer(run) as checkpointer:
    own = np.zeros(2)
    state = {"w": ckptd.Shard(own, [4], [2 * rank])}
    for step in range(1, 6):
        own[:] = np.nan if (rank, step) == (1, 5) else step
        checkpointer.save(step, state, metrics={"loss": 1.0})
    with pytest.warns(UserWarning, match="step 5 is unhealthy"):
        checkpointer.restore(state)
    report(step=checkpointer.restore(state, step="healthy").step, own=own.tolist())
"""
    assert start_job(2, script).wait() == [{"step": 4, "own": [4, 4]}] * 2


def test_a_damaged_baseline_costs_no_checkpoint(run):
    with ckptd.Checkpointer(run) as checkpointer:
        save_steps(checkpointer, [1], 9)
        (run / "baselines/rank-0").write_bytes(b"\xff" * 100)
        assert save_steps(checkpointer, [2], 9).wait().healthy
