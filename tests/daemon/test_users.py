"""Users are kept apart, and their text stays text."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import ckptd
import pytest
from namespaces import container
from programs import BIN, ckpt, ckpt_json, wait_until
from trainers import state_at

OTHER = {"user": 54321, "group": 54321, "extra_groups": []}


@pytest.fixture
def public(monkeypatch):
    """A directory, with the programs, that another user can use."""
    if os.geteuid() != 0:
        pytest.skip("only root can act as another user")
    with tempfile.TemporaryDirectory() as name:
        os.chmod(name, 0o1777)
        for program in ("ckpt", "ckptd"):
            shutil.copy(BIN / program, name)
        monkeypatch.setenv("CKPTD_CONFIG", os.devnull)
        yield Path(name)


def status_as_other(public, socket):
    command = [public / "ckpt", "status"]
    return subprocess.run(command, env={"CKPTD_SOCKET": socket}, capture_output=True, text=True, **OTHER)


def test_another_user_is_refused_by_the_sockets_mode_and_then_by_the_daemon(public, start_daemon):
    daemon = start_daemon(socket=public / "root.sock")
    assert "closed to user 54321" in status_as_other(public, daemon.socket).stderr
    daemon.socket.chmod(0o666)
    assert "belongs to user 0" in status_as_other(public, daemon.socket).stderr
    # This client takes the socket for one that systemd made for it, so the refusal is the daemon's.
    os.chown(daemon.socket, OTHER["user"], -1)
    assert "it serves user 0, not user 54321" in status_as_other(public, daemon.socket).stderr


def test_a_client_refuses_a_socket_that_another_user_serves(public, run, monkeypatch):
    with subprocess.Popen([public / "ckptd", "--socket", public / "other.sock"], **OTHER) as daemon:
        try:
            wait_until(lambda: status_as_other(public, public / "other.sock").returncode == 0)
            monkeypatch.setenv("CKPTD_SOCKET", str(public / "other.sock"))
            with pytest.raises(ckptd.Error, match="belongs to user 54321"):
                ckptd.Checkpointer(run)
        finally:
            daemon.kill()


def test_a_bare_container_needs_no_runtime_directory_passwd_entry_or_writable_tmp(start_trainer):
    script = """
        os.environ.pop("CKPTD_SOCKET"), os.environ.pop("CKPTD_CONFIG")
        for name in ("HOME", "USER", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME", "SLURM_JOB_ID"):
            os.environ.pop(name, None)
        persist_steps(run, [1])
        report(json.loads(subprocess.check_output(["ckpt", "status", "--json"])))
    """
    read_only = [
        "sh",
        "-c",
        'mount -n --rbind /tmp /tmp && mount -n -o remount,bind,ro /tmp && exec "$@"',
        "sh",
    ]
    launcher = [*container(mounts=["/etc", "/dev/shm", "/run"]), *read_only]
    status = start_trainer(script, run="/run/run", launcher=launcher).next_report()
    assert status["socket"].startswith("/dev/shm/ckptd-")
    assert (status["dies_with"], status["runs"][0]["durable_step"]) == ("its container", 1)


@pytest.mark.parametrize("text", ["../../escape", "{outside}", "..", "a/b\n\x1b[2J"])
def test_no_run_id_or_key_reaches_outside_the_run(tmp_path, text):
    text = text.format(outside=tmp_path / "escape")
    run = tmp_path / "a/b/run"
    with ckptd.Checkpointer(run, run_id=text) as checkpointer:
        checkpointer.save(1, {text: state_at(1)}, metrics={text: 1.0})
    assert list(ckptd.load(run).state) == [text]
    outside = [
        path for path in tmp_path.rglob("*") if not path.is_relative_to(run) and "daemon" not in path.parts
    ]
    assert sorted(outside) == [tmp_path / "a", tmp_path / "a/b"]
    assert ckpt_json("runs", run)[0]["id"] == text


def test_no_text_can_drive_the_terminal_or_forge_a_log_line(tmp_path, start_daemon):
    daemon = start_daemon()
    text = "é\x1b[2J\x9b\u202e\nforged"
    run = tmp_path / (text + os.fsdecode(b"\x9b\xff"))
    with ckptd.Checkpointer(run, run_id=text) as checkpointer:
        checkpointer.save(1, {text: state_at(1)}, metrics={text: 1.0}, metadata={text: text}).wait()
        verbs = [["status"], ["ls", run], ["show", run], ["runs", tmp_path], ["doctor", run]]
        outputs = [ckpt(*verb).stdout for verb in verbs] + [ckpt("ls", run / "packs", status=1).stderr]
    for output in [*outputs, daemon.log.read_text()]:
        assert "é\\x1b[2J\\u009b\\u202e\\x0aforged" in output
        assert all(line.isprintable() and not line.startswith("forged") for line in output.split("\n"))


def test_another_user_who_can_read_the_run_gets_its_checkpoints_and_none_of_its_memory(
    public, start_daemon, monkeypatch
):
    daemon = start_daemon(socket=public / "root.sock", umask=0o022)
    monkeypatch.setenv("CKPTD_SOCKET", str(daemon.socket))
    daemon.socket.chmod(0o666)
    os.chown(daemon.socket, OTHER["user"], -1)  # so that only the daemon's own check is left
    with ckptd.Checkpointer(public / "run") as checkpointer:
        checkpointer.save(1, state_at(1)).wait()
        checkpointer.save(2, state_at(2))
        command = [public / "ckpt", "export", public / "run", public / "out.safetensors", "--step", "newest"]
        result = subprocess.run(command, capture_output=True, text=True, **OTHER)
    assert "exported step 1" in result.stdout and "not user 54321" in result.stderr
