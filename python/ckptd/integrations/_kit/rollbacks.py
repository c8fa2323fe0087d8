"""What adapters share when they roll back by themselves.

A framework's loop cannot go back, so the weights and the optimizer do, and all else goes on: the step, the
data and the learning rate's schedule. The batches in between are thereby skipped.
"""

import contextlib
import copy
from collections.abc import Iterable, Iterator
from typing import Any

from ckptd._checkpointer import Save

_THREATS = frozenset(("loss_not_finite", "loss_spike", "gradient_spike", "replicas_differ"))
_SCHEDULED = ("lr", "betas", "momentum")


def is_called_for(save: Save) -> bool:
    return not _THREATS.isdisjoint(save.alarms)


@contextlib.contextmanager
def keeping_schedule(optimizers: Iterable[Any], schedulers: Iterable[Any]) -> Iterator[None]:
    """Undoes what a restore within it does to the schedulers, and to what they set in the optimizers."""

    def scheduled(group: dict[str, Any]) -> dict[str, Any]:
        return {name: copy.copy(group[name]) for name in _SCHEDULED if name in group}

    settings = [(each, [scheduled(group) for group in each.param_groups]) for each in optimizers]
    states = [(each, copy.deepcopy(each.state_dict())) for each in schedulers if each is not None]
    yield
    for scheduler, state in states:
        scheduler.load_state_dict(state)
    for optimizer, values in settings:
        for group, kept in zip(optimizer.param_groups, values, strict=True):
            group.update(kept)
