"""`ckpt selftest`."""

import subprocess
import sys

import pytest
import torch
from programs import ckpt, ckpt_json

# Every restore from memory gets one bit wrong.
FLIP = 'into["model"][0].weight.detach().view(torch.int32)[0, 0] ^= 1'
FLIP_A_BIT = f"""
import ckptd, torch
restore = ckptd.Checkpointer.restore
def wrong(self, into):
    resumed = restore(self, into)
    {FLIP}
    return resumed
ckptd.Checkpointer.restore = wrong
"""


def test_it_passes_in_each_mode_and_leaves_nothing_behind(tmp_path, socket):
    (tmp_path / "here").mkdir()
    results = ckpt_json("selftest", tmp_path / "here")
    on_gpu = (
        [("cuda", mode) for mode in ("blocking", "overlap", "device")] if torch.cuda.is_available() else []
    )
    assert [(each["device"], each["capture"]) for each in results] == [
        ("cpu", "blocking"),
        ("cpu", "overlap"),
        *on_gpu,
    ]
    assert all(
        each["fault"] is None and each["state_bytes"] > 1e7 and "lost_seconds" in each for each in results
    )
    assert not list((tmp_path / "here").iterdir()) and not socket.exists()


@pytest.mark.soak
def test_it_notices_one_wrong_bit(tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(FLIP_A_BIT)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    assert "FAILED  cpu  blocking  the resumed state differs" in ckpt("selftest", tmp_path, status=1).stdout


def test_without_pytorch_it_resumes_plain_bytes_and_notices_a_wrong_one(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    hide = "import sys; sys.modules.update(torch=None, numpy=None)\n"
    (tmp_path / "sitecustomize.py").write_text(hide)
    passed, note = ckpt("selftest", tmp_path).stdout.splitlines()
    assert passed.startswith("ok      cpu  blocking  resumed bit for bit") and "no PyTorch" in note

    spoil = FLIP_A_BIT.replace(", torch", "").replace(FLIP, 'into["weights"] += b"!"')
    (tmp_path / "sitecustomize.py").write_text(hide + spoil)
    assert "the resumed state differs" in ckpt("selftest", tmp_path, status=1).stdout


def test_it_says_what_it_lacks(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    assert (
        "needs the package ckptd"
        in ckpt("selftest", "--python", tmp_path / "bare/bin/python", status=1).stderr
    )
    assert "cannot start" in ckpt("selftest", "--python", tmp_path / "none", status=1).stderr
    assert "Name another directory" in ckpt("selftest", tmp_path / "none", status=1).stderr
