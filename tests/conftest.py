import functools
import os
import socket as sockets
from unittest import mock

import ckptd
import file_systems
import pytest
from buckets import SERVER, Bucket
from nodes import Cluster, why_impossible
from own_nodes import OwnNodes
from programs import BIN, Daemon, ckpt
from ranks import Job
from trainers import Trainer

collect_ignore = ["guest"]  # it changes the system, so only packaging/test_guest.py runs it, in a guest


@pytest.fixture
def own_environment():
    """Some libraries leave variables behind, as PEFT does with CXX, which would break a later test."""
    with mock.patch.dict(os.environ):
        yield


@pytest.fixture(autouse=True)
def socket(own_environment, tmp_path, monkeypatch):
    """Every test has its own socket, and stops any daemon that a client started there."""
    path = tmp_path / "daemon" / "ckptd.sock"
    path.parent.mkdir()
    (path.parent / "empty.toml").touch()
    monkeypatch.setenv("CKPTD_ABORT_ON_ASSERT", "1")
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
def make_nodes(start_daemon, start_job, tmp_path):
    """See `own_nodes.OwnNodes`."""
    return functools.partial(OwnNodes, start_daemon, start_job, tmp_path)


@pytest.fixture
def make_cluster(tmp_path):
    """Skips the test unless a cluster with this file system and these programs can run here."""
    made = []

    def make(file_system=None, programs=()):
        if why := why_impossible(*programs, *(file_systems.KINDS[file_system][0] if file_system else ())):
            pytest.skip(why)
        if file_system and not file_systems.can_mount(file_system):
            pytest.skip("this machine has no /dev/fuse")
        made.append(Cluster(tmp_path / "cluster"))
        if file_system:
            file_systems.serve(made[-1], file_system)
        return made[-1]

    yield make
    for cluster in made:
        print(cluster.logs())  # shown after a failure
        cluster.close()


@pytest.fixture
def port():
    with sockets.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@pytest.fixture
def bucket(tmp_path, monkeypatch, socket):
    """A private S3 server. It is the only remote that an rclone started by this test can find."""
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


@pytest.fixture
def no_room(start_daemon, tmp_path):
    """Another run holds the whole budget, so that every state has to stream."""
    start_daemon('daemon.memory_budget = "1MiB"')
    with ckptd.Checkpointer(tmp_path / "other run") as other:
        with pytest.warns(UserWarning, match="does not fit"):
            other.reserve(bytes(2 << 20))
        yield
