"""Lets the ranks exchange a few words through the job's key-value store, before they have a group.

torchrun's store outlives a restart, so any fixed key may hold what an earlier life of the job wrote there,
and its agents do not even agree on the number of restarts. So the ranks first agree on a random prefix:

1. Each rank appends a random token to one key.
2. Rank 0 answers every token that it finds there with the prefix, under a key named after that token.

An answer can thus come only from a rank 0 that is alive now. No collective of the job's is used, since under
NCCL that would need a GPU to be chosen already.
"""

import json
import secrets
import time
from collections.abc import Callable
from typing import Any

from ckptd._core.errors import Error

_TOKENS = "ckptd/tokens"
_SHOWN_RANKS = 8


class Rendezvous:
    """All ranks make the same calls."""

    def __init__(self, store: Any, rank: int, size: int, timeout_s: float) -> None:
        self.rank, self.size = rank, size
        self._store, self._timeout_s = store, timeout_s
        self._rounds = 0
        self._answered: set[str] = set()
        self.prefix = f"ckptd/{secrets.token_hex(8)}" if rank == 0 else self._ask_for_prefix()

    def all_gather(self, value: Any) -> list[Any]:
        """Every rank's value, which must suit JSON."""
        is_first = self._rounds == 0
        self._rounds += 1
        keys = [f"{self.prefix}/{self._rounds}/{rank}" for rank in range(self.size)]
        self._store.set(keys[self.rank], json.dumps(value))

        def have_all_come() -> bool:
            if is_first and self.rank == 0:
                self._answer_tokens()
            return bool(self._store.check(keys))

        self._wait(have_all_come, lambda: [i for i, key in enumerate(keys) if not self._store.check([key])])
        values = [json.loads(text) for text in self._store.multi_get(keys)]
        if is_first and self.rank == 0:
            self._store.set(_TOKENS, "")  # no rank can be at its next opening yet
        return values

    def _ask_for_prefix(self) -> str:
        token = secrets.token_hex(8)
        self._store.append(_TOKENS, f"{token} ")
        self._wait(lambda: self._store.check([f"{_TOKENS}/{token}"]), lambda: [0])
        return str(self._store.get(f"{_TOKENS}/{token}").decode())

    def _answer_tokens(self) -> None:
        tokens = set(self._store.get(_TOKENS).decode().split()) if self._store.check([_TOKENS]) else set()
        for token in tokens - self._answered:
            self._store.set(f"{_TOKENS}/{token}", self.prefix)
        self._answered |= tokens

    def _wait(self, is_done: Callable[[], bool], missing: Callable[[], list[int]]) -> None:
        """It polls, since the store's own wait cannot be interrupted."""
        began = time.monotonic()
        while not is_done():
            waited_s = time.monotonic() - began
            if waited_s > self._timeout_s and (ranks := missing()):
                shown = ", ".join(map(str, ranks[:_SHOWN_RANKS]))
                more = f" and {len(ranks) - _SHOWN_RANKS} more" if len(ranks) > _SHOWN_RANKS else ""
                raise Error(
                    f"rank {shown}{more} did not open the run within the job's timeout of "
                    f"{self._timeout_s:g} s. All ranks open it together; pass `group` if only some do"
                )
            time.sleep(min(0.001 + waited_s / 8, 1))
