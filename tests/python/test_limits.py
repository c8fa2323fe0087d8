"""What is past a limit is refused before it is expanded, and what is at one works."""

import array
from collections import OrderedDict

import ckptd
import numpy as np
import pytest

# Each would take many times the memory that the script is allowed, if it were expanded.
OVERSIZED = """
import resource
from collections import OrderedDict, deque

def doubled(wrap):
    value = 0
    for _ in range(100):
        value = wrap([value, value])
    return value

checkpointer = ckptd.Checkpointer(run)
wide, text, huge = np.broadcast_to(np.float32(0), (10**10,)), "a" * 10**6, 1 << 8 * 10**6
nested = [doubled(list), doubled(lambda items: OrderedDict(enumerate(items))), [[0] * 10**4] * 10**5]
large = [*nested, [text] * 10**5, [huge] * 10**5]
others = [wide, [wide], np.empty((10**10, 0)), {text: 1}, huge]
calls = [lambda v=v: checkpointer.save(1, {"x": v}) for v in [*large, doubled(deque), {text: 1}]]
calls += [lambda: checkpointer.save(1, [text.encode()] * 10**5)]
calls += [lambda v=v: checkpointer.restore({"x": v}) for v in nested]
for value in large + others:
    calls += [
        lambda v=value: checkpointer.save(1, {}, metadata={"x": v}),
        lambda v=value: checkpointer.save(1, {}, metrics={"x": v}),
        lambda v=value: checkpointer.should_checkpoint(1, {"x": v}),
        lambda v=value: checkpointer.save(v, {}),
        lambda v=value: ckptd.Checkpointer(run / "other", settings={"x": v}),
        lambda v=value: ckptd.Checkpointer(run / "other", config={"ring": {"slots": v}}),
    ]
size_bytes = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size_bytes + 500 * MIB,) * 2)
for number, call in enumerate(calls):
    try:
        call()
        sys.exit(f"call {number} was accepted")
    except ckptd.Error as error:
        assert len(str(error)) < 500 and "memory" not in str(error), number
checkpointer.save(1, {"x": 1}).wait()
report((run / "other").exists())
"""


def test_oversized_values_are_refused_within_a_fixed_amount_of_memory(start_trainer):
    assert start_trainer(OVERSIZED).next_report() is False


class Counted:
    calls = 0

    def state_dict(self):
        self.calls += 1
        return {"n": 1}

    def load_state_dict(self, state):
        pass


def test_a_state_that_repeats_much_within_the_limits_is_saved_whole(run):
    blob, counted = bytes(range(256)) * 4096, Counted()
    shared = OrderedDict(blob=blob, own=ckptd.PerRank("x"), w=np.arange(3))
    ckptd.Checkpointer(run).finish(1, {"counted": counted, "rows": [shared] * 40, "last": (blob,)})
    state = ckptd.load(run).state
    assert (counted.calls, state["counted"], state["last"] == (blob,)) == (1, {"n": 1}, True)
    assert [(row["blob"] == blob, row["w"].tolist()) for row in state["rows"]] == [(True, [0, 1, 2])] * 40


def test_the_most_metrics_and_metadata_fit_in_one_checkpoint(run):
    metrics = {f"grad_norm/model.layers.{i}.mlp.".ljust(128, "w"): -1e-300 / 3 for i in range(4096)}
    metadata = "m" * (256 * 1024 - 2)
    with ckptd.Checkpointer(run) as checkpointer:
        info = checkpointer.save(1, {}, metrics=metrics, metadata=metadata).wait()
        assert (info.metrics == metrics, info.metadata == metadata) == (True, True)
        assert len(checkpointer.save(2, {}, metrics={"x": np.ones(4096)}).wait().metrics["x"]) == 4096
        too_much = [{**metrics, "x": 1}, {"x": array.array("f", [0] * 4097)}, {"é" * 100_000: 1}]
        for options in [*({"metrics": each} for each in too_much), {"metadata": metadata + "m"}]:
            with pytest.raises(ckptd.Error, match="limit"):
                checkpointer.save(3, {}, **options)


def test_an_integer_too_long_for_decimal_is_recorded_in_hexadecimal(run):
    with ckptd.Checkpointer(run) as checkpointer:
        info = checkpointer.save(1, {"n": 10**5000}, metadata=[10**30, 10**5000]).wait()
    assert info.metadata == [str(10**30), hex(10**5000)]
    assert ckptd.load(run).state["n"] == 10**5000
