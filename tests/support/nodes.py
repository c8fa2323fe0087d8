"""Several nodes on one machine. It needs root.

Each has its own network, processes, host name, mounts, boot id and daemon. They are joined by a bridge from
which no route leads out, and all of it ends with the process that made it.
"""

import os
import shutil
import signal
import subprocess
import uuid
from pathlib import Path

from programs import BIN, wait_until

MOST_NODES = 19

_BOOT = """
set -e
hostname {name}
ip link set lo up
mount --bind {folder}/hosts /etc/hosts
mount --bind {folder}/nsswitch.conf /etc/nsswitch.conf
mount --bind {folder}/boot_id /proc/sys/kernel/random/boot_id
mount -t tmpfs tmpfs /run
touch {folder}/up
while :; do sleep 3600; done
"""


def why_impossible(*programs):
    """Why there can be no cluster here that runs these, or None."""
    if os.geteuid() != 0:
        return "nodes in namespaces need root"
    if missing := [name for name in ("ip", "nsenter", "setpriv", *programs) if not shutil.which(name)]:
        return f"{', '.join(missing)} cannot be found; scripts/test installs them when it runs as root"
    trial = subprocess.run(
        ["unshare", "--net", "ip", "link", "add", "type", "bridge"], capture_output=True, text=True
    )
    return f"namespaces are not permitted: {trial.stderr.strip()}" if trial.returncode else None


def address_of(name):
    return f"10.77.0.{name.removeprefix('n')}"


class Node:
    def __init__(self, cluster, name, own_name_is_loopback=False):
        self.cluster, self.name, self.folder = cluster, name, cluster.folder / name
        (self.folder / "tmp").mkdir(parents=True)
        names = [f"n{number}" for number in range(1, MOST_NODES + 1)]
        hosts = {"localhost": "127.0.0.1", **{each: address_of(each) for each in names}}
        if own_name_is_loopback:  # as Debian's installer leaves it
            hosts[name] = "127.0.1.1"
        (self.folder / "hosts").write_text("".join(f"{address} {host}\n" for host, address in hosts.items()))
        databases = ("passwd", "group", "hosts", "services", "protocols", "rpc")
        (self.folder / "nsswitch.conf").write_text("".join(f"{each}: files\n" for each in databases))
        (self.folder / "boot_id").write_text(f"{uuid.uuid4()}\n")
        (self.folder / "ckptd.toml").touch()
        self.environment = {
            **os.environ,
            "PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(
                filter(None, [str(Path(__file__).parent), os.getenv("PYTHONPATH")])
            ),
            "PYTHONUNBUFFERED": "1",
            "OMP_NUM_THREADS": "1",
            "TMPDIR": str(self.folder / "tmp"),
            "CKPTD_SOCKET": str(self.folder / "ckptd.sock"),
            "CKPTD_CONFIG": str(self.folder / "ckptd.toml"),
        }
        self._started = []
        namespaces = ["--net", "--uts", "--pid", "--mount", "--mount-proc", "--kill-child"]
        boot = _BOOT.format(name=name, folder=self.folder)
        self._machine = subprocess.Popen(
            ["setpriv", "--pdeathsig=KILL", "unshare", *namespaces, "bash", "-c", boot],
            stderr=subprocess.DEVNULL,
        )
        wait_until(lambda: (self.folder / "up").exists() or self._machine.poll() is not None)
        pid = self._machine.pid
        self.init = int(Path(f"/proc/{pid}/task/{pid}/children").read_text())

    def start(self, command, log="log", **variables):
        """Starts a shell command in the cluster's folder."""
        enter = ["nsenter", f"--target={self.init}", "--net", "--uts", "--pid", "--mount"]
        with (self.folder / log).open("a") as output:
            process = subprocess.Popen(
                [*enter, "bash", "-c", f"cd {self.cluster.folder}; {command}"],
                env={**self.environment, **{name: str(value) for name, value in variables.items()}},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
            )
        self._started.append(process)
        return process

    def run(self, command, status=0, timeout=120, **variables):
        """Returns what it printed. A `status` of None takes any."""
        log = self.folder / f"tmp/{uuid.uuid4()}"
        found = self.start(command, log, **variables).wait(timeout)
        assert status in (None, found), f"{command} ended with {found} on {self.name}:\n{log.read_text()}"
        return log.read_text().strip()

    def read(self, log="log"):
        return (self.folder / log).read_text(errors="replace")

    def lose(self):
        """As when its power fails: the other nodes are not even told that its connections are closed."""
        self.cluster.switch.run(f"ip link delete {self.name}")
        self._kill()

    def _kill(self):
        if self._machine.poll() is None:
            os.kill(self.init, signal.SIGKILL)

    def shut_down(self):
        self._kill()
        for process in [*self._started, self._machine]:
            process.wait(60)


class Cluster:
    """`shared` is one directory for all nodes, until a file system is mounted there."""

    def __init__(self, folder):
        self.folder, self.shared = folder, folder / "shared"
        self.shared.mkdir(parents=True)
        self.nodes = []
        self.switch = Node(self, "switch")
        self.switch.run("ip link add br0 type bridge && ip link set br0 up")
        self.mount = lambda node: None

    def add_node(self, number, **options):
        node = Node(self, f"n{number}", **options)
        self.nodes.append(node)
        cable = f"ip link add {node.name} netns {self.switch.init} type veth peer name eth0 netns {node.init}"
        subprocess.run(["unshare", "--net", *cable.split()], check=True)
        self.switch.run(f"ip link set {node.name} master br0 up")
        node.run(f"ip address add {address_of(node.name)}/24 dev eth0 && ip link set eth0 up")
        self.mount(node)
        return node

    def logs(self):
        """The ends of all of them, for a failure's message."""
        paths = sorted(path for node in self.nodes for path in node.folder.glob("*log"))
        return "".join(f"\n--- {path}\n{path.read_text(errors='replace')[-3000:]}" for path in paths)

    def close(self):
        # Servers come first, and go last.
        for node in [*reversed(self.nodes), self.switch]:
            node.shut_down()
