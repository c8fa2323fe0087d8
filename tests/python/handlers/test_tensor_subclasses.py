"""Tensor subclasses that are made of other tensors."""

import subprocess
import sys

import ckptd
import pytest
import torch
from resuming import Holder, Scaled, ScaledLinear, mlp, resumed, take_step
from torchao.optim import AdamW4bit, AdamW8bit
from trees import assert_same, round_trip, store

WIDTH = 64  # torchao quantizes the moments of 4,096 elements or more


def test_inner_tensors_are_filled_in_place_and_the_context_comes_back(run):
    old, new = Scaled.random(3, 4), Scaled.random(3, 4)
    for tree in round_trip(run, [old]):
        assert_same([tree[0].codes, tree[0].scale], [old.codes, old.scale])
    address = new.codes.data_ptr()
    assert ckptd.load(run, [new]).state[0] is new
    assert (new.codes.data_ptr(), torch.equal(new.dense(), old.dense())) == (address, True)
    assert resumed(run, Holder(w=old), Holder(w=Scaled.random(5))).state.parts["w"].shape == (3, 4)


@pytest.mark.parametrize("device", ["cpu", "meta"])
def test_a_modules_parameter_may_be_one(run, device):
    old, new = ScaledLinear(), ScaledLinear()
    new.bias = torch.nn.Parameter(new.bias.to(device))
    new.weight = weight = torch.nn.Parameter(Scaled(new.weight.codes.to(device), 0.0), requires_grad=False)
    resumed(run, old, new)
    assert new.weight is weight and isinstance(weight, torch.nn.Parameter)
    assert_same(new(torch.eye(4)), old(torch.eye(4)))


def test_another_shape_is_a_mismatch_and_is_left_whole(run):
    new = ScaledLinear(5)
    before = new.weight.dense()
    with pytest.raises(ckptd.StateMismatch, match="weight/tensors/codes"):
        resumed(run, ScaledLinear(), new)
    with pytest.warns(UserWarning, match="not restored"):
        ckptd.load(run, new, strict=False)
    assert_same(new.weight.dense(), before)


def test_one_whose_class_is_not_imported_is_refused_by_name(run):
    store(run, {"w": Scaled.random(2)})
    program = f"import ckptd; ckptd.load({str(run)!r})"
    result = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True)
    assert "\"w\": its tensor subclass 'resuming:Scaled' is not imported" in result.stderr


@pytest.mark.filterwarnings("ignore:.*nested")
def test_a_jagged_tensor_comes_back(run):
    rows = [torch.randn(2, 3), torch.randn(4, 3)]
    for tree in round_trip(run, torch.nested.nested_tensor(rows, layout=torch.jagged)):
        assert_same(list(tree.unbind()), rows)


@pytest.mark.parametrize("kind", [AdamW8bit, AdamW4bit])
@pytest.mark.parametrize("steps", [0, 1])
def test_quantized_moments_resume_exactly(run, kind, steps):
    def train(job, steps):
        with torch.compiler.set_stance("force_eager"):
            for _ in range(steps):
                take_step(**job, width=WIDTH)
        return job

    def make(steps):
        model = mlp(WIDTH)
        return train({"model": model, "optimizer": kind(model.parameters(), lr=0.01)}, steps)

    old = make(2)
    assert type(old["optimizer"].state[old["model"][0].weight]["exp_avg"]) is not torch.Tensor
    new = resumed(run, old, make(steps)).state
    assert_same(train(new, 2)["model"].state_dict(), train(old, 2)["model"].state_dict())


SHARDED = """
from resuming import *
from torch.distributed.fsdp import fully_shard
from torch.distributed.checkpoint import state_dict as states
from torchao.optim import AdamW8bit
from ckptd.integrations.dcp import StorageReader, StorageWriter
import torch.distributed.checkpoint as dcp
torch.compiler.set_stance("force_eager")

def make(seed, steps, device="cpu"):
    torch.manual_seed(seed)
    with torch.device(device):
        model = fully_shard(mlp(128))
    return train({"model": model, "optimizer": AdamW8bit(model.parameters(), lr=0.01)}, steps)

def train(job, steps):
    for _ in range(steps):
        take_step(**job, width=128)
    return job

def weights(job):
    return [parameter.full_tensor().tolist() for parameter in train(job, 2)["model"].parameters()]

def for_dcp(job):
    return dict(zip(job, states.get_state_dict(*job.values())))

old = make(0, 2)
assert type(old["optimizer"].state[old["model"][0].weight]["exp_avg"].to_local()) is not torch.Tensor
jobs = [make(1, 0), make(1, 1), make(1, 0, "meta"), make(1, 0)]
with ckptd.Checkpointer(run) as checkpointer:
    checkpointer.save(1, old)
    for job in jobs[:3]:
        checkpointer.restore(job)
dcp.save(for_dcp(old), storage_writer=StorageWriter(run / ".." / "dcp"))
loaded = for_dcp(jobs[3])
dcp.load(loaded, storage_reader=StorageReader(run / ".." / "dcp"))
parts = {"model_state_dict": loaded["model"], "optim_state_dict": loaded["optimizer"]}
states.set_state_dict(*jobs[3].values(), **parts)
expected = weights(old)
report(same=[weights(job) == expected for job in jobs])
"""


def test_sharded_quantized_moments_resume_on_their_layout_and_are_refused_on_another(run, start_job):
    assert start_job(2, SHARDED).wait() == [{"same": [True] * 4}] * 2
    model = mlp(128)
    with pytest.raises(ckptd.Error, match="cannot be resharded"):
        ckptd.load(run, {"model": model, "optimizer": AdamW8bit(model.parameters())})
