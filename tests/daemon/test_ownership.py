"""Who holds a run, and which history and ring are its own."""

import os
import random
import shutil

import ckptd
import pytest
from programs import ckpt, ckpt_json, delete_tree, wait_until
from trainers import assert_holds, history, persist_steps, state_at, steps_in

ONE_STEP = """
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state_at(1)).wait()
        pause()
        checkpointer.save(2, state_at(2))
"""


@pytest.mark.parametrize("own_daemon", [False, True])
def test_a_second_job_is_refused_and_told_who_holds_the_run(
    run, socket, start_daemon, start_trainer, monkeypatch, own_daemon
):
    trainer = start_trainer(ONE_STEP)
    trainer.next_report()
    if own_daemon:
        monkeypatch.setenv("CKPTD_SOCKET", str(start_daemon(socket=socket.with_name("other.sock")).socket))
    with pytest.raises(ckptd.Error, match=f"held by a live job.*{trainer.process.pid}"):
        ckptd.Checkpointer(run)
    assert_holds(ckptd.load(run), 1)
    trainer.go_on()
    assert trainer.process.wait(60) == 0
    with ckptd.Checkpointer(run) as checkpointer:
        assert_holds(checkpointer.restore(), 2)


def test_a_notebook_cell_run_twice_closes_its_older_handle(run):
    older = ckptd.Checkpointer(run)
    older.save(1, state_at(1))
    with ckptd.Checkpointer(run) as newer:
        assert_holds(newer.restore(), 1)
        with pytest.raises(ckptd.Error, match="closed"):
            older.save(2, state_at(2))
        older.close()
        newer.save(2, state_at(2))
    assert steps_in(run) == [1, 2]


def test_a_script_that_forgets_to_restore_raises_at_save_and_harms_nothing(run):
    before = persist_steps(run, [1, 2])
    with ckptd.Checkpointer(run) as checkpointer, pytest.raises(ckptd.Error, match="`restore`.*`fresh`"):
        checkpointer.save(1, state_at(9))
    assert history(run) == before


def test_a_fresh_start_comes_after_the_old_checkpoints_whatever_its_steps(run):
    persist_steps(run, [100])
    persist_steps(run, [1])
    assert steps_in(run) == [100, 1]
    assert_holds(ckptd.load(run), 1)


@pytest.mark.parametrize("keep_directory", [False, True])
def test_a_deleted_run_starts_from_nothing_not_from_the_old_ring(run, start_trainer, keep_directory):
    start_trainer(ONE_STEP).kill_at_pause()
    wait_until(lambda: ckpt_json("runs", run)[0]["state"] == "crashed")
    for path in run.iterdir() if keep_directory else [run]:
        delete_tree(path) if path.is_dir() else path.unlink()
    with ckptd.Checkpointer(run) as checkpointer:
        assert checkpointer.restore() is None
        checkpointer.save(5, state_at(5))
    assert steps_in(run) == [5]


def test_a_run_that_is_deleted_under_its_trainer_fails_the_write(run):
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state_at(1)).wait()
        checkpointer.flush()
        delete_tree(run)
        with pytest.raises(ckptd.Error, match="deleted"):
            checkpointer.save(2, state_at(2)).wait()
        with pytest.raises(ckptd.Error, match="deleted"):
            checkpointer.close()
    assert not run.exists()


def test_a_copy_of_a_live_run_is_free_and_has_no_part_in_its_ring(run, tmp_path):
    with ckptd.Checkpointer(run) as original:
        original.save(1, state_at(1)).wait()
        original.flush()
        original.save(2, state_at(2))
        with ckptd.Checkpointer(shutil.copytree(run, tmp_path / "copy")) as copy:
            restored = copy.restore()
    assert restored.source == "disk"
    assert_holds(restored, 1)


@pytest.mark.parametrize(
    "relocate", [lambda run, _: run, shutil.copytree, shutil.move], ids=["stay", "copy", "move"]
)
def test_order_and_retention_survive_scrambled_times_copies_and_moves(run, tmp_path, relocate):
    config = {"retention": {"keep_last": 4}}
    persist_steps(run, [9, 10], config=config)
    persist_steps(run, [2, 3], config=config)
    run = relocate(run, tmp_path / "elsewhere")
    times = random.Random(1)
    for path in run.rglob("*"):
        os.utime(path, (0, times.randrange(2**31)))
    assert steps_in(run) == [9, 10, 2, 3]
    for step in steps_in(run):
        assert_holds(ckptd.load(run, step=step), step)
    with ckptd.Checkpointer(run, config=config) as checkpointer:
        assert_holds(checkpointer.restore(), 3)
        assert checkpointer.save(4, state_at(4)).wait().path.is_relative_to(run)
    assert steps_in(run) == [10, 2, 3, 4]
    ckpt("verify", run)


@pytest.mark.parametrize("same_process", [False, True])
def test_after_going_back_the_restart_resumes_at_the_newer_lower_step(run, start_trainer, same_process):
    start_trainer(f"""
        checkpointer = ckptd.Checkpointer(run)
        for step in (100, 5000):
            checkpointer.save(step, state_at(step), persist=True).wait()
        if not {same_process}:
            checkpointer = ckptd.Checkpointer(run)
        assert_holds(checkpointer.restore(step=100), 100)
        checkpointer.save(200, state_at(200))
        pause()
    """).kill_at_pause()
    with ckptd.Checkpointer(run) as checkpointer:
        assert_holds(checkpointer.restore(), 200)
    ckpt("stop")
    assert [(info.attempt, info.step) for info in history(run)] == [(1, 100), (1, 5000), (2, 200)]
    assert_holds(ckptd.load(run), 200)


def test_looking_at_an_old_step_changes_no_history(run):
    persist_steps(run, [1, 2])
    with ckptd.Checkpointer(run) as checkpointer:
        assert_holds(checkpointer.restore(step=1), 1)
    with ckptd.Checkpointer(run) as checkpointer:
        assert_holds(checkpointer.restore(), 2)


def test_a_step_saved_twice_gets_a_second_checkpoint(run):
    with ckptd.Checkpointer(run) as checkpointer:
        first, second = (checkpointer.save(1, {"try": number}).wait() for number in (1, 2))
    assert history(run) == [first, second]
    assert ckptd.load(run, step=first).state == {"try": 1}
    assert ckptd.load(run, step=1).state == {"try": 2}


def test_files_follow_the_trainers_umask_not_the_daemons(run, start_daemon, start_trainer):
    start_daemon(umask=0)
    assert start_trainer("os.umask(0o027); persist_steps(run, [1])").process.wait(60) == 0
    assert {path.stat().st_mode & 0o777 for path in run.rglob("*")} == {0o640, 0o750}
