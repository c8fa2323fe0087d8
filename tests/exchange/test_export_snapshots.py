"""`ckpt export --step newest` takes a live run's newest snapshot from memory."""

import itertools
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import ckptd
import numpy as np
import pytest
from programs import BIN, ckpt, ckpt_json, wait_for_slots
from safetensors.numpy import load_file
from threaded_job import on_ranks
from trainers import MIB, assert_same, noise, steps_in

QUIET = {"policy": {"every": 0, "interval": "off"}}


@pytest.fixture
def export(run, tmp_path):
    def export(*options):
        output = tmp_path / "out.safetensors"
        report = ckpt_json("export", run, output, "--overwrite", "--step", "newest", *options)
        return report, load_file(output)

    return export


def test_it_takes_the_snapshot_or_the_checkpoint_whichever_is_newer(run, export):
    def weights_at(step):
        return {"w": noise(step, 3 * MIB)}

    with ckptd.Checkpointer(run, config=QUIET) as checkpointer:
        assert "has no checkpoint" in ckpt("export", run, "out", "--step", "newest", status=1).stderr
        for step, persist in enumerate([False, True, False]):
            checkpointer.save(step, weights_at(step), persist=persist)
            checkpointer.flush()
            report, tensors = export()
            assert (report["step"], report["notes"]) == (step, [])
            assert_same(tensors, weights_at(step))
        assert steps_in(run) == [1]
        assert_same(export("--dtype", "float16")[1], {"w": weights_at(2)["w"].astype(np.float16)})
        refusal = ckpt("export", run, "out", "--step", "newest", "--average", 2, status=1)
        assert "--average" in refusal.stderr
        for name in ("newest", "latest"):
            refusal = ckpt("export", run, "out", "--step", name, "--from-rank", 1, status=1)
            assert "--from-rank must be below" in refusal.stderr
        checkpointer.save(3, {"w": weights_at(3)["w"] * np.nan})
        assert "step 3 is unhealthy" in export()[0]["notes"][0]
    ckpt("stop")
    assert export()[0]["step"] == 3


def test_the_ranks_shards_and_replicas_are_joined(run, export):
    whole = {"rows": noise(1, 2 * MIB), "replica": noise(2, 4 * MIB), "small": noise(3, 64)}
    together = threading.Barrier(2, timeout=60)

    def train(rank):
        rows = ckptd.Shard(np.split(whole["rows"], 2)[rank], [MIB // 2], [rank * MIB // 4])
        with ckptd.Checkpointer(run, rank=rank, world_size=2, config=QUIET) as checkpointer:
            checkpointer.save(1, {**whole, "rows": rows})
            together.wait()
            exported = export() if rank == 0 else None
            assert not steps_in(run)
            together.wait()
            return exported

    report, tensors = on_ranks(2, train)[0]
    assert report["notes"] == []
    assert_same(tensors, whole)


@pytest.mark.parametrize(("ranks", "slots"), [(2, 3), (1, 2)])
def test_beside_a_job_that_does_nothing_but_save_it_writes_one_step_or_nothing(run, tmp_path, ranks, slots):
    """With two slots the job has none to spare, so the export may well lose each try."""
    output = tmp_path / "out" / "now.safetensors"
    output.parent.mkdir()
    command = [BIN / "ckpt", "export", run, output, "--step", "newest"]
    has_ring, is_over, has_exported = threading.Event(), threading.Event(), threading.Event()
    together = threading.Barrier(ranks, lambda: has_exported.is_set() and is_over.set(), timeout=60)

    def train(rank):
        rows = np.zeros(MIB, np.int32)
        config = {**QUIET, "ring": {"slots": slots}}
        with ckptd.Checkpointer(run, rank=rank, world_size=ranks, config=config) as checkpointer:
            for step in itertools.takewhile(lambda _: not is_over.is_set(), itertools.count(1)):
                rows[:] = step
                checkpointer.save(step, {"rows": ckptd.Shard(rows, [ranks * MIB], [rank * MIB])})
                together.wait()
                if step == 8:
                    has_ring.set()

    with ThreadPoolExecutor() as threads:
        job = threads.submit(on_ranks, ranks, train)
        try:
            assert has_ring.wait(60)
            wait_for_slots(slots)
            result = subprocess.run(command, capture_output=True, text=True, timeout=120)
        finally:
            has_exported.set()
        job.result()
    if slots == 2 and result.returncode != 0:
        assert "the trainer replaced the snapshot" in result.stderr and not list(output.parent.iterdir())
    else:
        assert result.returncode == 0, result.stderr
        (step,) = np.unique(load_file(output)["rows"])
        assert f"exported step {step}," in result.stdout


def test_python_exports_a_snapshot_too(run, tmp_path):
    with ckptd.Checkpointer(run, config=QUIET) as checkpointer:
        checkpointer.save(1, {"w": noise(1, 64)})
        ckptd.export_checkpoint(run, tmp_path / "out.safetensors", step="newest")
    assert_same(load_file(tmp_path / "out.safetensors"), {"w": noise(1, 64)})
