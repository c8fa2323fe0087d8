"""What the adapters take from their frameworks without a public hook. A failure here means that one moved."""

import importlib.metadata
import inspect
import io
import re
import threading
from pathlib import Path

import ckptd
import pytest
import torch
import torch.distributed.checkpoint as dcp
from ckptd.integrations._kit import versions
from ckptd.integrations.dcp import _compat as dcp_compat
from ckptd.integrations.lightning import _compat as lightning_compat
from lightning.pytorch import Trainer
from lightning.pytorch.strategies import ModelParallelStrategy
from torch.distributed.checkpoint.staging import AsyncStager


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_async_save_has_its_future_when_it_calls_the_stager_on_the_callers_thread(tmp_path):
    seen = []

    class Stager(AsyncStager):
        def stage(self, state_dict):
            return state_dict

        def synchronize_staging(self):
            seen.append((dcp_compat.future_of_async_save(), threading.current_thread()))

    future = dcp.async_save({"n": 1}, checkpoint_id=tmp_path / "stock", async_stager=Stager())
    future.result()
    assert seen == [(future, threading.current_thread())]


def load_call():
    return tuple(lightning_compat.current_torch_load())


class Probe:
    def __reduce__(self):
        return load_call, ()


def test_a_pickle_finds_the_arguments_of_torch_load(tmp_path):
    path = tmp_path / "probe.pt"
    torch.save(Probe(), path)
    assert torch.load(path, "meta", weights_only=False) == (path, "meta", False)
    assert torch.load(io.BytesIO(path.read_bytes()), weights_only=False) == (None, None, False)
    with torch.serialization.safe_globals([load_call]), path.open("rb") as file:
        assert torch.load(file) == (path, None, True)


@pytest.mark.parametrize("sharded", [False, True])
def test_lightnings_strategy_says_whether_it_saves_shards(sharded):
    assert (
        lightning_compat.saves_shards(ModelParallelStrategy(save_distributed_checkpoint=sharded)) is sharded
    )


@pytest.mark.filterwarnings("ignore:::lightning")
def test_the_file_that_lightning_saves_for_a_requeue_is_recognised(tmp_path):
    name = Trainer(accelerator="cpu", logger=False)._checkpoint_connector.hpc_save_path(tmp_path)
    assert lightning_compat.is_for_requeue(tmp_path / name)


def named_parameters(function):
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


def test_the_stock_trainer_still_has_and_calls_every_method_that_is_overridden():
    import transformers
    from ckptd.integrations.transformers import Trainer, _compat

    source = inspect.getsource(transformers.Trainer)
    overrides = {name: value for name, value in vars(Trainer).items() if inspect.isfunction(value)}
    assert "_save_checkpoint" in overrides
    for name, override in overrides.items():
        if name in _compat.STAGES_OF_LOOP and not _compat.HAS_STAGES:
            continue
        ours = named_parameters(override)
        assert named_parameters(getattr(transformers.Trainer, name))[: len(ours)] == ours, name
        assert not name.startswith("_") or re.search(rf"self\.{name}\b", source), name


def test_the_stock_trainer_and_the_trackers_still_set_the_private_attributes_that_are_used():
    import transformers
    from ckptd.integrations.transformers import _compat
    from transformers.integrations import integration_utils

    of_trainer = set(re.findall(r"\btrainer\.(_\w+)", inspect.getsource(_compat)))
    assert "_tr_loss" in of_trainer
    for owner, names in [(transformers.Trainer, of_trainer), (integration_utils, _compat.UPLOAD_SWITCHES)]:
        source = inspect.getsource(owner)
        assert [name for name in names if not re.search(rf"self\.{name}(: .+)? = ", source)] == []


@pytest.mark.parametrize(
    "adapter", ["accelerate", "dcp", "deepspeed", "lightning", "ray", "torchtitan", "transformers"]
)
def test_each_adapter_asks_for_the_versions_that_its_extra_declares(adapter, monkeypatch):
    """The check comes before any import of the framework."""
    declared = [
        each for each in importlib.metadata.requires("ckptd") if re.search(f"extra == .{adapter}.", each)
    ]
    oldest = dict(re.match(r"(\w+)[^>]*>= ?([\d.]+)", each).groups() for each in declared)
    source = (Path(ckptd.__file__).parent / "integrations" / adapter / "__init__.py").read_text()
    assert oldest
    for package, needed in oldest.items():
        monkeypatch.setattr(importlib.metadata, "version", (oldest | {package: "0.3.9+cpu"}).get)
        with pytest.raises(ImportError, match=f"works with {package} {needed} and later, and 0.3.9"):
            exec(source, {"__name__": f"ckptd.integrations.{adapter}"})
        monkeypatch.setattr(importlib.metadata, "version", {package: "100.0.dev0"}.get)
        versions.require(adapter, **{package: needed})
