"""`ckpt cp` makes a run that stands alone, or nothing."""

import fcntl
import json
import shutil
import subprocess

import ckptd
import numpy as np
import pytest
from damage import FILES, flip
from programs import BIN, ckpt, ckpt_json
from stored_run import FIXTURE, assert_tensors
from trainers import (
    FIXTURES,
    MIB,
    assert_holds,
    assert_same,
    history,
    noise,
    pack_bytes,
    persist_steps,
    state_at,
    steps_in,
)


@pytest.fixture
def copy(tmp_path):
    return tmp_path / "copies" / "copy"


def run_file(run):
    return json.loads((run / "run.json").read_text())


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_the_newest_checkpoint_becomes_a_run_that_resumes_beside_the_original(run, copy):
    with ckptd.Checkpointer(run, settings={"lr": 1}) as original:
        for step in (1, 2):
            saved = original.save(step, state_at(step), metrics={"loss": step}, metadata=["m"]).wait()
        original.save(3, state_at(3))
        assert ckpt_json("cp", run, copy)["checkpoints"] == [saved.path.name]
        (info,) = history(copy)
        assert (info.time, info.metrics, info.metadata) == (saved.time, {"loss": 2}, ["m"])
        assert run_file(copy)["uuid"] != run_file(run)["uuid"]
        with pytest.warns(UserWarning, match="settings differ"):
            resumed = ckptd.Checkpointer(copy, settings={"lr": 2})
        with resumed:
            assert_holds(resumed.restore(), 2)
            resumed.save(4, state_at(4))
    assert steps_in(copy) == [2, 4]
    assert ckpt_json("verify", copy)["leftovers"] == []
    ckpt("export", copy, copy.parent / "w.safetensors", "--step", 2)


def test_steps_are_named_as_for_other_verbs_and_pins_come_along(run, copy):
    with ckptd.Checkpointer(run) as checkpointer:
        for step, loss in enumerate([3, 1, 2, 4]):
            checkpointer.save(step, state_at(step), metrics={"loss": loss}, persist=True)
    ckpt("pin", run, 0)
    before = contents(run)
    ckpt("cp", "--step", "best", run, copy, "--step", history(run)[0].path, "--step", 1)
    assert [(info.step, info.pinned) for info in history(copy)] == [(0, True), (1, False)]
    assert contents(run) == before


def test_a_copy_is_finished_only_with_the_final_checkpoint(run, copy, tmp_path):
    persist_steps(run, [1])
    ckptd.Checkpointer(run, fresh=True).finish(2, state_at(2))
    ckpt("cp", run, copy)
    ckpt("cp", run, copy.with_name("early"), "--step", 1)
    assert [entry["state"] for entry in ckpt_json("runs", copy.parent)] == ["finished", "stopped"]


def drifted(step):
    return {"weights": noise(0, 2 * MIB) * np.float32(1 + step * 1e-6), "frozen": noise(1, MIB)}


def test_a_copy_takes_no_more_than_its_checkpoints_need(run, tmp_path):
    with ckptd.Checkpointer(run, config={"storage": {"compression": "max"}}) as checkpointer:
        infos = [checkpointer.save(step, drifted(step)).wait() for step in range(5)]
    assert infos[-1].written_bytes < 0.4 * infos[0].written_bytes
    for steps, most in [([4], 1.02 * infos[0].written_bytes), ([1, 2, 3, 4], pack_bytes(run))]:
        copy = tmp_path / f"copy-{len(steps)}"
        ckpt("cp", run, copy, *(f"--step={step}" for step in steps))
        assert pack_bytes(copy) <= most + 4096
        for step in steps:
            assert_same(ckptd.load(copy, step=step).state, drifted(step))
        with ckptd.Checkpointer(copy, config={"storage": {"compression": "max"}}) as resumed:
            resumed.restore()
            assert resumed.save(5, drifted(5)).wait().is_differential
        ckpt("verify", copy)


def test_lone_and_joint_checkpoints_of_format_1_are_copied(copy):
    reported = ckpt_json("cp", FIXTURE, copy, "--step", 2, "--step", 4)["bytes"]
    assert reported == pack_bytes(copy) + sum(path.stat().st_size for path in copy.rglob("*.manifest"))
    for step in (2, 4):
        assert_tensors(ckptd.load(copy, step=step, rank=0).state, step)
    ours, theirs = (ckptd.DistributedCheckpoint.open(each) for each in (copy, FIXTURE))
    assert (ours.num_ranks, ours.tensors) == (3, theirs.tensors)
    assert [info.raw_bytes for info in history(copy)] == [info.raw_bytes for info in history(FIXTURE)[1::2]]


def test_a_state_without_tensors_is_copied(run, copy):
    ckptd.Checkpointer(run).finish(1, {"n": 1, "empty": np.zeros(0)})
    ckpt("cp", run, copy)
    assert ckptd.load(copy).state["n"] == 1


@pytest.mark.parametrize("file", FILES)
def test_damage_leaves_nothing_unless_another_directory_has_the_checkpoint_whole(run, copy, tmp_path, file):
    first, second = persist_steps(run, [1, 2])
    other = shutil.copytree(run, tmp_path / "other")
    flip(FILES[file](second))
    shutil.rmtree(other / "checkpoints" / first.path.name)
    steps = ["--step", 1, "--step", 2]
    assert "is damaged" in ckpt("cp", run, copy, *steps, status=1).stderr
    assert not copy.parent.exists()
    assert "another directory's copy" in ckpt("cp", run, other, copy, *steps).stdout
    for step in (1, 2):
        assert_holds(ckptd.load(copy, step=step), step)
    assert ckpt_json("verify", copy)["leftovers"] == []


def test_a_newer_checkpoint_without_a_readable_record_is_mentioned(run, copy):
    flip(FILES["record"](persist_steps(run, [1, 2])[1]))
    assert "the newer checkpoint" in ckpt("cp", run, copy).stdout


def test_different_runs_and_unknown_steps_are_refused(run, copy, tmp_path):
    persist_steps(run, [1])
    persist_steps(tmp_path / "other", [1])
    assert "different runs" in ckpt("cp", run, tmp_path / "other", copy, status=1).stderr
    assert "no checkpoint" in ckpt("cp", run, copy, "--step", 7, status=1).stderr
    assert "DESTINATION" in ckpt("cp", run, status=2).stderr
    assert "within the run" in ckpt("cp", run, run / "checkpoints" / "best", status=1).stderr
    assert not copy.parent.exists()


def test_only_an_empty_destination_is_taken(run, copy):
    persist_steps(run, [1])
    copy.mkdir(parents=True)
    (copy / "notes").write_text("mine")
    for occupied in (copy, copy / "notes", run):
        assert "is not an empty directory" in ckpt("cp", run, occupied, status=1).stderr
    assert contents(copy) == {copy / "notes": b"mine"}
    (copy / "notes").unlink()
    ckpt("cp", run, copy)


def test_a_write_that_fails_leaves_nothing(run, copy):
    persist_steps(run, [1], size=MIB)
    limited = ["sh", "-c", 'ulimit -f 100 && exec "$@"', "sh", BIN / "ckpt", "cp", run, copy]
    result = subprocess.run(limited, capture_output=True, text=True)
    assert (result.returncode, copy.parent.exists()) == (1, False), result.stderr


def test_what_a_killed_copy_leaves_is_no_run_and_is_replaced_by_the_next(run, copy):
    persist_steps(run, [1, 2])
    ckpt("cp", run, copy, "--step", 1)
    (copy / "run.json").rename(copy / "run.json.ckptd-tmp-0")
    with (copy / "unfinished-copy").open("w") as marker:
        fcntl.flock(marker, fcntl.LOCK_EX)
        assert "may still be writing" in ckpt("cp", run, copy, status=1).stderr
    with pytest.raises(ckptd.Error, match="has not finished"):
        ckptd.load(copy)
    assert ckpt_json("runs", copy.parent) == []
    ckpt("cp", run, copy)
    assert steps_in(copy) == [2]
    assert {path.name for path in copy.iterdir()} == {"run.json", "checkpoints", "packs"}


def test_it_keeps_up_with_a_job_that_keeps_one_checkpoint(run, tmp_path, start_trainer):
    trainer = start_trainer("""
        checkpointer = ckptd.Checkpointer(run, config={"retention": {"keep_last": 1}})
        for step in range(10_000):
            checkpointer.save(step, state_at(step), persist=True).wait()
            if step == 0:
                report()
    """)
    trainer.next_report()
    for number in range(8):
        ckpt("cp", run, tmp_path / str(number))
        restored = ckptd.load(tmp_path / str(number))
        assert_holds(restored, restored.step)


@pytest.mark.parametrize(("adapter", "name"), [("lightning", "last.ckpt"), ("transformers", "checkpoint-4")])
def test_a_frameworks_folder_is_copied_with_the_files_that_refer_to_the_checkpoint(copy, adapter, name):
    folder = FIXTURES / "adapters-1" / adapter
    assert ckpt_json("cp", folder, copy)["files"] == [name]
    assert {path.name for path in copy.iterdir()} == {"_ckptd", name}
    assert run_file(copy / "_ckptd")["copied_from"] == [run_file(folder / "_ckptd")["uuid"]]
