"""The plug-in and the strategy, against Lightning itself."""

import argparse
import contextlib
import io
import os
import pickle
import shutil
import textwrap
import threading
import warnings
from functools import partial
from pathlib import Path

import ckptd
import pytest
import torch
from ckptd._core.nodes import Staged
from ckptd.integrations.lightning import CheckpointIO
from lightning.pytorch.tuner import Tuner
from lightning_training import BATCHES, Module, batches, digest, fit, names_in, outcome, trainer_for
from nodes import why_impossible
from programs import ROOT, ckpt, ckpt_json, wait_until
from trainers import FIXTURES, SLOW_DISK, history, pack_bytes

pytestmark = pytest.mark.filterwarnings(
    "ignore:Checkpoint directory", "ignore:.*LeafSpec", "ignore:::lightning"
)

EXAMPLE = ROOT / "examples/lightning/train.py"

RANKS = """
from lightning_training import *
from ckptd.integrations.lightning import ModelParallelStrategy
from lightning.pytorch import strategies
os.environ["LOCAL_RANK"] = str(rank)

def options(stock=False, **more):
    sharded = strategies.ModelParallelStrategy if stock else ModelParallelStrategy
    strategy = {"one": "auto", "ddp": "ddp", "sharded": sharded(size, 1, **more)}[layout]
    plugin = None if stock or layout == "sharded" else CheckpointIO
    return {"strategy": strategy, "devices": size, "plugin": plugin}
"""


@pytest.fixture
def folder(run):
    return run


@pytest.fixture(autouse=True)
def one_thread():
    """As in the jobs, so that sums are added in the same order."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


def files_of(folder):
    """Those that the run's checkpoints were saved for."""
    return sorted(info.metadata["file"] for info in history(folder / "_ckptd"))


def assert_alike(checkpoint, expected):
    assert type(checkpoint) is type(expected)
    if isinstance(expected, dict):
        assert checkpoint.keys() == expected.keys()
        assert getattr(checkpoint, "_metadata", None) == getattr(expected, "_metadata", None)
        for key in expected:
            assert_alike(checkpoint[key], expected[key])
    elif isinstance(expected, list | tuple):
        for pair in zip(checkpoint, expected, strict=True):
            assert_alike(*pair)
    else:
        assert torch.equal(checkpoint, expected) if torch.is_tensor(expected) else checkpoint == expected


@pytest.mark.parametrize(("layout", "size"), [("one", 1), ("ddp", 2), ("sharded", 2)])
def test_a_killed_fit_ends_as_the_stock_one_does_unbroken(folder, start_job, layout, size):
    killed = """
def die_within_an_epoch(trainer, *_):
    if trainer.global_step == 3 * BATCHES + 1:
        dist.barrier()
        die()
stock = fit(run.with_name("stock"), 6, **options(stock=True))
report(outcome=outcome(stock))
stock.test(dataloaders=batches(size), ckpt_path="best", verbose=False)
report(best=stock.lightning_module.tested)
fit(run, 6, hooks={"on_train_batch_end": die_within_an_epoch}, **options())
"""
    resumed = """
steps = []
hooks = {"on_train_batch_start": lambda trainer, *_: steps.append(trainer.global_step)}
trainer = fit(run, 6, "last", hooks=hooks, **options())
report(outcome=outcome(trainer), first_step=steps[0])
trainer.test(dataloaders=batches(size), ckpt_path="best", verbose=False)
report(best=trainer.lightning_module.tested)
"""
    stock = start_job(size, RANKS + killed, layout=layout).wait(succeeds=False)
    assert start_job(size, RANKS + resumed, layout=layout).wait() == [
        report | {"first_step": 3 * BATCHES} for report in stock
    ]
    assert files_of(folder) == names_in(folder) == names_in(folder.with_name("stock"))
    best = folder / f"epoch=2-step={3 * BATCHES}.ckpt"
    assert digest(Module.load_from_checkpoint(best).state_dict()) == stock[0]["best"]
    ranks = ckptd.DistributedCheckpoint.open(folder / "_ckptd").num_ranks
    assert ranks == (size if layout == "sharded" else 1)
    ckpt("verify", folder / "_ckptd")


def test_the_sharded_strategy_resumes_from_other_layouts_and_from_stock_shards(folder, start_job):
    fit(folder.with_name("single"), 2)
    script = """
def resumes(path, folder, **more):
    '''The weights and the optimizer as they are once it has loaded.'''
    seen = []
    hooks = {"on_train_start": lambda trainer, _: seen.extend(outcome(trainer))}
    fit(run.with_name(folder), 3, path, hooks=hooks, **options(**more))
    return seen
"""
    on_two = """
stock = outcome(fit(run, 2, **options(stock=True)))
assert resumes("last", "run") == stock
gathered = outcome(fit(run.with_name("gathered"), 2, **options(save_distributed_checkpoint=False)))
assert resumes("last", "gathered", save_distributed_checkpoint=False) == gathered == stock
report(single=resumes(run.with_name("single") / "last.ckpt", "other"))
report(last=outcome(fit(run.with_name("sharded"), 2, **options())))
"""
    reports = start_job(2, RANKS + script + on_two, layout="sharded").wait()
    assert reports[0]["single"] == outcome(fit(folder.with_name("plain"), 2, plugin=None))
    assert (folder / "last.ckpt").is_file() and "last.ckpt" in files_of(folder)
    assert "last.ckpt" in files_of(folder.with_name("gathered"))
    last = folder.with_name("sharded") / "last.ckpt"
    on_one = "report(last=resumes(Path(last), 'smaller'))"
    assert start_job(1, RANKS + script + on_one, layout="sharded", last=str(last)).wait() == [
        {"last": reports[0]["last"]}
    ]
    assert outcome(fit(folder.with_name("whole"), 2, last)) == reports[0]["last"]


@pytest.mark.parametrize(
    "keeper",
    [
        {},
        {"save_last": "link"},
        {"monitor": None, "save_top_k": 1, "save_last": "link", "filename": "same"},
        {"save_top_k": -1, "filename": "by/{epoch}/{score}"},
        {"monitor": None, "save_top_k": 0, "every_n_train_steps": 1},
    ],
)
def test_it_keeps_the_files_that_stock_lightning_does_with_the_same_contents(folder, keeper):
    fit(folder, 6, plugin=None, keeper=keeper)
    stock = folder.rename(folder.with_name("stock"))
    fit(folder, 6, keeper=keeper)
    assert names_in(folder) == names_in(stock)
    assert files_of(folder) == [name for name in names_in(folder) if not (folder / name).is_symlink()]
    for name in names_in(stock):
        assert (folder / name).stat().st_size < (stock / name).stat().st_size
        assert_alike(CheckpointIO().load_checkpoint(folder / name), torch.load(stock / name))
        assert_alike(torch.load(folder / name), torch.load(stock / name))


def test_a_step_that_is_saved_twice_is_stored_once_and_removal_frees_space(folder):
    size = 5 * 4 * 100_000 * 3  # the weights and two moments
    keeper = {"monitor": None, "save_top_k": 1}
    config = {"storage": {"compression": "off"}}
    fit(folder, 4, module=Module(100_000), keeper=keeper, plugin=lambda: CheckpointIO(config=config))
    named, last = history(folder / "_ckptd")
    assert named.step == last.step == 4 * BATCHES and last.written_bytes < size / 100
    assert size < pack_bytes(folder / "_ckptd") < 1.1 * named.raw_bytes


def test_a_copied_renamed_or_pinned_checkpoint_outlives_its_file(folder):
    def keep(trainer, _):
        if trainer.current_epoch == 1:
            shutil.copy(folder / "last.ckpt", folder / "copied.ckpt")
        if trainer.current_epoch == 2:
            (folder / "epoch=1-step=4.ckpt").rename(folder / "renamed.ckpt")
        if trainer.current_epoch == 3:
            ckpt("persist", folder / "_ckptd")
            ckpt("pin", folder / "_ckptd", "latest")

    fit(folder, 5, keeper={"monitor": None, "save_top_k": 1}, hooks={"on_train_epoch_start": keep})
    assert [torch.load(folder / name)["epoch"] for name in ("copied.ckpt", "renamed.ckpt")] == [0, 1]
    assert [info.step // BATCHES - 1 for info in history(folder / "_ckptd")] == [0, 1, 2, 4, 4]
    ckpt("prune", folder / "_ckptd")
    assert len(history(folder / "_ckptd")) == 5


def test_one_plug_in_serves_fit_then_test_then_fit_and_going_back(folder):
    def session(folder, plugin):
        trainer, module = trainer_for(folder, 4, plugin), Module()
        trainer.fit(module, batches())
        trainer.test(module, batches(), ckpt_path="best", verbose=False)
        trainer.fit_loop.max_epochs = 8
        trainer.fit(module, batches(), ckpt_path="best")
        again = trainer_for(folder / "again", 1, plugin and (lambda: trainer.strategy.checkpoint_io))
        again.fit(Module(), batches())
        return module.tested, outcome(trainer), names_in(folder)

    assert session(folder, CheckpointIO) == session(folder.with_name("stock"), None)
    assert files_of(folder / "again") == names_in(folder / "again")
    assert files_of(folder) == [name for name in names_in(folder) if "/" not in name]


def test_it_resumes_from_stock_files_and_lets_go_of_them_only_for_durable_ones(folder):
    fit(folder, 2, module=Module(5000), plugin=None)

    def check(*_):
        ordinary = [name for name in names_in(folder) if (folder / name).stat().st_size > 100_000]
        assert "last.ckpt" in ordinary or "last.ckpt" in files_of(folder)
        assert len(ordinary) + len(files_of(folder) if (folder / "_ckptd").exists() else ()) >= 3

    slow = {"storage": SLOW_DISK["storage"]}
    hooks = {"on_train_epoch_start": check}
    resumed = fit(folder, 5, "last", Module(5000), plugin=lambda: CheckpointIO(config=slow), hooks=hooks)
    assert outcome(resumed) == outcome(fit(folder.with_name("stock"), 5, module=Module(5000), plugin=None))
    assert files_of(folder) == names_in(folder)


def test_a_requeue_waits_for_the_saves_before_it(folder):
    def requeue(trainer, _):
        if trainer.current_epoch == 1:
            trainer.save_checkpoint(folder.parent / "hpc_ckpt_1.ckpt")
            durable.extend(files_of(folder))

    durable, slow = [], {"storage": SLOW_DISK["storage"]}
    hooks = {"on_train_epoch_start": requeue}
    fit(folder, 2, None, Module(5000), plugin=lambda: CheckpointIO(config=slow), hooks=hooks)
    assert durable == [f"epoch=0-step={BATCHES}.ckpt", "last.ckpt"]


def test_other_files_stay_ordinary_unless_the_directory_is_named(folder, tmp_path):
    trainer = fit(folder, 1, keeper={"save_weights_only": True})
    for path in (tmp_path / "final.ckpt", folder / "hpc_ckpt_1.ckpt"):
        trainer.save_checkpoint(path)
    with pytest.warns(UserWarning, match="not used for checkpoints that go to a URL"):
        trainer.save_checkpoint(f"memory://{tmp_path}/final.ckpt")
    assert trainer.strategy.load_checkpoint(f"memory://{tmp_path}/final.ckpt")["global_step"] == BATCHES
    for path in (tmp_path / "final.ckpt", *folder.iterdir()):
        assert torch.load(io.BytesIO(path.read_bytes()))["global_step"] == BATCHES

    named = tmp_path / "named"
    trainer = fit(
        named / "weights", 1, keeper={"save_weights_only": True}, plugin=lambda: CheckpointIO(named)
    )
    assert files_of(named) == names_in(named) == ["weights/epoch=0-step=2.ckpt", "weights/last.ckpt"]
    loaded = Module.load_from_checkpoint(named / "weights/last.ckpt")
    assert digest(loaded.state_dict()) == outcome(trainer)[0]


def test_a_folder_that_is_deleted_after_a_save_outside_a_fit_starts_anew(folder):
    fit(folder, 1).save_checkpoint(folder / "after.ckpt")
    assert torch.load(folder / "after.ckpt")["global_step"] == BATCHES
    ckpt("persist", folder / "_ckptd")
    folder.rename(folder.with_name("deleted"))
    shutil.rmtree(folder.with_name("deleted"))
    fit(folder, 2)
    assert files_of(folder) == names_in(folder) and len(names_in(folder)) == 3


def test_the_tuner_loads_what_it_has_only_just_saved(folder):
    trainer, module = trainer_for(folder, 1, lambda: CheckpointIO(folder.parent)), Module()
    before = digest(module.state_dict())
    Tuner(trainer).lr_find(module, batches(), num_training=4, update_attr=False)
    assert digest(module.state_dict()) == before
    trainer.fit(module, batches())
    assert files_of(folder.parent) == names_in(folder.parent)


def test_a_folder_may_move_but_a_file_alone_says_where_its_data_was(folder, tmp_path):
    weights = outcome(fit(folder, 2, module=Module(9)))[0]
    moved = folder.rename(tmp_path / "moved")
    assert digest(Module.load_from_checkpoint(moved / "last.ckpt").state_dict()) == weights
    alone = shutil.copy(moved / "last.ckpt", tmp_path)
    for load in (CheckpointIO().load_checkpoint, Module.load_from_checkpoint):
        with pytest.raises(ckptd.Error, match="only points to its data in .*whole folder"):
            load(alone)
    with pytest.raises(ckptd.Error, match="must be loaded by its path"):
        torch.load(io.BytesIO(Path(alone).read_bytes()))
    with pytest.raises(FileNotFoundError):
        CheckpointIO().load_checkpoint(moved / "absent.ckpt")
    torch.save(torch.load(moved / "last.ckpt"), alone)
    assert digest(Module.load_from_checkpoint(alone).state_dict()) == weights


class Trap:
    sprung = False

    def __reduce__(self):
        return setattr, (Trap, "sprung", True)


def test_objects_are_saved_and_loaded_under_the_rules_of_torch_load(folder, monkeypatch):
    note = {"path": Path("a"), "options": argparse.Namespace(depth=2), "layer": torch.nn.Linear(1, 1)}
    fit(folder, 1, module=Module(note=note | {"trap": Trap()}))
    monkeypatch.setattr(Trap, "sprung", False)
    with torch.serialization.safe_globals([argparse.Namespace, torch.nn.Linear]):
        for load in (Module.load_from_checkpoint, lambda path: fit(folder, 2, path)):
            with pytest.raises(ckptd.Error, match='"hyper_parameters/note/trap".*weights_only=False'):
                load(folder / "last.ckpt")
    assert not Trap.sprung
    loaded = Module.load_from_checkpoint(folder / "last.ckpt", weights_only=False).hparams["note"]
    assert Trap.sprung and (loaded["path"], loaded["options"]) == (note["path"], note["options"])
    assert torch.equal(loaded["layer"].weight, note["layer"].weight)
    trainer_for(folder, 2).fit(Module(), batches(), ckpt_path="last", weights_only=False)


def test_a_gpus_tensors_go_where_map_location_says(folder):
    plugin, path = CheckpointIO(folder), folder / "a.ckpt"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(
            "ckptd._handlers.kinds.tensors._usable_device",
            lambda torch, device: asked.add(device) or torch.device("cpu"),
        )
        patch.setattr("ckptd.integrations._kit.objects.encode", lambda state: state)
        plugin.save_checkpoint({"global_step": 1, "w": Staged("torch", torch.ones(2), "cuda:1")}, path)
        for load, device in [
            (lambda: plugin.load_checkpoint(path), "cpu"),
            (lambda: torch.load(path), "cuda:1"),
            (lambda: torch.load(path, torch.device("cuda:2")), "cuda:2"),
            (lambda: torch.load(path, {"cuda:1": "cuda:0"}), "cuda:0"),
            (lambda: torch.load(path, lambda storage, _: storage), "cpu"),
            (lambda: torch.load(path, lambda *_: None), "cuda:1"),
        ]:
            asked = set()
            assert load()["w"].tolist() == [1, 1] and asked == {device}
    plugin.teardown()


UNWRITTEN = """
import signal
from programs import ckpt, run_status, wait_until
from lightning_training import *

def stop_the_daemon_then_die(trainer, _):
    if trainer.current_epoch == 2:
        ckpt("persist", run / "_ckptd")
        wait_until(lambda: run_status(run / "_ckptd")["slots"] == 3)
        os.kill(daemon, signal.SIGSTOP)
    if trainer.current_epoch == 3:
        die()
fit(run, 5, keeper=keeper, hooks={"on_train_epoch_start": stop_the_daemon_then_die})
"""


@pytest.mark.parametrize("save_last", [True, "link"])
def test_a_file_that_never_became_durable_leads_back_to_the_last_that_did(
    folder, start_daemon, start_job, save_last
):
    daemon = start_daemon()
    keeper = {"monitor": None, "save_top_k": 1, "save_last": save_last}
    start_job(1, UNWRITTEN, daemon=daemon.process.pid, keeper=keeper).wait(succeeds=False)
    daemon.kill()
    assert names_in(folder) == ["epoch=2-step=6.ckpt", "last.ckpt"]
    with pytest.raises(ckptd.Error, match="step 6.*never became durable.*resume from step 4") as raised:
        Module.load_from_checkpoint(folder / "epoch=2-step=6.ckpt")
    assert CheckpointIO().load_checkpoint(str(raised.value).split('"')[-2])["global_step"] == 4
    with pytest.warns(UserWarning, match="Using step 4 instead"):
        resumed = fit(folder, 5, "last", keeper=keeper)
    assert outcome(resumed) == outcome(fit(folder.with_name("stock"), 5, plugin=None))
    assert {info.step for info in history(folder / "_ckptd")} == {5 * BATCHES}


def test_with_no_room_in_memory_the_saves_stream_and_resume_exactly(folder, no_room):
    with pytest.warns(UserWarning, match="does not fit in memory"):
        fit(folder, 3)
        resumed = fit(folder, 5, "last")
    assert outcome(resumed) == outcome(fit(folder.with_name("stock"), 5, plugin=None))


def test_a_load_waits_for_what_the_daemon_is_still_writing(folder, start_daemon, start_job):
    daemon = start_daemon()
    start_job(1, UNWRITTEN, daemon=daemon.process.pid, keeper={}).wait(succeeds=False)
    assert history(folder / "_ckptd")[-1].step == 4
    threading.Timer(0.3, daemon.thaw).start()
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        assert CheckpointIO().load_checkpoint(folder / "last.ckpt")["global_step"] == 6


BREAK_THE_DISK = """
from programs import ckpt
only_one = {"monitor": None, "save_top_k": 1, "save_last": False}
def break_the_disk(*_):
    if rank == 0:
        ckpt("persist", run / "_ckptd")
        (run / "_ckptd/packs").rename(run / "packs")
        (run / "_ckptd/packs").touch()
hooks = {"on_train_epoch_start": lambda trainer, _: trainer.current_epoch == 1 and break_the_disk()}
"""


@pytest.mark.parametrize(
    ("layout", "script"),
    [
        ("one", "fit(run, 2, hooks=hooks, keeper=only_one, **options())"),
        ("sharded", "fit(run, 2, hooks=hooks, keeper=only_one, **options())"),
        (
            "one",
            "trainer = fit(run, 1); trainer.save_checkpoint(run / 'a.ckpt'); break_the_disk()\n"
            "trainer.lightning_module.layers[0].bias.data += 1; trainer.save_checkpoint(run / 'b.ckpt')",
        ),
    ],
    ids=["teardown", "sharded teardown", "exit"],
)
def test_a_failed_last_write_fails_the_job_and_spares_the_one_before(folder, start_job, layout, script):
    job = start_job(2 if layout == "sharded" else 1, RANKS + BREAK_THE_DISK + script, layout=layout)
    job.wait(succeeds=False)
    assert all(process.exitcode == 1 for process in job.processes)
    assert "cannot persist step" in job.log.read_text()
    (folder / "_ckptd/packs").unlink()
    (folder / "packs").rename(folder / "_ckptd/packs")
    oldest = history(folder / "_ckptd")[0]  # Lightning may have removed its file
    assert CheckpointIO().load_checkpoint(oldest.path)["global_step"] == 2


def test_a_sharded_rank_that_raises_leaves_fit_without_waiting_for_the_others(folder, start_job):
    script = """
from ckptd.integrations._kit import checkpointers
close_alone = checkpointers.close_alone
checkpointers.close_alone = lambda checkpointer: (close_alone(checkpointer), report(alone=True))

def fail_on_one_rank(trainer, _):
    if trainer.current_epoch == 1:
        wait_for_kill() if rank == 1 else 1 / 0
with pytest.raises(ZeroDivisionError):
    fit(run, 2, hooks={"on_train_epoch_start": fail_on_one_rank}, **options())
report(left=True)
"""
    job = start_job(2, RANKS + script, layout="sharded")
    wait_until(lambda: job.reports() == [{"alone": True, "left": True}, {"waiting": True}])
    assert CheckpointIO().load_checkpoint(folder / "last.ckpt")["global_step"] == BATCHES


def test_forked_ranks_hand_their_weights_back_and_the_older_package_takes_the_plug_in(folder, start_job):
    script = """
from lightning_training import *
dist.destroy_process_group()
del os.environ["RANK"], os.environ["WORLD_SIZE"]
trainer = fit(run, 2, strategy="ddp_fork", devices=2)
assert digest(trainer.lightning_module.state_dict()) == digest(torch.load(run / "last.ckpt")["state_dict"])

import pytorch_lightning
plugin = CheckpointIO()
assert pytorch_lightning.Trainer(plugins=[plugin], logger=False).strategy.checkpoint_io is plugin
"""
    start_job(1, script).wait()
    assert files_of(folder) == names_in(folder)


def test_a_new_file_names_the_function_that_released_files_name(folder):
    fit(folder, 1)
    assert b"cckptd.integrations.lightning\n_follow_pointer\n" in (folder / "last.ckpt").read_bytes()


def test_a_plug_in_in_use_can_be_pickled_for_spawned_ranks(folder):
    copies = []
    hooks = {"on_train_end": lambda trainer, _: copies.append(pickle.dumps(trainer.strategy.checkpoint_io))}
    fit(folder, 1, hooks=hooks)
    fit(folder, 2, "last", plugin=lambda: pickle.loads(copies[0]))
    assert files_of(folder) == names_in(folder)


def test_a_strategy_that_goes_past_the_plug_in_is_pointed_out(folder):
    (folder / "epoch=0.ckpt").mkdir(parents=True)
    with pytest.warns(UserWarning, match="writes its checkpoints itself"):
        CheckpointIO().remove_checkpoint(folder / "epoch=0.ckpt")
    assert not os.listdir(folder)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"config": "ckptd.toml"}, "must be a dict"),
        ({"config": {"retention": {"keep_last": 1}}}, "ModelCheckpoint decides"),
        ({"config": {"remote": {"url": "/mirror"}}}, "Give it to ckptd's ModelCheckpoint"),
        ({"directory": "memory://checkpoints"}, "mounted file system"),
    ],
)
def test_bad_arguments_are_refused_before_training(arguments, message):
    with pytest.raises(ckptd.Error, match=message):
        CheckpointIO(**arguments)


def test_the_example_trains_and_resumes(folder, start_job):
    script = """
import lightning_training, runpy
for epochs in "23":
    sys.argv = ["train.py", str(run), epochs]
    runpy.run_path(example, run_name="__main__")
"""
    job = start_job(1, script, example=str(EXAMPLE))
    job.wait()
    assert "Restored all states" in job.log.read_text()
    assert history(folder / "_ckptd")[-1].step == 3 * 16


def test_a_file_from_another_folder_never_leads_to_this_folders_checkpoint(folder):
    other = folder.with_name("other")
    fit(folder, 1), fit(other, 2)
    with pytest.raises(ckptd.Error, match="points into another run"):
        torch.load(shutil.copy(folder / "last.ckpt", other))


def test_a_second_job_in_one_folder_writes_ordinary_files(folder, start_trainer):
    start_trainer("checkpointer = ckptd.Checkpointer(run); pause()", run=folder / "_ckptd").next_report()
    with pytest.warns(UserWarning, match="another job saves into"):
        fit(folder, 1)
    assert torch.load(io.BytesIO((folder / "last.ckpt").read_bytes()))["global_step"] == BATCHES


def test_a_file_that_a_lost_save_displaced_comes_back(folder, start_daemon, start_job):
    daemon = start_daemon()
    keeper = {"monitor": None, "save_top_k": 1, "save_last": False}
    start_job(1, UNWRITTEN, daemon=daemon.process.pid, keeper=keeper).wait(succeeds=False)
    daemon.kill()
    assert names_in(folder) == ["epoch=2-step=6.ckpt"]
    plugin = CheckpointIO(folder)
    plugin.save_checkpoint({"global_step": 5}, folder / "next.ckpt")
    plugin.teardown()
    assert torch.load(folder / "epoch=1-step=4.ckpt")["global_step"] == 4


def test_what_format_1_stored_is_resumed(folder):
    shutil.copytree(FIXTURES / "adapters-1" / "lightning", folder)
    found = []
    fit(folder, 2, "last", hooks={"on_train_start": lambda trainer, _: found.extend(outcome(trainer))})
    weights, first_moments, *_, rate = found
    assert (weights[:16], first_moments[:16]) == ("96130b9e19ffd2c2", "91c54a59b9cabd5d")
    assert rate == pytest.approx(0.005)
    assert f"epoch=1-step={2 * BATCHES}.ckpt" in files_of(folder)


def test_a_copy_of_the_folder_or_of_its_run_is_loaded(folder, tmp_path):
    stored = FIXTURES / "adapters-1" / "lightning"
    ckpt("cp", stored, folder)
    assert torch.load(folder / "last.ckpt", weights_only=False)["global_step"] == BATCHES
    fit(folder, 2, "last")
    assert f"epoch=1-step={2 * BATCHES}.ckpt" in files_of(folder)
    assert "epoch=0-step=2.ckpt" not in files_of(folder)
    ckpt("cp", stored / "_ckptd", tmp_path / "alone")
    (info,) = history(tmp_path / "alone")
    assert CheckpointIO().load_checkpoint(info.path)["global_step"] == BATCHES
    with pytest.raises(ckptd.Error, match="a copy of one checkpoint's directory"):
        CheckpointIO().load_checkpoint(shutil.copytree(info.path, tmp_path / "best"))


@pytest.mark.skipif(why_impossible() is not None, reason="a mount for each rank needs root")
def test_without_a_shared_disk_the_first_node_is_replaced_and_last_still_resumes(make_nodes, tmp_path):
    script = """
    import ctypes, subprocess
    assert ctypes.CDLL(None).unshare(0x20000) == 0  # CLONE_NEWNS, so that all have their disk at one path
    run.mkdir(parents=True, exist_ok=True)
    subprocess.check_call(["sh", "-c", 'mount --make-rprivate / && mount --bind "$0" "$1"', run, mounted])
    folder = Path(mounted, "checkpoints")
    trainer = fit(folder, epochs, "last", **options() | {"plugin": lambda: CheckpointIO(config=config)})
    report(outcome=outcome(trainer), names=names_in(folder), warned=warned())
    if epochs == 6:
        keeps_none = {"save_top_k": 0, "save_last": False}
        report(unbroken=outcome(fit(Path(mounted, "stock"), 6, keeper=keeps_none, **options(stock=True))))
    """
    (tmp_path / "mounted").mkdir()
    nodes = make_nodes({"peers": {"copies": 1}, "storage": {"shared": False}})
    train = partial(
        nodes.run,
        [0, 1],
        RANKS + textwrap.dedent(script),
        layout="sharded",
        mounted=str(tmp_path / "mounted"),
    )
    train(epochs=3)
    nodes.lose(0)
    first, _ = train(epochs=6)
    assert f"step {3 * BATCHES} is resumed from the others" in first["warned"]
    assert first["outcome"] == first["unbroken"]
    assert first["names"] == ["epoch=2-step=6.ckpt", "epoch=4-step=10.ckpt", "last.ckpt"]
    assert len(ckpt_json("ls", nodes.directory(1) / "checkpoints/_ckptd")) == 3


def test_pickled_objects_resume_by_default_just_where_stock_lightning_resumes_them(folder):
    def resumes(name, **options):
        fit(folder / name, 1, module=Module(note=argparse.Namespace(depth=2)), **options)
        with contextlib.suppress(ckptd.Error, pickle.UnpicklingError):
            return fit(folder / name, 2, "last", **options).global_step

    assert resumes("ours") == resumes("stock", plugin=None)
