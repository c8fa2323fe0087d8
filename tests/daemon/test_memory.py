"""The ring, and the budget that all rings share."""

import os

import ckptd
import pytest
from programs import ckpt, ckpt_json, run_status, wait_until, with_tmpfs
from trainers import MIB, SLOW_DISK, assert_holds, persist_steps, state_at, steps_in


def test_a_state_larger_than_the_shm_mount_works(run, start_trainer):
    trainer = start_trainer(
        """
        import shutil

        checkpointer = ckptd.Checkpointer(run)
        checkpointer.save(1, state_at(1, 80 * MIB)).wait()
        pause(shutil.disk_usage("/dev/shm").total)
        """,
        launcher=with_tmpfs("/dev/shm", "64m"),  # the daemon that it starts sees the same
    )
    assert trainer.kill_at_pause() == 64 * MIB
    assert_holds(ckptd.load(run), 1, 80 * MIB)


def test_a_state_may_grow_and_shrink_between_saves(run):
    sizes = [1024, 2 * MIB, 1024, 9 * MIB, 0]
    with ckptd.Checkpointer(run) as checkpointer:
        for step, size in enumerate(sizes):
            checkpointer.save(step, state_at(step, size), persist=True)
    for step, size in enumerate(sizes):
        assert_holds(ckptd.load(run, step=step), step, size)


def test_saves_that_outrun_the_disk_are_skipped_and_counted_and_spare_the_write(run):
    with ckptd.Checkpointer(run, config={**SLOW_DISK, "ring": {"slots": 2}}) as checkpointer:
        written = checkpointer.save(1, state_at(1, 4 * MIB), persist=True)
        later = [checkpointer.save(step, state_at(step)) for step in range(2, 12)]
        skipped = [save for save in later if save.skipped]
        assert skipped
        status = run_status(run)
        assert (status["skips"], status["captures"]) == (len(skipped), 11 - len(skipped))
        with pytest.raises(ckptd.Error, match="skipped"):
            skipped[0].wait()
        written.wait()
        assert not checkpointer.save(12, state_at(12)).skipped
    assert_holds(ckptd.load(run, step=1), 1, 4 * MIB)
    assert_holds(ckptd.load(run), 12)


def test_with_three_slots_newer_snapshots_replace_older_ones_beside_the_write(run):
    with ckptd.Checkpointer(run, config=SLOW_DISK) as checkpointer:
        checkpointer.save(1, state_at(1, 2 * MIB), persist=True)
        assert not any(checkpointer.save(step, state_at(step)).skipped for step in range(2, 50))
        assert_holds(checkpointer.restore(), 49)
    assert_holds(ckptd.load(run, step=1), 1, 2 * MIB)


def test_a_slow_disk_drops_no_scheduled_step(run):
    with ckptd.Checkpointer(run, config={**SLOW_DISK, "policy": {"every": 2}}) as checkpointer:
        for step in range(1, 11):
            checkpointer.save(step, state_at(step, MIB // 4))
    assert steps_in(run) == [2, 4, 6, 8, 10]
    for step in steps_in(run):
        assert_holds(ckptd.load(run, step=step), step, MIB // 4)


def test_a_thousand_saves_leave_memory_descriptors_and_disk_blocks_flat(run, start_daemon, start_trainer):
    daemon = start_daemon()
    trainer = start_trainer("""
        import gc

        gc.disable()
        checkpointer = ckptd.Checkpointer(run, config={"policy": {"every": 4}, "retention": {"keep_last": 3}})
        for step in range(1, 1001):
            checkpointer.save(step, state_at(step), metrics={"loss": 1 / step})
            if step in (200, 1000):
                checkpointer.flush()
                pause()
    """)

    def measure():
        trainer.next_report()
        pids = (trainer.process.pid, daemon.process.pid)
        blocks = sum(path.stat().st_blocks for path in run.glob("[cp]*/**/*"))
        return (
            [resident_bytes(pid) for pid in pids],
            [len(os.listdir(f"/proc/{pid}/fd")) for pid in pids],
            blocks,
        )

    early_memory, early_descriptors, early_blocks = measure()
    trainer.go_on()
    memory, descriptors, blocks = measure()
    # Keeping each state would take 50 MiB, and a descriptor for each checkpoint 200.
    assert all(now - before < 8 * MIB for now, before in zip(memory, early_memory, strict=True))
    assert all(now - before <= 2 for now, before in zip(descriptors, early_descriptors, strict=True))
    assert blocks <= 1.1 * early_blocks
    assert steps_in(run) == [992, 996, 1000]
    ckpt("verify", run)


def resident_bytes(pid):
    with open(f"/proc/{pid}/statm") as statm:
        return int(statm.read().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def test_a_closed_runs_ring_is_freed_after_its_lifetime(run, start_daemon):
    start_daemon('[daemon]\nring_lifetime = "0.2s"')
    persist_steps(run, [1])
    wait_until(lambda: ckpt_json("status")["memory_reserved"] == 0)
    with ckptd.Checkpointer(run) as checkpointer:
        assert checkpointer.restore().source == "disk"
