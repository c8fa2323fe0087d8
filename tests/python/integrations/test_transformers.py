"""ckptd's Trainer beside the stock one. hf_training.py has the job."""

import itertools
import json
import shutil
import signal

import ckptd
import pytest
from forks import Forks
from programs import ckpt, ckpt_json, run_status, wait_until
from trainers import FIXTURES, packs_of

EVALUATING = {"eval_strategy": "steps", "eval_steps": 2, "save_steps": 2}


@pytest.fixture(scope="module")
def forks():
    offline = {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1", "GLOO_SOCKET_IFNAME": "lo"}
    forks = Forks("hf_training", CUDA_VISIBLE_DEVICES="", **offline)
    yield forks
    forks.close()


class Jobs:
    def __init__(self, forks, folder):
        self._forks, self._folder, self._numbers = forks, folder, itertools.count()
        self.out, self.stock_out = folder / "out", folder / "stock"
        self.run = self.out / "_ckptd"

    def call(self, function, status=0, ranks=1, nodes=None, **arguments):
        sizes = {"WORLD_SIZE": str(ranks), "LOCAL_WORLD_SIZE": str(ranks), "MASTER_ADDR": "127.0.0.1"}
        places = [{"RANK": str(rank), "LOCAL_RANK": str(rank), **sizes} for rank in range(ranks)]
        for rank, place in enumerate(places if nodes else ()):
            place.update(CKPTD_SOCKET=nodes.socket(rank), OUTPUT_DIR=nodes.directory(rank))
        return self._forks.call(self._folder, function, arguments, status, places if ranks > 1 else [{}])

    def _train(self, status, output_dir=None, **options):
        report = self._folder / f"report-{next(self._numbers)}"
        return report, self.call("train", status, output_dir=output_dir or self.out, report=report, **options)

    def train(self, **options):
        """Returns the first rank's report."""
        report, _ = self._train(0, **options)
        reports = [json.loads(path.read_text()) for path in sorted(self._folder.glob(f"{report.name}.[0-9]"))]
        assert {each["outcome"]["weights"] for each in reports} == {reports[0]["outcome"]["weights"]}
        return reports[0]

    def stock(self, **options):
        """The outcome of an unbroken run of the stock Trainer."""
        return self.train(output_dir=self.stock_out, stock=True, **options)["outcome"]

    def kill_after(self, step, **options):
        self._train(-signal.SIGKILL, end_after=step, **options)

    def fail(self, **options):
        return self._train(1, **options)[1]

    def checkpoints(self):
        return [info.step for info in ckptd.RunHistory(self.run).history() if not info.temporary]

    def lose_memory(self):
        """Stops the daemon, once it has written what it holds."""
        ckpt("stop")


@pytest.fixture
def jobs(forks, tmp_path):
    return Jobs(forks, tmp_path)


@pytest.fixture(scope="module")
def unbroken(forks, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        folder = tmp_path_factory.mktemp("unbroken")
        for name in ("CKPTD_SOCKET", "CKPTD_CONFIG"):
            patch.setenv(name, str(folder / "unused"))
        return Jobs(forks, folder).stock()


def folders(directory):
    return sorted(int(path.name.removeprefix("checkpoint-")) for path in directory.glob("checkpoint-*"))


def test_killed_again_and_again_it_resumes_from_memory_and_ends_as_the_stock_trainer_does(jobs, unbroken):
    """Before any save, at an epoch's end, in mid-epoch, and at a save."""
    for step in (1, 5, 7, 8, 10):
        jobs.kill_after(step)
        assert folders(jobs.out)[-1] == step
    resumed = jobs.train()
    assert (resumed["began_at"], set(resumed["sources"])) == (10, {"memory"})
    assert resumed["outcome"] == unbroken
    assert resumed["warnings"] == ""
    assert folders(jobs.out) == jobs.checkpoints() == [4, 8, 12]
    jobs.call("assert_loads", folder=jobs.out / "final", weights=unbroken["weights"])
    ckpt("verify", jobs.run)

    ckpt("export", jobs.run, jobs.out / "exported")
    jobs.call("assert_loads", folder=jobs.out / "exported", weights=unbroken["weights"])


@pytest.mark.parametrize("ranks", [1, 2])
def test_snapshots_are_taken_only_when_the_policy_asks_for_one(jobs, ranks):
    """The policy asks for a first snapshot, to learn its cost, and for one when the gradients go wrong."""
    options = {"policy": {"overhead": "0.0001%"}, "save_steps": 99, "ranks": ranks}
    jobs.kill_after(9, **options)
    assert folders(jobs.out)[0] < 5
    jobs.train(end_after=7, how="ruin", **options)
    alarms = [info for info in ckptd.RunHistory(jobs.run).history() if info.reason == "health"]
    assert [info.healthy for info in alarms[:1]] == [True]
    if ranks == 1:
        logged = jobs.stock(logging_steps=1)["log"][alarms[0].step - 1]
        assert alarms[0].metrics == {
            name: pytest.approx(logged[name], rel=1e-5) for name in ("loss", "grad_norm")
        }


def test_a_just_in_time_save_is_resumed(jobs, unbroken):
    jobs.train(end_after=6, how="preempt", enable_jit_checkpoint=True, policy={"overhead": "0%"})
    assert folders(jobs.out) == jobs.checkpoints() == [4, 7]
    resumed = jobs.train()
    assert (resumed["began_at"], resumed["outcome"]["weights"]) == (7, unbroken["weights"])


def test_the_reported_loss_is_that_of_the_steps_since_the_resume(jobs):
    each_step = jobs.stock(logging_steps=1)["log"]
    jobs.kill_after(10)
    assert jobs.train()["loss"] == pytest.approx(
        (each_step[10]["loss"] + each_step[11]["loss"]) / 2, rel=1e-5
    )


def test_true_resumes_from_disk_with_the_scaler_and_a_scheduler_that_follows_the_evaluation(jobs):
    options = {"scaler": True, "lr_scheduler_type": "reduce_lr_on_plateau", "metric_for_best_model": "loss"}
    options.update(eval_strategy="steps", eval_steps=1, lr_scheduler_kwargs={"patience": 1})
    jobs.kill_after(6, **options)
    jobs.lose_memory()
    resumed = jobs.train(resume=True, **options)
    assert (resumed["began_at"], set(resumed["sources"])) == (6, {"disk"})
    assert resumed["outcome"] == jobs.stock(**options)
    assert resumed["outcome"]["scaler"]["scale"] == 24
    assert "eval_loss" in ckptd.RunHistory(jobs.run).latest().metrics


def test_a_path_is_resumed_exactly_and_the_last_checkpoint_then_follows_the_new_history(jobs, unbroken):
    jobs.kill_after(10)
    assert jobs.train(resume=jobs.out / "checkpoint-8")["began_at"] == 8
    jobs.kill_after(6, resume=jobs.out / "checkpoint-4")
    resumed = jobs.train()
    assert (resumed["began_at"], resumed["outcome"]) == (6, unbroken)
    assert folders(jobs.out) == [4, 8, 12]


def test_a_checkpoint_of_another_output_dir_is_only_read(jobs, unbroken, tmp_path):
    jobs.kill_after(6)
    jobs.lose_memory()
    before = sorted(jobs.out.rglob("*"))
    for step in (4, 6):
        resumed = jobs.train(output_dir=tmp_path / f"from-{step}", resume=jobs.out / f"checkpoint-{step}")
        assert (resumed["began_at"], resumed["outcome"]) == (step, unbroken)
    assert sorted(jobs.out.rglob("*")) == before
    shutil.rmtree(jobs.run)
    assert "_ckptd, which is missing" in jobs.fail()


@pytest.mark.parametrize("fault", ["never written", "damaged", "empty folder above"])
def test_when_the_highest_folder_is_not_whole_it_warns_and_takes_the_state_before(jobs, unbroken, fault):
    jobs.kill_after(8)
    jobs.lose_memory()
    if fault == "never written":
        ckpt("rm", jobs.run, 8)
    elif fault == "damaged":
        for pack in packs_of(ckptd.RunHistory(jobs.run).latest()):
            pack.write_bytes(bytes(pack.stat().st_size))
    else:
        (jobs.out / "checkpoint-11").mkdir()
    resumed = jobs.train()
    assert (resumed["began_at"], resumed["outcome"]) == (8 if fault == "empty folder above" else 4, unbroken)
    expected = {"never written": "was never written", "damaged": "step 8 is damaged"}
    assert expected.get(fault, "checkpoint-11 is not whole") in resumed["warnings"]


@pytest.mark.skipif(not shutil.which("rclone"), reason="rclone is not installed")
@pytest.mark.parametrize("resume", ["last", True])
def test_a_new_node_resumes_from_the_remote_which_keeps_to_the_limit(jobs, unbroken, tmp_path, resume):
    options = {"remote": tmp_path / "remote", "save_total_limit": 2}
    options["remote"].mkdir()
    jobs.kill_after(6, **options)
    jobs.lose_memory()
    shutil.rmtree(jobs.out)
    resumed = jobs.train(resume=resume, **options)
    assert (resumed["began_at"], resumed["sources"][0], resumed["outcome"]) == (6, "remote", unbroken)
    jobs.lose_memory()
    records = (tmp_path / "remote").glob("job/checkpoints/*/metadata.json")
    assert sorted(int(record.parent.name.split("-")[1]) for record in records) == [8, 12]


def test_a_named_checkpoint_that_is_gone_is_an_error(jobs):
    jobs.train()
    ckpt("rm", jobs.run, 4)
    assert "checkpoint-4 has been removed" in jobs.fail(resume=jobs.out / "checkpoint-4")


def test_when_nothing_outlived_the_node_it_starts_over_aloud(jobs, unbroken):
    jobs.kill_after(2)
    jobs.lose_memory()
    ckpt("rm", jobs.run, 2)
    restarted = jobs.train()
    assert (restarted["began_at"], restarted["outcome"]) == (0, unbroken)
    assert "starts from the beginning" in restarted["warnings"]


def test_it_takes_over_the_stock_trainer_s_checkpoints_and_removes_one_only_for_a_durable_save(
    jobs, unbroken, start_daemon
):
    daemon = start_daemon()
    jobs.kill_after(9, stock=True)
    (jobs.out / "checkpoint-8" / "trainer_state.json").write_text('{"epoch": ')
    assert "cannot persist step 8" in jobs.fail(save_total_limit=1, end_after=6, how=daemon.process.pid)
    assert (jobs.out / "checkpoint-4" / "model.safetensors").exists()
    assert not (jobs.out / "checkpoint-8" / "model.safetensors").exists()
    daemon.kill()
    resumed = jobs.train(save_total_limit=1)
    assert (resumed["began_at"], resumed["outcome"]) == (4, unbroken)
    assert folders(jobs.out) == jobs.checkpoints() == [12]


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_last_write_that_fails_in_the_background_fails_the_job(jobs, start_daemon, ranks):
    daemon = start_daemon()
    assert "cannot persist step 12" in jobs.fail(
        end_after=11, how=daemon.process.pid, save_steps=99, ranks=ranks
    )
    assert not (jobs.out / "final").exists()


def test_a_folder_from_another_output_dir_never_leads_to_this_run(jobs, tmp_path):
    jobs.train(output_dir=tmp_path / "other", max_steps=4, save_steps=4)
    jobs.train(max_steps=2, save_steps=2)
    shutil.copytree(tmp_path / "other" / "checkpoint-4", jobs.out / "checkpoint-4")
    assert "a state of another run" in jobs.fail(resume=True)


def test_a_folder_whose_marker_is_damaged_keeps_its_checkpoint(jobs):
    jobs.train(max_steps=2, save_steps=1)
    (jobs.out / "checkpoint-1" / "ckptd.json").write_text("{")
    jobs.train(max_steps=4, save_steps=1, save_total_limit=1, resume=True)
    assert 1 in jobs.checkpoints() and (jobs.out / "checkpoint-1").exists()


def test_without_a_limit_every_save_is_kept(jobs, start_daemon):
    start_daemon('retention.max_size = "1KiB"')
    jobs.train(save_steps=1)
    assert folders(jobs.out) == jobs.checkpoints() == list(range(1, 13))


def test_an_interrupt_costs_no_step_and_displaces_no_save(jobs, unbroken):
    assert "KeyboardInterrupt" in jobs.fail(end_after=6, how="interrupt", save_total_limit=1)
    assert folders(jobs.out) == jobs.checkpoints() == [4, 6]
    jobs.lose_memory()
    resumed = jobs.train(save_total_limit=1)
    assert (resumed["began_at"], resumed["outcome"]) == (6, unbroken)
    assert folders(jobs.out) == jobs.checkpoints() == [12]


def test_the_limit_spares_a_renamed_folder_a_pinned_checkpoint_and_the_last_healthy_one(jobs):
    jobs.kill_after(6, save_steps=2)
    jobs.lose_memory()
    (jobs.out / "checkpoint-2").rename(jobs.out / "early")
    ckpt("pin", jobs.run, 4)
    jobs.train(end_after=8, how="ruin", save_total_limit=1)
    assert (folders(jobs.out), jobs.checkpoints()) == ([4, 8, 12], [2, 4, 8, 12])
    assert jobs.train(resume=jobs.out / "early", max_steps=3)["began_at"] == 2


@pytest.mark.parametrize(
    "options, kept",
    [
        ({**EVALUATING, "save_total_limit": 3}, [4, 10, 12]),
        ({**EVALUATING, "save_total_limit": 1}, [4]),
        ({**EVALUATING, "save_total_limit": 2, "save_strategy": "best"}, [2, 4]),
        ({"eval_strategy": "epoch", "save_strategy": "epoch", "save_total_limit": 2}, [5, 12]),
    ],
    ids=["steps", "one", "best", "epoch"],
)
def test_the_best_model_outlives_the_limit_and_is_loaded_at_the_end(jobs, options, kept):
    options = {**options, "scores": {2: 1, 4: 2, 5: 2, 6: 2, 10: 1}}
    for step in (5, 9):
        jobs.kill_after(step, **options)
    resumed = jobs.train(**options)
    assert (resumed["began_at"], resumed["outcome"]) == (9, jobs.stock(**options))
    assert folders(jobs.out) == folders(jobs.stock_out) == kept
    assert jobs.checkpoints()[:-1] == kept[: len(jobs.checkpoints()) - 1], (
        "and the newest, which always stays"
    )
    best = jobs.out / resumed["outcome"]["best"]
    jobs.call("assert_loads", folder=best, weights=resumed["outcome"]["weights"])


def test_the_best_model_of_the_history_that_was_gone_back_to_is_kept(jobs):
    options = {**EVALUATING, "save_total_limit": 4}
    jobs.kill_after(8, scores={2: 1, 8: 2}, **options)
    resumed = jobs.train(resume=jobs.out / "checkpoint-4", scores={2: 1}, **options)
    assert resumed["outcome"] == jobs.stock(scores={2: 1}, **options)
    assert resumed["outcome"]["best"] == "checkpoint-2"


def test_with_no_save_strategy_nothing_is_written_and_no_daemon_starts(jobs, unbroken, socket):
    outcome = jobs.train(save_strategy="no")["outcome"]
    assert outcome == unbroken
    assert [path.name for path in jobs.out.iterdir()] == ["final"] and not socket.exists()


def test_save_only_model_holds_and_resumes_what_the_stock_trainer_does(jobs):
    jobs.kill_after(8, save_only_model=True)
    jobs.kill_after(8, save_only_model=True, stock=True, output_dir=jobs.stock_out)
    resumed = jobs.train()
    assert resumed["outcome"] == jobs.stock()
    assert "the optimizer starts anew" in resumed["warnings"]
    assert set(ckptd.load(jobs.run, step=8).state) == {"trainer", "model"}


def test_a_second_train_goes_on_as_the_stock_trainer_s_does(jobs):
    options = {**EVALUATING, "scores": {4: 1}, "save_total_limit": 2, "twice": True}
    assert jobs.train(**options)["outcome"] == jobs.stock(**options)
    assert folders(jobs.out) == [4, 12]


@pytest.mark.parametrize("adapters", ["lora", "lora with embeddings", "prefix"])
def test_peft_captures_only_the_adapters_and_resumes_exactly(jobs, adapters):
    options = {"adapters": adapters, **({} if adapters == "prefix" else {**EVALUATING, "scores": {8: 1}})}
    jobs.kill_after(7, **options)
    resumed = jobs.train(**options)
    assert (resumed["began_at"], resumed["outcome"]) == (7, jobs.stock(**options))
    assert (jobs.out / "final" / "adapter_model.safetensors").exists()
    if adapters != "prefix":  # of which the stock Trainer saves only the output, and cannot resume
        stock_folder = jobs.stock_out / "checkpoint-4"
        jobs.call(
            "assert_holds_what_stock_saved",
            run=jobs.run,
            stock_folder=stock_folder,
            step=4,
            adapters=adapters,
        )
        ckpt("export", jobs.run, jobs.out / "exported", "--step", 4)
        jobs.call("assert_same_adapter", folder=jobs.out / "exported", stock_folder=stock_folder)


def test_another_model_is_refused_and_the_checkpoints_stay(jobs):
    jobs.kill_after(4, adapters="lora")
    assert "StateMismatch" in jobs.fail()
    assert jobs.train(adapters="lora")["began_at"] == 4


def test_two_ranks_resume_from_memory_and_one_rank_from_their_checkpoint(jobs, tmp_path):
    options = {**EVALUATING, "scores": {8: 1}, "save_total_limit": 2, "ranks": 2}
    for step in (1, 7):
        jobs.kill_after(step, **options)
    resumed = jobs.train(**options)
    assert (resumed["began_at"], resumed["sources"][:2]) == (7, ["memory"] * 2)
    assert resumed["outcome"] == jobs.stock(**options)
    assert folders(jobs.out) == jobs.checkpoints() == [8, 12]
    alone = jobs.train(resume=jobs.out / "checkpoint-8")
    assert alone["began_at"] == 8 and "per-rank values are not restored" in alone["warnings"]


def test_two_ranks_each_capture_half_and_resume_exactly(jobs):
    options = {"width": 128, "ranks": 2}
    jobs.kill_after(7, **options)
    rings = sum(entry["ring_bytes"] for entry in ckpt_json("status")["runs"])
    resumed = jobs.train(**options)
    assert (resumed["began_at"], resumed["sources"][0], resumed["warnings"]) == (7, "memory", "")
    assert resumed["outcome"] == jobs.stock(**options)
    assert 1 < rings / ckptd.RunHistory(jobs.run).latest().raw_bytes < 4.5  # 6 if each held all


@pytest.mark.parametrize("ranks", [1, 2])
def test_with_no_room_in_memory_the_saves_stream_and_resume_exactly(jobs, no_room, ranks):
    jobs.kill_after(6, policy={"interval": "off"}, ranks=ranks)
    resumed = jobs.train(policy={"interval": "off"}, ranks=ranks)
    assert resumed["began_at"] == 4 and "does not fit in memory" in resumed["warnings"]
    assert resumed["outcome"] == jobs.stock(ranks=ranks)
    assert folders(jobs.out) == jobs.checkpoints() == [4, 8, 12]


def test_the_mixin_resumes_trl_s_trainer_exactly(jobs):
    jobs.kill_after(6, kind="sft")
    resumed = jobs.train(kind="sft")
    expected = jobs.stock(kind="sft")
    assert resumed["began_at"] == 6
    assert [resumed["outcome"][part] for part in ("weights", "moments")] == [
        expected["weights"],
        expected["moments"],
    ]
    assert (jobs.out / "README.md").exists(), "its own _save_checkpoint writes the model card"


def test_a_subclass_with_files_of_its_own_resumes_where_it_has_them(jobs):
    jobs.kill_after(7, kind="annealing")
    resumed = jobs.train(kind="annealing")
    assert (resumed["began_at"], resumed["outcome"]) == (4, jobs.stock(kind="annealing"))
    assert "adds weight to each save" in resumed["warnings"]


def test_the_mixin_may_stand_anywhere(jobs):
    jobs.call("assert_mixin_fits_any_order")


def test_those_who_upload_each_save_find_the_weights(jobs):
    jobs.call("assert_uploads_get_weights", output_dir=jobs.out)


def test_a_relative_output_dir_stays_put_when_the_working_directory_changes(jobs):
    jobs.call("assert_saves_stay_where_training_began", output_dir=jobs.out)


def test_what_is_not_covered_and_bad_options_are_refused(jobs):
    jobs.call("assert_refusals", output_dir=jobs.out)


def test_a_second_live_job_is_refused_before_it_touches_a_folder(jobs):
    jobs.kill_after(6)
    with ckptd.Checkpointer(jobs.run):
        wait_until(lambda: run_status(jobs.run)["state"] == "running")
        assert "held by" in jobs.fail(resume=None)
    assert folders(jobs.out) == [4, 6]


def test_the_example_is_killed_and_ends_as_it_does_with_the_stock_import(jobs):
    jobs.call("run_example", -signal.SIGKILL, output_dir=jobs.out, end_after=5)
    jobs.call("run_example", output_dir=jobs.out, end_after=0)
    jobs.call("run_example", output_dir=jobs.stock_out, stock=True)
    ours, stock = ((out / "model" / "model.safetensors").read_bytes() for out in (jobs.out, jobs.stock_out))
    assert ours == stock


def test_what_format_1_stored_is_resumed(jobs):
    shutil.copytree(FIXTURES / "adapters-1" / "transformers", jobs.out)
    ckpt("export", jobs.run, jobs.out / "exported", "--config", jobs.out / "checkpoint-4" / "config.json")
    weights = "219d53afbf1f85477575936414356ce84da12b02bfcc4e3ef63f41c184fc8f81"
    jobs.call("assert_loads", folder=jobs.out / "exported", weights=weights)
    resumed = jobs.train(max_steps=6)
    assert (resumed["began_at"], set(resumed["sources"]), resumed["outcome"]["counted"]) == (4, {"disk"}, 6)


def test_a_copy_of_the_output_dir_is_resumed(jobs):
    ckpt("cp", FIXTURES / "adapters-1" / "transformers", jobs.out)
    assert jobs.train(max_steps=5)["began_at"] == 4


def test_without_a_shared_disk_the_first_node_is_replaced_and_no_step_or_save_is_lost(jobs, make_nodes):
    nodes = make_nodes({"peers": {"copies": 1}, "storage": {"shared": False}})
    options = {"ranks": 2, "nodes": nodes, "config": nodes.config, "save_steps": 2, "save_total_limit": 5}
    jobs.kill_after(7, **options)
    nodes.lose(0)
    report = jobs.train(**options)
    assert report["began_at"] in (6, 7) and "peer" in report["sources"]
    assert report["outcome"] == jobs.stock(ranks=2, save_steps=2)
    kept = [4, 6, 8, 10, 12]
    assert sorted(int(path.name[11:]) for path in nodes.directory(0).glob("checkpoint-*")) == kept
    assert {entry["step"] for entry in ckpt_json("ls", nodes.directory(1) / "_ckptd")} >= set(kept)
