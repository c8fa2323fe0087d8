"""What a handler is, and the families that most handlers belong to."""

import abc
import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple, Protocol

from ckptd._core.nodes import Loaded, Node
from ckptd._core.shards import DeviceMesh, Shard
from ckptd._handlers.classes import class_name

# Fills its second argument, a whole array on the host, from every rank's shard. All ranks call it together.
AllGather = Callable[[Shard, Any], None]


class Watcher(Protocol):
    """Of a save that may go on copying tensors after it has returned."""

    def watch(self, optimizer: Any, tensors: Iterable[tuple[Any, str]]) -> None:
        """Takes the tensors that only this optimizer's step writes, each with a description."""


class ParameterNames(NamedTuple):
    """By each parameter's id, its path in the state, as in "model.head.weight"."""

    current: dict[int, str]
    former: dict[int, str]
    """Where format version 1 had another, since it kept the prefix of a DDP within a model."""


class Packing(Protocol):
    """What a handler sees of the `Packer`: the options of one walk over a state, and what it collects."""

    root: Any
    """The whole state."""
    allow_pickle: bool
    among_ranks: bool
    """Whether other ranks save their parts of the same state."""
    mesh: DeviceMesh | None
    """Of the meshes that the state's arrays lie on, the first with the most axes."""
    stand_ins: dict[int, Callable[[Loaded], Any]]
    """By the id of an array that a restore fills in a target's stead: what then gives the target."""
    state_dicts: dict[int, tuple[Any, Any]]
    """By its id, each object of a target with the state dict that described it."""
    growth_bytes: int
    """What the optimizers' first steps will add to the state."""
    guard: Watcher | None

    def __call__(self, value: Any, is_key: bool) -> object:
        """One level of `pack`, or of `describe` if the state is a target."""

    @property
    def parameter_names(self) -> ParameterNames:
        """Of the parameters of the state's modules."""

    def has_mesh_of(self, axes: int) -> bool:
        """Whether `mesh` has at least that many axes already."""


class Unpacking(Protocol):
    """What a handler sees of the `Unpacker`, for the values within its own."""

    state_dicts: Mapping[int, tuple[Any, Any]]
    """Those of the `Packing` that described the target."""
    differences: list[str]
    """What did not come back, though that showed only as it was loaded."""
    last_steps: list[Callable[[], None]]
    """Run when all else has been filled."""

    def fill(self, target: Any, node: Any) -> Any:
        """Returns `target`, changed in place, or the value that must take its place."""

    def build(self, node: Any, like: Any = None) -> Any:
        """A value with new containers, such as a state dict to load.

        `like` is what the target has in its place. That gives the parts that the restore skipped, the objects
        that only a target can stand for, and the types that the checkpoint does not record.
        """

    def build_as_stored(self, node: Any, like: Any) -> Any:
        """As `build`, but only the values within `like` have a say."""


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

    def renew(self, like: Any, node: Any, unpacker: Unpacking) -> Any:
        """The value to load where a target's state dict has `like`, which is of this kind.

        A container is left as it is, since `load_state_dict` may clear its own before it reads the new one.
        """
        return unpacker.build_as_stored(node, like)

    def build(self, node: Node, unpacker: Unpacking, like: Any) -> Any:
        """A new value from a node with one of `tags`."""
        return self.decode(node.tag, unpacker.build_as_stored(node.payload, like))

    def decode(self, tag: str, payload: Any) -> Any:
        """The last step of `build`, once the payload has been built."""
        return payload

    def obstacle(self, tag: str, allow_pickle: bool) -> str | None:
        """Why this process cannot build a node with this `value:` tag, and the cure. Asked first."""
        return None

    def round_trips(self, value: Any) -> bool:
        """Whether a restore without a target gives back the same type and content.

        Adapters ask, since their frameworks expect that of any object. They pickle the others.
        """
        return False


class ObjectHandler(Handler):
    """For objects that a checkpoint cannot make anew. They are filled in place within a state dict too."""

    def renew(self, like: Any, node: Any, unpacker: Unpacking) -> Any:
        return None if node is None else self.fill(like, node, unpacker)


class ValueHandler(Handler):
    """For values that are stored and replaced whole. Their tags start with `value:`."""

    def describe(self, target: Any, packer: Packing) -> object:
        return None


class ContainerHandler(Handler):
    """For values that only hold others, each under a key."""

    @abc.abstractmethod
    def children(self, value: Any) -> Iterable[tuple[Any, Any]]:
        """The keys and the values, for searches through a state."""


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

    def renew(self, like: Any, node: Any, unpacker: Unpacking) -> Any:
        pairs = content_for(like, node)
        if not isinstance(pairs, tuple) or not self.lends_type(
            like, node.tag if isinstance(node, Node) else ""
        ):
            return unpacker.build_as_stored(node, like)
        return self.with_entries(self.copy(like), unpacker.build_as_stored(pairs, like))

    def lends_type(self, like: Any, tag: str) -> bool:
        """Whether a dict that was stored with this tag comes back with the type of `like`."""
        return tag.partition(":")[2] == class_name(type(like))

    def copy(self, value: Any) -> Any:
        """One that `with_entries` may change."""
        return copy.copy(value)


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
