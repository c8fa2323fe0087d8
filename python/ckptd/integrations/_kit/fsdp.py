"""Models and optimizers as parts of a state, under either FSDP or none.

FSDP2's are ordinary ones with DTensors. FSDP1 keeps flat parameters, and only its sharded state dicts show
the tensors within them. To make those, it gathers one wrapped module at a time.
"""

from dataclasses import dataclass
from typing import Any

from ckptd._core.frameworks import imported


def is_fsdp1(model: Any) -> bool:
    fsdp = imported("torch.distributed.fsdp")
    return fsdp is not None and any(isinstance(m, fsdp.FullyShardedDataParallel) for m in model.modules())


@dataclass
class _Model:
    model: Any

    def state_dict(self) -> dict[str, Any]:
        from torch.distributed.checkpoint.state_dict import get_model_state_dict

        return get_model_state_dict(self.model)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        from torch.distributed.checkpoint.state_dict import set_model_state_dict

        set_model_state_dict(self.model, state)


@dataclass
class _Optimizer:
    model: Any
    optimizer: Any

    def state_dict(self) -> Any:
        from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict

        has_stepped = bool(self.optimizer.state)
        state = get_optimizer_state_dict(self.model, self.optimizer)
        if not has_stepped:  # PyTorch has just made it step once, which would change the training
            self.optimizer.state.clear()
        return {**state, "has_stepped": has_stepped}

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
