"""Saves, their records, and what retention keeps of them."""

import time
import warnings

import ckptd
import pytest
from programs import ckpt, ckpt_json
from trainers import (
    MIB,
    SLOW_DISK,
    assert_holds,
    history,
    pack_bytes,
    packs_of,
    persist_steps,
    state_at,
    steps_in,
)


def test_a_new_run_holds_nothing(run):
    with ckptd.Checkpointer(run) as checkpointer:
        assert (checkpointer.restore(), checkpointer.latest(), checkpointer.history()) == (None, None, [])
    with pytest.raises(ckptd.Error, match="no checkpoint"):
        ckptd.load(run)


def test_wait_makes_a_snapshot_durable_and_returns_its_record(run):
    began = time.time()
    with ckptd.Checkpointer(run) as checkpointer:
        save = checkpointer.save(7, state_at(7), metrics={"loss": 0.5}, metadata={"epoch": 2})
        info = save.wait()
        assert checkpointer.history() == [info] == [checkpointer.latest()]
    assert save.wait() == info
    assert (info.step, info.attempt, info.reason) == (7, 1, "demanded")
    assert (info.metrics, info.metadata) == ({"loss": 0.5}, {"epoch": 2})
    assert (info.validated, info.healthy, info.temporary, info.pinned) == (True, True, False, False)
    assert began <= info.time <= time.time()
    assert info.raw_bytes == state_at(7)["weights"].nbytes
    assert (info.path / "metadata.json").exists()


def test_waiting_for_a_replaced_snapshot_raises_unless_it_was_demanded(run):
    with ckptd.Checkpointer(run) as checkpointer:
        demanded = checkpointer.save(1, state_at(1), persist=True)
        saves = [checkpointer.save(step, state_at(step)) for step in range(2, 9)]
        with pytest.raises(ckptd.Error, match="step 2 was replaced"):
            saves[0].wait()
        assert demanded.wait().step == 1


def test_asking_for_a_step_that_is_not_there_raises(run):
    persist_steps(run, [1])
    with ckptd.Checkpointer(run) as checkpointer:
        with pytest.raises(ckptd.Error, match="no checkpoint of that step"):
            checkpointer.restore(step=2)
        with pytest.raises(ckptd.Error, match='metric "loss"'):
            checkpointer.restore(step="best")


def test_leaving_on_an_exception_keeps_the_exception_and_the_newest_snapshot(run):
    with pytest.raises(ZeroDivisionError), ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state_at(1))
        raise ZeroDivisionError
    assert_holds(ckptd.load(run), 1)


def test_a_skipped_last_step_fails_finish_and_makes_close_warn(run):
    checkpointer = ckptd.Checkpointer(run, config={**SLOW_DISK, "ring": {"slots": 2}})
    checkpointer.save(1, state_at(1, 3 * MIB), persist=True)
    checkpointer.save(2, state_at(2))
    assert checkpointer.save(3, state_at(3)).skipped
    with pytest.raises(ckptd.Error, match="step 3 was offered but not captured"):
        checkpointer.finish()
    with pytest.warns(UserWarning, match="step 3 .* ends at step 2"):
        checkpointer.close()
    assert steps_in(run) == [1, 2]


@pytest.mark.parametrize("with_state", [True, False])
def test_finish_persists_the_final_state_and_marks_the_run(run, with_state):
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(2, state_at(2), metrics={"loss": 0.5})
        output = checkpointer.finish(2, state_at(2)) if with_state else checkpointer.finish()
        with pytest.raises(ckptd.Error, match="closed"):
            checkpointer.save(3, state_at(3))
    assert output.checkpoint_path == history(run)[-1].path
    assert output.state["step"] == 2
    assert_holds(ckptd.load(run, step="best"), 2)
    assert ckpt_json("runs", run)[0]["state"] == "finished"


def test_a_job_that_resumes_at_its_last_step_can_finish_without_saving(run, start_trainer):
    start_trainer("""
        checkpointer = ckptd.Checkpointer(run)
        checkpointer.save(9, state_at(9))
        pause()
    """).kill_at_pause()
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.restore()
        assert checkpointer.finish().state["step"] == 9
    assert [(info.step, info.temporary) for info in history(run)] == [(9, False)]


def test_a_resume_under_other_settings_says_what_differs(run):
    persist_steps(run, [1], settings={"lr": 0.1, "model": {"layers": 2}, "seed": 1})
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        ckptd.Checkpointer(run, settings={"seed": 1, "model": {"layers": 2}, "lr": 0.1}).close()
    with pytest.warns(UserWarning, match="settings differ") as caught:
        ckptd.Checkpointer(run, settings={"lr": 0.1, "model": {"layers": 4}, "seed": 1}).close()
    message = str(caught[0].message)
    assert "layers" in message
    assert "seed" not in message


@pytest.mark.parametrize(
    ("retention", "kept"),
    [
        ({}, [4, 5, 6, 7, 8]),
        ({"keep_last": 2}, [7, 8]),
        ({"keep_last": 1, "keep_every": 3}, [3, 6, 8]),
        ({"keep_last": 1, "keep_best": {"metric": "loss", "count": 2}}, [2, 5, 8]),
        ({"keep_last": 1, "keep_best": {"metric": "loss", "mode": "max"}}, [3, 8]),
        ({"max_size": "200KiB"}, [6, 7, 8]),
        ({"max_size": "1KiB"}, [8]),
    ],
)
def test_retention_keeps_what_it_is_told_to_and_frees_the_rest(run, retention, kept):
    config = {"retention": retention, "storage": {"compression": "off"}}
    with ckptd.Checkpointer(run, config=config) as checkpointer:
        for step, loss in enumerate([5, 1, 9, 4, 2, 6, 7, 8], 1):
            checkpointer.save(step, state_at(step), metrics={"loss": loss}, persist=True)
    assert steps_in(run) == kept
    assert pack_bytes(run) == len(kept) * state_at(0)["weights"].nbytes
    assert len(list(run.glob("checkpoints/*"))) == len(kept)
    for step in kept:
        assert_holds(ckptd.load(run, step=step), step)


def test_best_follows_the_configured_metric_even_without_a_daemon(run):
    config = {"retention": {"keep_best": {"metric": "accuracy", "mode": "max"}}}
    with ckptd.Checkpointer(run, config=config) as checkpointer:
        for step, accuracy in enumerate([0.1, 0.9, 0.5], 1):
            checkpointer.save(
                step, state_at(step), metrics={"accuracy": accuracy, "loss": -step}, persist=True
            )
        assert_holds(checkpointer.restore(step="best"), 2)
    ckpt("stop")
    assert_holds(ckptd.load(run, step="best"), 2)


def test_a_pin_set_beside_a_live_job_outranks_the_quota_until_it_is_lifted(run):
    with ckptd.Checkpointer(run, config={"retention": {"max_size": "1KiB"}}) as checkpointer:
        checkpointer.save(1, state_at(1)).wait()
        ckpt("pin", run, 1)
        checkpointer.save(2, state_at(2)).wait()
        assert [(info.step, info.pinned) for info in checkpointer.history()] == [(1, True), (2, False)]
        ckpt("unpin", run, 1)
        checkpointer.save(3, state_at(3)).wait()
        assert steps_in(run) == [3]


def test_retention_leaves_files_that_it_did_not_write(run):
    (info,) = persist_steps(run, [1])
    strangers = [info.path / "evaluation.json", run / "packs" / "mine.pack", run / "checkpoints" / "notes"]
    for path in strangers:
        path.touch()
    persist_steps(run, [2], config={"retention": {"keep_last": 1}})
    assert (steps_in(run), packs_of(info)) == ([2], [])
    assert all(path.exists() for path in strangers)
    ckpt("verify", run)


def test_a_trainer_that_does_its_own_retention_has_the_daemon_remove_all_but_the_pinned(run):
    with ckptd.Checkpointer(run) as checkpointer:
        first, second, _ = (checkpointer.save(step, state_at(step)).wait() for step in (1, 2, 3))
        ckpt("pin", run, second.path.name)
        assert packs_of(first)
        checkpointer._client.remove([first.path.name, second.path.name, "0009-000000009"])
        checkpointer.flush()
        assert steps_in(run) == [2, 3] and not packs_of(first)
        with pytest.raises(ckptd.Error, match="not the name of a checkpoint"):
            checkpointer._client.remove(["last"])
    ckpt("verify", run)
