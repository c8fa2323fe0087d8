"""Where the programs under test are, and how to run them and wait for them."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
BUILD = Path(os.environ.get("CKPTD_BUILD_DIR", ROOT / "build" / "release"))
BIN = Path(sys.executable).parent


def wait_until(condition, timeout=60):
    """Returns the condition's first true value."""
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)
    return value


def delete_tree(path):
    """For a folder in which a daemon may be making files at that moment."""
    assert path.is_dir()
    wait_until(lambda: shutil.rmtree(path, ignore_errors=True) or not path.exists())


def ckpt(*arguments, status=0):
    """Runs the command line, and checks its exit status."""
    result = subprocess.run([BIN / "ckpt", *map(str, arguments)], capture_output=True, text=True, timeout=120)
    assert result.returncode == status, result.stdout + result.stderr
    return result


def ckpt_json(*arguments, status=0):
    return json.loads(ckpt(*arguments, "--json", status=status).stdout)


def copied_bytes():
    """What each rank's last save copied, by rank."""
    return [entry["copied_bytes"] for entry in sorted(ckpt_json("status")["runs"], key=lambda e: e["rank"])]


def wait_for_slots(count):
    """The daemon makes the rings' slots in the background."""
    wait_until(lambda: {entry["slots"] for entry in ckpt_json("status")["runs"]} == {count})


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
