"""What the self-test trains where there is PyTorch."""

import hashlib
from typing import Any

import torch
from torch import nn

import ckptd


class TorchModel:
    """It has all that a capture can get wrong: buffers that the forward pass writes, and random numbers."""

    def __init__(self, device: str, seed: int) -> None:
        torch.use_deterministic_algorithms(True)
        torch.set_num_threads(1)  # on a busy machine, threads that spin for each other take minutes
        torch.manual_seed(seed)
        self._device = device
        # On a GPU a copy must take long enough for the next step to overtake it.
        self._width, self._batch = (4096, 2048) if device == "cuda" else (512, 64)
        layers = [
            layer
            for _ in range(4)
            for layer in (
                nn.Linear(self._width, self._width),
                nn.BatchNorm1d(self._width),
                nn.GELU(),
                nn.Dropout(0.1),
            )
        ]
        self._model = nn.Sequential(*layers).to(device)
        self._optimizer = torch.optim.AdamW(self._model.parameters())
        self.state: dict[str, Any] = {"model": self._model, "optimizer": self._optimizer, "rng": ckptd.Rng()}

    def step(self) -> torch.Tensor:
        inputs = torch.randn(self._batch, self._width, device=self._device)
        loss = nn.functional.mse_loss(self._model(inputs), inputs.roll(1, 1))
        torch.autograd.backward(loss)
        self._optimizer.step()
        self._optimizer.zero_grad()
        return loss.detach()

    def _tensors(self) -> list[torch.Tensor]:
        moments = (
            tensor for entry in self._optimizer.state_dict()["state"].values() for tensor in entry.values()
        )
        return [*self._model.state_dict().values(), *moments]

    def size_bytes(self) -> int:
        return sum(tensor.nbytes for tensor in self._tensors())

    def digest(self) -> str:
        digest = hashlib.sha256()
        for tensor in self._tensors():
            # PyTorch gives a tensor's bytes only through NumPy, which need not be installed.
            content = bytearray(tensor.nbytes)
            torch.frombuffer(content, dtype=tensor.dtype).copy_(tensor.flatten())
            digest.update(content)
        return digest.hexdigest()
