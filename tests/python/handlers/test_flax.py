"""Flax and Optax on a mesh. flax_training.py has the jobs."""

import json
import signal

import pytest
from forks import Forks
from programs import ckpt


@pytest.fixture(scope="module")
def forks(tmp_path_factory):
    cache = {
        "JAX_COMPILATION_CACHE_DIR": str(tmp_path_factory.mktemp("compiled")),
        "JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS": "0",
    }
    forks = Forks("flax_training", JAX_PLATFORMS="cpu", JAX_NUM_CPU_DEVICES="4", **cache)
    yield forks
    forks.close()


@pytest.fixture
def call(forks, tmp_path):
    return lambda function, status=0, **arguments: forks.call(tmp_path, function, arguments, status)


def test_a_linen_state_is_killed_and_resumed_exactly_and_restored_onto_another_mesh(call, run, tmp_path):
    def train(**options):
        call("train_linen", report=tmp_path / "report", **options)
        return json.loads((tmp_path / "report").read_text())

    unbroken = train(run=None, shape=(2, 2))["digests"]
    assert len(set(unbroken.values())) == 9
    for name in ("same", "other"):  # between the two halves of an accumulated update
        call("train_linen", -signal.SIGKILL, run=run / name, report=None, shape=(2, 2), die_after=3)
    resumed = train(run=run / "same", shape=(2, 2))
    assert resumed == {
        "source": "memory",
        "digests": {str(step): unbroken[str(step)] for step in range(3, 9)},
    }
    ckpt("stop")
    moved = train(run=run / "other", shape=(1, 2))
    assert (moved["source"], moved["digests"]["3"]) == ("disk", unbroken["3"]) and "8" in moved["digests"]


def test_the_nnx_example_is_killed_and_ends_as_it_does_without_ckptd(call, run):
    def weights(output):
        (line,) = [line for line in output.splitlines() if line.startswith("weights:")]
        return line

    call("run_example", -signal.SIGKILL, run=run, model_axis=2, die_after=3)
    resumed = call("run_example", run=run, model_axis=2)
    assert "resumed step 3 from memory" in resumed
    assert weights(resumed) == weights(call("run_example", run="", model_axis=2))
    assert weights(call("run_example", run=run, model_axis=4)) == weights(resumed)


def test_the_example_fails_when_its_last_write_does(call, run, start_daemon):
    daemon = start_daemon()
    assert "cannot persist step 6" in call("run_example", 1, run=run, model_axis=2, daemon=daemon.process.pid)


def test_nnx_objects_and_states_are_filled_in_place_on_any_mesh(call, run):
    call("assert_nnx_objects_reshard", run=run)


def test_weak_types_stay_weak(call, run):
    call("assert_weak_types_stay", run=run)
