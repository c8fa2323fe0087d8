"""What a handler is, and the families that most handlers belong to."""

import abc
from collections.abc import Callable, Iterable, Mapping
from typing import Any, Protocol

from ckptd._core.nodes import Loaded, Node
from ckptd._core.shards import DeviceMesh, Shard

# Gives the value that a target now has at some place, for the parts that a restore left out.
Current = Callable[[], Any]
# Fills its second argument, a whole array on the host, from every rank's shard. All ranks call it together.
AllGather = Callable[[Shard, Any], None]


class Watcher(Protocol):
    """Of a save that may go on copying tensors after it has returned."""

    def watch(self, optimizer: Any, tensors: Iterable[tuple[Any, str]]) -> None:
        """Takes the tensors that only this optimizer's step writes, each with a description."""


class Packing(Protocol):
    """What a handler sees of the `Packer`: the options of one walk over a state, and what it collects."""

    allow_pickle: bool
    among_ranks: bool
    """Whether other ranks save their parts of the same state."""
    mesh: DeviceMesh | None
    """Of the meshes that the state's arrays lie on, the first with the most axes."""
    stand_ins: dict[int, Callable[[Loaded], Any]]
    """By the id of an array that a restore fills in a target's stead: what then gives the target."""
    growth_bytes: int
    """What the optimizers' first steps will add to the state."""
    guard: Watcher | None

    def __call__(self, value: Any, is_key: bool) -> object:
        """One level of `pack`, or of `describe` if the state is a target."""

    @property
    def parameter_names(self) -> Mapping[int, str]:
        """By id, the path in the state of each parameter of its modules, as in "model.head.weight"."""

    def has_mesh_of(self, axes: int) -> bool:
        """Whether `mesh` has at least that many axes already."""


class Unpacking(Protocol):
    """What a handler sees of the `Unpacker`, for the values within its own."""

    def fill(self, target: Any, node: Any) -> Any:
        """Returns `target`, changed in place, or the value that must take its place."""

    def build(self, node: Any, current: Current = ...) -> Any:
        """A new value. Where the restore skipped a part, it takes that part of `current()`."""


class Handler(abc.ABC):
    """One kind of value: how it is stored, checked against a target, filled in place, and built anew.

    A *target* is a value of the state that is being restored into. A *node* is a part of the tree that a
    restore has read: a scalar, a list, a tuple of pairs for a dict, a `Loaded` array, or a `Node` that gives
    one of these a tag.
    """

    tags: tuple[str, ...] = ()
    """The tags of the nodes that it builds, without the name that may follow them after a colon."""

    @abc.abstractmethod
    def matches(self, value: Any) -> bool:
        """Whether `value` is of this kind. The answer is cached, so it must depend on the type alone."""

    @abc.abstractmethod
    def pack(self, value: Any, packer: Packing) -> object:
        """What to store for `value`: a `Node`, a `Staged` array, or any simpler value.

        One level is enough, since whatever the result holds is packed in turn. It must share the value's
        memory where it can. Raises UnstorableError for a value that could not come back whole.
        """

    def describe(self, target: Any, packer: Packing) -> object:
        """What the native code checks the checkpoint against, before anything is changed.

        It reads straight into the arrays of the result. None accepts whatever was stored.
        """
        return self.pack(target, packer)

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        """Returns `target`, changed in place, or the value that must take its place."""
        return unpacker.build(node)

    def build(self, node: Node, unpacker: Unpacking, current: Current) -> Any:
        """A new value from a node with one of `tags`."""
        return self.decode(node.tag, unpacker.build(node.payload, current))

    def decode(self, tag: str, payload: Any) -> Any:
        """The last step of `build`, once the payload has been built."""
        return payload

    def round_trips(self, value: Any) -> bool:
        """Whether a restore without a target gives back the same type and content.

        Adapters ask, since their frameworks expect that of any object. They pickle the others.
        """
        return False


class ValueHandler(Handler):
    """For values that are stored and replaced whole. Their tags start with `value:`."""

    def describe(self, target: Any, packer: Packing) -> object:
        return None

    def obstacle(self, tag: str, allow_pickle: bool) -> str | None:
        """Why this process cannot build such a node, and the cure. Asked before anything is changed."""
        return None


class ContainerHandler(Handler):
    """For values that only hold others, each under a key."""

    @abc.abstractmethod
    def children(self, value: Any) -> Iterable[tuple[Any, Any]]:
        """The keys and the values, for searches through a state."""

    @abc.abstractmethod
    def child(self, value: Any, key: Any) -> Any:
        """The value under a key that `pack` stored."""


class DictLikeHandler(ContainerHandler):
    """For containers that are stored as a dict."""

    @abc.abstractmethod
    def entries(self, value: Any) -> Mapping[Any, Any]:
        """What is stored of `value`."""

    @abc.abstractmethod
    def with_entries(self, target: Any, entries: dict[Any, Any]) -> Any:
        """`target` with the restored entries, or a new one like it if it cannot be changed."""

    def children(self, value: Any) -> Iterable[tuple[Any, Any]]:
        return self.entries(value).items()

    def child(self, value: Any, key: Any) -> Any:
        return self.entries(value)[key]

    def fill(self, target: Any, node: Any, unpacker: Unpacking) -> Any:
        pairs = content_for(target, node)
        if not isinstance(pairs, tuple):
            return unpacker.build(node)
        old = self.entries(target)
        keys = [unpacker.build(key) for key, _ in pairs]
        new = {
            key: unpacker.fill(old[key], item) if key in old else unpacker.build(item)
            for key, (_, item) in zip(keys, pairs, strict=True)
        }
        return self.with_entries(target, new)


def content_for(container: Any, node: Any) -> Any:
    """The items or pairs with which `node` fills a container. Anything else means that it replaces it."""
    if not isinstance(node, Node):
        return node
    # An empty built-in container only holds a place, so the type in the checkpoint wins.
    is_placeholder = type(container) in (dict, list, tuple) and not container
    return None if is_placeholder or node.tag.startswith("value:") else node.payload


class ArrayHandler(Handler):
    """For arrays, whose bytes the native code copies. An array may be split over the ranks."""

    def stage(self, array: Any, packer: Packing) -> object:
        """As `packer` packs it, but a dense array always becomes a `Staged`, which a shard can amend."""
        return packer(array, False)

    def is_split(self, array: Any) -> bool:
        return False

    def gather(self, like: Any, part: Any, all_gather: AllGather) -> Any:
        """The whole of `part`, which is split as `like` is. All ranks call this together."""
        return part

    def cut(self, like: Any, whole: Any) -> Any:
        """This rank's part of `whole`, for splitting it as `like` is."""
        return whole


class FrameworkArrayHandler(ArrayHandler):
    """For a framework's own type of array, which a restore makes where the target has no memory for it."""

    @abc.abstractmethod
    def owns(self, tag: str) -> bool:
        """Whether an array that was stored with this tag comes back as this kind."""

    @abc.abstractmethod
    def allocate(self, dtype: str, shape: list[int], strides: list[int], device: str) -> Any:
        """An empty PyTorch or NumPy array to read into. `strides` are in bytes, and empty for row-major."""

    def finish(self, loaded: Loaded) -> Any:
        """The final value, once the array from `allocate` has been filled."""
        return loaded.array
