"""systemd's side of its protocols, for one service. tests/guest runs under the real one."""

import array
import contextlib
import os
import select
import socket
import subprocess
import sys
import threading

from programs import BIN, wait_until

# Numbers the descriptors from 3, and puts its own pid into the environment, before it becomes the daemon.
LAUNCH = """
import fcntl, os, sys
copies = [fcntl.fcntl(int(fd), fcntl.F_DUPFD_CLOEXEC, 500) for fd in sys.argv[2:]]
os.closerange(3, 500)
for number, fd in enumerate(copies, 3):
    os.dup2(fd, number)
journal = os.fstat(2)
os.environ.update(LISTEN_PID=str(os.getpid()), JOURNAL_STREAM=f"{journal.st_dev}:{journal.st_ino}")
os.execv(sys.argv[1], ["ckptd"])
"""


class Manager:
    def __init__(self, path):
        self.config = path.with_suffix(".toml")
        self.config.touch()
        self.journal = path.with_suffix(".journal")
        self.process = None
        self._listener = socket.socket(socket.AF_UNIX)
        self._listener.bind(str(path))
        self._listener.listen()
        self._path = path
        self._notify = socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
        self._notify.bind(str(path.with_suffix(".notify")))
        self._said = []
        self._store = []
        self._lock = threading.Lock()
        self._closing = False
        self._thread = threading.Thread(target=self._listen)
        self._thread.start()

    def _listen(self):
        while not self._closing:
            select.select([self._notify], [], [], 0.05)
            self._receive()

    def _receive(self):
        with self._lock, contextlib.suppress(BlockingIOError):
            while True:
                text, control, _, _ = self._notify.recvmsg(4096, 4096, socket.MSG_CMSG_CLOEXEC)
                lines = text.decode().splitlines()
                self._said += lines
                name = dict(line.split("=", 1) for line in lines).get("FDNAME")
                if "FDSTORE=1" in lines:
                    self._store += [(name, fd) for _, _, data in control for fd in array.array("i", data)]
                if "FDSTOREREMOVE=1" in lines:
                    for entry in [entry for entry in self._store if entry[0] == name]:
                        self._store.remove(entry)
                        os.close(entry[1])

    def said(self, prefix=""):
        """What the current daemon has sent."""
        self._receive()
        return [line for line in self._said if line.startswith(prefix)]

    def stored(self, prefix=""):
        self._receive()
        return sorted(name for name, _ in self._store if name.startswith(prefix))

    def alter_store(self, change):
        """`change` maps the pairs of name and descriptor to new ones."""
        self._receive()
        self._store = change(self._store)

    def start(self, capacity=64):
        self._receive()
        self._said.clear()
        names, fds = zip(("listener", self._listener.fileno()), *self._store, strict=True)
        environment = {
            **os.environ,
            "CKPTD_CONFIG": str(self.config),
            "FDSTORE": str(capacity),
            "LISTEN_FDNAMES": ":".join(names),
            "LISTEN_FDS": str(len(fds)),
            "NOTIFY_SOCKET": self._notify.getsockname(),
            "WATCHDOG_USEC": "400000",
        }
        command = [sys.executable, "-Sc", LAUNCH, BIN / "ckptd", *map(str, fds)]
        with self.journal.open("a") as journal:
            self.process = subprocess.Popen(command, pass_fds=fds, env=environment, stderr=journal)
        wait_until(lambda: self.said("READY=1") or self.process.poll() is not None)
        assert self.process.poll() is None, self.journal.read_text()

    def kill(self):
        self.process.kill()
        self.process.wait()

    def close(self):
        if self.process:
            self.kill()
        self._closing = True
        self._thread.join()
        for _, fd in self._store:
            os.close(fd)
        self._listener.close()
        self._notify.close()
        self._path.unlink()
