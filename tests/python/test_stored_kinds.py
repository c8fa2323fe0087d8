"""Python's kinds of values, as the first release of format version 2 stored them."""

import shutil

import ckptd
import pytest
from stored_kinds import Layer, state_at
from trainers import FIXTURES
from trees import assert_same


@pytest.fixture
def stored(run):
    return shutil.copytree(FIXTURES / "python-2", run)


def assert_generators(found):
    for name, expected in state_at(1)["holder"].parts.items():
        assert (type(found[name]), found[name].random()) == (type(expected), expected.random())


def test_a_job_resumes_from_them(stored):
    state, expected = state_at(5), state_at(1)
    with ckptd.Checkpointer(stored) as checkpointer:
        assert checkpointer.restore(state).step == 1
    for name in ("model", "optimizer"):
        assert_same(state[name].state_dict(), expected[name].state_dict())
    assert_same(state["subclass"].dense(), expected["subclass"].dense())
    assert_generators(state["holder"].parts)
    assert type(state["pytree"]) is Layer
    assert_same(state["pytree"].weight, expected["pytree"].weight)
    assert state["pytree"].activation is expected["pytree"].activation


def test_they_load_as_a_new_tree(stored):
    state, expected = ckptd.load(stored).state, state_at(1)
    model = expected["model"].state_dict()
    assert_same(state["model"], model)
    assert state["model"]._metadata == model._metadata
    assert_same(state["subclass"].dense(), expected["subclass"].dense())
    assert_same(state["pytree"], {0: expected["pytree"].weight})
    assert_generators(state["holder"])
