"""Reading an old step changes nothing. A run goes back only when training does."""

import ckptd
import pytest
from trainers import assert_holds, history, persist_steps, state_at

CONFIG = {"policy": {"every": 10, "overhead": 0}, "retention": {"keep_last": 3}}
READS = {
    "keys": lambda checkpointer: checkpointer.restore(step=10, keys=["step"]),
    "new tree": lambda checkpointer: checkpointer.restore(step=10),
    "in place": lambda checkpointer: checkpointer.restore(state_at(0), step=10),
    "best": lambda checkpointer: checkpointer.restore(state_at(0), step="best"),
}
each_read = pytest.mark.parametrize("read", READS.values(), ids=READS)


def train(checkpointer, steps, loss=None):
    """Of the steps that become durable, 10 is the best."""
    for step in steps:
        checkpointer.save(step, state_at(step), metrics={"loss": loss or 1 + step / 1000})
        checkpointer.flush()


def ids_in(run):
    return [(info.attempt, info.step) for info in history(run) if not info.temporary]


@each_read
def test_a_read_leaves_the_attempt_the_schedule_and_the_alarms_alone(run, read):
    with ckptd.Checkpointer(run, config=CONFIG) as checkpointer:
        train(checkpointer, range(1, 34))
        assert read(checkpointer).step == 10
        assert not checkpointer.should_checkpoint(34)
        train(checkpointer, [34, 35])
        assert ids_in(run) == [(1, 10), (1, 20), (1, 30)]
        train(checkpointer, [36], loss=50.0)
        assert (checkpointer.latest().step, checkpointer.latest().reason) == (36, "health")


@each_read
@pytest.mark.parametrize("resumes_first", [False, True])
def test_a_read_by_a_new_job_does_not_make_its_next_save_a_scheduled_one(run, read, resumes_first):
    with ckptd.Checkpointer(run, config=CONFIG) as checkpointer:
        train(checkpointer, [10, 20, 30])
    with ckptd.Checkpointer(run, config=CONFIG) as checkpointer:
        if resumes_first:
            checkpointer.restore(state_at(0))
        read(checkpointer)
        train(checkpointer, [31])
        assert ids_in(run) == [(1, 10), (1, 20), (1, 30)]


@each_read
@pytest.mark.parametrize("next_step", [11, 21])
def test_a_save_at_a_lower_step_goes_back_and_counts_the_schedule_from_there(run, read, next_step):
    with ckptd.Checkpointer(run, config={**CONFIG, "retention": {"keep_last": 9}}) as checkpointer:
        train(checkpointer, range(1, 34))
        read(checkpointer)
        train(checkpointer, [next_step], loss=50.0)  # no spike, since the losses so far are forgotten
        assert [(info.attempt, info.step) for info in history(run)[3:]] == [(2, 21)] * (next_step == 21)
        assert checkpointer.restore().info.attempt == 2


@pytest.mark.parametrize(("read", "attempt"), [("keys", 1), ("in place", 2)])
def test_the_newest_step_is_trained_again_only_after_a_whole_restore(run, read, attempt):
    with ckptd.Checkpointer(run, config=CONFIG) as checkpointer:
        train(checkpointer, [10, 11])
        READS[read](checkpointer)
        assert checkpointer.save(11, state_at(11)).wait().attempt == attempt


def test_a_look_between_a_restore_and_its_first_save_does_not_move_the_schedule(run):
    with ckptd.Checkpointer(run, config=CONFIG) as checkpointer:
        train(checkpointer, [10, 20, 30])
        checkpointer.restore(state_at(0), step=20)
        checkpointer.restore(step=10, keys=["step"])
        assert [checkpointer.should_checkpoint(step) for step in (21, 29, 30)] == [False, False, True]


@pytest.mark.parametrize(
    ("reads", "last"),
    [
        (["newest", "keys"], 30),
        (["newest", "new tree"], 30),
        (["newest", "in place"], 30),
        (["keys"], 30),
        (["in place"], 10),
        (["in place", "newest"], 30),
    ],
)
def test_finish_without_a_save_ends_where_the_job_resumed(run, reads, last):
    persist_steps(run, [10, 20, 30])
    checkpointer = ckptd.Checkpointer(run)
    for read in reads:
        READS.get(read, ckptd.Checkpointer.restore)(checkpointer)
    assert checkpointer.finish().state["step"] == last


def test_ranks_that_read_different_parts_stay_in_one_attempt(run, start_job):
    script = """
from trainers import state_at
with ckptd.Checkpointer(run, config={"policy": {"every": 2}}) as checkpointer:
    for step in (2, 4):
        checkpointer.save(step, state_at(step)).wait()
    checkpointer.restore(step=2, keys=["step"] if rank else None)
    checkpointer.save(4, state_at(4)).wait()
checkpointer = ckptd.Checkpointer(run)
checkpointer.restore(step=2, keys=["step"] if rank else None)
report(last=checkpointer.finish().state["step"])
"""
    assert start_job(2, script).wait() == [{"last": 4}] * 2
    assert {info.attempt for info in history(run)} == {1}
    assert_holds(ckptd.load(run), 4)
