"""Runs as root, in this order, in the guest that packaging/test_guest.py boots. It changes the system."""

import json
import subprocess
import time
from pathlib import Path

import pytest
from trainers import Trainer, steps_in

UNIT = "ckptd@alice.service"
THREE_STEPS = """
    checkpointer = ckptd.Checkpointer(run)
    for step in (1, 2, 3):
        checkpointer.save(step, state_at(step, 4 * MIB))
    pause()
    checkpointer.save(4, state_at(4, 4 * MIB)).wait()
    pause()
"""
RESUME = """
    with ckptd.Checkpointer(run) as checkpointer:
        restored = checkpointer.restore()
    assert_holds(restored, restored.step, 4 * MIB)
    report([restored.step, restored.source])
"""


def call(*command, status=0):
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    assert result.returncode == status, result.stdout
    return result.stdout.strip()


def as_user(user="alice"):
    identity = ["setpriv", "--reuid", user, "--regid", user, "--init-groups"]
    return [*identity, "env", f"HOME=/home/{user}", f"XDG_RUNTIME_DIR=/run/user/{call('id', '-u', user)}"]


def daemon_status(user="alice"):
    return json.loads(call(*as_user(user), "ckpt", "status", "--json"))


def show(name):
    return call("systemctl", "show", "--value", "--property", name, UNIT)


def eventually(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline, call("journalctl", "--lines=40")
        time.sleep(0.2)


@pytest.fixture(scope="module", autouse=True)
def installed():
    call("dpkg", "--install", "/opt/ckptd.deb")
    for user in ("alice", "bob"):
        call("useradd", "--create-home", user)
    call("systemctl", "enable", "--now", "ckptd@alice.socket")


@pytest.fixture
def train():
    started = []

    def start(run, script, user="alice"):
        started.append(Trainer(run, script, as_user(user)))
        return started[-1]

    yield start
    for trainer in started:
        trainer.kill()


def kill_both(trainer, user, run):
    trainer.next_report()
    pid = str(daemon_status(user)["pid"])
    call("kill", "-STOP", pid)  # or it would write the snapshot as soon as the trainer dies
    trainer.kill()
    assert steps_in(run) == []
    call("kill", "-KILL", pid)


@pytest.mark.parametrize("run", ["/home/alice/run", "/tmp/run"])
def test_trainer_and_daemon_are_killed_and_the_run_resumes_from_memory(train, run):
    kill_both(train(run, THREE_STEPS), "alice", run)
    assert train(run, RESUME).next_report() == [3, "memory"]
    call(*as_user(), "ckpt", "verify", run)
    assert {path.owner() for path in Path(run).rglob("*")} == {"alice"}
    status = daemon_status()
    assert (status["pid"], status["socket"]) == (int(show("MainPID")), "/run/ckptd/alice.sock")
    assert [entry["io"] for entry in status["runs"] if entry["path"] == run] == ["io_uring, direct"]


def test_the_service_is_capped_modest_and_sandboxed():
    assert (
        daemon_status()["memory_budget"]
        == int(Path("/sys/fs/cgroup/ckptd.slice/memory.max").read_text()) // 2
    )
    assert show("ControlGroup") == f"/ckptd.slice/{UNIT}"
    assert call("ps", "-o", "ni=", show("MainPID")) == "10"
    assert "rings hold" in show("StatusText")
    print(call(*as_user(), "ckpt", "doctor", "/home/alice"))
    print(call("systemd-analyze", "security", "--threshold=25", UNIT).splitlines()[-1])


def test_another_user_is_refused():
    assert "closed to user" in call(
        *as_user("bob"), "CKPTD_SOCKET=/run/ckptd/alice.sock", "ckpt", "status", status=1
    )


def test_an_upgrade_keeps_the_rings_of_a_dead_and_of_a_live_trainer(train):
    train("/home/alice/dead", THREE_STEPS).kill_at_pause()
    live = train("/home/alice/live", THREE_STEPS)
    live.next_report()
    before = show("MainPID")
    call("dpkg", "--install", "/opt/ckptd.deb")
    assert show("MainPID") not in (before, "0")
    live.go_on()
    live.kill_at_pause()
    assert train("/home/alice/dead", RESUME).next_report() == [3, "memory"]
    assert train("/home/alice/live", RESUME).next_report() == [4, "memory"]


def test_on_commit_can_write_into_the_run_and_nowhere_else_at_home(train):
    script = "import os; open('step-{step}', 'w').write(os.getcwd()); open('/home/alice/elsewhere', 'w')"
    config = {"hooks": {"on_commit": ["python3", "-c", script]}}
    assert train("/home/alice/hooked", f"persist_steps(run, [1], config={config!r})").process.wait() == 0
    eventually(lambda: daemon_status()["commands"] == [])
    assert Path("/home/alice/hooked/step-1").read_text() == "/home/alice/hooked"
    eventually(lambda: "Read-only file system" in call("journalctl", "--unit", UNIT))
    eventually(lambda: "on_commit failed" in call("journalctl", "--unit", UNIT, "--priority=warning"))


def test_a_bad_reload_fails_and_a_good_one_empties_the_store():
    pid = show("MainPID")
    config = Path("/home/alice/.config/ckptd/ckptd.toml")
    config.parent.mkdir(parents=True)
    config.write_text("daemon.ring_lifetim = '1s'")
    call("systemctl", "reload", UNIT, status=1)
    assert show("NFileDescriptorStore") != "0"
    config.write_text("daemon.ring_lifetime = '1s'")
    call("systemctl", "reload", UNIT)
    eventually(lambda: show("NFileDescriptorStore") == "0")
    assert show("MainPID") == pid
    config.unlink()


def test_a_slow_stop_outlasts_its_timeout_and_the_watchdog(train):
    drop_in = Path("/run/systemd/system/ckptd@.service.d/hasty.conf")
    drop_in.parent.mkdir(parents=True)
    drop_in.write_text("[Service]\nTimeoutStopSec=5\nWatchdogSec=5")
    call("systemctl", "daemon-reload")
    call("systemctl", "restart", UNIT)
    script = """
        config = {"storage": {"max_write_rate": "256KiB/s", "compression": "off"}}
        checkpointer = ckptd.Checkpointer(run, config=config)
        checkpointer.save(1, state_at(1, 4 * MIB))
        pause()
    """
    train("/home/alice/slow", script).kill_at_pause()
    call("systemctl", "stop", UNIT)
    assert (show("Result"), steps_in("/home/alice/slow")) == ("success", [1])
    drop_in.unlink()
    call("systemctl", "daemon-reload")


def test_the_user_units_keep_a_ring_too(train):
    call("loginctl", "enable-linger", "bob")
    call("systemctl", "start", f"user@{call('id', '-u', 'bob')}.service")
    call(*as_user("bob"), "systemctl", "--user", "enable", "--now", "ckptd.socket")
    kill_both(train("/home/bob/run", THREE_STEPS, "bob"), "bob", "/home/bob/run")
    assert train("/home/bob/run", RESUME, "bob").next_report() == [3, "memory"]


def test_a_user_with_only_the_wheel_installs_units_that_keep_a_ring(train):
    place = Path("/opt/my 100%h $env")
    call("cp", "-r", "/opt/python", place)
    call("useradd", "--create-home", "carol")
    ckpt = [*as_user("carol"), f"PYTHONPATH={place}", "python3", place / "bin/ckpt"]
    assert "needs a login session" in call(*ckpt, "install-units", status=1)
    call("loginctl", "enable-linger", "carol")
    call("systemctl", "start", f"user@{call('id', '-u', 'carol')}.service")
    call(*ckpt, "install-units")
    kill_both(train("/home/carol/run", THREE_STEPS, "carol"), "carol", "/home/carol/run")
    assert train("/home/carol/run", RESUME, "carol").next_report() == [3, "memory"]
    before = daemon_status("carol")["pid"]
    assert Path(f"/proc/{before}/exe").resolve().is_relative_to(place)
    call(*as_user("carol"), "systemctl", "--user", "reload", "ckptd.service")
    call(*ckpt, "install-units")
    assert daemon_status("carol")["pid"] != before
    assert train("/home/carol/run", RESUME, "carol").next_report() == [3, "memory"]


def test_removing_the_package_persists_first(train):
    train("/home/alice/last", THREE_STEPS).next_report()
    call("dpkg", "--purge", "ckptd")
    assert steps_in("/home/alice/last") == [3]
    assert not [*Path("/run/ckptd").iterdir(), *Path("/etc").rglob("ckptd*")]
