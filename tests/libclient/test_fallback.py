"""Falling back from a damaged checkpoint to one with another tree never leaves two steps in the state."""

import argparse

import ckptd
import pytest
from programs import ckpt
from trainers import MIB, noise, packs_of

CONFIG = {"storage": {"compression": "off"}, "retention": {"keep_last": 20}}
# Of tiny tensors, the chunks are always checked first. For large ones that depends on the older trees.
each_size = pytest.mark.parametrize("size", [64, MIB // 4], ids=["tiny", "large"])

pytestmark = pytest.mark.filterwarnings("ignore:the checkpoint of step", "ignore:parts of the state")


def tree(step, size, keys="abc"):
    """Step 0 stands for the state before the restore."""
    return {key: noise(100 * step + ord(key), size) for key in keys}


def steps_of(state, size):
    """Which step each of a, b and c is from, or None for a mixture."""
    known = {value.tobytes(): step for step in range(12) for value in tree(step, size).values()}
    return [known.get(state[key].tobytes()) for key in "abc"]


def damage(info, tensor):
    (pack,) = packs_of(info)
    content = bytearray(pack.read_bytes())
    content[content.index(tensor[-8:].tobytes())] ^= 1
    pack.write_bytes(content)


def store(run, states, damaged=1):
    """Saves the states as steps 1 and up, and damages the end of `c` in the last ones."""
    with ckptd.Checkpointer(run, config=CONFIG, allow_pickle=True) as checkpointer:
        infos = [
            checkpointer.save(step, state, metrics={"loss": 1 / step}).wait()
            for step, state in enumerate(states, 1)
        ]
    for info, state in list(zip(infos, states, strict=True))[len(states) - damaged :]:
        damage(info, state["c"])


def others(size):
    """Trees of step 1, and the steps that a restore without `strict` must leave."""
    return {
        "lacks a": (tree(1, size, "bc"), [0, 1, 1]),
        "lacks c": (tree(1, size, "ab"), [1, 1, 0]),
        "shape": (tree(1, size) | {"a": noise(0, size + 4)}, [0, 1, 1]),
        "dtype": (tree(1, size) | {"b": noise(0, size).view("i4")}, [1, 0, 1]),
        "extra tensor": (tree(1, size, "abcd"), [1, 1, 1]),
        "extra number": (tree(1, size) | {"epoch": 1}, [1, 1, 1]),
    }


@each_size
@pytest.mark.parametrize("damaged", [1, 3])
@pytest.mark.parametrize("other", others(4))
def test_the_older_tree_fits_in_part_or_nothing_is_changed(run, size, damaged, other):
    older, expected = others(size)[other]
    store(run, [older, *(tree(step, size) for step in range(2, 2 + damaged))], damaged)
    for step in (None, "best", "healthy"):
        state = tree(0, size)
        with pytest.raises(ckptd.StateMismatch, match="step 2 is damaged.*Step 1 .* nothing was changed"):
            ckptd.load(run, state, step=step)
        assert steps_of(state, size) == [0, 0, 0]
        assert ckptd.load(run, state, step=step, strict=False).step == 1
        assert steps_of(state, size) == expected


@each_size
def test_an_open_run_changes_nothing_when_the_older_step_lacks_a_key_that_was_asked_for(run, size):
    store(run, [tree(1, size, "bc"), tree(2, size)])
    ckpt("stop")
    state = tree(0, size)
    with ckptd.Checkpointer(run) as checkpointer:
        with pytest.raises(ckptd.Error, match='step 2 is damaged.*has nothing at "a"'):
            checkpointer.restore(state, keys=["a", "c"])
        assert steps_of(state, size) == [0, 0, 0]
        checkpointer.restore(state, keys=["b", "c"])
        assert steps_of(state, size) == [0, 1, 1]


@each_size
def test_an_older_value_that_needs_pickle_is_refused_before_any_change(run, size):
    store(run, [tree(1, size) | {"options": argparse.Namespace()}, tree(2, size) | {"options": None}])
    state = tree(0, size) | {"options": None}
    with pytest.raises(ckptd.Error, match="allow_pickle"):
        ckptd.load(run, state)
    assert steps_of(state, size) == [0, 0, 0]


class Moments:
    """Takes its structure from the checkpoint, as an optimizer does."""

    def __init__(self, tensors):
        self.tensors = tensors

    def state_dict(self):
        return self.tensors

    def load_state_dict(self, tensors):
        self.tensors = tensors


@each_size
def test_tensors_that_the_older_step_replaces_are_not_written_to(run, size):
    store(
        run,
        [{"m": Moments({})} | tree(1, size, "c"), {"m": Moments(tree(2, size, "ab"))} | tree(2, size, "c")],
    )
    before = tree(0, size)
    state = {"m": Moments({key: before[key] for key in "ab"}), "c": before["c"]}
    assert ckptd.load(run, state).step == 1
    assert (state["m"].tensors, steps_of(before, size)) == ({}, [0, 0, 1])


@pytest.mark.parametrize("step", [None, 1])
def test_the_error_says_so_when_no_step_is_left_to_overwrite_the_damaged_one(run, step):
    store(run, [tree(1, MIB)])
    with pytest.raises(ckptd.CorruptCheckpoint, match="may have been changed, and hold parts of step 1"):
        ckptd.load(run, tree(0, MIB), step=step)
    with pytest.raises(ckptd.CorruptCheckpoint) as raised:
        ckptd.load(run, step=step)
    assert "changed" not in str(raised.value)


@pytest.mark.parametrize("strict", [True, False])
def test_a_tree_too_far_back_to_have_been_looked_at_raises_and_says_what_was_changed(run, strict):
    size = MIB // 4
    store(run, [tree(1, size, "bc"), *(tree(step, size) for step in range(2, 11))], damaged=9)
    with pytest.raises(
        ckptd.CorruptCheckpoint, match="(?s)Step 1 cannot take.*may have been changed"
    ) as raised:
        ckptd.load(run, tree(0, size), strict=strict)
    assert "nothing was changed" not in str(raised.value)


def bytes_read(action):
    def so_far():
        with open("/proc/self/io") as counters:
            return int(next(line for line in counters if line.startswith("read_bytes")).split()[1])

    before = so_far()
    action()
    return so_far() - before


def test_a_restore_reads_twice_only_if_an_older_tree_differs(run):
    store(run, [tree(1, MIB, "bc"), tree(2, MIB), tree(3, MIB)], damaged=0)
    once = bytes_read(lambda: ckptd.load(run, tree(0, MIB), step=3))
    if once < 3 * MIB:
        pytest.skip("this file system's reads are not counted")
    assert bytes_read(lambda: ckptd.load(run, tree(0, MIB))) > 1.8 * once
    ckpt("rm", run, 1)
    assert bytes_read(lambda: ckptd.load(run, tree(0, MIB))) < 1.2 * once


def test_no_rank_writes_when_another_finds_damage(run, start_job):
    script = f"""
from trainers import noise
def part(step, keys):
    own = {{key: noise(step + 10 * rank + ord(key), 1 << 18) for key in keys}}
    return {{key: ckptd.Shard(own[key], [size << 16], [rank << 16]) for key in keys}}
with ckptd.Checkpointer(run, config={CONFIG}) as checkpointer:
    if saves:
        checkpointer.save(100, part(100, "b")).wait()
        checkpointer.save(200, part(200, "ab")).wait()
    else:
        state = part(0, "ab")
        def holds(step, key):
            return (state[key].local == part(step, key)[key].local).all()
        with pytest.raises(ckptd.StateMismatch):
            checkpointer.restore(state)
        assert holds(0, "a") and holds(0, "b")
        assert checkpointer.restore(state, strict=False).step == 100
        assert holds(0, "a") and holds(100, "b")
"""
    start_job(2, script, saves=True).wait()
    ckpt("stop")
    (pack,) = run.glob("packs/*-000000200.r1.*")
    content = bytearray(pack.read_bytes())
    content[len(content) * 3 // 4] ^= 1
    pack.write_bytes(content)
    start_job(2, script, saves=False).wait()
