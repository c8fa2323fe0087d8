"""ckptd's checkpoint manager beside torchtitan's. titan_training.py has the job."""

import pytest
from adapter_jobs import Jobs, assert_sharded, serve
from trainers import history


@pytest.fixture(scope="module")
def forks(tmp_path_factory):
    yield from serve("titan_training", tmp_path_factory.mktemp("caches"))


@pytest.fixture
def jobs(forks, tmp_path):
    return Jobs(forks, tmp_path)


def test_a_job_moves_over_resumes_from_memory_ends_as_the_stock_one_and_moves_back(jobs, run):
    unbroken = jobs.run("train", folder=run.with_name("stock"), stock=True)["weights"]
    jobs.killed("train", folder=run, stock=True, end_after=3)
    assert jobs.killed("train", folder=run, end_after=5)["began_at"] == 2
    resumed = jobs.run("train", folder=run, keep_latest_k=2, last_save_model_only=False)
    assert (resumed["began_at"], resumed["sources"], resumed["weights"]) == (5, ["memory"], unbroken)
    assert [info.step for info in history(run / "checkpoint/_ckptd") if not info.temporary] == [6, 8]
    assert_sharded(run / "checkpoint/_ckptd", "model/tok_embeddings.weight")
    for options in ({"ranks": 1}, {"stock": True}):
        other = jobs.run("train", folder=run, **options)
        assert (other["step"], other["weights"], "began_at" in other) == (8, unbroken, False)
    again = jobs.run("train", folder=run, load_step=6, load_only=True)
    assert (again["began_at"], again["weights"]) == (6, unbroken)


def test_what_is_not_covered_is_refused_and_the_examples_config_chooses_the_manager(jobs, run):
    jobs.run("assert_refusals_and_example", ranks=1, folder=run)
