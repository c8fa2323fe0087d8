"""ckptd's Accelerator beside the stock one. accelerate_training.py has the jobs."""

import json
import os
import shutil

import ckptd
import pytest
from adapter_jobs import Jobs, assert_sharded, long, serve
from programs import ckpt
from trainers import history, steps_in


@pytest.fixture(scope="module")
def forks(tmp_path_factory):
    yield from serve("accelerate_training", tmp_path_factory.mktemp("caches"))


@pytest.fixture
def jobs(forks, tmp_path):
    return Jobs(forks, tmp_path)


def folders(run):
    return sorted(os.listdir(run / "checkpoints"))


@pytest.mark.parametrize("layout", ["ddp", long("fsdp1"), "fsdp2", "zero3"])
def test_a_killed_job_resumes_from_memory_ends_as_the_stock_one_and_changes_its_size(jobs, run, layout):
    unbroken = jobs.killed("train_stock_then_die", folder=run, layout=layout)["weights"]
    resumed = jobs.run("resume", folder=run, layout=layout)
    assert resumed == {"began_at": 3, "sources": ["memory"], "warnings": "", "weights": unbroken}
    assert (folders(run), steps_in(run / "_ckptd")) == (["checkpoint_6", "checkpoint_7"], [6, 7])
    if layout != "ddp":
        assert_sharded(run / "_ckptd", "model/0.weight")
    resized = jobs.run("resume", ranks=3, folder=run, layout=layout)
    assert (resized["began_at"], resized["weights"]) == (8, unbroken)


@pytest.mark.parametrize("layout", ["ddp", long("fsdp2"), "zero2"])
def test_a_project_moves_over_from_accelerates_checkpoints_and_back(jobs, run, layout):
    jobs.run("move_over_and_back", folder=run, layout=layout)


def test_hooks_and_registered_objects_work_and_bad_input_is_refused(jobs, run):
    jobs.run("use_hooks_and_objects", folder=run)
    assert "model" not in history(run / "_ckptd")[-1].metadata["parts"]


def test_a_directory_for_each_save_a_renamed_folder_and_a_stock_save_over_ours_all_work(jobs, run):
    jobs.run("save_in_other_ways", ranks=1, folder=run)
    assert len(history(run / "moved/_ckptd")) == 1


def test_a_save_on_the_main_process_alone_raises(jobs, run):
    jobs.run("save_on_main_process", folder=run)


def test_deepspeeds_flags_hold(jobs, run):
    jobs.run("load_only_the_engines_weights", ranks=1, folder=run)


def test_removing_the_newest_folder_goes_back_to_the_one_before(jobs, run):
    jobs.killed("train_stock_then_die", ranks=1, folder=run, layout="ddp")
    shutil.rmtree(run / "checkpoints/checkpoint_2")
    assert jobs.run("resume", ranks=1, folder=run, layout="ddp", last=3)["began_at"] == 2


def test_a_hooks_files_are_never_mixed_with_the_save_that_they_have_replaced(jobs, run):
    jobs.run("use_hooks_and_objects", ranks=1, folder=run / "checkpoints")
    ckpt("stop")
    marker = run / "checkpoints/step_2/ckptd.json"
    marker.write_text(json.dumps({**json.loads(marker.read_text()), "call": "of a save that was lost"}))
    assert "never reached the disk" in jobs.run("load_by_name", ranks=1, folder=run, name="step_2")["error"]


def lose_last_save(jobs, run):
    jobs.killed("train_stock_then_die", ranks=1, folder=run, layout="ddp")
    ckpt("stop")
    shutil.rmtree(history(run / "_ckptd")[-1].path)


def test_without_a_name_it_falls_back_from_a_lost_save(jobs, run):
    lose_last_save(jobs, run)
    resumed = jobs.run("resume", ranks=1, folder=run, layout="ddp", last=3)
    assert resumed["began_at"] == 2 and 'checkpoint_2" never reached the disk' in resumed["warnings"]
    assert folders(run) == ["checkpoint_1", "checkpoint_2"]


def test_a_lost_save_that_is_named_raises_once_and_leaves_the_one_before_as_the_highest(jobs, run):
    lose_last_save(jobs, run)
    shutil.rmtree(run / "checkpoints/checkpoint_1")  # as a script's own limit of one would
    error = jobs.run("load_by_name", ranks=1, folder=run, name="checkpoint_2")["error"]
    assert f'Resume from "{run}/checkpoints/checkpoint_1"' in error
    assert folders(run) == ["checkpoint_1"]
    assert "error" not in jobs.run("load_by_name", ranks=1, folder=run, name="checkpoint_1")


@pytest.mark.parametrize("trains", [False, True])
def test_another_job_loads_a_save_beside_the_live_one(jobs, run, trains):
    jobs.killed("train_stock_then_die", ranks=1, folder=run, layout="ddp")
    ckpt("stop")
    with ckptd.Checkpointer(run / "_ckptd"):
        loaded = jobs.run("load_by_name", ranks=1, folder=run, name="checkpoint_1", trains=trains)
    assert loaded == {"sources": [], "warnings": ""}


def test_the_example_resumes(jobs, run):
    jobs.run("run_example", folder=run, steps=10)
    assert jobs.run("run_example", folder=run, steps=20)["sources"]
    assert folders(run) == ["checkpoint_0", "checkpoint_1"]
