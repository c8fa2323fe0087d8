"""ckptd under a real Ray cluster, which has a network of its own. ray_training.py has the job."""

import json
import os
import subprocess
import sys
from pathlib import Path

import ckptd
import pytest
from adapter_jobs import ON_CPU, assert_sharded, digest
from programs import ROOT
from trainers import steps_in

# Ray listens on every interface, and asks the cloud's metadata server where it runs.
ALONE = [
    "unshare",
    "--net",
    "--map-current-user",
    "--keep-caps",
    "sh",
    "-c",
    'ip link set lo up && exec "$@"',
    "sh",
]


def test_restarted_workers_resume_from_memory_and_ray_keeps_its_checkpoints(run):
    if subprocess.run([*ALONE, "true"], capture_output=True).returncode:
        pytest.skip("it needs a network namespace")
    run.mkdir()
    paths = os.pathsep.join(str(ROOT / path) for path in ("tests/support", "examples/ray"))
    quick = {
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # or the other tests starve its workers
        "RAY_TRAIN_HEALTH_CHECK_INTERVAL_S": "0.1",
        "OMP_NUM_THREADS": "1",
    }
    command = [*ALONE, sys.executable, ROOT / "tests/support/ray_training.py", run]
    subprocess.run(
        command, env={**os.environ, **ON_CPU, **quick, "PYTHONPATH": paths}, check=True, timeout=600
    )

    last, resumed, weights = json.loads((run / "result").read_text())
    assert resumed == {"step": 6, "source": "memory"} and weights["ours"] == weights["unbroken"]
    folders = sorted(run.glob("job/checkpoint_0*"))
    assert [path.name[:17] for path in folders] == ["checkpoint_000012", "checkpoint_000016"]
    assert Path(last) == folders[-1] and os.listdir(last) == ["ckptd.json"]
    assert 4 not in steps_in(run / "job/_ckptd") and steps_in(run / "job/_ckptd")[-2:] == [12, 16]
    assert_sharded(run / "job/_ckptd", "model/0.weight")
    assert digest(ckptd.load(run / "job/_ckptd", keys=["model"]).state["model"]) == weights["ours"]
