"""Engines under ckptd beside stock ones. zero_training.py has the jobs."""

import shutil

import ckptd
import pytest
import safetensors.torch
from adapter_jobs import Jobs, assert_sharded, digest, serve
from damage import flip
from programs import ckpt
from trainers import FIXTURES, history, packs_of, steps_in


@pytest.fixture(scope="module")
def forks(tmp_path_factory):
    yield from serve("zero_training", tmp_path_factory.mktemp("caches"))


@pytest.fixture
def jobs(forks, tmp_path):
    return Jobs(forks, tmp_path)


@pytest.mark.parametrize(
    ("setup", "resized"),
    [
        ({"stage": 0}, {"ranks": 1}),
        ({"stage": 1, "precision": "bf16", "data_types": {"grad_accum_dtype": "fp32"}}, {"ranks": 1}),
        ({"stage": 1, "precision": "fp16"}, {"ranks": 1, "stage": 3}),
        (
            {"stage": 2, "precision": "fp16", "offload": True, "zero": {"round_robin_gradients": True}},
            {"ranks": 3},
        ),
        ({"stage": 3, "precision": "bf16", "offload": True}, {"ranks": 3}),
        ({"stage": 3}, {"ranks": 1, "stage": 2}),
    ],
    ids=lambda value: "-".join(str(each) for each in value.values() if not isinstance(each, dict)),
)
def test_a_killed_job_resumes_from_memory_ends_as_the_stock_one_and_changes_its_size(
    jobs, run, setup, resized
):
    unbroken = jobs.killed("train_stock_then_die", folder=run, **setup)["outcome"]
    assert (unbroken[3] > 0) == (setup.get("precision") == "fp16")  # skipped steps
    resumed = jobs.run("resume", folder=run, **setup)
    assert resumed == {"began_at": 5, "sources": ["memory"], "warnings": "", "outcome": unbroken}
    if setup["stage"]:
        assert_sharded(run / "_ckptd", "optimizer/masters/kernel")
        assert_sharded(run / "_ckptd", "optimizer/moments/by_parameter/kernel/exp_avg")
    if setup["stage"] == 3:
        assert_sharded(run / "_ckptd", "model/kernel")
    assert jobs.run("resume", folder=run, **setup | resized)["outcome"] == unbroken
    ckpt("verify", run / "_ckptd")


@pytest.mark.parametrize("stage", [2, 3])
def test_an_engine_stands_in_a_state_and_its_export_holds_just_the_model(jobs, run, tmp_path, stage):
    weights = jobs.run("engine_in_a_state", folder=run, stage=stage)["weights"]
    ckpt("export", run, tmp_path / "exported", "--untie")
    assert digest(safetensors.torch.load_file(tmp_path / "exported/model.safetensors")) == weights


def test_the_weights_that_the_first_release_stored_for_an_engine_still_load(jobs, run):
    jobs.run("load_weights_of_first_release", folder=run)


def test_a_project_moves_over_from_deepspeeds_checkpoints_and_back(jobs, run):
    assert jobs.run("move_over_and_back", folder=run, stage=3)["warnings"] == ""


def test_a_save_lives_as_long_as_its_tags_folder_and_the_flags_of_a_load_hold(jobs, run, tmp_path):
    jobs.run("use_tags_and_flags", folder=run)
    assert steps_in(run / "_ckptd") == [3, 4, 5, 6]
    ckpt("cp", run, tmp_path / "copy", "--step", "4")
    assert sorted(path.name for path in (tmp_path / "copy").iterdir()) == ["_ckptd", "best"]


def test_it_falls_back_from_a_lost_save_and_from_a_damaged_one(jobs, run):
    jobs.run("save_or_load", folder=run, last=4)
    ckpt("stop")
    *_, damaged, lost = history(run / "_ckptd")
    shutil.rmtree(lost.path)
    flip(packs_of(damaged)[0])
    resumed = jobs.run("save_or_load", folder=run)
    assert resumed["began_at"] == 2
    assert 'global_step4" never reached the disk' in resumed["warnings"]
    assert "Step 2 is loaded instead" in resumed["warnings"]


def test_a_new_node_resumes_from_the_others_disk(jobs, make_nodes):
    config = {"peers": {"copies": 1}, "storage": {"shared": False}}
    nodes = make_nodes(config)
    saved = jobs.run("save_or_load", folder="", last=3, config=config, nodes=(nodes, [0, 1]))
    nodes.lose(0)
    resumed = jobs.run("save_or_load", folder="", config=config, nodes=(nodes, [0, 1]))
    assert (resumed["began_at"], resumed["weights"]) == (3, saved["weights"])


def test_a_new_node_resumes_from_the_remote(jobs, run, tmp_path):
    (tmp_path / "remote").mkdir()
    config = {"remote": {"url": str(tmp_path / "remote")}}
    saved = jobs.run("save_or_load", ranks=1, folder=run, last=2, config=config)
    resumed = jobs.run("save_or_load", ranks=1, folder=tmp_path / "new", config=config)
    assert (resumed["sources"], resumed["weights"]) == (["remote"], saved["weights"])


def test_state_that_is_not_shaped_like_the_parameters_resumes_only_on_as_many_ranks(jobs, run, tmp_path):
    unbroken = jobs.run("save_or_load", folder=tmp_path / "unbroken", last=4, optimizer="Blockwise")
    jobs.run("save_or_load", folder=run, last=2, optimizer="Blockwise")
    assert (
        jobs.run("save_or_load", folder=run, last=4, optimizer="Blockwise")["weights"] == unbroken["weights"]
    )
    jobs.run("refuse_blockwise_state", ranks=1, folder=run)


def test_what_is_not_covered_is_refused_before_the_first_step(jobs, run):
    jobs.run("assert_refusals", folder=run)


def test_the_example_resumes(jobs, run):
    jobs.run("run_example", folder=run, steps=10)
    assert jobs.run("run_example", folder=run, steps=20)["sources"]
    assert ckptd.RunHistory(run / "_ckptd").latest().step == 20


def test_what_format_2_stored_is_resumed(jobs, run):
    """The fixture is of ZeRO-3 on two ranks, after three steps."""
    shutil.copytree(FIXTURES / "deepspeed-2", run)
    resumed = jobs.run("save_or_load", ranks=1, folder=run)
    assert (resumed["began_at"], resumed["weights"]) == (3, (run / "weights.sha256").read_text().strip())
    assert jobs.run("save_or_load", ranks=1, folder=run, last=4)["weights"] != resumed["weights"]
