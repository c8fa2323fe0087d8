"""Runs that are renamed, copied with hard links, or deleted in whole or in part while the daemon has them."""

import os
import shutil

import ckptd
import pytest
from buckets import wait_for_upload
from programs import ckpt, ckpt_json, delete_tree, run_status, wait_until
from trainers import MIB, assert_holds, assert_same, noise, persist_steps, state_at, steps_in


@pytest.mark.parametrize("moved", ["run", "parent"])
def test_every_path_follows_a_rename(tmp_path, start_daemon, moved):
    daemon = start_daemon()
    old = tmp_path / "a" / "run"
    new = tmp_path / "a" / "new" if moved == "run" else tmp_path / "b" / "run"
    hook = {"hooks": {"on_commit": ["sh", "-c", "echo {run} {checkpoint} > seen"]}}
    checkpointer = ckptd.Checkpointer(old, config=hook)
    checkpointer.save(1, state_at(1), persist=True).wait()
    old.rename(new) if moved == "run" else old.parent.rename(new.parent)
    old.mkdir(parents=True)

    info = checkpointer.save(2, state_at(2), persist=True).wait()
    assert info.path == new / "checkpoints/0001-000000002"
    assert checkpointer.latest().path == checkpointer.restore().info.path == info.path
    assert run_status(new)["durable_step"] == 2
    wait_until(lambda: ckpt_json("status")["commands"] == [])
    assert (new / "seen").read_text().split() == [str(new), str(info.path)]

    daemon.kill()
    checkpointer.save(3, state_at(3), persist=True).wait()
    assert run_status(new)["durable_step"] == 3
    output = checkpointer.finish()
    assert (output.checkpoint_path.parents[1], output.history.directory) == (new, new)
    assert_same(output.state, state_at(3))
    assert not list(old.iterdir())


def test_uploads_follow_a_rename(run, tmp_path, bucket):
    with ckptd.Checkpointer(run, **bucket.options()) as checkpointer:
        checkpointer.save(1, state_at(1), persist=True).wait()
        run.rename(tmp_path / "new")
        checkpointer.save(2, state_at(2), persist=True)
    assert bucket.steps() == [1, 2]
    assert not run.exists()


@pytest.mark.parametrize("lost", ["attempts", "remote"])
def test_the_last_upload_goes_through_after_a_subdirectory_is_lost(run, bucket, lost):
    with ckptd.Checkpointer(run, **bucket.options()) as checkpointer:
        checkpointer.save(1, state_at(1), persist=True).wait()
        checkpointer.flush()
        wait_for_upload(run)
        delete_tree(run / lost)
    assert bucket.steps() == [1]


def contents(directory):
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def test_a_copy_made_with_hard_links_and_its_original_leave_each_other_alone(run, tmp_path):
    copy = tmp_path / "copy"
    with ckptd.Checkpointer(run, config={"retention": {"keep_last": 2}}) as original:
        for step in (1, 2, 3):
            original.save(step, state_at(step), persist=True).wait()
        original.flush()
        shutil.copytree(run, copy, copy_function=os.link)
        before = contents(copy)
        original.save(4, state_at(4), persist=True).wait()
        assert contents(copy) == before

        assert "is held by" in ckpt("rm", run, 3, status=1).stderr
        ckpt("rm", copy, 3)
        with ckptd.Checkpointer(copy) as second:
            assert_holds(second.restore(), 2)
            second.save(10, state_at(10), persist=True).wait()
        assert "is held by" in ckpt("rm", run, 3, status=1).stderr
    assert (steps_in(run), steps_in(copy)) == ([3, 4], [2, 10])
    for directory in (run, copy):
        ckpt("verify", directory)


@pytest.mark.parametrize("validate", ["off", "metadata"])
@pytest.mark.parametrize("lost", ["checkpoints", "packs", "locks", "attempts", "attempts/0001", "marks", "*"])
def test_a_run_goes_on_after_losing_a_subdirectory(run, lost, validate):
    def state(step):
        return {"frozen": noise(0, MIB), **state_at(step)}

    with ckptd.Checkpointer(run, config={"storage": {"validate": validate}}) as checkpointer:
        checkpointer.save(1, state(1), persist=True).wait()
        ckpt("pin", run, 1)
        checkpointer.flush()
        for path in list(run.glob(lost + "/")):
            delete_tree(path)
        checkpointer.save(2, state(2), persist=True).wait()
        ckpt("pin", run, 2)
        assert_same(ckptd.load(run, step=2).state, state(2))
    assert ckpt_json("runs", run)[0]["state"] == "stopped"
    persist_steps(run, [3])


@pytest.mark.parametrize("lost", ["checkpoints", "packs", "attempts"])
def test_ranks_go_on_after_losing_a_subdirectory(run, start_trainer, port, lost):
    script = """
    import programs, socket_ranks
    barrier = socket_ranks.join({rank}, 2, ("127.0.0.1", {port}))
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state_at(0, 4 * MIB), persist=True).wait()
        checkpointer.flush()
        barrier()
        if {rank} == 0:
            programs.delete_tree(run / {lost!r})
        barrier()
        checkpointer.save(2, state_at(0, 4 * MIB), persist=True).wait()
    """
    ranks = [start_trainer(script.format(rank=rank, port=port, lost=lost)) for rank in (0, 1)]
    assert [rank.process.wait(60) for rank in ranks] == [0, 0]
    assert_same(ckptd.load(run, step=2).state, state_at(0, 4 * MIB))


def test_a_run_is_held_again_after_losing_its_attempts(run):
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state_at(1), persist=True).wait()
        checkpointer.flush()
        delete_tree(run / "attempts")
        checkpointer.save(2, state_at(2), persist=True).wait()
        wait_until(lambda: ckpt_json("runs", run)[0]["state"] == "running", 5)
        assert "is held by" in ckpt("rm", run, 1, status=1).stderr


@pytest.mark.parametrize("trainer_lives", [False, True])
def test_a_deleted_run_keeps_neither_the_others_from_persisting_nor_the_daemon_from_stopping(
    run, tmp_path, start_daemon, start_trainer, trainer_lives
):
    daemon = start_daemon()
    trainer = start_trainer(
        "checkpointer = ckptd.Checkpointer(run); checkpointer.save(1, state_at(1)); pause()"
    )
    trainer.next_report()
    delete_tree(run)
    if not trainer_lives:
        trainer.kill()
        wait_until(lambda: run_status(run)["state"] == "crashed")
    with ckptd.Checkpointer(tmp_path / "other") as other:
        other.save(1, state_at(1))
        ckpt("persist", status=int(trainer_lives))  # a live job's snapshot is not durable, and never will be
        assert steps_in(tmp_path / "other") == [1]
    ckpt("stop")
    assert daemon.process.wait(60) == 0
    assert not run.exists()
