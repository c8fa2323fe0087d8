"""What the adapter needs of torch.distributed.checkpoint beyond its public hooks.

tests/python/integrations/test_compat.py fails when PyTorch changes it.
"""

from concurrent.futures import Future
from typing import Any

from ckptd._core.errors import Error
from ckptd.integrations._kit.compat import locals_of_caller

UNSUPPORTED_ASYNC_SAVE = "this PyTorch's async_save does not wait for the capture. Use dcp.save"


def future_of_async_save() -> Future[Any]:
    """The future that the `dcp.async_save` on this thread's stack is about to return.

    When a planner or another rank fails, DCP calls no hook of the writer or the stager, and only this future
    shows it. Without it, the caller would wait for a capture that never comes.
    """
    for value in locals_of_caller("torch.distributed.checkpoint.state_dict_saver", "async_save").values():
        if isinstance(value, Future):
            return value
    raise Error(UNSUPPORTED_ASYNC_SAVE)
