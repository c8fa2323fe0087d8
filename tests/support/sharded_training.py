"""A small model that ranks train together, split in the usual ways."""

import hashlib

import ckptd
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module


class Model(nn.Module):
    """Its sizes split unevenly, and the last bias leaves some ranks nothing."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(11, 10)
        self.up, self.down = nn.Linear(10, 24), nn.Linear(24, 10)
        self.head = nn.Linear(10, 11, bias=False)
        self.head.weight = self.embedding.weight
        self.score = nn.Linear(11, 2)

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        hidden = hidden + nn.functional.dropout(self.down(self.up(hidden).relu()), 0.1)
        return self.score(self.head(hidden))


def build(layout, seed=0):
    torch.manual_seed(seed)
    model, size = Model(), dist.get_world_size() if dist.is_initialized() else 1
    if layout == "fsdp":
        mesh = init_device_mesh("cpu", (size,), mesh_dim_names=("dp",))
        fully_shard(model.up, mesh=mesh)
        fully_shard(model, mesh=mesh)
    elif layout == "hsdp":
        fully_shard(model, mesh=init_device_mesh("cpu", (2, size // 2), mesh_dim_names=("copies", "dp")))
    elif layout == "2d":
        mesh = init_device_mesh("cpu", (size // 2, 2), mesh_dim_names=("dp", "tp"))
        parallelize_module(model, mesh["tp"], {"up": ColwiseParallel(), "down": RowwiseParallel()})
        fully_shard(model, mesh=mesh["dp"])
    elif layout == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01, foreach=False)
    # Tensor-parallel ranks must see the same data.
    stream = (dist.get_rank() if dist.is_initialized() else 0) // (2 if layout == "2d" else 1)
    torch.manual_seed(100 + stream)
    return {
        "model": model,
        "optimizer": optimizer,
        "rng": ckptd.Rng(),
        "ballast": ckptd.PerRank(b""),
        "position": ckptd.PerRank(1000 * stream),
    }


def train_step(state):
    state["position"].value += 1
    tokens = (torch.randint(11, (16,)) + state["position"].value) % 11
    loss = nn.functional.cross_entropy(state["model"](tokens), tokens % 2)
    loss.backward()
    state["optimizer"].step()
    state["optimizer"].zero_grad()
    return loss.item()


def digests(state):
    """Of the whole weights and the whole optimizer state, by parameter name. All ranks call it together."""

    def digest(tensor):
        whole = tensor.full_tensor() if isinstance(tensor, DTensor) else tensor
        return hashlib.sha256(whole.detach().contiguous().numpy().tobytes()).hexdigest()

    found = {}
    for name, parameter in state["model"].named_parameters():
        for key, tensor in {"": parameter, **state["optimizer"].state[parameter]}.items():
            found[f"{name.removeprefix('module.')}:{key}"] = digest(tensor)
    return found
