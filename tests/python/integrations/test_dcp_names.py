"""A `checkpoint_id` leads to its own save, or is refused."""

import shutil

import ckptd
import pytest
import torch
import torch.distributed.checkpoint as dcp
from ckptd.integrations._kit import open_runs
from ckptd.integrations.dcp import StorageReader, StorageWriter, _names
from trainers import history

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(autouse=True)
def close_the_run(run, socket, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    yield
    open_runs.close(run)


def save(run, name, value, step=None, call=dcp.save, persist=True):
    writer = StorageWriter(run, step, persist=persist)
    call({"w": torch.tensor([value])}, storage_writer=writer, checkpoint_id=name)
    return writer.saved.wait().step if persist else None


def load(run, name, **options):
    state = {"w": torch.tensor([-1])}
    dcp.load(state, storage_reader=StorageReader(run, **options), checkpoint_id=name)
    return state["w"].item()


def refused(match):
    return pytest.raises(dcp.CheckpointException, match=match)


def test_a_name_states_its_step_only_where_that_is_plain():
    steps = {
        100: "100 step-100 step_100 step.100 iter_0000100 global_step100 checkpoint-100 llama3-100 "
        "a7/ckpt.100 step100-loss0.25 step=100-val_loss=0.25 step-100-epoch-3 epoch=3-step=100 Step100.ckpt",
        None: "final loss0.25 loss=0.25 lr1e-4 ckpt-100-epoch-3 step10k step1.5 step5-iter7 "
        "2024-01-31 step-9/model",
    }
    for step, names in steps.items():
        assert {name: _names.Name(name, name).step for name in names.split()} == dict.fromkeys(
            names.split(), step
        )


def test_the_writers_step_yields_only_to_one_that_the_name_labels(run):
    assert save(run, "step10-loss0.25", 0) == 10
    assert save(run, "step20-loss0.25", 0, step=20) == 20
    assert save(run, "epoch-3", 0, step=30) == 30
    assert save(run, "final", 0, step=40) == 40
    with refused("checkpoint_id must end in its step"):
        save(run, "loss0.25", 0)


NAMES = {
    "step10-loss1.25": None,
    "step20-loss0.25": None,
    "step20-ema": None,
    "a/step-30": None,
    "b/step-30": None,
    "step-40/model": 40,
    "step-40/optim": 40,
    "bëst \udcff": 40,
}


@pytest.mark.parametrize("call", [dcp.save, dcp.async_save])
def test_each_name_leads_to_its_own_save(run, tmp_path, call):
    with ckptd.Checkpointer(run, config={"retention": {"keep_last": 20}}) as checkpointer:
        for value, (name, step) in enumerate(NAMES.items()):
            save(checkpointer, name, value, step, call)
    for options in ({}, {"read_only": True}):
        assert [load(run, name, **options) for name in NAMES] == list(range(len(NAMES)))
        assert [load(run, name, **options) for name in ("./a/step-30/", tmp_path / "b/step-30")] == [3, 4]
        for name in ("step10-loss0.25", "step-20", "c/step-30", "step-30", "final"):
            with refused("has no save with checkpoint_id"):
                load(run, name, **options)


def test_names_of_one_step_are_told_apart_in_memory(run):
    save(run, "raw", 1, 5, persist=False)
    save(run, "ema", 2, 5, persist=False)
    assert (load(run, "raw"), load(run, "ema"), history(run)) == (1, 2, [])


def test_names_follow_a_run_that_is_moved_with_them(run, tmp_path):
    save(run, run / "step-1", 1)
    open_runs.close(run)
    moved = shutil.copytree(run, tmp_path / "moved")
    assert [load(moved, name, read_only=True) for name in (moved / "step-1", "step-1")] == [1, 1]


def test_a_name_that_is_used_again_means_its_last_save_and_never_an_earlier_one(run):
    save(run, "best", 1, 1)
    open_runs.close(run)
    assert load(run, "best") == 1
    save(run, "best", 2, 2, persist=False)
    assert load(run, "best") == 2
    for step in range(3, 9):
        save(run, None, step, step, persist=False)
    open_runs.close(run)
    for read_only in (False, True):
        with refused('the last save with checkpoint_id "best" is not on disk'):
            load(run, "best", read_only=read_only)
    assert load(run, None) == 8
    save(run, "best", 9, 9)
    assert load(run, "best") == 9


def test_saves_that_recorded_no_names_load_by_those_that_led_to_them(run):
    with ckptd.Checkpointer(run) as checkpointer:
        index = {"w": '[["w"], "int64", [1]]'}
        for value, step in enumerate([3, 25, 25, 100]):
            checkpointer.save(step, {"w": torch.tensor([value]), "dcp_index": index}).wait()
    assert [load(run, name) for name in ("step-50-epoch-3", "any/step-100", "step-25")] == [0, 3, 2]
    for name in ("step50-loss0.25", "step-100-epoch-3"):
        with refused("could mean several saves"):
            load(run, name)


def test_a_look_at_part_of_an_old_save_does_not_turn_the_count_back(run):
    def counted_step():
        writer = StorageWriter(run)
        dcp.save({"w": torch.tensor([0]), "n": 0}, storage_writer=writer)
        return writer.saved.wait().step

    assert [counted_step() for _ in range(3)] == [1, 2, 3]
    load(run, "step-1")
    assert counted_step() == 4
    dcp.load({"w": torch.tensor([0]), "n": 0}, storage_reader=StorageReader(run, 1))
    assert counted_step() == 2


def test_several_ranks_find_a_name_together(start_job):
    script = """
import torch.distributed.checkpoint as dcp
from ckptd.integrations.dcp import StorageReader, StorageWriter

def load(name):
    state = {f"w{rank}": torch.zeros(1)}
    dcp.load(state, storage_reader=StorageReader(run), checkpoint_id=name)
    return state[f"w{rank}"].item()

names = {"step7-loss0.25": 10.0, "step7-ema0.25": 20.0}
for name, value in names.items():
    own = {f"w{rank}": torch.tensor([value + rank])}
    dcp.async_save(own, storage_writer=StorageWriter(run), checkpoint_id=name)
with pytest.raises(dcp.CheckpointException, match="has no save"):
    load("step-7")
with pytest.raises(dcp.CheckpointException, match="they read together"):
    load(list(names)[rank])
report(values=[load(name) for name in names])
"""
    assert start_job(2, script).wait() == [{"values": [10, 20]}, {"values": [11, 21]}]
