"""Puts ckptd's Trainer under somebody else's subclass of the stock one."""

import abc
from typing import Any

import transformers

from ckptd.integrations.transformers._trainer import Trainer


class _BeforeStockTrainer(abc.ABCMeta):  # not plain `type`, which would conflict with an abstract base
    def mro(cls) -> list[type]:
        """Has `Trainer` come just before the stock one, whatever the order of the bases.

        A subclass's own saving and loading then still run, and their calls of `super()` reach ckptd's.
        """
        order = super().mro()
        if transformers.Trainer in order and Trainer not in order:
            order.insert(order.index(transformers.Trainer), Trainer)
        return order


class TrainerMixin(metaclass=_BeforeStockTrainer):
    """Makes a subclass of the stock Trainer save as `Trainer` does: `class T(TrainerMixin, SFTTrainer)`."""

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if not issubclass(cls, transformers.Trainer):
            raise TypeError(f"{cls.__name__} must derive from a transformers.Trainer as well as TrainerMixin")
