"""Only the first rank reads and changes output_dir, so that all ranks act on the same view of it."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch.distributed as dist
from accelerate import PartialState

_T = TypeVar("_T")


def on_first_rank(action: Callable[[], _T]) -> _T:
    """All ranks call this together. The first runs `action`, and each gets its result or its error."""
    if PartialState().num_processes == 1:
        return action()
    outcome: list[Any] = [None, None]
    if dist.get_rank() == 0:
        try:
            outcome[0] = action()
        except Exception as error:
            outcome[1] = error
    dist.broadcast_object_list(outcome, src=0)
    if outcome[1] is not None:
        raise outcome[1]
    result: _T = outcome[0]
    return result
