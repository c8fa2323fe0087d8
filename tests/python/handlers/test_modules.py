"""Modules that change shape as they load, have no memory yet, are wrapped, or keep their values elsewhere."""

from collections import OrderedDict

import ckptd
import pytest
import torch
from resuming import Holder, Queue, frozen_copy, mlp, resumed, take_step
from torch import nn
from torch.ao import quantization
from trees import assert_same, round_trip, store

X = torch.linspace(-1, 1, 12).reshape(3, 4)
pytestmark = pytest.mark.filterwarnings(
    "ignore::DeprecationWarning", "ignore:.*quant", "ignore:.*reduce_range"
)


class Doubling(nn.Linear):
    """Version 1 stored half of its weight."""

    _version = 2

    def _load_from_state_dict(self, state, prefix, versions, *arguments):
        if versions.get("version", 1) < 2:
            state[prefix + "weight"] = 2 * state[prefix + "weight"]
        super()._load_from_state_dict(state, prefix, versions, *arguments)


def test_a_state_dict_keeps_its_metadata_by_every_route(run, tmp_path):
    model = nn.Sequential(Doubling(4, 4), nn.ReLU(), nn.utils.spectral_norm(nn.Linear(4, 4)))
    expected = model.state_dict()._metadata
    for tree in round_trip(run, {"model": model, "dict": model.state_dict()}):
        assert tree["model"]._metadata == tree["dict"]._metadata == expected
    into = {"model": OrderedDict(model.state_dict()), "dict": None}
    assert ckptd.load(run, into).state["model"]._metadata == expected
    holder = resumed(run, Holder(inner=model.state_dict()), Holder(inner=None)).state
    assert holder.parts["inner"]._metadata == expected

    torch.save({"model": model.state_dict()}, tmp_path / "model.pt")
    ckptd.import_checkpoint(tmp_path / "imported", tmp_path / "model.pt")
    assert ckptd.load(tmp_path / "imported").state["model"]._metadata == expected


def test_a_loader_sees_the_version_that_was_saved_but_only_for_what_is_loaded(run):
    old = nn.Sequential(nn.Linear(4, 4))
    assert_same(resumed(run, old, nn.Sequential(Doubling(4, 4))).state[0].weight.data, 2 * old[0].weight.data)
    new = nn.Sequential(Doubling(4, 4))
    own = new[0].weight.detach().clone()
    ckptd.load(run, new, keys=["0.bias"])
    assert_same([new[0].weight.data, new[0].bias], [own, old[0].bias])


def test_metadata_that_json_cannot_hold_is_reported(run):
    state = nn.Linear(1, 1).state_dict()
    state._metadata[""]["odd"] = {1}
    with pytest.warns(UserWarning, match="a set in a state dict's _metadata"):
        store(run, state)


def test_dynamically_quantized_modules_load_from_a_new_tree(run):
    old, new = (quantization.quantize_dynamic(mlp()) for _ in range(2))
    store(run, old)
    new.load_state_dict(ckptd.load(run).state)
    assert_same(new(X), old(X))


def observed():
    model = mlp()
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


class Hooked(Queue):
    """Its hook closes over it, so that no copy can stand in for it."""

    _load_from_state_dict = nn.Module._load_from_state_dict

    def __init__(self):
        super().__init__()
        self.register_load_state_dict_pre_hook(
            lambda _, state, prefix, *rest: setattr(self, "seen", state[prefix + "seen"].clone())
        )


class Counting(Queue):
    """Its loader reads values."""

    def _load_from_state_dict(self, state, prefix, *arguments):
        self.total = state[prefix + "seen"].sum().item()
        super()._load_from_state_dict(state, prefix, *arguments)


@pytest.mark.parametrize(
    "make",
    [observed, Queue, Hooked, Counting, lambda: nn.Sequential(torch.compile(Queue(), backend="eager"))],
)
@pytest.mark.parametrize("wrap", [lambda model: model, ckptd.Trainable])
def test_buffers_that_a_module_resizes_as_it_loads_come_back(run, make, wrap):
    old, new = make(), make()
    with torch.compiler.set_stance("force_eager"):
        old(X)
        resumed(run, {"model": wrap(old)}, {"model": wrap(new)})
        assert_same(new.state_dict(), old.state_dict())
        assert_same(new(X), old(X))


def test_a_loader_that_does_not_resize_still_gives_a_mismatch_before_any_change(run):
    old, new = (nn.Sequential(Queue(), nn.BatchNorm1d(width, affine=False)) for width in (4, 5))
    old(X)
    before = frozen_copy(new)
    with pytest.raises(ckptd.StateMismatch) as raised:
        resumed(run, old, new)
    assert [line.split()[0] for line in raised.value.differences] == ['"1.running_mean"', '"1.running_var"']
    assert_same(new.state_dict(), before)
    with pytest.warns(UserWarning, match="running_mean"):
        ckptd.load(run, new, strict=False)
    assert_same([new[0].seen, new[1].running_var], [old[0].seen, torch.ones(5)])


class Renamed(nn.Module):
    def __init__(self, name):
        super().__init__()
        self.register_parameter(name, nn.Parameter(torch.randn(4)))

    def forward(self, x):
        return x * next(self.parameters())

    def _load_from_state_dict(self, state, prefix, *arguments):
        if hasattr(self, "weight") and prefix + "gamma" in state and prefix + "weight" not in state:
            state[prefix + "weight"] = state.pop(prefix + "gamma")
        super()._load_from_state_dict(state, prefix, *arguments)


def with_adam(model):
    return {"optimizer": torch.optim.Adam(model.parameters()), "model": model}


def assert_go_on_alike(new, old):
    for job in (old, new):
        take_step(job["model"], job["optimizer"])
    assert_same([p.data for p in new["model"].parameters()], [p.data for p in old["model"].parameters()])


def trained(model):
    job = with_adam(model)
    take_step(model, job["optimizer"])
    return job


def test_keys_that_a_loader_renames_are_taken_and_others_are_not(run):
    old = trained(nn.Sequential(Renamed("gamma")))
    assert_go_on_alike(resumed(run, old, with_adam(nn.Sequential(Renamed("weight")))).state, old)
    with pytest.raises(ckptd.StateMismatch, match='"model/0.gamma" is in the checkpoint but not'):
        ckptd.load(run, with_adam(nn.Sequential(Renamed("scale"))))


class Calibrated(nn.Linear):
    """It adds keys that its loader does not take, as 4-bit layers do."""

    def __init__(self, offset):
        super().__init__(4, 4)
        self.offset, self.scales = offset, torch.rand(4)

    def _save_to_state_dict(self, state, prefix, keep_vars):
        super()._save_to_state_dict(state, prefix, keep_vars)
        state[prefix + "weight.scales"] = self.scales
        state[prefix + "weight.offset"] = torch.tensor(self.offset)
        state[prefix + "weight.norm"] = self.weight.detach().norm()


def test_a_key_that_the_loader_ignores_must_end_up_with_its_saved_value(run):
    old = Calibrated(1.0)
    assert_same(resumed(run, old, Calibrated(1.0)).state.state_dict(), old.state_dict())
    with pytest.raises(ckptd.Error, match=r"(?s)state was changed.*does not take 'weight.offset'") as raised:
        ckptd.load(run, Calibrated(2.0))
    assert not isinstance(raised.value, ckptd.StateMismatch)
    with pytest.warns(UserWarning, match="weight.offset"):
        assert len(ckptd.load(run, Calibrated(2.0), strict=False).differences) == 1


def test_trainable_does_not_put_one_frozen_weights_scales_on_another(run):
    old, new = Calibrated(1.0), Calibrated(1.0)
    for each in (old, new):
        each.weight.requires_grad_(False)
    scales = new.scales.clone()
    assert resumed(run, ckptd.Trainable(old), ckptd.Trainable(old)).differences == []
    with pytest.raises(ckptd.Error, match="weight.scales"):
        ckptd.load(run, ckptd.Trainable(new))
    assert_same(new.scales, scales)


def test_a_module_whose_loader_has_no_strict_argument_is_restored(run):
    class Plain(nn.Linear):
        def load_state_dict(self, state):
            super().load_state_dict(state)

    old = Plain(2, 2)
    assert_same(resumed(run, old, Plain(2, 2)).state.state_dict(), old.state_dict())


def lazy():
    return nn.Sequential(nn.LazyLinear(4), nn.LazyBatchNorm1d(), nn.LazyLinear(4))


def tied_on(device):
    with torch.device(device):
        model = nn.Sequential(nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Linear(4, 4))
    model[2].weight = model[0].weight
    return model


@pytest.mark.parametrize("makers", [(lazy, lazy), (lambda: tied_on("cpu"), lambda: tied_on("meta"))])
def test_modules_without_memory_get_it_and_keep_their_optimizer(run, makers):
    new = with_adam(makers[1]())
    parameters = list(new["model"].parameters())
    with ckptd.Checkpointer(run) as checkpointer:
        assert checkpointer.restore(new) is None
        old = trained(makers[0]())
        checkpointer.save(1, old)
        checkpointer.restore(new)
    assert list(map(id, new["model"].parameters())) == list(map(id, parameters))
    assert_same(new["model"].state_dict(), old["model"].state_dict())
    assert_go_on_alike(new, old)


def test_a_module_on_meta_is_checked_and_told_what_stays_there(run):
    with torch.device("meta"):
        wider, cached = mlp(5), mlp()
        cached.register_buffer("cache", torch.ones(2), persistent=False)
    with pytest.raises(ckptd.StateMismatch, match=r"float32\(4, 4\) in the checkpoint but float32\(5, 5\)"):
        resumed(run, mlp(), wider)
    assert wider[0].weight.is_meta
    with pytest.warns(UserWarning, match="still on the meta device, such as 'cache'"):
        ckptd.load(run, cached)


def test_bare_tensors_without_memory_are_targets(run):
    into = [torch.empty((), device="meta"), nn.UninitializedParameter()]
    kept, saved = list(into), [torch.tensor(3.0), nn.Parameter(torch.ones(2, 3))]
    assert_same(resumed(run, saved, into).state, saved)
    assert list(map(id, into)) == list(map(id, kept))


def test_a_lazy_module_that_has_not_run_can_be_saved(run):
    old, new = (nn.ModuleList([nn.Linear(4, 4), nn.LazyLinear(2)]) for _ in range(2))
    resumed(run, old, new)
    assert new[1].has_uninitialized_params() and torch.equal(new[0].weight, old[0].weight)
    assert new[1](X).shape == (3, 2)


def with_blocks(wrap):
    return nn.Sequential(wrap(nn.Sequential(wrap(nn.Linear(4, 4)), nn.BatchNorm1d(4))), wrap(nn.Linear(4, 4)))


WRAPPERS = {
    "plain": lambda block: block,
    "compiled": lambda block: torch.compile(block, backend="eager"),
    "parallel": nn.DataParallel,
}


@pytest.mark.parametrize("saved_as", WRAPPERS)
def test_wrapped_blocks_load_however_they_are_wrapped(run, saved_as):
    for loaded_as in WRAPPERS.values():
        with torch.compiler.set_stance("force_eager"):
            old = trained(with_blocks(WRAPPERS[saved_as]))
            assert_go_on_alike(resumed(run, old, with_adam(with_blocks(loaded_as))).state, old)
        plain = with_blocks(WRAPPERS["plain"]).state_dict()
        stored = ckptd.load(run).state["model"]
        assert (list(stored), stored._metadata) == (list(plain), plain._metadata)

        raw = dict(old["model"].state_dict())  # as format version 1 has it
        for wrap in (lambda model: model, ckptd.Trainable):
            new = with_blocks(loaded_as)
            resumed(run, {"model": raw}, {"model": wrap(new)})
            assert_same(list(new.state_dict().values()), list(raw.values()))


def test_a_submodule_that_is_called_module_keeps_its_name(run):
    store(run, nn.ModuleDict({"module": nn.Linear(1, 1)}))
    assert list(ckptd.load(run).state) == ["module.weight", "module.bias"]


def test_parameters_that_live_elsewhere_are_refused_or_reported(run):
    partitioned, hollow, marker = nn.LayerNorm(4), mlp(), nn.Module()
    partitioned.weight.ds_numel = 4
    for parameter in (partitioned.weight, hollow[2].weight):
        parameter.data = torch.empty(0)
    marker.device_marker = nn.Parameter(torch.empty(0))
    with ckptd.Checkpointer(run) as checkpointer:
        for part in (partitioned, ckptd.Trainable(partitioned), dict(partitioned.named_parameters()), hollow):
            for call in (lambda state: checkpointer.save(1, state), checkpointer.restore):
                with pytest.raises(ckptd.Error, match='"model.*empty.*ZeRO-3'):
                    call({"model": part})
        with pytest.warns(UserWarning, match="'2.weight' is empty"):
            checkpointer.save(1, hollow.state_dict())
        checkpointer.save(2, marker)
