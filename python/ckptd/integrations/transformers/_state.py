"""The parts of a Trainer that a checkpoint holds."""

import json
from collections.abc import Callable, Collection
from typing import Any

from accelerate.optimizer import AcceleratedOptimizer
from transformers.trainer_callback import ExportableState, TrainerState

from ckptd._core.errors import Error
from ckptd._handlers import zero
from ckptd._handlers.kinds.engines import Progress, Weights
from ckptd._handlers.kinds.global_rng import Rng
from ckptd._handlers.kinds.modules import Trainable
from ckptd._handlers.wrappers import unwrapped, without_prefixes
from ckptd.integrations._kit import fsdp


class Adapters(Trainable):
    """A PEFT model's trainable parameters, and the other tensors that `names` lists."""

    def __init__(self, module: Any, names: Collection[str]) -> None:
        super().__init__(module)
        self._names = set(map(without_prefixes, names))

    def _holds(self, name: str, value: Any) -> bool:
        return name in self._names or getattr(value, "requires_grad", False)


def adapter_names(model: Any) -> list[str] | None:
    """The model's own names for what PEFT saves, such as resized embeddings. None without adapters."""
    model = unwrapped(model)
    if not getattr(model, "peft_config", None) or fsdp.is_fsdp1(model):  # whose flat parameters mix them
        return None
    from peft import get_peft_model_state_dict

    state = model.state_dict()
    saved = {
        id(value)
        for adapter in model.peft_config
        for value in get_peft_model_state_dict(model, dict(state), adapter).values()
    }
    return [name for name, value in state.items() if id(value) in saved]


def _engine_of(trainer: Any) -> Any:
    engine = trainer.model_wrapped if zero.is_engine(trainer.model_wrapped) else None
    if engine is not None and (what := zero.not_covered(engine)):
        raise Error(
            f"ckptd's Trainer does not cover DeepSpeed with {what}. Use the stock Trainer for this job"
        )
    return engine


def model_part(trainer: Any, adapters: list[str] | None) -> Any:
    some = None if adapters is None else Adapters(trainer.model, adapters)
    if (engine := _engine_of(trainer)) is not None:
        return Weights(engine, some._holds) if some else Weights(engine)
    return some or fsdp.model_part(trainer.model)


def optimizer_part(trainer: Any) -> Any:
    if (engine := _engine_of(trainer)) is not None:
        return Progress(engine)
    optimizer = trainer.optimizer
    while isinstance(optimizer, AcceleratedOptimizer):
        optimizer = optimizer.optimizer
    return fsdp.optimizer_part(trainer.model, optimizer)


class LazyPart:
    """A part that is computed inside `save`, so that its cost counts towards `policy.overhead`.

    A restore leaves what it has read in `loaded`.
    """

    def __init__(self, compute: Callable[[], dict[str, Any]] = dict) -> None:
        self._compute = compute
        self.loaded: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        return self._compute()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.loaded = state


class DeferredRng(Rng):
    """Holds a restore back until `apply`, since skipping the batches already seen draws random numbers."""

    def __init__(self) -> None:
        self._state: dict[str, Any] = {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._state = state

    def apply(self) -> None:
        super().load_state_dict(self._state)


def trainer_state_text(trainer: Any) -> str:
    """As `trainer_state.json`, without the copying and indenting that make a long log slow to write."""
    callbacks = [*trainer.callback_handler.callbacks, trainer.control]
    exportable = [callback for callback in callbacks if isinstance(callback, ExportableState)]
    trainer.state.stateful_callbacks = TrainerState(stateful_callbacks=exportable).stateful_callbacks
    return json.dumps({name: getattr(trainer.state, name) for name in trainer.state.__dataclass_fields__})
