"""What the self-test trains where there is no PyTorch."""

import hashlib
import random
from typing import Any

import ckptd

_WEIGHT_BYTES = 1 << 20


class PlainModel:
    """Each step's weights follow from all of the last step's, and from a random number."""

    def __init__(self, seed: int) -> None:
        random.seed(seed)
        self.state: dict[str, Any] = {"weights": random.randbytes(_WEIGHT_BYTES), "rng": ckptd.Rng()}

    def step(self) -> float:
        mixed = hashlib.shake_128(self.state["weights"] + random.randbytes(8))
        self.state["weights"] = mixed.digest(_WEIGHT_BYTES)
        return 1.0

    def size_bytes(self) -> int:
        return _WEIGHT_BYTES

    def digest(self) -> str:
        return hashlib.sha256(self.state["weights"]).hexdigest()
