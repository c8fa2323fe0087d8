"""Bad input gets a clear error, loses nothing, and leaves the daemon serving others."""

import contextlib
import ctypes
import os
import random
import re
import socket as sockets
import struct
import subprocess

import ckptd
import pytest
from programs import BIN, ckpt_json
from trainers import assert_holds, persist_steps, state_at, steps_in


def obey_permissions():
    """A `preexec_fn` that takes from root its power to write anywhere."""
    drop_capability, override_permissions = 24, 1
    ctypes.CDLL(None).prctl(drop_capability, *map(ctypes.c_ulong, (override_permissions, 0, 0, 0)))


@pytest.fixture
def bystander(tmp_path, start_daemon):
    """Another run, whose snapshot is only in memory while the test misbehaves."""
    daemon = start_daemon(preexec_fn=obey_permissions)
    with ckptd.Checkpointer(tmp_path / "bystander") as checkpointer:
        checkpointer.save(1, state_at(1))
        yield
        assert ckpt_json("status")["pid"] == daemon.process.pid
    assert_holds(ckptd.load(tmp_path / "bystander"), 1)


def test_an_unwritable_directory_is_refused_by_name_until_it_is_writable(run, bystander):
    run.mkdir(0o555)
    with pytest.raises(ckptd.Error, match=f"{re.escape(str(run))}.*Permission denied"):
        ckptd.Checkpointer(run)
    run.chmod(0o755)
    persist_steps(run, [1])
    assert steps_in(run) == [1]


@pytest.mark.parametrize("name", ["file", "file/run"])
def test_a_file_in_the_place_of_a_directory_is_refused_and_kept(tmp_path, name):
    (tmp_path / "file").write_text("precious")
    with pytest.raises(ckptd.Error, match=f"{name}.*Not a directory"):
        ckptd.Checkpointer(tmp_path / name)
    assert (tmp_path / "file").read_text() == "precious"


def frame(body, version=3, size=None, descriptors=0):
    return b"ckpd" + struct.pack("<III", version, len(body) if size is None else size, descriptors) + body


@contextlib.contextmanager
def connection_to(socket):
    with sockets.socket(sockets.AF_UNIX) as connection, short_name(socket) as name:
        connection.settimeout(60)
        connection.connect(name)
        yield connection


@contextlib.contextmanager
def short_name(socket):
    """A socket's address holds only 107 bytes."""
    directory = os.open(socket.parent, os.O_PATH)
    yield f"/proc/self/fd/{directory}/{socket.name}"
    os.close(directory)


@pytest.mark.parametrize(
    ("sent", "answer"),
    [
        pytest.param(frame(b"", version=999), b"protocol version 999", id="another version"),
        pytest.param(b"GET / HTTP/1.1\r\n\r\n", b"not ckptd's protocol", id="another protocol"),
        pytest.param(frame(b"", size=2**32 - 1), b"over the limit", id="huge"),
        pytest.param(frame(b"\xff" * 64), b"malformed", id="noise"),
        pytest.param(frame(b"\x01\x07", descriptors=3), b"descriptors are missing", id="no descriptors"),
    ],
)
def test_garbage_on_the_socket_is_told_why_it_is_refused(socket, bystander, sent, answer):
    with connection_to(socket) as connection:
        connection.sendall(sent)
        assert answer in connection.recv(4096)


def test_messages_that_are_random_or_never_end_hold_nobody_up(run, socket, bystander):
    generator = random.Random(1)
    with connection_to(socket) as unfinished:
        unfinished.sendall(frame(b"half", size=8))
        for _ in range(200):
            with connection_to(socket) as connection:
                # The kinds that a trainer sends, so that none is by chance a valid request to stop.
                body = bytes([1, generator.randrange(7)]) + generator.randbytes(generator.randrange(6))
                connection.sendall(frame(body))
        persist_steps(run, [1])
    assert_holds(ckptd.load(run), 1)


def test_a_client_says_so_when_the_daemon_speaks_another_version(socket, start_trainer):
    with sockets.socket(sockets.AF_UNIX) as listener, short_name(socket) as name:
        listener.settimeout(60)
        listener.bind(name)
        listener.listen()
        trainer = start_trainer("""
            try:
                ckptd.Checkpointer(run)
            except ckptd.Error as error:
                report(str(error))
        """)
        with listener.accept()[0] as connection:
            connection.sendall(frame(b"", version=999))
            assert "protocol version 999" in trainer.next_report()


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("[retention]\n\nkeep_lats = 3", "line 3: retention.keep_lats .* mean retention.keep_last"),
        ("[policy]\nkeep_last = 3", "line 2: .* mean retention.keep_last"),
        ("[polcy]\nevery = 3", "line 1: .* mean policy"),
        ("[policy]\nevery = -1", "line 2: policy.every must be a whole number"),
        ("[policy]\ninterval = 10", "line 2: policy.interval must be a time with its unit"),
        ("[policy]\nevery = 1\nschedule = []", "line 3: .* both set"),
        ("[policy]\nschedule = [{ every = 1 }, { every = 2 }]", "line 2: .* never apply"),
        ('[storage]\ncompression = "zip"', 'line 2: .* one of "auto", "off", "max"'),
        ("[ring]\nslots = 0", "line 2: ring.slots must be a whole number from 1"),
        ('[daemon]\nmemory_budget = "1GiB"', "line 1: .* the daemon's own file"),
        ("[policy]\nevery = = 3", "line 2: this is not valid TOML"),
    ],
)
def test_a_bad_config_is_refused_with_its_file_line_and_cure(run, tmp_path, bystander, text, complaint):
    (tmp_path / "bad.toml").write_text(text)
    with pytest.raises(ckptd.Error, match=f"bad.toml, {complaint}"):
        ckptd.Checkpointer(run, config=tmp_path / "bad.toml")


@pytest.mark.parametrize("line", ["{} = 1", "[{}]", "[[{}]]", "x = {{ {} = 1 }}"])
def test_keys_nested_absurdly_deep_do_not_overflow_the_daemons_stack(run, tmp_path, bystander, line):
    for depth, complaint in [(4000, "is not a"), (120_000, "too many dots")]:
        (tmp_path / "deep.toml").write_text(line.format(".".join("a" * depth)))
        with pytest.raises(ckptd.Error, match=f"deep.toml.* {complaint}"):
            ckptd.Checkpointer(run, config=tmp_path / "deep.toml")


def test_a_misspelt_key_in_a_dict_and_a_missing_file_are_named(run, tmp_path):
    with pytest.raises(ckptd.Error, match="policy.evry .* mean policy.every"):
        ckptd.Checkpointer(run, config={"policy": {"evry": 3}})
    with pytest.raises(ckptd.Error, match="missing.toml.*No such file"):
        ckptd.Checkpointer(run, config=tmp_path / "missing.toml")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be"])
def test_a_config_saved_on_windows_is_read(run, tmp_path, encoding):
    metric = "\u00e9\u4e2d\U0001f600"  # two, three and four bytes in UTF-8
    text = f'\ufeff[retention]\r\nkeep_last = 1\r\nkeep_best = {{ metric = "{metric}" }}\r\n'
    (tmp_path / "windows.toml").write_bytes(text.encode(encoding))
    with ckptd.Checkpointer(run, config=tmp_path / "windows.toml") as checkpointer:
        for step in (1, 2, 3):
            checkpointer.save(step, state_at(step), metrics={metric: step}, persist=True)
    assert steps_in(run) == [1, 3]


def test_a_mistake_in_the_daemons_own_config_reaches_whoever_starts_it(run, tmp_path, monkeypatch):
    (tmp_path / "bad.toml").write_text('[daemon]\nmemory_buget = "1GiB"')
    monkeypatch.setenv("CKPTD_CONFIG", str(tmp_path / "bad.toml"))
    complaint = "bad.toml, line 2: .* mean daemon.memory_budget"
    by_hand = subprocess.run([BIN / "ckptd"], capture_output=True, text=True, timeout=60)
    assert by_hand.returncode == 1
    assert re.search(complaint, by_hand.stderr)
    with pytest.raises(ckptd.Error, match=complaint):
        ckptd.Checkpointer(run)


def test_a_save_that_is_refused_leaves_the_snapshot_before_it(run, bystander):
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state_at(1))
        for step, state in [(-1, {}), (2.5, {}), (2, {"value": object()})]:
            with pytest.raises(ckptd.Error):
                checkpointer.save(step, state, persist=True)
    assert steps_in(run) == [1]


def test_ranks_that_cannot_reach_each_other_are_refused_before_they_mix_their_states(run, monkeypatch):
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    with pytest.raises(ckptd.Error, match="rank 1 of 2"):
        ckptd.Checkpointer(run)
    assert not run.exists()
    assert persist_steps(run, [1], rank=0, world_size=1)[0].step == 1


SCRIBBLER = """
import contextlib, mmap, random, warnings
warnings.simplefilter("ignore")
chance = random.Random(int(run.name))
checkpointer = ckptd.Checkpointer(run, config={"ring": {"timeout": "1s"}, "policy": {"interval": "0.01s"}})
for step in (1, 2):
    checkpointer.save(step, state_at(step, 64))
for link in list(Path("/proc/self/fd").iterdir()):
    with contextlib.suppress(FileNotFoundError):
        if "memfd:ckptd" in os.readlink(link):
            memory = mmap.mmap(int(link.name), 0)
            # The state word, the header, the counters and the description.
            for start in chance.choices([0, 24, 32, 64, 4096 + 64], k=3):
                at = (start + chance.randrange(40)) % len(memory)
                memory[at] = chance.choice([0, 1, 127, 255, chance.randrange(256)])
pause()
"""


def test_a_trainer_that_scribbles_on_its_ring_harms_only_its_own_run(tmp_path, bystander, start_trainer):
    for seed in range(12):
        trainer = start_trainer(SCRIBBLER, tmp_path / str(seed))
        trainer.next_report()
        assert any(entry["id"] == str(seed) for entry in ckpt_json("status")["runs"])
        trainer.kill()
        persist_steps(tmp_path / "healthy", [seed])
    assert_holds(ckptd.load(tmp_path / "healthy"), 11)


def test_a_client_that_floods_and_never_reads_is_cut_off(run, socket, bystander):
    status_request = frame(bytes([1, 8]))
    with connection_to(socket) as connection:
        connection.sendall(status_request)
        assert b"memory_budget" in connection.recv(1 << 16)
        with pytest.raises(ConnectionError):
            for _ in range(10_000):
                connection.sendall(1000 * status_request)
    persist_steps(run, [1])
