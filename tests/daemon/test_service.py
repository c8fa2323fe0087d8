"""Reloads, limits and metrics of a daemon that stays up."""

import signal
import socket as sockets
import time
import urllib.error
import urllib.request
from pathlib import Path

import ckptd
import pytest
from monitoring import UNWRITABLE, fetch, scrape
from programs import ckpt, ckpt_json, delete_tree, run_status, wait_until
from trainers import MIB, assert_holds, history, persist_steps, state_at, steps_in


def reload(daemon, config):
    count = daemon.log.read_text().count("reload")
    daemon.socket.with_suffix(".toml").write_text(config)
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: daemon.log.read_text().count("reload") > count)


def rings():
    return [Path(run["path"]).name for run in ckpt_json("status")["runs"] if run["slots"]]


def test_a_reload_reaches_a_live_run_below_its_own_config(run, start_daemon):
    daemon = start_daemon("retention.keep_last = 9")
    with ckptd.Checkpointer(run, config={"retention": {"keep_every": 2}}) as checkpointer:
        for step in range(1, 5):
            checkpointer.save(step, state_at(step), persist=True).wait()
        reload(daemon, 'daemon.memory_budget = "64MiB"\nretention = { keep_last = 1, keep_every = 3 }')
        checkpointer.save(5, state_at(5), persist=True)
    assert steps_in(run) == [2, 4, 5]
    assert ckpt_json("status")["memory_budget"] == 64 * MIB


def test_a_bad_reload_keeps_the_whole_old_config_and_says_so_until_a_good_one(start_daemon):
    daemon = start_daemon('daemon.memory_budget = "64MiB"')
    reload(daemon, 'daemon.memory_budget = "1GiB"\nring.slot = 2')
    assert ckpt_json("status")["memory_budget"] == 64 * MIB
    assert "line 2: ring.slot is not a known key" in ckpt("status").stdout
    reload(daemon, "")
    assert ckpt_json("status")["config_error"] is None


def test_the_daemons_write_cap_holds_for_all_runs_together(tmp_path, start_daemon):
    start_daemon('daemon.max_write_rate = "4MiB/s"\nstorage.compression = "off"')
    with ckptd.Checkpointer(tmp_path / "a") as a, ckptd.Checkpointer(tmp_path / "b") as b:
        started = time.monotonic()
        for save in [each.save(1, state_at(1, 2 * MIB), persist=True) for each in (a, b)]:
            save.wait()
        assert time.monotonic() - started > 0.9  # a slow machine only adds to it


@pytest.mark.parametrize("limit", ['ring_lifetime = "0.01s"', 'min_free_memory = "100%"'])
def test_only_a_departed_jobs_durable_ring_is_freed(tmp_path, start_daemon, start_trainer, limit):
    daemon = start_daemon()
    start_trainer(UNWRITABLE, run=tmp_path / "owed").kill_at_pause()
    persist_steps(tmp_path / "durable", [1])
    with ckptd.Checkpointer(tmp_path / "live") as live:
        live.save(1, state_at(1))
        assert sorted(rings()) == ["durable", "live", "owed"]
        reload(daemon, f"daemon.{limit}")
        wait_until(lambda: "durable" not in rings() and run_status(tmp_path / "owed")["error"])
        assert sorted(rings()) == ["live", "owed"]
    (tmp_path / "owed/packs").unlink()
    (tmp_path / "owed/packs").mkdir()
    wait_until(lambda: rings() == [])
    assert_holds(ckptd.load(tmp_path / "owed"), 1)


def test_a_ring_that_cannot_be_written_is_freed_once_its_run_is_gone(run, start_daemon, start_trainer):
    start_daemon('daemon.ring_lifetime = "0.01s"')
    start_trainer(UNWRITABLE).kill_at_pause()
    wait_until(lambda: run_status(run)["error"])
    delete_tree(run)
    wait_until(lambda: rings() == [])
    assert not run.exists()


def test_a_ring_that_cannot_be_written_is_freed_once_a_newer_attempt_has_a_checkpoint(
    run, socket, start_daemon, start_trainer, monkeypatch
):
    start_daemon('daemon.ring_lifetime = "0.01s"')
    script = """
        checkpointer = ckptd.Checkpointer(run)
        checkpointer.save(1, state_at(1))
        (run / "checkpoints/0001-000000001").touch()  # in the way of this checkpoint alone
        pause()
    """
    start_trainer(script).kill_at_pause()
    wait_until(lambda: run_status(run)["error"])
    with monkeypatch.context() as elsewhere:
        elsewhere.setenv("CKPTD_SOCKET", str(start_daemon(socket=socket.with_name("other.sock")).socket))
        persist_steps(run, [2])
    wait_until(lambda: rings() == [])
    assert_holds(ckptd.load(run), 2)


def listening(daemon):
    """The daemon's TCP addresses, as the kernel spells them."""
    own = {fd.readlink().name for fd in Path(f"/proc/{daemon.process.pid}/fd").iterdir()}
    rows = [row.split() for row in Path("/proc/net/tcp").read_text().splitlines()[1:]]
    return [row[1] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own]


def test_metrics_are_off_by_default_on_loopback_only_and_follow_a_reload(start_daemon, port):
    daemon = start_daemon()
    assert listening(daemon) == []
    reload(daemon, f"daemon.metrics_port = {port}")
    assert listening(daemon) == [f"0100007F:{port:04X}"]
    reload(daemon, "")
    assert listening(daemon) == []


def test_metrics_count_what_happened_and_keep_a_label_whole(run, start_daemon, port):
    start_daemon(f"daemon.metrics_port = {port}")
    with ckptd.Checkpointer(run, run_id='a"} 1\\\nb') as checkpointer:
        for step in (1, 2):
            checkpointer.save(step, state_at(step), persist=True).wait()
        checkpointer.save(3, state_at(3))
        samples, infos, now = scrape(port), history(run), time.time()
        (run / "packs").rename(run / "aside")
        (run / "packs").touch()
        ckpt("persist", status=1)
        assert scrape(port)["write_failures_total"].value >= 2
        (run / "packs").unlink()
        (run / "aside").rename(run / "packs")
        ckpt("persist")
    value = {name: sample.value for name, sample in samples.items()}
    assert samples["skips_total"].labels == {"run": 'a"} 1\\\\x0ab', "path": str(run), "rank": "0"}
    counts = ["captures_total", "skips_total", "writes_total", "write_failures_total"]
    assert [value[name] for name in [*counts, "captured_step", "durable_step"]] == [3, 0, 2, 0, 3, 2]
    assert value["raw_bytes_total"] == sum(info.raw_bytes for info in infos)
    assert value["written_bytes_total"] == sum(info.written_bytes for info in infos)
    assert 0 < value["durable_age_seconds"] <= now - infos[1].time
    assert 1 << 17 <= value["ring_bytes"] <= value["memory_reserved_bytes"]
    assert (
        min(value[name] for name in ("stall_seconds", "write_seconds_total", "write_rate_bytes_per_second"))
        > 0
    )


def test_idle_and_malformed_requests_hold_up_no_scrape(start_daemon, port):
    start_daemon(f"daemon.metrics_port = {port}")
    others = [sockets.create_connection(("127.0.0.1", port)) for _ in range(40)]
    others[-1].sendall(b"\xff" * 20_000)
    assert "memory_budget_bytes" in scrape(port)
    with pytest.raises(urllib.error.HTTPError, match="404"):
        fetch(port, "/")
    for other in others:
        other.close()


def test_a_port_that_is_taken_costs_the_metrics_and_no_checkpoint(run, start_daemon):
    with sockets.create_server(("127.0.0.1", 0)) as taken:
        daemon = start_daemon(f"daemon.metrics_port = {taken.getsockname()[1]}")
        persist_steps(run, [1])
    assert "Address already in use" in daemon.log.read_text()
    assert steps_in(run) == [1]
