"""A fine-tune of a real pretrained model, which it downloads, is fed poisoned batches."""

import os
import subprocess
import sys

import ckptd
import pytest
from adapter_jobs import digest
from programs import ROOT, ckpt_json


@pytest.mark.soak
@pytest.mark.parametrize("ranks", [1, 2])
def test_it_rolls_back_by_itself_and_ends_as_a_run_that_skipped_them(tmp_path, ranks):
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    environment = {**os.environ, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}

    def weights_after(option):
        run = tmp_path / option
        script = [ROOT / "examples/rollback/train.py", run, "--steps=24", f"--{option}", "16", "17"]
        command = [sys.executable, *(torchrun if ranks > 1 else []), *script]
        printed = subprocess.check_output(command, env=environment, text=True)
        assert "skipped the batches [16, 17]" in printed
        return digest(ckptd.load(run, keys=["model"]).state["model"]), len(
            ckpt_json("report", run)["attempts"]
        )

    (poisoned, attempts), (clean, one) = weights_after("poison"), weights_after("skip")
    assert (poisoned, attempts, one) == (clean, 3, 1)
