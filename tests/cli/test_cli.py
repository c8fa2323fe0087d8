"""The `ckpt` command."""

import dataclasses
import math

import ckptd
import numpy as np
import pytest
from programs import ckpt, ckpt_json, run_status, wait_until
from trainers import assert_holds, history, pack_bytes, packs_of, persist_steps, state_at, steps_in


def names(infos):
    return [info.path.name for info in infos]


@pytest.mark.parametrize(
    "arguments",
    [
        "",
        "list",
        "ls",
        "ls run --all",
        "diff run 1",
        "diff run 1 2 3",
        "rm run",
        "pin run",
        "prune run --keep-last 0",
    ],
)
def test_wrong_usage_exits_with_2(arguments):
    result = ckpt(*arguments.split(), status=2)
    assert result.stderr
    assert not result.stdout


@pytest.mark.parametrize("arguments", ["ls", "verify", "prune", "pin 1", "unpin 1", "rm 1", "diff 1 2"])
def test_a_directory_that_is_no_run_exits_with_1_and_is_left_alone(run, arguments):
    verb, *rest = arguments.split()
    assert "no directory" in ckpt(verb, run, *rest, status=1).stderr
    run.mkdir()
    assert "not a run" in ckpt(verb, run, *rest, status=1).stderr
    assert list(run.iterdir()) == []


def test_ls_lists_what_python_sees_and_needs_no_daemon(run, socket):
    with ckptd.Checkpointer(run) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, state_at(step), metrics={"loss": 0.25}, persist=True)
    ckpt("stop")
    assert ckpt_json("ls", run) == [
        dataclasses.asdict(info) | {"path": str(info.path)} for info in history(run)
    ]
    header, *rows = ckpt("ls", run).stdout.split("\n\n")[0].splitlines()
    assert {"RAW", "WRITTEN"} < set(header.split())
    assert [row.split()[0] for row in rows] == names(history(run))
    assert "loss=0.25" in rows[0]
    assert not socket.exists()


def test_ls_lists_the_rest_and_exits_with_1_when_a_record_is_damaged(run):
    first, _ = persist_steps(run, [1, 2])
    (first.path / "metadata.json").write_text("{}")
    assert f"{first.path.name} is damaged" in ckpt("ls", run, status=1).stderr
    assert [entry["step"] for entry in ckpt_json("ls", run, status=1)] == [2]


def test_verify_tells_leftovers_from_damage_and_prune_removes_them(run):
    (info,) = persist_steps(run, [1])
    pack = packs_of(info)[0]
    leftover = pack.with_name(pack.name.replace(info.path.name, "0001-000000002"))
    leftover.write_bytes(b"unfinished")
    verdict = ckpt_json("verify", run)
    assert (verdict["whole"], verdict["leftovers"]) == (names([info]), [f"packs/{leftover.name}"])
    ckpt("prune", run)
    assert not leftover.exists()
    pack.unlink()
    assert "tensors: weights" in ckpt("verify", run, status=1).stdout


def test_without_a_daemon_status_and_persist_fail_and_stop_does_not(socket):
    assert str(socket) in ckpt("status", status=1).stderr
    assert str(socket) in ckpt("persist", status=1).stderr
    assert ckpt_json("stop") == {"stopped": False}


def test_status_shows_the_work_at_risk_and_the_next_persist(run, start_daemon):
    daemon = start_daemon()
    config = {"policy": {"every": 10, "interval": "10m"}}
    with ckptd.Checkpointer(run, run_id="gpt2", config=config) as checkpointer:
        for step in range(1, 14):
            checkpointer.save(step, state_at(step))
        checkpointer.flush()
        assert ckpt_json("status")["pid"] == daemon.process.pid
        status, text = run_status(run), ckpt("status").stdout
    assert (status["id"], status["state"], status["error"]) == ("gpt2", "running", None)
    assert (status["captured_step"], status["durable_step"], status["steps_at_risk"]) == (13, 10, 3)
    assert status["next_persist"]["at_step"] == 20
    assert 0 < status["next_persist"]["in_seconds"] <= 600
    assert "at step 20" in text
    assert "the fixed interval of 10 min" in text


def test_persist_writes_the_named_run_or_all(tmp_path):
    with ckptd.Checkpointer(tmp_path / "a") as a, ckptd.Checkpointer(tmp_path / "b") as b:
        a.save(1, state_at(1))
        b.save(2, state_at(2))
        assert ckpt_json("persist", tmp_path / "a") == {"persisted": True}
        assert (a.latest().reason, b.latest()) == ("emergency", None)
        ckpt("persist")
        assert_holds(ckptd.load(tmp_path / "b"), 2)
        assert "no snapshot" in ckpt("persist", tmp_path, status=1).stderr


def test_stop_returns_once_the_daemon_has_let_go_of_its_socket(socket, start_daemon):
    for _ in range(5):
        daemon = start_daemon()
        assert ckpt_json("stop") == {"stopped": True}
        assert not socket.exists()
    assert daemon.process.wait(60) == 0


def test_a_pinned_checkpoint_resists_rm_and_prune_until_it_is_unpinned(run):
    infos = persist_steps(run, [1, 2, 3])
    assert ckpt_json("pin", run, 1) == names(infos[:1])
    assert "pinned" in ckpt("ls", run).stdout
    assert "pinned" in ckpt("rm", run, 2, 1, status=1).stderr
    assert ckpt_json("prune", run, "--keep-last", 1)["removed"] == names(infos[1:2])
    assert ckpt_json("unpin", run, infos[0].path) == names(infos[:1])
    assert ckpt_json("rm", run, 1)["removed"] == names(infos[:1])
    assert steps_in(run) == [3]


@pytest.mark.parametrize("verb", ["rm", "pin"])
def test_one_unknown_checkpoint_among_several_changes_nothing(run, verb):
    before = persist_steps(run, [1, 2])
    assert 'no checkpoint "7"' in ckpt(verb, run, 1, 7, status=1).stderr
    assert history(run) == before


def test_rm_does_not_guess_between_checkpoints_of_one_step(run):
    infos = persist_steps(run, [1]) + persist_steps(run, [1])
    assert ", ".join(names(infos)) in ckpt("rm", run, 1, status=1).stderr
    assert history(run) == infos


def test_a_removed_checkpoint_does_not_come_back_from_the_ring(run, start_trainer):
    start_trainer("""
        checkpointer = ckptd.Checkpointer(run)
        for step in (1, 2):
            checkpointer.save(step, state_at(step)).wait()
        pause()
    """).kill_at_pause()
    wait_until(lambda: ckpt_json("runs", run)[0]["state"] == "crashed")
    ckpt("rm", run, 2)
    with ckptd.Checkpointer(run) as checkpointer:
        assert_holds(checkpointer.restore(), 1)


def test_only_its_daemon_deletes_from_a_live_run(run):
    with ckptd.Checkpointer(run) as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, state_at(step)).wait()
        assert "held by" in ckpt("rm", run, 1, status=1).stderr
        assert "held by" in ckpt("prune", run, "--keep-last", 1, status=1).stderr
        assert len(ckpt_json("prune", run, "--keep-last", 1, "--dry-run")["removed"]) == 1
    assert steps_in(run) == [1, 2]


def test_a_dry_run_says_what_prune_then_does(run):
    infos = persist_steps(run, [1, 2, 3])
    before = pack_bytes(run)
    plan = ckpt_json("prune", run, "--keep-last", 1, "--dry-run")
    assert (plan["removed"], history(run), pack_bytes(run)) == (names(infos[:2]), infos, before)
    assert ckpt_json("prune", run, "--keep-last", 1) == plan | {"dry_run": False}
    assert (steps_in(run), pack_bytes(run)) == ([3], before - plan["freed_bytes"])


def test_prune_follows_the_retention_that_the_run_was_saved_under(run):
    persist_steps(run, range(7), config={"retention": {"keep_last": 7}})
    assert ckpt_json("prune", run)["removed"] == []


def test_runs_lists_each_run_below_a_directory_with_its_state(tmp_path, start_trainer):
    root = tmp_path / "sweep"
    persist_steps(root / "deep" / "stopped", [4])
    with ckptd.Checkpointer(root / "finished") as checkpointer:
        checkpointer.save(1, state_at(1), metrics={"loss": 0.5}, persist=True)
        checkpointer.finish(2, state_at(2))
    script = "checkpointer = ckptd.Checkpointer(run); pause()"
    start_trainer(script, run=root / "running").next_report()
    start_trainer(script, run=root / "crashed").kill_at_pause()
    wait_until(lambda: all(run["state"] == run["id"] for run in ckpt_json("runs", root)))
    runs = {run["id"]: run for run in ckpt_json("runs", root)}
    assert {name: run["last_step"] for name, run in runs.items()} == {
        "crashed": None,
        "finished": 2,
        "running": None,
        "stopped": 4,
    }
    assert runs["finished"]["best"] == {"metric": "loss", "value": 0.5, "step": 1}
    assert runs["finished"]["bytes"] == pack_bytes(root / "finished")
    assert "deep/stopped" in ckpt("runs", root).stdout


@pytest.mark.parametrize("compression", ["off", "max"])
def test_diff_measures_each_tensors_change(run, compression):
    weights = np.ones((1000, 400), np.float32)
    same = {"same": np.arange(4)}
    with ckptd.Checkpointer(run, config={"storage": {"compression": compression}}) as checkpointer:
        checkpointer.save(1, same | {"weights": weights, "old": np.ones(1), "grown": np.ones(1)}).wait()
        weights[0, 0], weights[-1, :3] = 4, [-3, math.nan, math.inf]
        checkpointer.save(2, same | {"weights": weights, "new": np.ones(1), "grown": np.ones(2)})
    found = {entry.pop("path"): entry for entry in ckpt_json("diff", run, 1, "latest")}
    assert found["weights"] == {
        "changed": True,
        "changed_share": 4 / weights.size,
        "max_difference": 4,
        "l2_difference": 5,
        "nan": [0, 1],
        "inf": [0, 1],
    }
    assert not found["same"]["changed"]
    assert (found["old"]["note"], found["new"]["note"]) == ("only in A", "only in B")
    assert found["grown"]["note"].startswith("was float64")
    assert "only in B" in ckpt("diff", run, 1, 2).stdout


def test_diff_sees_through_a_change_of_memory_order(run):
    matrix = np.arange(12.0).reshape(3, 4)
    with ckptd.Checkpointer(run) as checkpointer:
        for step, value in enumerate([matrix, np.asfortranarray(matrix)]):
            checkpointer.save(step, {"matrix": value}, persist=True)
    assert [entry["changed"] for entry in ckpt_json("diff", run, 0, 1)] == [False]
