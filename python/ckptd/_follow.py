"""Reading a live run's states from another process."""

import numbers
import os
from collections.abc import Callable, Generator, Iterable
from typing import Any

from ckptd import _native
from ckptd._core.arguments import brief
from ckptd._core.errors import Error, with_warnings
from ckptd._core.group import place_of_reader
from ckptd._core.history import PathLike
from ckptd._restore import Request, Restored


def follow(
    directory: PathLike, into: Any = None, *, keys: Iterable[str] | None = None, timeout: float | None = None
) -> Generator[Restored, None, None]:
    """Yields a live run's newest state whenever there is a newer one, and ends after a finished run's last.

    States come from memory where this node holds all that is asked for, and otherwise from disk. The run need
    not exist yet, and the job never waits for a follower. `into` and `keys` are as for `load`. Only the
    chunks that have changed are copied, so do not write to tensors of `into` that are on a GPU.

    Raises `TimeoutError` once it has waited `timeout` seconds for a state.
    """
    if not isinstance(timeout, numbers.Real | None):
        raise Error(f"timeout must be a number of seconds or None, not {brief(timeout)}")
    place = place_of_reader(None, None)
    paths = Request(None, None, keys, True, False, place).keys or None
    follower = _native.Follower(os.fsencode(directory), None if timeout is None else float(timeout))
    return _states(follower, lambda: Request(into, None, paths, True, False, place))


def _states(
    follower: _native.Follower, new_request: Callable[[], Request]
) -> Generator[Restored, None, None]:
    while not follower.is_over:
        request = new_request()
        if result := with_warnings(follower.try_next, request):
            yield request.complete(result)
        del result  # the caller may have let go of that state, and two need not be in memory at once
