"""Only what changed is written, and no checkpoint depends on another one's staying."""

import random

import ckptd
import numpy as np
import pytest
from programs import ckpt, ckpt_json
from trainers import MIB, assert_same, history, noise, pack_bytes

SMALLEST = {"storage": {"compression": "max"}}


def fine_tuned(step):
    return {"frozen": noise(0, 4 * MIB), "adapter": noise(step, MIB // 16)}


def drifted(step):
    """Every element changes at each step, but only in its low bits."""
    return {"weights": noise(0, 2 * MIB) * np.float32(1 + step * 1e-6)}


def test_unchanged_chunks_are_shared_across_steps_attempts_and_daemons(run):
    for steps, new_daemon in [((1, 2), False), ((3,), False), ((4,), True)]:
        if new_daemon:
            ckpt("stop")
        with ckptd.Checkpointer(run) as checkpointer:
            checkpointer.restore()
            for step in steps:
                checkpointer.save(step, fine_tuned(step), persist=True)
    first, *later = history(run)
    assert (first.is_differential, first.bases, len(later)) == (False, [], 3)
    for info in later:
        assert (info.is_differential, info.bases) == (True, [first.path.name])
        assert info.written_bytes < 0.03 * info.raw_bytes
        assert_same(ckptd.load(run, step=info).state, fine_tuned(info.step))


def test_one_changed_row_costs_one_chunk(run):
    table = noise(0, 8 * MIB).reshape(-1, 64)
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, {"table": table}).wait()
        table[5000] += 1
        assert checkpointer.save(2, {"table": table}).wait().written_bytes < 1.1 * MIB
    assert_same(ckptd.load(run).state, {"table": table})


def test_with_differentials_off_each_checkpoint_stands_alone(run):
    with ckptd.Checkpointer(
        run, config={"storage": {"differential": False, "compression": "off"}}
    ) as checkpointer:
        info = [checkpointer.save(step, fine_tuned(step)).wait() for step in (1, 2)][-1]
    assert not info.is_differential
    assert info.written_bytes >= info.raw_bytes


@pytest.mark.parametrize("validate", ["off", "metadata", "full"])
def test_max_codes_planes_and_then_differences_without_losing_a_bit(run, validate):
    with ckptd.Checkpointer(
        run, config={"storage": {"compression": "max", "validate": validate}}
    ) as checkpointer:
        base, difference = (checkpointer.save(step, drifted(step)).wait() for step in (1, 2))
    assert base.written_bytes < 0.9 * base.raw_bytes
    assert difference.written_bytes < 0.4 * difference.raw_bytes
    assert difference.bases == [base.path.name]
    assert difference.validated == (validate != "off")
    for step in (1, 2):
        assert_same(ckptd.load(run, step=step).state, drifted(step))


def test_max_leaves_incompressible_bytes_their_size(run):
    state = {"bytes": np.random.default_rng(0).integers(256, size=2 * MIB + 1, dtype=np.uint8)}
    with ckptd.Checkpointer(run, config=SMALLEST) as checkpointer:
        assert checkpointer.save(1, state).wait().written_bytes < 2.01 * MIB
    assert_same(ckptd.load(run).state, state)


@pytest.mark.parametrize("order", [(1, 2, 3, 4), (4, 3, 2, 1), (2, 1, 4, 3)])
def test_any_checkpoint_can_be_removed_without_harming_another(run, order):
    with ckptd.Checkpointer(run, config=SMALLEST) as checkpointer:
        for step in sorted(order):
            checkpointer.save(step, fine_tuned(step) | drifted(step), persist=True)
    for removed, step in enumerate(order, 1):
        ckpt("rm", run, step)
        for kept in order[removed:]:
            assert_same(ckptd.load(run, step=kept).state, fine_tuned(kept) | drifted(kept))
    assert pack_bytes(run) == 0


def test_rotation_leaves_little_beyond_what_the_kept_checkpoints_need(run):
    generator = random.Random(1)
    state = {f"layer {number}": noise(number, MIB // 16) for number in range(32)}
    with ckptd.Checkpointer(run, config={"retention": {"keep_last": 3}}) as checkpointer:
        for step in range(100, 200):
            state[generator.choice(list(state))] = noise(step, MIB // 16)
            checkpointer.save(step, state, persist=True)
    assert_same(ckptd.load(run).state, state)
    assert pack_bytes(run) <= 2 * ckpt_json("verify", run)["needed_bytes"]


def test_random_saves_removals_prunes_and_restarts_keep_every_checkpoint_exact(run):
    generator = random.Random(7)
    state = {f"layer {number}": noise(number, MIB // 4) for number in range(6)}
    saved = {}
    for attempt in range(12):
        storage = {"compression": generator.choice(["off", "auto", "max", "max"])}
        with ckptd.Checkpointer(run, config={"storage": storage}) as checkpointer:
            if infos := checkpointer.history():
                state = checkpointer.restore(step=generator.choice(infos)).state
            for step in range(3 * attempt, 3 * attempt + 3):
                drifts, replaced = generator.sample(list(state), 2)
                state = state | {
                    drifts: state[drifts] * np.float32(1.000001),
                    replaced: noise(step, MIB // 4),
                }
                checkpointer.save(step, state, persist=True)
                saved[step] = state
        victim = generator.choice(history(run)).path.name
        ckpt(*generator.choice([("rm", run, victim), ("prune", run, "--keep-last", 2), ("stop",)]))
        for info in history(run):
            assert_same(ckptd.load(run, step=info).state, saved[info.step])
    assert ckpt_json("verify", run)["leftovers"] == []
