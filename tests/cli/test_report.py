"""`ckpt report`: its figures against those that a scripted job knows of itself."""

import math
import shutil

import ckptd
import numpy as np
import pytest
from programs import ckpt, ckpt_json, wait_until
from trainers import FIXTURES, history, persist_steps

STEP_S, STALL_S = 0.01, 0.25
PARTS = ["useful_seconds", "lost_seconds", "stall_seconds", "restart_seconds"]

# The first job saves up to step 25, and is killed after step 30. The second meets a NaN, and rolls back.
SCRIPTED = """
    import time

    class Weights:
        '''A save of it takes known time at some steps, on the last rank.'''

        def state_dict(self):
            time.sleep(STALL_S * (step in (5, 50, 60) and rank == size - 1))
            return {"w": weights, "frozen": frozen}

        def load_state_dict(self, state):
            weights[:] = state["w"]

    warnings.simplefilter("ignore")
    step, weights, frozen = 0, np.zeros(100), np.random.default_rng(0).random(10_000)
    state, saves, in_save_s, rollback = {"model": Weights()}, 0, 0, None
    opened_at = time.time()
    config = {"retention": {"keep_last": 99}, "policy": {"interval": "off"}}
    checkpointer = ckptd.Checkpointer(run, config=config)
    resumed = checkpointer.restore(state)
    step = resumed.step if resumed else 0
    times = []
    while step < 60:
        step += 1
        time.sleep(STEP_S)
        weights += 1
        metrics = {"loss": float("nan") if step == 40 and not rollback else 1 / step}
        times.append(time.time())
        if step > 25 and not resumed:
            checkpointer.should_checkpoint(step, metrics)
            if step == 30:
                dist.barrier()
                report(opened_at=opened_at, times=times, left_at=time.time(), in_save_s=in_save_s)
                dist.barrier()
                die()
            continue
        save = checkpointer.save(step, state, metrics=metrics, persist=step % 5 == 0 and step != 40)
        if step % 5 == 0 and step != 40:
            save.wait()
        saves += 1
        in_save_s += time.time() - times[-1]
        if save.alarms:
            rollback = step, checkpointer.rollback(state).step
            step = rollback[1]
    checkpointer.finish()
    report(opened_at=opened_at, times=times, left_at=time.time(), saves=saves, rollback=rollback)
"""


def column(report, name):
    return [attempt[name] for attempt in report["attempts"]]


@pytest.mark.parametrize("ranks", [1, 2])
def test_the_figures_are_those_of_a_job_with_a_kill_a_rollback_and_stalls(run, start_job, socket, ranks):
    killed = start_job(ranks, SCRIPTED, STEP_S=STEP_S, STALL_S=STALL_S).wait(succeeds=False)
    resumed = start_job(ranks, SCRIPTED, STEP_S=STEP_S, STALL_S=STALL_S).wait()
    ckpt("stop")
    report = ckpt_json("report", run)
    assert not socket.exists()
    first, second, third = report["attempts"]
    alarm, back = resumed[0]["rollback"]
    assert alarm == 39 + ranks and 35 <= back < 40  # several ranks hear of an alarm one save late

    assert column(report, "ending") == ["crashed", "rolled_back", "finished"]
    assert column(report, "resumed") == [None, {"attempt": 1, "step": 25}, {"attempt": 2, "step": back}]
    assert column(report, "last_step") == [30, alarm, 60]
    assert column(report, "steps") == [30, alarm - 25, 60 - back]
    assert column(report, "steps_lost") == [5, alarm - back, 0]
    assert column(report, "steps_redone") == [0, 5, alarm - back]
    assert column(report, "saves") == [25, alarm - 25, 60 - back]
    assert [[rank["rank"] for rank in each] for each in column(report, "ranks")] == [[*range(ranks)]] * 3
    assert [rank["source"] for rank in second["ranks"]] == ["memory"] * ranks
    assert [(event["event"], event["step"]) for event in second["events"]] == [
        ("loss_not_finite", 40),
        ("rollback", alarm),
    ]
    counts = [report[name] for name in ("crashes", "rollbacks", "alarms", "last_step", "notes")]
    assert counts == [1, 1, 1, 60, []]
    assert report["steps"] - report["steps_lost"] == 60
    assert report["steps_lost"] == report["steps_redone"] == 5 + alarm - back

    infos = [info for info in history(run) if info.attempt == 1]
    assert first["checkpoints"] == len(infos) == 5
    assert first["bytes_written"] == sum(info.written_bytes for info in infos)
    assert first["bytes_spared"] == sum(info.raw_bytes - info.written_bytes for info in infos)
    # The temporary ones, which retention has removed, count too.
    assert report["checkpoints"] == sum(column(report, "checkpoints")) > len(history(run))

    # Each time lies between what the job slept and what its own clock saw, however slow the machine is.
    assert first["ranks"][-1]["longest_stall_seconds"] >= STALL_S
    for rank, own in zip(first["ranks"], killed, strict=True):
        assert rank["stall_seconds"] <= own["in_save_s"]
    assert first["stall_seconds"] == max(rank["stall_seconds"] for rank in first["ranks"])
    assert third["stall_seconds"] >= 2 * STALL_S
    assert 0 < first["lost_seconds"] <= max(own["left_at"] for own in killed) - killed[0]["times"][24]
    assert third["lost_seconds"] == first["restart_seconds"] == report["stopped_seconds"] == 0
    assert report["useful_seconds"] + report["lost_seconds"] >= (report["steps"] - 3) * STEP_S
    away = resumed[0]["opened_at"] - max(own["left_at"] for own in killed)
    assert (
        away <= second["restart_seconds"] <= max(own["times"][1] for own in resumed) - killed[0]["times"][-1]
    )
    total = sum(report[name] for name in PARTS)
    assert resumed[0]["times"][-1] - killed[0]["times"][1] <= total
    assert total <= max(own["left_at"] for own in resumed) - killed[0]["opened_at"]
    assert report["useful_share"] == pytest.approx(report["useful_seconds"] / total)

    text = ckpt("report", run).stdout
    assert text.startswith("run: finished at step 60, in 3 attempts\n")
    assert f"rolled back to step {back}\n" in text and ("RANK" in text) == (ranks > 1)


def train(run, steps, resume=None, **options):
    """One attempt, of which every step is durable."""
    with ckptd.Checkpointer(run, config={"retention": {"keep_last": 99}}, **options) as checkpointer:
        if not options:
            checkpointer.restore(step=resume)
        for step in steps:
            checkpointer.save(step, {"step": step}, metrics={"loss": 1 / step}, persist=True).wait()


def test_steps_count_as_lost_only_if_the_newest_state_does_not_descend_from_them(run):
    train(run, [1, 2, 3, 4, 5, 6])
    train(run, [3, 4], resume=2)
    assert column(ckpt_json("report", run), "steps_lost") == [4, 0]
    train(run, [])
    train(run, [6, 7], resume=5)
    report = ckpt_json("report", run)
    assert column(report, "steps_lost") == [1, 2, None, 0]
    assert column(report, "steps_redone") == [0, 2, None, 1]
    assert report["notes"] == ["attempt 3 has left no step, in a journal or in a checkpoint"]
    train(run, [1, 2], fresh=True)
    assert column(ckpt_json("report", run), "steps_lost") == [6, 2, None, 2, 0]


def test_the_time_after_an_orderly_end_is_no_restart(run, start_trainer):
    train(run, [1, 2])
    script = """
        import time
        opened_at = time.time()
        with ckptd.Checkpointer(run) as checkpointer:
            checkpointer.restore()
            checkpointer.save(3, {})
            report(time.time() - opened_at)
    """
    trainer = start_trainer(script)
    open_s = trainer.next_report()
    trainer.process.wait()
    ckpt("stop")
    first, second = ckpt_json("report", run)["attempts"]
    assert (first["ending"], second["ending"]) == ("closed", "closed")
    assert second["stopped_seconds"] > 0 and second["restart_seconds"] <= open_s


def test_a_live_job_is_reported_and_so_is_the_loss_of_its_daemon(run, start_trainer, start_daemon):
    daemon = start_daemon()
    script = """
        checkpointer = ckptd.Checkpointer(run)
        for step in range(1, 8):
            checkpointer.save(step, {})
        pause()
    """
    trainer = start_trainer(script)
    trainer.next_report()
    wait_until(lambda: ckpt_json("report", run)["last_step"] == 7)
    assert column(ckpt_json("report", run), "ending") == ["running"]
    trainer.freeze()
    daemon.kill()
    trainer.kill()
    train(run, [1], fresh=True)
    report = ckpt_json("report", run)
    assert (column(report, "ending"), report["steps_lost"], report["crashes"]) == (["lost", "closed"], 7, 1)
    assert "attempt 1 has lost a node or a daemon" in report["notes"][0]


def test_a_run_of_the_first_release_gets_a_report_of_what_it_has(tmp_path):
    old = FIXTURES / "format-1"
    report = ckpt_json("report", old, "--html", tmp_path / "page.html")
    assert column(report, "last_step") == [2, 4]
    assert (column(report, "world_size"), column(report, "ending")) == ([1, 3], ["unknown"] * 2)
    assert report["bytes_written"] == sum(info.written_bytes for info in history(old))
    assert [report[name] for name in ("useful_share", "steps_lost", *PARTS)] == [None] * 6
    assert "attempts 1-2 have no journal" in report["notes"][0]
    text = ckpt("report", old).stdout
    assert "4 checkpoints" in text and "no journal" in text and "Useful" not in text
    assert "Attempts 1-2 have no journal" in (tmp_path / "page.html").read_text()


def test_without_journals_the_attempts_still_say_how_they_ended(run, start_trainer):
    """The first release wrote the same attempt.json, which its stored runs leave out."""
    script = """
        checkpointer = ckptd.Checkpointer(run)
        checkpointer.save(1, {})
        pause()
    """
    start_trainer(script).kill_at_pause()
    train(run, [2, 3])
    ckpt("stop")
    for journal in run.glob("attempts/*/journal-*"):
        journal.unlink()
    report = ckpt_json("report", run)
    assert (column(report, "ending"), report["crashes"]) == (["crashed", "closed"], 1)
    assert column(report, "resumed") == [None, {"attempt": 1, "step": 1}]
    assert (report["last_step"], report["steps_lost"], len(report["notes"])) == (3, None, 1)


def test_a_node_s_own_directory_has_the_job_s_numbers_for_its_ranks(make_nodes):
    nodes = make_nodes({"storage": {"shared": False}})
    nodes.run([0, 1], "checkpointer = open_run(); train(checkpointer, [1, 2], persist=[2]); crash()")
    wait_until(lambda: column(ckpt_json("report", nodes.directory(1)), "ending") == ["crashed"])
    report = ckpt_json("report", nodes.directory(1))
    (attempt,) = report["attempts"]
    assert attempt["failed_ranks"] == [rank["rank"] for rank in attempt["ranks"]] == [1]
    assert report["checkpoints"] > 0 and "one node's directory" in report["notes"][-1]


@pytest.mark.parametrize(
    ("name", "damage", "note", "lost"),
    [
        ("attempts/0002/journal-0", "flip", "journal-0", [1, None, 0]),
        ("attempts/0002/journal-0", "remove", "attempt 2 has no journal", [1, None, 0]),
        ("attempts/0002/journal-0", "swap", "attempt 2 has no journal", [1, None, 0]),
        ("attempts/0002/attempt.json", "flip", "attempt 2 has no readable attempt.json", [1, 2, 0]),
        ("attempts/0002", "remove", "attempt 2 has no journal", [1, None, 0]),
        ("checkpoints/0002-000000004/metadata.json", "flip", "metadata.json", [1, 2, 0]),
        ("run.json", "flip", "run.json", [1, 2, 0]),
    ],
)
def test_damage_to_one_file_is_named_and_the_rest_is_reported(run, tmp_path, name, damage, note, lost):
    train(run, [1, 2, 3])
    train(run, [3, 4, 5, 6], resume=2)
    train(run, [5], resume=4)
    ckpt("stop")
    path = run / name
    if damage == "flip":
        content = bytearray(path.read_bytes())
        content[len(content) // 2] ^= 1
        path.write_bytes(content)
    elif damage == "swap":
        shutil.copy(run / "attempts/0001/journal-0", path)
    else:
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    report = ckpt_json("report", run, "--html", tmp_path / "page.html")
    assert (column(report, "last_step"), column(report, "steps_lost")) == ([3, 6, 5], lost)
    assert any(note in each for each in report["notes"])


def test_what_is_no_run_or_cannot_be_written_is_an_error(run, tmp_path):
    assert "is not a run" in ckpt("report", tmp_path, status=1).stderr
    ckptd.Checkpointer(run).close()
    assert "no step so far" in ckpt("report", run, "--html", tmp_path / "page.html").stdout
    assert "cannot write" in ckpt("report", run, "--html", tmp_path / "no" / "page.html", status=1).stderr


@pytest.mark.parametrize("stride", [50, pytest.param(1, marks=pytest.mark.soak)])
def test_a_run_of_a_million_steps_gives_a_small_page(run, tmp_path, stride):
    """Without the soak, it shows ckptd only some of the steps."""
    losses = np.random.default_rng(0).random(1_000_001).tolist()
    for start in range(0, 1_000_000, 100_000):
        with ckptd.Checkpointer(run, config={"policy": {"health": False}}) as checkpointer:
            checkpointer.restore()
            for step in range(start + stride, start + 100_001, stride):
                checkpointer.should_checkpoint(step, {"loss": losses[step]})
            checkpointer.save(step, {})
    report = ckpt_json("report", run, "--html", tmp_path / "page.html")
    assert (report["last_step"], report["steps_lost"]) == (1_000_000, 0)
    assert report["steps"] == 1_000_001 - stride
    assert 50_000 < (tmp_path / "page.html").stat().st_size < 2_000_000


def test_the_page_stays_small_with_thousands_of_attempts(run, tmp_path):
    with ckptd.Checkpointer(run, config={"policy": {"health": False}}) as checkpointer:
        for step in range(1, 513):
            checkpointer.should_checkpoint(step, {"loss": math.sin(step)})
        checkpointer.save(512, {})
    ckpt("stop")
    for number in range(2, 2001):
        (run / f"attempts/{number:04}").symlink_to("0001")
    assert ckpt_json("report", run, "--html", tmp_path / "page.html")["steps_lost"] == 1999 * 512
    page = (tmp_path / "page.html").read_text()
    assert len(page) < 2_000_000 and "1,800 more rows" in page


def test_the_highest_step_and_the_largest_losses_are_reported(run, tmp_path):
    persist_steps(run, [0, 2**63 - 1])
    with ckptd.Checkpointer(run, fresh=True, config={"policy": {"health": False}}) as checkpointer:
        for step, loss in enumerate([1e308, -1e308, 1e308, 5e-324, 0.0]):
            checkpointer.save(step, {}, metrics={"loss": loss})
    assert ckpt_json("report", run, "--html", tmp_path / "page.html")["steps_lost"] == 2**63 - 1
    drawing = (tmp_path / "page.html").read_text().partition("<svg")[2].partition("</svg>")[0]
    assert "line useful" in drawing and "nan" not in drawing and "inf" not in drawing
