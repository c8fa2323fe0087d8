"""The command that runs after each commit."""

import json
import sys
from pathlib import Path

import ckptd
import pytest
from namespaces import container
from programs import BIN, ckpt, ckpt_json, wait_until
from trainers import history, persist_steps, state_at, steps_in

WITNESS = """
import json, os, sys
seen = {
    "arguments": sys.argv[1:],
    "variables": [os.environ[f"CKPTD_{name}"] for name in ("RUN", "RUN_ID", "STEP", "CHECKPOINT")],
    "committed": os.path.exists(os.environ["CKPTD_CHECKPOINT"] + "/metadata.json"),
    "descriptors": len(os.listdir("/proc/self/fd")),
    "umask": os.umask(0),
}
print(json.dumps(seen), file=open("seen", "a"))
"""


def hook(*command, **options):
    return {"hooks": {"on_commit": list(command), **options}}


def wait_for_commands():
    wait_until(lambda: ckpt_json("status")["commands"] == [])


def test_it_runs_after_each_commit_in_order_and_text_stays_text(run, start_trainer):
    name = "$(touch bad); {step} `x`\n"
    config = hook(sys.executable, "-Sc", WITNESS, "{id}", "--step={step}", "{run}", "{checkpoint}", "*")
    script = f"os.umask(0o027); persist_steps(run, [1, 2, 3], run_id={name!r}, config={config!r})"
    assert start_trainer(script).process.wait(60) == 0
    wait_for_commands()
    assert [json.loads(line) for line in (run / "seen").read_text().splitlines()] == [
        {
            "arguments": [name, f"--step={info.step}", str(run), str(info.path), "*"],
            "variables": [str(run), name, str(info.step), str(info.path)],
            "committed": True,
            "descriptors": 4,  # the standard three, and the listing's own
            "umask": 0o027,
        }
        for info in history(run)
    ]


def test_it_starts_with_no_signal_blocked_or_ignored(run):
    persist_steps(run, [1], config=hook("cp", "/proc/self/status", "status"))
    wait_for_commands()
    status = dict(line.split(":\t", 1) for line in (run / "status").read_text().splitlines() if ":\t" in line)
    assert [int(status[name], 16) & 0x7FFFFFFF for name in ("SigBlk", "SigIgn")] == [0, 0]


def test_a_temporary_checkpoint_that_becomes_regular_is_announced_once(run):
    with ckptd.Checkpointer(run, config=hook("sh", "-c", "echo {step} >> seen")) as checkpointer:
        save = checkpointer.save(1, state_at(1))
        ckpt("persist")
        save.wait()
    wait_for_commands()
    assert (run / "seen").read_text() == "1\n"


@pytest.mark.parametrize(
    ("command", "complaint"),
    [
        ("false", "it exited with status 1"),
        ("no-such-program", "not on the daemon's PATH"),
        ("{script}", "Exec format"),
    ],
)
def test_a_command_that_fails_is_logged_and_harms_nothing(run, tmp_path, start_daemon, command, complaint):
    daemon = start_daemon()
    script = tmp_path / "for-a-shell"
    script.write_text("touch ran")
    script.chmod(0o755)
    persist_steps(run, [1, 2], config=hook(command.format(script=script)))
    wait_for_commands()
    assert daemon.log.read_text().count(complaint) == ckpt_json("status")["command_failures"] == 2
    assert (steps_in(run), (run / "ran").exists()) == ([1, 2], False)


def is_dead(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] == "Z"
    except (FileNotFoundError, ProcessLookupError):
        return True


SLEEPER = ["sh", "-c", "sleep 600 & echo $! > pid.new; mv pid.new pid; wait"]


def test_a_slow_command_holds_up_no_write_its_queue_is_bounded_and_force_ends_it(run, start_daemon):
    daemon = start_daemon()
    persist_steps(run, range(70), size=4, config=hook(*SLEEPER))
    status = ckpt_json("status")
    assert (status["commands"][0]["count"], status["command_failures"]) == (65, 5)
    wait_until((run / "pid").exists)
    ckpt("stop", "--force")
    assert daemon.process.wait(60) == 0
    wait_until(lambda: is_dead(int((run / "pid").read_text())))


def test_a_command_is_killed_at_its_timeout(run, start_daemon):
    daemon = start_daemon()
    persist_steps(run, [1], config=hook("sleep", "600", timeout="0.1s"))
    wait_for_commands()
    assert "killed after 0.1 s" in daemon.log.read_text()


def test_a_stop_and_ckpt_run_wait_for_the_last_command(run, start_trainer):
    config = hook("sh", "-c", "sleep 0.5; touch done-{step}")
    launcher = [*container(), BIN / "ckpt", "run", "--"]
    assert (
        start_trainer(f"persist_steps(run, [1], config={config!r})", launcher=launcher).process.wait(60) == 0
    )
    persist_steps(run, [2], config=config)
    ckpt("stop")
    assert sorted(path.name for path in run.glob("done-*")) == ["done-1", "done-2"]
