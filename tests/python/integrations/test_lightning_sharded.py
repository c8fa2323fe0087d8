"""Snapshots between saves, a remote, FSDP1 and Fabric. lightning_sharded_training.py has the jobs."""

import csv
import shutil

import pytest
from adapter_jobs import Jobs, assert_sharded, long, serve
from programs import ckpt
from trainers import history, steps_in


@pytest.fixture(scope="module")
def forks(tmp_path_factory):
    yield from serve("lightning_sharded_training", tmp_path_factory.mktemp("caches"))


@pytest.fixture
def jobs(forks, tmp_path):
    return Jobs(forks, tmp_path)


def names_in(folder):
    return sorted(path.name for path in folder.glob("*.ckpt"))


@pytest.mark.parametrize("layout", ["ddp", "fsdp1", long("fsdp2")])
def test_a_killed_fit_resumes_from_a_snapshot_and_ends_as_the_stock_one(jobs, run, layout):
    """It begins from the stock Trainer's save, and hands back to it."""
    stock = jobs.run("fit", folder=run.with_name("stock"), layout=layout, stock=True)
    jobs.killed("fit", folder=run, layout=layout, stock=True, end_after=5)
    jobs.killed("fit", folder=run, layout=layout, end_after=7)
    resumed = jobs.run("fit", folder=run, layout=layout, back=run.with_name("back") / "last.ckpt")
    assert (resumed["began_at"], resumed["weights"]) == (7, stock["weights"])
    assert names_in(run) == names_in(run.with_name("stock"))
    assert "last-snapshot.ckpt" not in [
        info.metadata["file"] for info in history(run / "_ckptd")[:-1] if not info.temporary
    ]
    if layout != "ddp":
        assert resumed["sources"] == ["memory"]
        assert_sharded(run / "_ckptd", "state_dict/layers.0.weight")
    back = jobs.run("fit", folder=run.with_name("back"), layout=layout, stock=True)
    assert (back["began_at"], back["weights"]) == (None, stock["weights"])
    resized = [jobs.run("fit", ranks=3, folder=run, layout=layout, steps=8)["weights"]]
    assert resized == [
        jobs.run("fit", folder=run.with_name("stock"), layout=layout, stock=True, steps=8)["weights"]
    ]


def test_fsdp1_resumes_with_full_state_dicts_too(jobs, run):
    jobs.killed("fit", folder=run, layout="fsdp1, full", end_after=2)
    assert jobs.run("fit", folder=run, layout="fsdp1, full", steps=3)["began_at"] == 2


def test_a_snapshot_that_was_lost_with_its_node_does_not_keep_the_job_from_starting(jobs, run):
    jobs.killed("fit", ranks=1, folder=run, layout="auto", end_after=2)
    ckpt("stop")
    for info in history(run / "_ckptd"):
        shutil.rmtree(info.path)
    resumed = jobs.run("fit", ranks=1, folder=run, layout="auto")
    assert resumed["began_at"] == 0 and "none reached the disk" in resumed["warnings"]


@pytest.mark.parametrize("layout", ["ddp", long("fsdp2")])
def test_a_new_node_resumes_from_the_remote(jobs, run, tmp_path, layout):
    (tmp_path / "remote").mkdir()
    options = {"folder": run, "layout": layout, "remote": {"url": str(tmp_path / "remote")}, "run_id": "job"}
    saved = jobs.run("fit", steps=4, **options)
    ckpt("stop")
    shutil.rmtree(run)
    resumed = jobs.run("fit", steps=4, **options)
    assert (resumed["began_at"], resumed["sources"], resumed["weights"]) == (
        None,
        ["remote"],
        saved["weights"],
    )


def test_what_is_not_covered_is_refused_before_the_first_step(jobs, run):
    jobs.run("assert_refusals", ranks=1, folder=run)


@pytest.mark.parametrize("layout", ["ddp", long("fsdp1"), "fsdp2"])
def test_a_killed_fabric_job_resumes_and_ends_as_the_stock_one(jobs, run, layout):
    """It begins from stock Fabric's save."""
    stock = jobs.run("fabric_train", folder=run.with_name("stock"), layout=layout, stock=True)
    jobs.killed("fabric_train", folder=run, layout=layout, stock=True, end_after=1)
    jobs.killed("fabric_train", folder=run, layout=layout, end_after=3)
    resumed = jobs.run("fabric_train", folder=run, layout=layout, back=run.with_name("back"))
    assert (resumed["began_at"], resumed["weights"]) == (3, stock["weights"])
    assert steps_in(run / "_ckptd") in ([5, 6], [4, 5, 6])  # step 4 is deleted while the last save is written
    if layout != "ddp":
        assert resumed["sources"] == ["memory"]
        assert_sharded(run / "_ckptd", "model/0.weight")
    back = jobs.run("fabric_train", folder=run.with_name("back"), layout=layout, stock=True)
    assert (back["began_at"], back["weights"]) == (6, stock["weights"])
    assert not (run.with_name("back") / "_ckptd").exists()
    assert jobs.run("fabric_train", ranks=3, folder=run, layout=layout)["weights"] == stock["weights"]


def test_the_fabric_example_resumes_under_fsdp2(jobs, run):
    jobs.run("run_example", folder=run, steps=10)
    resumed = jobs.run("run_example", folder=run, steps=20)
    assert resumed["sources"] and (resumed["step"], steps_in(run / "_ckptd")) == (20, [20])


@pytest.mark.parametrize("layout", ["ddp", "fsdp2"])
def test_with_rollback_a_spike_ends_as_if_its_steps_had_made_no_update(jobs, run, layout):
    dropped = [13, 14]  # several ranks hear of the alarm at their next save, which is last.ckpt
    stock = jobs.run("fit_through_spike", folder=run.with_name("stock"), layout=layout, dropped=dropped)
    ours = jobs.run("fit_through_spike", folder=run, layout=layout)
    assert ours["weights"] == stock["weights"]
    with (run / "lightning_logs/version_0/metrics.csv").open() as file:
        assert [float(row["ckptd/rollbacks"]) for row in csv.DictReader(file)] == [0, 0, 1]
    killed = {"folder": run.with_name("killed"), "layout": layout}
    jobs.killed("fit_through_spike", end_after=dropped[-1], **killed)
    assert jobs.run("fit_through_spike", **killed)["weights"] == stock["weights"]
