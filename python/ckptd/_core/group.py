"""How the ranks of a job reach each other: through PyTorch's process group, or JAX's coordinator."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from ckptd._core import gloo
from ckptd._core.arguments import whole_number
from ckptd._core.errors import Error
from ckptd._core.frameworks import imported
from ckptd._core.jax_coordinator import JaxReduce

# Starts to find each int64's maximum over all ranks. What it returns gives None until that is done.
Reduce = Callable[[bytes], Callable[[], bytes | None]]


@dataclass(frozen=True)
class Place:
    """None leaves it to the launcher's variables."""

    rank: int | None
    world_size: int | None
    reduce: Reduce | None = None
    timeout_s: float | None = None
    """That of the job's own collectives."""
    connect: Callable[[], gloo.GlooLink] | None = None
    """Makes the link that carries snapshots between nodes."""


def _torch_distributed() -> Any:
    dist = imported("torch.distributed")
    return dist if dist is not None and dist.is_available() and dist.is_initialized() else None


def _jax_coordinator() -> Any:
    state = getattr(imported("jax._src.distributed"), "global_state", None)
    return state if state is not None and state.client is not None else None


def _checked(rank: int | None, world_size: int | None) -> Place:
    return Place(
        None if rank is None else whole_number(rank, "rank", 2**32),
        None if world_size is None else whole_number(world_size, "world_size", 2**32),
    )


def _framework_place(group: Any) -> Place | None:
    if dist := _torch_distributed():
        return Place(dist.get_rank(group), dist.get_world_size(group))
    jax = _jax_coordinator()
    return Place(jax.process_id, jax.num_processes) if jax else None


def place_of_reader(rank: int | None, world_size: int | None) -> Place:
    given = _checked(rank, world_size)
    return (_framework_place(None) or given) if rank is None and world_size is None else given


def join(rank: int | None, world_size: int | None, group: Any) -> Place:
    """All ranks call this together."""
    given = _checked(rank, world_size)
    if group is not None and not (
        _torch_distributed() and isinstance(group, _torch_distributed().ProcessGroup)
    ):
        raise Error(f"group must be a torch.distributed process group that this rank is in, not {group!r}")
    found = None if world_size == 1 else _framework_place(group)
    if found is None:
        return given
    if given.rank not in (None, found.rank) or given.world_size not in (None, found.world_size):
        raise Error(
            f"this process is rank {found.rank} of {found.world_size}. Leave out rank and world_size, "
            "pass the `group` that saves, or pass world_size=1 to save from this rank alone"
        )
    if found.world_size == 1:
        return found
    if not (dist := _torch_distributed()):
        return Place(found.rank, found.world_size, JaxReduce(_jax_coordinator()))
    reduce = gloo.GlooReduce(dist, dist.group.WORLD if group is None else group)
    return Place(found.rank, found.world_size, reduce, reduce.timeout_s, reduce.link)
