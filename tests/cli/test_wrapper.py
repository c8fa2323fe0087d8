"""`ckpt run`, as the first process of a container or a Slurm step."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import ckptd
import pytest
from namespaces import container
from programs import BIN, ckpt, ckpt_json, run_status, wait_until
from trainers import MIB, assert_holds, state_at, steps_in

RUN = [BIN / "ckpt", "run", "--"]
EVALUATING = """
    checkpointer = ckptd.Checkpointer(run, config=SLOW_DISK)
    checkpointer.save(7, state_at(7, 2 * MIB))
    pause()
"""


def first_process(launcher):
    return int(Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text())


@pytest.mark.parametrize("shell", [[], ["sh", "-c", '"$@"; exit', "sh"]], ids=["direct", "under a shell"])
def test_the_newest_snapshot_is_durable_before_a_stopped_container_ends(run, start_trainer, shell):
    trainer = start_trainer(EVALUATING, launcher=[*container(), *RUN, *shell])
    trainer.next_report()
    assert steps_in(run) == []
    assert "will not outlive its container" in ckpt("status").stdout
    os.kill(first_process(trainer.process), signal.SIGTERM)
    assert trainer.process.wait(60) == 128 + signal.SIGTERM
    assert "no daemon" in ckpt("status", status=1).stderr
    assert_holds(ckptd.load(run), 7, 2 * MIB)
    ckpt("verify", run)


def test_without_the_wrapper_the_snapshot_dies_with_the_container(run, start_trainer):
    script = """
        import signal
        signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
        checkpointer = ckptd.Checkpointer(run, config={"storage": {"max_write_rate": "100KiB/s"}})
        checkpointer.save(7, state_at(7, 8 * MIB))
        pause()
    """
    trainer = start_trainer(script, launcher=container())
    trainer.next_report()
    os.kill(first_process(trainer.process), signal.SIGTERM)
    assert trainer.process.wait(60) == 0
    assert steps_in(run) == []


def test_a_warning_persists_at_once_and_what_the_trainer_saves_after_it_counts_too(run, start_trainer):
    script = """
        import signal
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        checkpointer = ckptd.Checkpointer(run)
        checkpointer.save(1, state_at(1))
        pause()
        checkpointer.save(2, state_at(2))
        os._exit(3)
    """
    trainer = start_trainer(script, launcher=[*container(), *RUN])
    trainer.next_report()
    os.kill(first_process(trainer.process), signal.SIGTERM)
    wait_until(lambda: steps_in(run) == [1])
    trainer.go_on()
    assert trainer.process.wait(60) == 3
    assert_holds(ckptd.load(run), 2)


def test_a_signal_to_every_process_as_slurm_sends_it_loses_nothing(run, start_trainer, monkeypatch):
    monkeypatch.setenv("SLURM_JOB_ID", "4711")
    trainer = start_trainer(EVALUATING, launcher=RUN)
    trainer.next_report()
    status = ckpt_json("status")
    assert status["dies_with"] == "Slurm job 4711"
    for pid in (status["pid"], run_status(run)["trainer_pid"], trainer.process.pid):
        os.kill(pid, signal.SIGTERM)
    assert trainer.process.wait(60) == 128 + signal.SIGTERM
    assert_holds(ckptd.load(run), 7, 2 * MIB)


def test_a_last_write_that_fails_is_an_error_even_if_the_command_succeeds(run, start_trainer, capfd):
    script = """
        checkpointer = ckptd.Checkpointer(run)
        checkpointer.save(1, state_at(1))
        (run / "packs").rmdir()
        (run / "packs").touch()
        os._exit(0)
    """
    assert start_trainer(script, launcher=[*RUN[:2], "--retry", "1s", "--"]).process.wait(60) == 1
    assert "cannot persist step 1" in capfd.readouterr().err


def test_a_daemon_that_dies_during_the_last_write_is_an_error(run, start_daemon, start_trainer, capfd):
    daemon = start_daemon('storage.max_write_rate = "100KiB/s"')
    script = """
        import signal
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        checkpointer = ckptd.Checkpointer(run)
        checkpointer.save(1, state_at(1, 8 * MIB))
        pause()
        os.kill(int(sys.stdin.readline()), signal.SIGKILL)
        os._exit(0)
    """
    trainer = start_trainer(script, launcher=RUN)
    trainer.next_report()
    trainer.process.terminate()
    wait_until(lambda: run_status(run)["writing"])
    trainer.go_on()
    (daemon.socket.parent / "empty.toml").write_text("no daemon can start")
    print(daemon.process.pid, file=trainer.process.stdin, flush=True)
    assert trainer.process.wait(60) == 1
    assert "the daemon died before step 1" in capfd.readouterr().err


def test_another_jobs_run_on_the_same_daemon_is_left_alone(run, tmp_path, start_trainer):
    trainer = start_trainer(EVALUATING + "    os._exit(0)", launcher=RUN)
    trainer.next_report()
    with ckptd.Checkpointer(tmp_path / "other") as other:
        other.save(1, state_at(1))
        trainer.go_on()
        assert trainer.process.wait(60) == 0
        assert (steps_in(run), other.latest()) == ([7], None)


@pytest.mark.parametrize("number", [signal.SIGHUP, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2])
def test_signals_are_forwarded(number):
    script = f"from signal import *; n = [{number}]; pthread_sigmask(SIG_BLOCK, n); print(); exit(sigwait(n))"
    with subprocess.Popen([*RUN, sys.executable, "-uc", script], stdout=subprocess.PIPE) as wrapper:
        wrapper.stdout.readline()
        wrapper.send_signal(number)
        assert wrapper.wait(60) == number


def test_orphans_are_reaped():
    script = (
        "orphan=$(sh -c 'sleep 0.1 >&- & echo $!'); while [ -e /proc/$orphan ]; do sleep 0.05; done; exit 5"
    )
    assert subprocess.run([*container(), *RUN, "sh", "-c", script], timeout=60).returncode == 5


@pytest.mark.parametrize("dashes", [[], ["--"]])
def test_the_commands_arguments_arrive_as_typed(dashes):
    words = ["--help", "--retry", "[1,2]", "--", "", "a b", "$HOME", "ls", "++"]
    echo = "import json, sys; print(json.dumps(sys.argv[1:]))"
    assert json.loads(ckpt("run", *dashes, sys.executable, "-c", echo, *words).stdout) == words


def test_a_command_that_cannot_start_gets_a_shells_status(tmp_path):
    assert "no-such-program" in ckpt("run", "--", "no-such-program", status=127).stderr
    assert str(tmp_path) in ckpt("run", "--", tmp_path, status=126).stderr
    assert "COMMAND" in ckpt("run", "--", status=2).stderr
    assert "with its unit" in ckpt("run", "--retry", "5", "true", status=2).stderr
