import json
import os
import signal
import socket as sockets
import subprocess
import sys
import time
from pathlib import Path

import pytest
from ranks import Job
from trainers import Trainer

BIN = Path(sys.executable).parent


def wait_until(condition, timeout=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def ckpt(*arguments, status=0):
    """Runs the command line, and checks its exit status."""
    result = subprocess.run([BIN / "ckpt", *map(str, arguments)], capture_output=True, text=True, timeout=120)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def ckpt_json(*arguments, status=0):
    return json.loads(ckpt(*arguments, "--json", status=status).stdout)


def run_status(run):
    """What `ckpt status` says of one run."""
    (found,) = [entry for entry in ckpt_json("status")["runs"] if entry["path"] == str(run)]
    return found


def with_tmpfs(directory, size):
    """A launcher whose program sees a small file system there, in a mount namespace of its own."""
    unshare = ["unshare", "--mount"] + ["--map-root-user"] * (os.geteuid() != 0)
    launcher = [*unshare, "sh", "-c", f'mount -t tmpfs -o size={size} tmpfs "$0" && exec "$@"', directory]
    trial = subprocess.run([*launcher, "true"], capture_output=True, text=True)
    if trial.returncode != 0:
        pytest.skip(f"a private mount is not permitted: {trial.stderr.strip()}")
    return launcher


class Daemon:
    """A real daemon on the test's private socket."""

    def __init__(self, socket, config="", **popen):
        self.socket = socket
        self.log = socket.with_suffix(".log")
        config_file = socket.with_suffix(".toml")
        config_file.write_text(config)
        with self.log.open("w") as log:
            command = [BIN / "ckptd", "--socket", socket, "--config", config_file]
            self.process = subprocess.Popen(command, stderr=log, **popen)
        wait_until(lambda: "listens at" in self.log.read_text() or self.process.poll() is not None)
        assert self.process.poll() is None, self.log.read_text()

    def kill(self):
        self.process.send_signal(signal.SIGKILL)
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitpid(self.process.pid, os.WUNTRACED)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)


@pytest.fixture(autouse=True)
def socket(tmp_path, monkeypatch):
    """Every test has its own socket, and stops any daemon that a client started there."""
    path = tmp_path / "daemon" / "ckptd.sock"
    path.parent.mkdir()
    (path.parent / "empty.toml").touch()
    monkeypatch.setenv("CKPTD_SOCKET", str(path))
    monkeypatch.setenv("CKPTD_CONFIG", str(path.parent / "empty.toml"))
    monkeypatch.setenv("PATH", f"{BIN}{os.pathsep}{os.environ['PATH']}")
    yield path
    monkeypatch.setenv("CKPTD_SOCKET", str(path))
    ckpt("stop", "--force")


@pytest.fixture
def start_daemon(socket):
    """For tests that configure or signal the daemon. In all others the client starts one."""
    started = []

    def start(config="", socket=socket, **popen):
        started.append(Daemon(socket, config, **popen))
        return started[-1]

    yield start
    for daemon in started:
        daemon.kill()


@pytest.fixture
def run(tmp_path):
    return tmp_path / "run"


@pytest.fixture
def start_trainer(run, socket):
    """Starts a script in a process that the test may kill."""
    started = []

    def start(script, run=run, launcher=()):
        started.append(Trainer(run, script, launcher))
        return started[-1]

    yield start
    for trainer in started:
        trainer.kill()
        trainer.process.stdin.close()
        trainer.process.stdout.close()


@pytest.fixture
def start_job(run, socket, tmp_path):
    """Starts a script on several ranks. See `ranks.Job`."""
    started = []

    def start(size, script, run=run, **options):
        started.append(Job(tmp_path / f"job-{len(started)}", run, size, script, **options))
        return started[-1]

    yield start
    for job in started:
        job.kill()


@pytest.fixture
def port():
    with sockets.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def bucket(tmp_path, monkeypatch, socket):
    """An S3 server, which is all that any rclone of this test knows."""
    from buckets import SERVER, Bucket  # it imports this module

    if not SERVER.exists():
        pytest.skip("there is no S3 server. scripts/install-rclone says how to get one")
    for name in [name for name in os.environ if name.startswith(("AWS_", "RCLONE_"))]:
        monkeypatch.delenv(name)
    bucket = Bucket(tmp_path / "s3")
    monkeypatch.setenv("RCLONE_CONFIG", str(bucket.rclone_config))
    monkeypatch.setenv("PATH", f"{bucket.spy.parent}{os.pathsep}{os.environ['PATH']}")
    bucket.start()
    yield bucket
    bucket.close()
