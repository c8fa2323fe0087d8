"""ckptd's Trainer beside the stock one, under FSDP and DeepSpeed. hf_sharded_training.py has the job."""

import pytest
from adapter_jobs import Jobs, assert_sharded, long, serve
from damage import flip
from exchanges import header_of
from programs import ckpt, ckpt_json
from trainers import history, packs_of

LORA = "base_model.model.transformer.h.0.attn.c_attn.lora_B.default.weight"


@pytest.fixture(scope="module")
def forks(tmp_path_factory):
    yield from serve("hf_sharded_training", tmp_path_factory.mktemp("caches"))


@pytest.fixture
def jobs(forks, tmp_path):
    return Jobs(forks, tmp_path)


def unbroken(jobs, run, **options):
    return jobs.run("train", folder=run.with_name("stock"), stock=True, save_strategy="no", **options)[
        "outcome"
    ]


@pytest.mark.parametrize(
    ("layout", "options"),
    [
        long("fsdp1", {}),
        ("fsdp2", {}),
        long("fsdp2", {"adapters": "lora"}),
        long("zero2", {"adapters": "lora"}),
        ("zero3", {}),
        ("zero3", {"adapters": "lora", "kind": "sft"}),
    ],
    ids=str,
)
def test_a_killed_job_resumes_from_memory_and_ends_as_the_stock_one(jobs, run, layout, options):
    jobs.killed("train", folder=run, layout=layout, end_after=3, **options)
    resumed = jobs.run("train", folder=run, layout=layout, **options)
    assert (resumed["began_at"], resumed["sources"]) == (3, ["memory"])
    assert resumed["outcome"] == unbroken(jobs, run, layout=layout, **options)
    name = LORA if options else "transformer.wte.weight"
    if layout != "zero2":
        assert_sharded(run / "_ckptd", f"model/{name}")
    if options:
        exported = ckpt_json("export", run / "_ckptd", run / "exported")
        assert exported["files"] == ["adapter_config.json", "adapter_model.safetensors"]
        assert LORA.replace(".default", "") in header_of(run / "exported" / "adapter_model.safetensors")
    else:
        resized = jobs.run("train", ranks=3, folder=run, layout=layout)
        assert (resized["began_at"], resized["outcome"]) == (8, resumed["outcome"])
        ckpt("export", run / "_ckptd", run / "exported", "--config", run / "checkpoint-8/config.json")
        jobs.run("assert_loads", ranks=1, folder=run / "exported", weights=resumed["outcome"][0])


@pytest.mark.parametrize("layout", [long("fsdp2"), "zero3"])
def test_a_project_moves_over_falls_back_from_damage_and_moves_back(jobs, run, layout):
    options = {"folder": run, "layout": layout, "save_steps": 1, "logging_steps": 1}
    jobs.killed("train", stock=True, end_after=1, **options)
    jobs.killed("train", end_after=4, **options)
    ckpt("stop")
    flip(packs_of(history(run / "_ckptd")[-1])[0])
    jobs.killed("train", end_after=6, stock_saves=True, **options)
    resumed = jobs.run("train", stock=True, **options)
    assert (resumed["began_at"], resumed["outcome"]) == (
        6,
        unbroken(jobs, run, layout=layout, logging_steps=1),
    )


@pytest.mark.parametrize("layout", [long("fsdp2"), long("zero2")])
def test_the_best_model_is_loaded_at_the_end(jobs, run, layout):
    options = {
        "layout": layout,
        "eval_strategy": "steps",
        "eval_steps": 2,
        "save_steps": 2,
        "scores": {"4": 1},
    }
    stock = jobs.run("train", folder=run.with_name("stock"), stock=True, **options)
    assert jobs.run("train", folder=run, **options)["outcome"] == stock["outcome"]


def test_with_save_on_each_node_every_node_has_the_folders_and_one_may_be_lost(jobs, run, make_nodes):
    nodes = make_nodes({"storage": {"shared": False}})
    options = {"layout": "fsdp2", "save_on_each_node": True, "save_steps": 2, "save_total_limit": 2}
    jobs.killed("train", folder="", end_after=5, nodes=(nodes, [0, 1]), **options)
    nodes.lose(0)
    resumed = jobs.run("train", folder="", nodes=(nodes, [0, 1]), **options)
    assert resumed["began_at"] >= 4 and resumed["outcome"] == unbroken(jobs, run, layout="fsdp2")
    for node in (0, 1):
        assert sorted(path.name for path in nodes.directory(node).glob("[_c]*")) == [
            "_ckptd",
            "checkpoint-6",
            "checkpoint-8",
        ]
    assert (
        jobs.run("train", folder=run, **options)["outcome"] == resumed["outcome"]
    )  # on one shared directory


@pytest.mark.parametrize(("layout", "ranks"), [("ddp", 1), long("ddp", 2), ("fsdp2", 2)])
def test_with_rollback_a_spike_ends_as_if_its_steps_had_made_no_update(jobs, run, layout, ranks):
    """Step 14 is a save. Several ranks hear of it a step later."""
    job = {"layout": layout, "ranks": ranks}
    dropped = [13, 14, 15][: 1 + ranks]
    stock = jobs.run("train_through_spike", folder=run.with_name("stock"), dropped=dropped, **job)
    ours = jobs.run("train_through_spike", folder=run, **job)
    assert (ours["weights"], ours["keys"]) == (stock["weights"], stock["keys"])
    assert "rolled back to step 12" in ours["warnings"]
    assert ours["tracked"]["ckptd/rollbacks"] == 1 and ours["tracked"]["ckptd/stall_seconds"] > 0
    if ranks == 1:
        jobs.killed("train_through_spike", folder=run.with_name("killed"), end_after=14, **job)
        assert (
            jobs.run("train_through_spike", folder=run.with_name("killed"), **job)["weights"]
            == stock["weights"]
        )
        jobs.run("assert_rollback_is_refused", ranks=1, folder=run)


@pytest.mark.soak
def test_with_rollback_deepspeed_goes_back_and_its_schedule_goes_on(jobs, run):
    ours = jobs.run("train_through_spike", folder=run, layout="zero3")
    assert "rolled back to step 12" in ours["warnings"] and ours["rate"] == 0
    assert ours["tracked"]["ckptd/rollbacks"] == 1
