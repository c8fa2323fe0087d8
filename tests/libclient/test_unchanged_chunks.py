"""Snapshots share the chunks that have not changed."""

import threading
from pathlib import Path

import ckptd
import numpy as np
import pytest
import torch
from programs import ckpt, ckpt_json, run_status, wait_until
from trainers import MIB, SLOW_DISK, assert_same, noise

TABLE = 64 * MIB


def change_rows(table, step):
    """2% of them, each step the next ones."""
    rows = len(table) // 50
    table[step % 50 * rows :][:rows] = step


def ring_shrinks_to(run, share):
    return wait_until(lambda: run_status(run)["ring_bytes"] <= share * TABLE)


def test_a_table_is_held_about_once_within_ten_saves_and_again_after_it_has_changed_wholly(run):
    state = {"table": noise(0, TABLE)}
    with ckptd.Checkpointer(run) as checkpointer:
        for first in (10, 30):
            for step in range(first, first + 10):
                change_rows(state["table"], step)
                checkpointer.save(step, state)
                run_status(run)  # the daemon keeps pace
            ring_shrinks_to(run, 1.35)
            assert run_status(run)["copied_bytes"] <= 3 * MIB
            assert_same(checkpointer.restore().state, state)
            for step in range(first + 10, first + 14):
                state["table"] += 1
                assert not checkpointer.save(step, state).skipped
            assert_same(checkpointer.restore().state, state)
            wait_until(lambda: run_status(run)["ring_bytes"] >= 3 * TABLE)
    assert_same(ckptd.load(run).state, state)


@pytest.mark.parametrize("way", ["data", "numpy"])
def test_a_write_that_leaves_no_trace_in_pytorch_is_noticed(run, way):
    model = torch.nn.Linear(1024, 1024).requires_grad_(False)
    with ckptd.Checkpointer(run) as checkpointer:
        for step in range(5):
            checkpointer.save(step, {"model": model})
        assert run_status(run)["copied_bytes"] == 0
        (model.weight.data if way == "data" else model.weight.numpy())[700, 700] = 5
        checkpointer.save(5, {"model": model})
        assert run_status(run)["copied_bytes"] == MIB
        assert torch.equal(checkpointer.restore().state["model"]["weight"], model.weight)
        assert checkpointer.restore(step=4).state["model"]["weight"][700, 700] != 5


def test_a_snapshot_that_waits_for_a_slow_disk_keeps_its_chunks_and_costs_no_later_one(run):
    state = {"table": noise(0, 4 * MIB)}
    with ckptd.Checkpointer(run, config=SLOW_DISK) as checkpointer:
        for step in range(1, 80):
            change_rows(state["table"], 13 * step)
            if step == 12:
                written = {"table": state["table"].copy()}
            assert not checkpointer.save(step, state, persist=step == 12).skipped
        assert_same(checkpointer.restore().state, state)
    assert_same(ckptd.load(run, step=12).state, written)


def test_a_resumed_trainer_shares_the_chunks_that_the_last_one_left(run, start_trainer):
    start_trainer(f"""
        checkpointer = ckptd.Checkpointer(run)
        state = {{"table": noise(0, {TABLE})}}
        for step in range(10):
            checkpointer.save(step, state)
        pause()
    """).kill_at_pause()
    state = {"table": np.zeros(TABLE // 4, np.float32)}
    with ckptd.Checkpointer(run) as checkpointer:
        assert checkpointer.restore(state).source == "memory"
        state["table"][0] = 1
        checkpointer.save(10, state)
        assert run_status(run)["copied_bytes"] == MIB
    assert_same(ckptd.load(run).state, state)


def test_a_state_that_keeps_growing_needs_few_descriptors(run, start_daemon):
    daemon = start_daemon()
    arrays = []
    with ckptd.Checkpointer(run) as checkpointer:
        for step in range(300):
            arrays.append(
                noise(step, 4096 + sum(array.nbytes for array in arrays) // 40 // 4 * 4 % (MIB // 2))
            )
            checkpointer.save(step, arrays)
        assert all(map(np.array_equal, checkpointer.restore().state, arrays))
        assert len(list(Path(f"/proc/{daemon.process.pid}/fd").iterdir())) < 150
        assert run_status(run)["ring_bytes"] < 1.5 * sum(array.nbytes for array in arrays)


def test_a_buffer_that_another_thread_keeps_writing_is_stored_readably(run):
    buffer, stop = np.zeros(8 * MIB, np.uint8), threading.Event()

    def collect():
        while not stop.is_set():
            buffer[MIB // 2 : MIB] += 1

    with ckptd.Checkpointer(run) as checkpointer:
        (collector := threading.Thread(target=collect)).start()
        try:
            for step in range(20):
                checkpointer.save(step, {"buffer": buffer}, persist=True).wait()
        finally:
            stop.set()
            collector.join()
    ckpt("verify", run)


@pytest.mark.parametrize("waits_late", [False, True])
def test_a_shared_chunk_that_is_overwritten_in_the_ring_is_not_stored_and_is_copied_anew(run, waits_late):
    state = {"frozen": np.full(MIB, 7, np.uint8)}
    with ckptd.Checkpointer(run) as checkpointer:
        for step in range(6):
            checkpointer.save(step, state)
        for link in Path(f"/proc/{ckpt_json('status')['pid']}/fd").iterdir():
            if "ckptd-slot-data" in str(link.resolve()):
                np.memmap(link, np.uint8, "r+")[4096:] = 0
        with pytest.raises(ckptd.Error, match='"frozen" was overwritten in shared memory'):
            saved = checkpointer.save(6, state, persist=True)  # a quick daemon makes this raise already
            wait_until(lambda: not waits_late or run_status(run)["error"])
            saved.wait()
        with pytest.raises(ckptd.CorruptCheckpoint, match="no whole checkpoint"):
            checkpointer.restore()
        checkpointer.save(7, state, persist=True).wait()
    assert_same(ckptd.load(run).state, state)
    ckpt("verify", run)
