"""The storage writer and reader, against torch.distributed.checkpoint itself."""

import argparse
import fractions
import io
import shutil
import subprocess
import sys

import ckptd
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from ckptd.integrations._kit import open_runs
from ckptd.integrations.dcp import StorageReader, StorageWriter
from programs import ROOT, ckpt, wait_until
from torch.distributed.checkpoint.state_dict_loader import _load_state_dict_from_keys
from trainers import FIXTURES, MIB, history, persist_steps, steps_in

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")

EXAMPLE = ROOT / "examples/dcp/train.py"

IMPORTS = """
import torch.distributed.checkpoint as dcp
from ckptd.integrations.dcp import StorageReader, StorageWriter
"""
TRAINING = (
    IMPORTS
    + """
from sharded_training import *
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict

class Training:
    def __init__(self, layout, seed=0):
        self.parts = build(layout, seed)

    def state_dict(self):
        model, optimizer = get_state_dict(self.parts["model"], self.parts["optimizer"])
        own = {"rng": torch.get_rng_state(), "position": self.parts["position"].value}
        return {"model": model, "optimizer": optimizer, f"rank{rank}": own}

    def load_state_dict(self, state):
        set_state_dict(self.parts["model"], self.parts["optimizer"],
                       model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        torch.set_rng_state(state[f"rank{rank}"]["rng"])
        self.parts["position"].value = state[f"rank{rank}"]["position"]
"""
)


@pytest.fixture(autouse=True)
def close_the_run(run, socket):
    yield
    open_runs.close(run)


def save(state, run, step=None, **options):
    writer = StorageWriter(run, step)
    dcp.save(state, storage_writer=writer, **options)
    return writer.saved


def load(state, run, step=None, planner=None, **options):
    dcp.load(state, storage_reader=StorageReader(run, step, **options), planner=planner)
    return state


@pytest.mark.parametrize(("layout", "call"), [("fsdp", "save"), ("ddp", "async_save")])
def test_a_killed_job_resumes_from_memory_and_ends_as_the_stock_one_does_unbroken(
    run, start_job, layout, call
):
    killed = """
stock = Training(layout)
for step in range(1, 9):
    train_step(stock.parts)
    if step == 5:
        dcp.save({"training": stock}, checkpoint_id=run.with_name("stock"))
report(digests=digests(stock.parts))

training = Training(layout)
assert not StorageReader(run).exists()
for step in range(1, 6):
    train_step(training.parts)
    getattr(dcp, call)({"training": training}, storage_writer=StorageWriter(run, step))
train_step(training.parts)
dist.barrier()
die()
"""
    resumed = """
training, reader, writer = Training(layout, seed=1), StorageReader(run), StorageWriter(run)
assert reader.exists()
dcp.load({"training": training}, storage_reader=reader)
assert (reader.restored.step, reader.restored.source) == (5, "memory")
for step in range(6, 9):
    train_step(training.parts)
    getattr(dcp, call)({"training": training}, storage_writer=writer)
report(digests=digests(training.parts))
"""
    stock = start_job(2, TRAINING + killed, layout=layout, call=call).wait(succeeds=False)
    assert "digests" in stock[0]
    assert start_job(2, TRAINING + resumed, layout=layout, call=call).wait() == stock
    assert (history(run)[-1].step, history(run)[-1].reason) == (8, "closing")
    ckpt("verify", run)


def test_it_loads_on_other_numbers_of_ranks_and_stores_replicas_once(run, start_job):
    saving = """
training = Training("2d")
train_step(training.parts)
replica = torch.randn(1 << 18, generator=torch.Generator().manual_seed(0))
writer = StorageWriter(run, 1)
dcp.save({"training": training, "replica": replica}, storage_writer=writer)
report(digests=digests(training.parts), written=writer.saved.wait().written_bytes)
"""
    loading = """
training = Training(layout, seed=1)
dcp.load({"training": training}, storage_reader=StorageReader(run, read_only=read_only))
report(digests=digests(training.parts))
"""
    saved = start_job(4, TRAINING + saving).wait()[0]
    assert 0.8 * MIB < saved["written"] < 1.2 * MIB
    for size, layout, read_only in [(3, "fsdp", False), (1, "plain", True)]:
        reports = start_job(size, TRAINING + loading, layout=layout, read_only=read_only).wait()
        assert reports == [{"digests": saved["digests"]}] * size


@pytest.mark.parametrize("has_room", [True, False])
def test_replicas_are_divided_among_the_ranks_or_streamed(run, start_job, request, has_room):
    if not has_room:
        request.getfixturevalue("no_room")
    script = """
from programs import copied_bytes
replica_at = lambda step: torch.randn(1 << 20, generator=torch.Generator().manual_seed(step))
for step in range(4):
    dcp.save({"w": replica_at(step)}, storage_writer=StorageWriter(run, step, persist=step == 3))
copied = copied_bytes()[rank]
target = {"w": torch.zeros(1 << 20)}
dcp.load(target, storage_reader=StorageReader(run))
assert torch.equal(target["w"], replica_at(3))
report(share=copied / target["w"].nbytes)
"""
    shares = [report["share"] for report in start_job(4, IMPORTS + script).wait()]
    assert 0 < max(shares) <= 0.3 if has_room else max(shares) == 1
    assert steps_in(run) == [3]


def test_ranks_with_unlike_keys_groups_and_plans(run, start_job):
    script = """
from torch.distributed._shard import sharded_tensor
from torch.distributed._shard.sharding_spec import ChunkShardingSpec

def own(rank, value):
    return {"stage": {f"w{rank}": torch.full((3,), value)}, "notes": {"all": 1, f"n{rank}": value}}

planner = dcp.DefaultSavePlanner(enable_plan_caching=True)
for step in (1, 2, 3):
    dcp.save(own(rank, step + rank), storage_writer=StorageWriter(run, step), planner=planner)
for wanted, source in [(rank, "memory"), (1 - rank, "disk")]:
    state, reader = own(wanted, 0), StorageReader(run)
    dcp.load(state, storage_reader=reader)
    assert state["stage"][f"w{wanted}"].tolist() == [3 + wanted] * 3
    assert (state["notes"][f"n{wanted}"], reader.restored.source) == (3 + wanted, source)

def pieces(*ranks):
    return sharded_tensor.zeros(ChunkShardingSpec(0, [f"rank:{r}/cpu" for r in ranks]), 8, 2)

saved, loaded = pieces(0, 1, 0, 1), pieces(1, 0, 0)
for shard in saved.local_shards():
    shard.tensor += torch.arange(2.0)[:, None] + shard.metadata.shard_offsets[0]
dcp.save({"t": saved}, storage_writer=StorageWriter(run), use_collectives=False)
dcp.load({"t": loaded}, storage_reader=StorageReader(run))
for shard in loaded.local_shards():
    first = shard.metadata.shard_offsets[0]
    assert shard.tensor[:, 1].tolist() == list(range(first, first + len(shard.tensor)))

if rank == 1:
    with pytest.raises(dcp.CheckpointException, match="1 of the job's 2 ranks save"):
        dcp.save({"a": 1}, storage_writer=StorageWriter(run), no_dist=True)
    dcp.save({"a": 1}, storage_writer=StorageWriter(run.with_name("alone"), 7), no_dist=True)
"""
    start_job(2, IMPORTS + script).wait()
    assert steps_in(run)[-1] == 4 and steps_in(run.with_name("alone")) == [7]


def varied(value):
    tied = torch.full((2,), value)
    return {
        "model": {
            "a/b.weight": torch.full((3, 2), value).t(),
            "tied": tied,
            "again": tied,
            3: torch.tensor(value),
        },
        "list": [torch.full((2,), value, dtype=torch.bfloat16), {"lr": value}, value],
        "empty": torch.zeros(0, 3),
        "values": {"none": value or None, "betas": (value, 2), "names": [str(value)], "dtype": torch.half},
        "tuple": (torch.tensor([value]), 1),
    }


def test_it_gives_what_the_stock_reader_gives(run, tmp_path):
    dcp.save(varied(1.5), checkpoint_id=tmp_path / "stock")
    expected = varied(0.0)
    dcp.load(expected, checkpoint_id=tmp_path / "stock")
    save(varied(1.5), run).wait()
    for read_only in (False, True):
        assert repr(load(varied(0.0), run, read_only=read_only)) == repr(expected)
    stock, ours = (
        _load_state_dict_from_keys(["list", "values"], storage_reader=reader)
        for reader in (dcp.FileSystemReader(tmp_path / "stock"), StorageReader(run))
    )
    assert repr(ours) == repr(stock)
    assert ckptd.load(run).state["model"]["tied"].tolist() == [1.5, 1.5]


def test_a_part_loads_alone_in_any_dtype_and_mismatches_are_dcps_errors(run):
    save({"model": {"w": torch.ones(2), "w.scale": torch.ones(1), "b": torch.ones(1)}, "step": 4}, run)
    state = load({"model": {"w": torch.zeros(2, dtype=torch.float64)}}, run)
    assert repr(state) == repr({"model": {"w": torch.ones(2, dtype=torch.float64)}})
    assert load({"step": 0}, run) == {"step": 4}
    partial = dcp.DefaultLoadPlanner(allow_partial_load=True)
    assert load({"new": 1}, run, planner=partial) == {"new": 1}
    with pytest.raises(dcp.CheckpointException, match="Missing key .*new"):
        load({"new": 1}, run)
    with pytest.raises(dcp.CheckpointException, match="Size mismatch"):
        load({"model": {"w": torch.zeros(3)}}, run)


@pytest.mark.parametrize("call", [dcp.save, dcp.async_save])
def test_tensors_go_to_the_ring_and_back_with_no_other_copy(run, monkeypatch, call):
    seen = []

    def spy_on(real):
        def spy(self, *arguments, **options):
            seen.extend(tree["w"].data_ptr() for tree in arguments if isinstance(tree, dict) and "w" in tree)
            return real(self, *arguments, **options)

        return spy

    for name in ("save", "restore"):
        monkeypatch.setattr(ckptd.Checkpointer, name, spy_on(getattr(ckptd.Checkpointer, name)))
    weights = torch.ones(MIB)
    result = call({"w": weights}, storage_writer=StorageWriter(run))
    weights.zero_()
    assert call is dcp.save or result.done()
    assert load({"w": weights}, run)["w"].all() and seen == [weights.data_ptr()] * 2


def test_planners_that_transform_are_obeyed(run):
    class Doubling(dcp.DefaultSavePlanner):
        def transform_object(self, item, value):
            return super().transform_object(item, 2 * value)

    class OneBuffer(dcp.DefaultLoadPlanner):
        buffer = torch.zeros(2)

        def resolve_tensor(self, item):
            return self.buffer

        def commit_tensor(self, item, tensor):
            self.state_dict[item.dest_index.fqn].copy_(tensor + 1)

    state = {"a": torch.ones(2), "b": torch.full((2,), 2.0), "n": 3}
    dcp.async_save(state, storage_writer=StorageWriter(run), planner=Doubling())
    load(state, run, planner=OneBuffer())
    assert (state["a"].tolist(), state["b"].tolist(), state["n"]) == ([3, 3], [5, 5], 6)


def test_objects_are_saved_and_only_loaded_when_that_is_allowed(run):
    saved = {"options": argparse.Namespace(depth=2), "blob": io.BytesIO(b"x"), "array": np.arange(3)}
    save(saved, run)
    assert load({"array": None}, run)["array"].tolist() == [0, 1, 2]
    with pytest.raises(dcp.CheckpointException, match='"options".*allow_pickle=True'):
        load({"options": None}, run)
    loaded = load(dict.fromkeys(saved), run, allow_pickle=True)
    assert (loaded["options"], loaded["blob"].getvalue()) == (saved["options"], b"x")


def test_the_step_comes_from_the_id_the_argument_the_state_or_a_count(run):
    def step_of(state, step=None, call=dcp.save, **options):
        writer = StorageWriter(run, step)
        call(state, storage_writer=writer, **options)
        return writer.saved.wait().step

    assert step_of({"n": 1}) == 1
    assert step_of({"step": 10, "n": 2}) == 10
    assert step_of({"step": 10, "n": 3}, 20) == 20
    assert step_of({"n": 4}, 20, dcp.async_save, checkpoint_id="checkpoints/step-30") == 30
    assert step_of({"n": 5}, checkpoint_id=run) == 31
    state, reader = {"n": 0}, StorageReader(run)
    dcp.load(state, storage_reader=reader, checkpoint_id=run / "step_20")
    assert state == {"n": 3} and step_of(state) == 21
    dcp.load(state, storage_reader=reader)
    assert reader.restored.step == 21 and load(state, run, 30) == {"n": 4}
    with pytest.raises(dcp.CheckpointException, match="must end in its step"):
        step_of(state, checkpoint_id="final")


def test_the_policy_retention_and_differentials_of_a_checkpointer_apply(run):
    config = {"policy": {"every": 2}, "retention": {"keep_last": 2, "keep_best": {"count": 1}}}
    frozen = torch.randn(MIB // 4)
    with ckptd.Checkpointer(run, config=config) as checkpointer:
        for step in range(1, 9):
            writer = StorageWriter(checkpointer, step, metrics={"loss": step})
            dcp.save({"frozen": frozen, "w": torch.full((4,), step)}, storage_writer=writer)
        assert load({"w": torch.zeros(4)}, checkpointer, "best")["w"].tolist() == [2] * 4
    assert [(info.step, info.reason) for info in history(run)] == [(step, "scheduled") for step in (2, 6, 8)]
    assert history(run)[-1].written_bytes < MIB / 100


def test_an_empty_run_says_so_and_one_that_holds_something_never_looks_empty(run):
    assert not StorageReader(run, read_only=True).exists() and not run.exists()
    assert not StorageReader(run).exists() and not StorageReader(run, read_only=True).exists()
    with pytest.raises(dcp.CheckpointException, match="nothing to load. Ask the reader's `exists`"):
        load({"n": 0}, run)
    persist_steps(run, [1])
    with pytest.raises(dcp.CheckpointException, match="already holds checkpoints"):
        save({"n": 1}, run)
    with pytest.raises(ckptd.Error, match="not saved through dcp"):
        StorageReader(run).exists()
    shutil.rmtree(run)
    assert not StorageReader(run).exists()
    save({"n": 1}, run).wait().path.joinpath("metadata.json").write_text("{")
    with pytest.raises(ckptd.CorruptCheckpoint):
        StorageReader(run, read_only=True).exists()


@pytest.mark.parametrize("read_only", [False, True])
def test_a_missing_step_is_told_from_a_checkpoint_that_dcp_did_not_save(run, read_only):
    persist_steps(run, [1])
    with pytest.raises(dcp.CheckpointException, match="not saved through dcp"):
        load({"n": 0}, run, 1, read_only=read_only)
    with pytest.raises(dcp.CheckpointException, match="no checkpoint of that step"):
        load({"n": 0}, run, 2, read_only=read_only)


def test_a_job_whose_run_was_taken_over_raises_and_does_not_open_it_again(run, tmp_path):
    save({"n": 1}, run).wait()
    # What a job on another node leaves, when it has taken over the run from one that seemed dead.
    other = shutil.copytree(run, tmp_path / "other")
    ckptd.Checkpointer(other, fresh=True).close()
    newest = max((other / "attempts").iterdir())
    shutil.copytree(newest, tmp_path / "attempt").rename(run / "attempts" / newest.name)
    checkpointer = open_runs.find(run).checkpointer

    def has_noticed():
        try:
            checkpointer.flush()
        except ckptd.Error:
            return True

    wait_until(has_noticed)
    with pytest.raises(ckptd.Error, match="taken over.*can save no more$"):
        StorageReader(run).exists()
    with pytest.raises(dcp.CheckpointException, match="taken over"):
        save({"n": 2}, run)
    with pytest.raises(ckptd.Error, match="taken over"):
        open_runs.close(run)
    assert max((run / "attempts").iterdir()).name == newest.name and steps_in(run) == [1]


def test_a_load_goes_past_damaged_data_and_can_read_beside_a_live_job(run, start_trainer):
    for value in (1.0, 2.0):
        newest = save({"w": torch.full((4096,), value)}, run).wait()
    open_runs.close(run)
    for pack in run.glob(f"packs/{newest.path.name}.*"):
        pack.write_bytes(bytes(pack.stat().st_size))
    start_trainer("checkpointer = ckptd.Checkpointer(run); pause()").next_report()
    with pytest.raises(ckptd.Error, match="held by a live job.*read_only=True"):
        StorageReader(run).exists()
    with pytest.warns(UserWarning, match="Using step 1 instead"):
        assert load({"w": torch.zeros(4096)}, run, read_only=True)["w"].eq(1).all()


def test_ranks_that_read_beside_a_live_job_get_one_step(run, start_job):
    script = """
def commit(step):
    writer = StorageWriter(run, step)
    dcp.save({"n": step}, storage_writer=writer, no_dist=True)
    writer.saved.wait()

class Overtaken(StorageReader):
    def read_metadata(self):
        if rank == 1:
            dist.barrier()
            commit(2)
        metadata = super().read_metadata()
        if rank == 0:
            dist.barrier()
        return metadata

    def read_data(self, plan, planner):
        if rank == 1:
            dist.barrier()
            commit(3)
        done = super().read_data(plan, planner)
        if rank == 0:
            dist.barrier()
        return done

if rank == 1:
    commit(1)
dist.barrier()
state = {"n": 0}
dcp.load(state, storage_reader=Overtaken(run, read_only=True))
report(**state)
"""
    assert start_job(2, IMPORTS + script).wait() == [{"n": 2}] * 2


def test_async_save_raises_a_failed_plan_or_capture(run):
    writer = StorageWriter(run)
    with pytest.raises(ckptd.Error, match="duplicated flatten key"):
        dcp.async_save({"a.b": 1, "a": {"b": 2}}, storage_writer=writer)
    with pytest.raises(ckptd.Error, match="has no data"):
        dcp.async_save({"w": torch.empty(1, device="meta")}, storage_writer=writer)
    with pytest.raises(ckptd.Error, match="Leave out async_checkpointer_type"):
        torch.save(writer, io.BytesIO())
    assert "n" in dcp.async_save({"n": 1}, storage_writer=StorageWriter(run)).result().state_dict_metadata


def test_a_writer_still_captures_after_an_async_save_that_failed_before_its_plan(run):
    class Fussy(StorageWriter):
        def reset(self, checkpoint_id=None):
            if checkpoint_id == "step-1":
                raise ValueError("not that one")
            super().reset(checkpoint_id)

    writer = Fussy(run)
    with pytest.raises((ckptd.Error, ValueError), match="not that one"):  # the latter in PyTorch 2.6
        dcp.async_save({"n": 1}, storage_writer=writer, checkpoint_id="step-1")
    dcp.save({"n": 2}, storage_writer=writer, checkpoint_id="step-2")
    assert load({"n": 0}, run) == {"n": 2}


@pytest.mark.parametrize("failing", [0, 1])
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ("{'a.b': 1, 'a': {'b': 2}}", "duplicated flatten key"),
        ("{'f': lambda: 0}", "pickle"),
        ("{'w': torch.empty(1, device='meta')}", "has no data"),
    ],
    ids=["plan", "encoding", "capture"],
)
def test_async_save_raises_on_every_rank_when_it_fails_on_one(start_job, failing, bad, cause):
    script = f"""
with pytest.raises(ckptd.Error) as raised:
    dcp.async_save({bad} if rank == {failing} else {{"n": 1}}, storage_writer=StorageWriter(run))
# None of DCP's collectives may be left to meet this one.
total = torch.ones(1)
dist.all_reduce(total)
report(error=str(raised.value), total=total.item())
"""
    reports = start_job(2, IMPORTS + script).wait()
    assert [(cause in each["error"], each["total"]) for each in reports] == [(True, 2)] * 2, reports
    assert f"on rank {failing}: " in reports[1 - failing]["error"]


def test_async_save_raises_when_another_rank_has_died(start_job):
    script = """
import time
dcp.async_save({"n": 1}, storage_writer=StorageWriter(run))
# A death just after a barrier could fail the other rank's barrier.
saved = run.with_name("saved")
if rank == 0:
    while not saved.exists():
        time.sleep(0.01)
    die()
saved.touch()
with pytest.raises(ckptd.Error, match="dcp.async_save failed"):
    dcp.async_save({"n": 2}, storage_writer=StorageWriter(run))
report(raised=True)
"""
    assert start_job(2, IMPORTS + script).wait(succeeds=False)[1] == {"raised": True}


FAILING_DISK = """
def save(step, **options):
    writer = StorageWriter(run, step, **options)
    dcp.async_save({"w": torch.full((4096,), step)}, storage_writer=writer)
    return writer.saved
save(1).wait()
if rank == 0:
    (run / "packs").rename(run / "aside")
    (run / "packs").touch()
"""


@pytest.mark.parametrize(
    "script", ["save(2)", "while True: save(2, persist=True)"], ids=["exit", "later save"]
)
def test_a_failed_write_fails_every_rank(start_job, script):
    job = start_job(2, IMPORTS + FAILING_DISK + script)
    job.wait(succeeds=False)
    assert [process.exitcode for process in job.processes] == [1, 1]
    assert "cannot persist step 2" in job.log.read_text()


@pytest.mark.soak
def test_a_failed_write_at_exit_sets_the_status_after_the_other_exit_hooks(run):
    prelude = "import atexit, pathlib, sys, torch\nrun, rank = pathlib.Path(sys.argv[1]), 0\n"
    script = prelude + "atexit.register(print, 'the other hook')" + IMPORTS + FAILING_DISK + "save(2)"
    ended = subprocess.run([sys.executable, "-c", script, run], capture_output=True, text=True)
    assert (ended.returncode, ended.stdout) == (1, "the other hook\n")
    assert "ckptd: error: cannot persist step 2" in ended.stderr


def test_a_last_save_that_found_no_slot_fails_the_job(run, start_daemon):
    start_daemon('[ring]\nslots = 2\n[storage]\nmax_write_rate = "2MiB/s"\ncompression = "off"')
    dcp.save({"w": torch.randn(MIB // 2)}, storage_writer=StorageWriter(run, persist=True))
    assert [save({"w": torch.zeros(MIB // 2)}, run).skipped for _ in range(2)] == [False, True]
    with pytest.warns(UserWarning), pytest.raises(ckptd.Error, match="step 3, found no room in memory"):
        open_runs.close(run)


@pytest.mark.soak
def test_the_example_trains_and_resumes_on_fewer_ranks(run, start_job):
    script = (
        "import runpy; sys.argv = ['train.py', str(run), steps]; runpy.run_path(example, run_name='__main__')"
    )
    start_job(2, script, example=str(EXAMPLE), steps="3").wait()
    job = start_job(1, script, example=str(EXAMPLE), steps="4")
    job.wait()
    assert [line[:6] for line in job.log.read_text().splitlines() if line.startswith("step")] == ["step 4"]
    assert steps_in(run) == [3, 4]


def test_a_job_that_has_only_stock_checkpoints_does_not_start_over_silently(run):
    dcp.save({"n": 1}, checkpoint_id=run / "step-1")
    with pytest.warns(UserWarning, match='step-1" is a stock checkpoint'):
        assert not StorageReader(run).exists()


def test_what_format_1_stored_is_resumed(run):
    shutil.copytree(FIXTURES / "adapters-1" / "dcp", run)
    state = {"model": {"layer.weight": torch.zeros(3, 4)}, "groups": [{"lr": 0}], "part": None}
    load(state, run, allow_pickle=True)
    assert state["model"]["layer.weight"].flatten().tolist() == list(range(12))
    assert (state["groups"], state["part"]) == ([{"lr": 0.5}], fractions.Fraction(1, 3))
    assert save(state, run).wait().step == 8
