"""A real S3 server on loopback, and a private rclone config that knows no other."""

import os
import re
import shutil
import signal
import socket
import subprocess
import time

from programs import ROOT, ckpt, ckpt_json, run_status, wait_until

SERVER = ROOT / "build/rclone/bin/rclone"
CLIENT = os.environ.get("CKPTD_TEST_RCLONE", str(SERVER))
KEY, SECRET = "test-access-key", "test-secret-7f3a9c"

# Stands between ckptd and rclone. It notes each call, fails those that `refuse` matches, and holds
# those that `hold` does.
SPY = """#!/bin/sh
call="$1 $(tr '\\n' ' ' < /proc/self/fd/0)"
case "$*" in *" -- /proc/self/cwd/"*) call="send${{call#copy}}" ;; esac
echo "$call" >> {folder}/calls
matches() {{ [ -s "$1" ] && echo "$call" | grep -Eqf "$1"; }}
while matches {folder}/hold; do sleep 0.1; done
if matches {folder}/refuse; then
  echo "refused by the test" >&2
  exit 1
fi
exec {client} "$@"
"""


class Bucket:
    """The server keeps objects as files, so `files` is the remote of the run "job" as a directory."""

    def __init__(self, folder):
        self.folder = folder
        self.files = folder / "root/bucket/runs/job"
        self.files.parents[1].mkdir(parents=True)
        self.process = None
        # Bound but never listening, so that no other test takes the port while the server is away.
        self._port_holder = socket.socket()
        self._port_holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        self._port_holder.bind(("127.0.0.1", 0))
        self.port = self._port_holder.getsockname()[1]
        self.parameters = {
            "provider": "Other",
            "env_auth": "false",
            "access_key_id": KEY,
            "secret_access_key": SECRET,
            "endpoint": f"http://127.0.0.1:{self.port}",
        }
        self.url = "test:bucket/runs"
        self.rclone_config = folder / "rclone.conf"
        lines = [f"{key} = {value}\n" for key, value in self.parameters.items()]
        self.rclone_config.write_text("[test]\ntype = s3\n" + "".join(lines))
        self.spy = folder / "bin/rclone"
        self.spy.parent.mkdir()
        self.spy.write_text(SPY.format(folder=folder, client=CLIENT))
        self.spy.chmod(0o755)
        (folder / "calls").touch()

    def start(self):
        command = [SERVER, "serve", "s3", self.folder / "root", f"--config={self.rclone_config}"]
        # Its cache expires before any client has started, so tests may change its files.
        command += [f"--addr=127.0.0.1:{self.port}", f"--auth-key={KEY},{SECRET}", "--dir-cache-time=10ms"]
        with (self.folder / "log").open("a") as log:
            self.process = subprocess.Popen(command, stderr=log, env={"HOME": str(self.folder)})

        def listens():
            assert self.process.poll() is None, (self.folder / "log").read_text()
            with socket.socket() as probe:
                return probe.connect_ex(("127.0.0.1", self.port)) == 0

        wait_until(listens)

    def kill(self):
        self.process.kill()
        self.process.wait()

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def thaw(self):
        self.process.send_signal(signal.SIGCONT)

    def close(self):
        self.kill()
        self._port_holder.close()

    def options(self, config=(), **remote):
        """For a Checkpointer. `config` has the other tables."""
        return {"run_id": "job", "config": {**dict(config), "remote": {"url": self.url, **remote}}}

    def refuse(self, pattern=""):
        (self.folder / "refuse").write_text(pattern)

    def hold(self, pattern=""):
        (self.folder / "hold").write_text(pattern)

    def wait_for_call(self, pattern):
        wait_until(lambda: re.search(pattern, (self.folder / "calls").read_text(), re.MULTILINE))

    def take_calls(self):
        """Each as its verb and its files. An upload is "send", and a download "copy"."""
        calls = [line.split() for line in (self.folder / "calls").read_text().splitlines()]
        (self.folder / "calls").write_text("")
        return calls

    def take_files(self, verb):
        return [file for call in self.take_calls() if call[0] == verb for file in call[1:]]

    def steps(self):
        """Of the visible checkpoints, all of which must be whole."""
        if not (self.files / "run.json").exists():
            return []
        return [int(name.split("-")[1]) for name in ckpt_json("verify", self.files)["whole"]]

    def contents(self):
        return {path: path.read_bytes() for path in self.files.rglob("*") if path.is_file()}


SMALL_PACKS = {"storage": {"max_file_size": "1MiB", "compression": "off"}}


def lose_node(run):
    ckpt("stop", "--force")
    shutil.rmtree(run)


def remote_status(run):
    time.sleep(0.1)  # tests poll this, and each call starts a process
    return run_status(run)["remote"]


def wait_for_upload(run):
    wait_until(lambda: not remote_status(run)["busy"])


def listed(run):
    return {entry["step"]: entry["remote"] for entry in ckpt_json("ls", run)}
