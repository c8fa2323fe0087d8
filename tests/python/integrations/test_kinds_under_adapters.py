"""Tensor subclasses and configs pass through the adapters without a pickle."""

import pytest
import torch.distributed.checkpoint as dcp
from ckptd.integrations._kit import open_runs
from ckptd.integrations.dcp import StorageReader, StorageWriter
from ckptd.integrations.lightning import CheckpointIO
from omegaconf import OmegaConf
from resuming import Scaled, ScaledLinear
from trees import assert_same

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(autouse=True)
def close_the_run(run, socket):
    yield
    open_runs.close(run)


def make(beta):
    config = OmegaConf.create({"betas": [beta, 0.9]})
    return {"state_dict": ScaledLinear().state_dict(), "moment": Scaled.random(3), "betas": config.betas}


def assert_alike(new, old):
    assert_same(new["betas"], old["betas"])
    for a, b in [(new["moment"], old["moment"]), (new["state_dict"]["weight"], old["state_dict"]["weight"])]:
        assert_same([a.codes, a.scale], [b.codes, b.scale])


def test_under_dcp(run):
    old, new = make(0.1), make(0.2)
    dcp.save(old, storage_writer=StorageWriter(run))
    dcp.load(new, storage_reader=StorageReader(run))
    assert_alike(new, old)


def test_under_lightning(run):
    old, plugin = make(0.1), CheckpointIO(run)
    plugin.save_checkpoint({**old, "global_step": 1}, run / "last.ckpt")
    plugin.teardown()
    assert_alike(plugin.load_checkpoint(run / "last.ckpt", weights_only=True), old)
