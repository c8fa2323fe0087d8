"""Every kind of value comes back exactly."""

import copy
import dataclasses
import enum
import random
import subprocess
import sys
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from pathlib import Path

import ckptd
import numpy as np
import pytest
import torch
from trees import assert_round_trips, assert_same, bits, round_trip, store

Point = namedtuple("Point", "x y")
TORCH_DTYPES = [getattr(torch, name) for name in ckptd._native.DTYPES if hasattr(torch, name)]


@dataclasses.dataclass
class Progress:
    epoch: int
    seen: object


class Phase(enum.Enum):
    WARMUP = "warmup"


class Opaque:
    def __init__(self, value):
        self.value = value


def random_bits(dtype, shape, seed=0):
    count = int(np.prod(shape))
    raw = np.random.default_rng(seed).integers(
        0, 2 if dtype is torch.bool else 256, count * dtype.itemsize, np.uint8
    )
    return torch.from_numpy(raw).view(dtype).reshape(shape) if count else torch.empty(shape, dtype=dtype)


def test_changes_after_save_do_not_reach_the_snapshot(run):
    state = {"w": torch.ones(300_000), "a": np.ones(5), "losses": [1.0], "counts": Counter(a=1), "step": 1}
    before = copy.deepcopy(state)
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state)
        state["w"].zero_()
        state["a"][:] = 0
        state["losses"].append(2.0)
        state["counts"]["a"] += 1
        state["step"] = 2
        assert_same(checkpointer.restore().state, before)
    assert_same(ckptd.load(run).state, before)


def test_a_replaced_tensor_is_read_afresh(run):
    state = {"w": torch.zeros(10)}
    with ckptd.Checkpointer(run) as checkpointer:
        for step, shape in enumerate([(10,), (10,), (3, 400_000), (2,)], 1):
            state["w"] = torch.full(shape, float(step))
            checkpointer.save(step, state)
            assert_same(checkpointer.restore().state, state)
        state["w"].data = torch.tensor([8.0, 9.0])
        checkpointer.save(9, state)
    assert ckptd.load(run).state["w"].tolist() == [8.0, 9.0]


def test_tied_tensors_are_stored_once_and_views_are_not_merged(run):
    weight = torch.randn(100, 100)
    state = {
        "a": weight,
        "b": weight.detach(),
        "t": weight.t(),
        "row": weight[0],
        "as_int": weight.view(torch.int32),
    }
    for restored in round_trip(run, state):
        assert_same(restored, state)
        assert restored["a"].data_ptr() == restored["b"].data_ptr()
        assert len({restored[name].data_ptr() for name in ("a", "t", "row", "as_int")}) == 4
    assert ckptd.load(run).info.raw_bytes == 3 * weight.nbytes + 400


def layouts(make):
    """Arrays in each memory layout, with values from `make(*shape)`. Most span several chunks."""
    return {
        "transposed": make(700, 500).t(),
        "strided": make(900, 1200)[1::2, ::2],
        "broadcast": make(1, 600).expand(500, 600),
        "channels_last": make(4, 3, 200, 150).contiguous(memory_format=torch.channels_last),
        "conjugate": torch.complex(make(5), make(5)).conj(),
        "negated": torch.complex(make(5), make(5)).conj().imag,
        "fortran": np.asfortranarray(make(700, 500).numpy()),
        "reversed": make(600, 600).numpy()[::-1, ::-1],
        "read_only": np.broadcast_to(make(7).numpy(), (3, 7)),
    }


def test_every_layout_saves_and_restores_in_place(run):
    state = layouts(torch.randn)
    for restored in round_trip(run, state):
        assert_same(restored, state)
        assert restored["channels_last"].is_contiguous(memory_format=torch.channels_last)
        assert restored["fortran"].flags.f_contiguous
    into = layouts(torch.zeros)
    originals = dict(into)
    ckptd.load(run, into)
    assert_same(into, state)
    assert [name for name in into if into[name] is not originals[name]] == ["read_only"]


def test_layouts_convert_both_ways(run):
    odd = layouts(torch.randn)
    plain = {
        k: v.resolve_conj().resolve_neg().contiguous() if torch.is_tensor(v) else v.copy()
        for k, v in odd.items()
    }
    store(run, odd)
    into = {name: value * 0 for name, value in plain.items()}
    assert_same(ckptd.load(run, into).state, plain)
    plain["broadcast"] = torch.randn(500, 600)  # no broadcast view can hold this
    store(run, plain)
    assert_same(ckptd.load(run, layouts(torch.zeros)).state, plain)


@pytest.mark.parametrize("state", [{}, [], None, 3, torch.ones(2)], ids=repr)
def test_the_state_need_not_be_a_dict_of_tensors(run, state):
    assert_round_trips(run, state)


def test_scalar_and_empty_shapes(run):
    state = [make(shape) for make in (torch.ones, np.ones) for shape in [(), (0,), (3, 0)]]
    assert_round_trips(run, state)
    assert_same(
        ckptd.load(
            run, [value * 0 if torch.is_tensor(value) else np.zeros_like(value) for value in state]
        ).state,
        state,
    )


@pytest.mark.soak
def test_a_tensor_over_4_gib(run, start_daemon):
    size = 2**32 + 2**20 + 3
    meminfo = dict(line.split(":") for line in Path("/proc/meminfo").read_text().splitlines())
    if int(meminfo["MemAvailable"].split()[0]) * 1024 < 2.5 * size:
        pytest.skip("needs 11 GiB of free memory")
    start_daemon('[daemon]\nmemory_budget = "9GiB"')
    marks = [0, 2**31 - 1, 2**31, 2**32 - 1, 2**32, size - 1]
    big = np.zeros(size, np.uint8)  # its untouched pages take no memory
    big[marks] = range(1, 7)
    store(run, {"big": big}, config={"storage": {"compression": "max"}})
    del big
    subprocess.run(["ckpt", "stop"], check=True)
    loaded = ckptd.load(run).state["big"]
    assert (loaded.shape, loaded[marks].tolist(), np.count_nonzero(loaded)) == (
        (size,),
        [1, 2, 3, 4, 5, 6],
        6,
    )


@pytest.mark.parametrize("compression", ["off", "max"])
@pytest.mark.filterwarnings("ignore:ComplexHalf")
def test_every_dtype_is_bit_exact(run, compression):
    state = {str(dtype): random_bits(dtype, (70, 33)) for dtype in TORCH_DTYPES}
    state["payloads"] = torch.tensor([0x7FC00001, -1, 0x7F800001, -(2**31)], dtype=torch.int32).view(
        torch.float32
    )
    state["floats"] = [-0.0, float("inf"), np.uint64(0x7FF8000000000123).view(np.float64).item()]
    assert len(TORCH_DTYPES) >= 20
    for restored in round_trip(run, state, config={"storage": {"compression": compression}}):
        assert_same(restored, state)


def test_numpy_dtypes_and_scalars(run):
    import ml_dtypes

    numbers = [*"?bBhHiIlLefdgFD", ">f4", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.int4]
    arrays = [np.arange(6).astype(dtype).reshape(2, 3) for dtype in numbers]
    arrays += [
        np.array(["a", "bc"]),
        np.array(["2020-01-01"], "M8[D]"),
        np.zeros(2, [("a", "i2"), ("b", "f8", 2)]),
    ]
    scalars = [
        np.float32(1.5),
        np.float64(-0.0),
        np.int8(-3),
        np.bool_(True),
        np.str_("é"),
        np.str_(""),
        ml_dtypes.bfloat16(2),
    ]
    assert_round_trips(run, {"arrays": arrays, "scalars": scalars})


def test_keys_and_containers_keep_their_types_and_order(run):
    state = {
        1: "int",
        "1": "str",
        "a/b": {"c.d": torch.ones(2)},
        "a": {"b": {"c.d": torch.zeros(2)}},
        (1, ("x", 2.5)): (1, [2, (3,)]),
        None: Counter(b=2, a=1),
        2**100: OrderedDict(z=-(2**127), y=2**64),
        b"\xff": [
            float("inf"),
            float("-inf"),
            True,
            None,
            "\ud800\0é",
            b"x" * 5000,
            bytearray(b"ab"),
            1 + 2j,
        ],
        Phase.WARMUP: [
            Point(1, np.ones(2)),
            Progress(3, {1, 2}),
            frozenset("ab"),
            range(1, 9, 2),
            Path("a/b"),
        ],
        "more": [
            defaultdict(list, a=[1]),
            deque([1], maxlen=3),
            torch.Size([1, 2]),
            torch.float16,
            torch.device("cpu"),
        ],
    }
    once, _ = round_trip(run, state)
    assert_same(once, state)
    for twice in round_trip(run, once):
        assert_same(twice, state)
        assert (twice["more"][0].default_factory, twice["more"][1].maxlen) == (list, 3)


def test_requires_grad_and_parameters_are_kept(run):
    parameter = torch.nn.Parameter(torch.ones(3))
    frozen = torch.nn.Parameter(torch.ones(1), requires_grad=False)
    state = [parameter, parameter.detach(), frozen, torch.ones(2, requires_grad=True)]
    for restored in round_trip(run, state):
        assert_same(restored, state)
        assert restored[0].data_ptr() == restored[1].data_ptr()


@pytest.mark.filterwarnings("ignore:Sparse")
def test_sparse_tensors(run):
    dense = torch.eye(4)
    state = [dense.to_sparse(), dense.to_sparse_csr(), dense.to_sparse_bsc((2, 2))]
    for restored in round_trip(run, state):
        assert [tensor.layout for tensor in restored] == [tensor.layout for tensor in state]
        assert all(torch.equal(tensor.to_dense(), dense) for tensor in restored)


def test_jax_arrays_and_keys(run):
    import jax
    import jax.numpy as jnp

    state = {
        "w": jnp.arange(6, dtype=jnp.bfloat16).reshape(2, 3),
        "n": jnp.int32(4) + 1,
        "key": jax.random.key(7),
    }
    restored = list(round_trip(run, state))
    donated = jnp.zeros((2, 3), jnp.bfloat16)
    donated.delete()
    restored.append(ckptd.load(run, {"w": donated, "n": jnp.int32(0), "key": jax.random.key(0)}).state)
    for tree in restored:
        assert_same([tree["w"], tree["n"]], [state["w"], state["n"]])
        assert bits(jax.random.normal(tree["key"], (3,))) == bits(jax.random.normal(state["key"], (3,)))


def test_an_unknown_type_names_its_path_and_the_cure(run):
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, {"w": 1})
        for value, cure in [
            (Opaque(1), "ckptd.register"),
            (torch.empty(2, device="meta"), "no data"),
            (np.array([{}]), "list"),
        ]:
            with pytest.raises(ckptd.Error, match=f'"extra/0/x".*{cure}'):
                checkpointer.save(2, {"extra": [{"x": value}]})
        assert checkpointer.restore().state == {"w": 1}
        checkpointer.save(2, {"w": 2})


def test_pickle_needs_the_opt_in_on_both_sides(run):
    store(run, {"w": torch.ones(2), "object": Opaque(5)}, allow_pickle=True)
    into = {"w": torch.zeros(2), "object": None}
    with pytest.raises(ckptd.Error, match='"object".*allow_pickle'):
        ckptd.load(run, into)
    assert into["w"].tolist() == [0, 0]
    assert list(ckptd.load(run, keys=["w"]).state) == ["w"]
    assert ckptd.load(run, allow_pickle=True).state["object"].value == 5


def test_registered_types_round_trip_and_unimported_ones_run_no_code(run):
    class Box(Opaque):
        pass

    ckptd.register(Box, lambda box: box.value, Box, name="tests.Box")
    state = {"box": Box(torch.arange(3)), "records": [Point(1, 2), Progress(3, 4)]}
    for restored in round_trip(run, state):
        assert_same(restored["box"].value, state["box"].value)
    program = f"""
import sys, ckptd
print(ckptd.load({str(run)!r}, keys=["records"]).state, {__name__!r} in sys.modules)
ckptd.load({str(run)!r})"""
    result = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, cwd=Path(__file__).parent
    )
    assert result.stdout.strip() == "{'records': [Point(x=1, y=2), Progress(epoch=3, seen=4)]} False"
    assert "'tests.Box' is not registered" in result.stderr


def nested(depth):
    value = 1
    for _ in range(depth):
        value = [value]
    return value


def test_limits_lie_above_real_use_and_refuse_clearly(run):
    loop, doubling = [], [0]
    loop.append(loop)
    for _ in range(60):
        doubling = [doubling, doubling]
    assert_round_trips(run, {"k" * 4096: nested(120)})
    with ckptd.Checkpointer(run, fresh=True) as checkpointer:
        for state, message in [
            (nested(129), "more than 128 levels"),
            (loop, "contains itself"),
            ({"k" * 4097: 1}, "key longer than 4096"),
            ([np.empty(0)] * 1_000_001, "more than 1000000 tensors"),
            (doubling, "more than 8000000 values"),
        ]:
            with pytest.raises(ckptd.Error, match=message):
                checkpointer.save(1, state)
        checkpointer.save(1, {})


def random_tree(rng, depth):
    kind = rng.randrange(12 if depth else 7)
    if kind < 3:
        shape = [rng.choice([0, 1, 2, 5, 17, 90]) for _ in range(rng.randrange(4))]
        tensor = random_bits(rng.choice(TORCH_DTYPES), shape, rng.getrandbits(32))
        tensor = tensor.permute(rng.sample(range(len(shape)), len(shape)))
        tensor = tensor[:: rng.choice([1, 2])] if shape else tensor
        return (
            tensor.numpy()
            if kind == 0 and tensor.dtype in (torch.float32, torch.int16, torch.bool)
            else tensor
        )
    if kind < 7:
        text = "".join(map(chr, rng.choices([0, 46, 47, 97, 233, 0xD800, 0x1F600], k=rng.randrange(6))))
        return rng.choice(
            [
                None,
                True,
                rng.getrandbits(90) - 2**89,
                rng.randrange(-9, 9),
                rng.random(),
                text,
                rng.randbytes(rng.choice([3, 3000])),
            ]
        )
    children = [random_tree(rng, depth - 1) for _ in range(rng.randrange(2, 5))]
    keys = rng.sample([0, 1, "0", "1", "a/b", "a.b", "", (1, "x"), 2.5, None], len(children))
    pairs = list(zip(keys, children, strict=True))
    return rng.choice(
        [
            children,
            tuple(children),
            dict(pairs),
            OrderedDict(pairs),
            Point(*children[:2]),
            Progress(*children[:2]),
        ]
    )


def blanked(tree):
    if isinstance(tree, torch.Tensor):
        return (
            torch.from_numpy(np.zeros(tree.nbytes, np.uint8)).view(tree.dtype).reshape(tree.shape)
            if tree.numel()
            else tree
        )
    if isinstance(tree, np.ndarray):
        return np.zeros_like(tree)
    if isinstance(tree, dict):
        return type(tree)((key, blanked(value)) for key, value in tree.items())
    if isinstance(tree, Point | Progress):
        return type(tree)(*map(blanked, tree if isinstance(tree, Point) else vars(tree).values()))
    return type(tree)(map(blanked, tree)) if isinstance(tree, list | tuple) else None


@pytest.mark.filterwarnings("ignore:ComplexHalf", "ignore:.*unhealthy")
def test_random_trees_round_trip_from_memory_and_from_disk(run):
    with ckptd.Checkpointer(run, config={"storage": {"compression": "max"}}) as checkpointer:
        for seed in range(1, 101):
            state = {"tree": random_tree(random.Random(seed), 4)}
            checkpointer.save(seed, state, persist=True).wait()
            for restore in (checkpointer.restore, lambda into=None: ckptd.load(run, into)):
                assert_same(restore().state, state, f"seed {seed}")
                assert_same(restore(blanked(state)).state, state, f"seed {seed}, in place")
