"""Models and optimizers as parts of a state, under either FSDP or none.

FSDP2's are ordinary ones with DTensors. FSDP1 keeps flat parameters, and only its sharded state dicts show
the tensors within them. To make those, it gathers one wrapped module at a time.
"""

from dataclasses import dataclass
from typing import Any

from ckptd._core.frameworks import imported
from ckptd.integrations._kit import ranks


def is_fsdp1(model: Any) -> bool:
    fsdp = imported("torch.distributed.fsdp")
    return fsdp is not None and any(isinstance(m, fsdp.FullyShardedDataParallel) for m in model.modules())


def _sharded(model: Any) -> Any:
    """In PyTorch 2.4, `get_model_state_dict` fails on a rank that has no part of a tensor."""
    fsdp = imported("torch.distributed.fsdp")
    return fsdp.FullyShardedDataParallel.state_dict_type(model, fsdp.StateDictType.SHARDED_STATE_DICT)


def model_state(model: Any) -> dict[str, Any]:
    """With this rank's shards. All ranks call this together."""
    from torch.distributed.checkpoint.state_dict import get_model_state_dict

    if not is_fsdp1(model):
        return get_model_state_dict(model)
    with _sharded(model):
        return dict(model.state_dict())


def load_model_state(model: Any, state: dict[str, Any], strict: bool = True) -> None:
    from torch.distributed.checkpoint.state_dict import StateDictOptions, set_model_state_dict

    if not is_fsdp1(model):
        set_model_state_dict(model, state, options=StateDictOptions(strict=strict))
        return
    with _sharded(model):
        model.load_state_dict(state, strict=strict)


@dataclass
class _Model:
    model: Any

    def state_dict(self) -> dict[str, Any]:
        return model_state(self.model)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        load_model_state(self.model, state)


@dataclass
class _Optimizer:
    model: Any
    optimizer: Any

    def state_dict(self) -> Any:
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        has_own_state = bool(self.optimizer.state)  # a rank may hold only frozen elements
        state = get_optimizer_state_dict(self.model, self.optimizer)
        if not has_own_state:  # PyTorch has just made it step once, which would change the training
            self.optimizer.state.clear()
        return {**state, "has_stepped": ranks.on_any(has_own_state)}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from torch.distributed.checkpoint.state_dict import set_optimizer_state_dict

        has_stepped = state.pop("has_stepped")
        set_optimizer_state_dict(self.model, self.optimizer, state)
        if not has_stepped:
            self.optimizer.state.clear()


def model_part(model: Any) -> Any:
    return _Model(model) if is_fsdp1(model) else model


def optimizer_part(model: Any, optimizer: Any) -> Any:
    return _Optimizer(model, optimizer) if is_fsdp1(model) else optimizer
