"""Small Flax models under Optax, on a mesh of four CPU devices. Its functions run in `forks.Forks`."""

import gc
import hashlib
import json
import os
import resource
import runpy
import signal
import sys
from pathlib import Path

import ckptd
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import linen, nnx
from flax.core import FrozenDict
from flax.training import train_state
from jax.sharding import AxisType, NamedSharding, PartitionSpec
from programs import ROOT

gc.freeze()


def make_mesh(shape, kind=AxisType.Auto):
    return jax.make_mesh(
        tuple(shape), ("data", "model"), (kind,) * 2, devices=jax.devices()[: np.prod(shape)]
    )


def digest(tree):
    def bits(leaf):
        is_key = jax.dtypes.issubdtype(leaf.dtype, jax.dtypes.prng_key)
        return np.asarray(jax.random.key_data(leaf) if is_key else leaf).tobytes()

    return hashlib.sha256(b"".join(map(bits, jax.tree.leaves(tree)))).hexdigest()


def shardings(tree):
    return [leaf.sharding for leaf in jax.tree.leaves(tree)]


class Net(linen.Module):
    @linen.compact
    def __call__(self, x):
        init = linen.with_partitioning(linen.initializers.normal(0.3), ("data", "model"))
        x = linen.BatchNorm(use_running_average=False)(linen.Dense(8, kernel_init=init)(x))
        return linen.Dropout(0.2, deterministic=False)(x)


class TrainState(train_state.TrainState):
    batch_stats: FrozenDict
    key: jax.Array


NET = Net()
ADAM = optax.inject_hyperparams(optax.adamw, "mu_dtype")(
    optax.linear_schedule(0.1, 0, 8), mu_dtype="bfloat16"
)
FIXED_BIASES = optax.masked(
    optax.set_to_zero(), lambda tree: jax.tree.map_with_path(lambda path, _: "bias" in str(path), tree)
)
OPTIMIZER = optax.MultiSteps(optax.chain(optax.clip_by_global_norm(1.0), ADAM, FIXED_BIASES), 2)


def linen_state():
    variables = NET.init(jax.random.key(0), jnp.ones((4, 8)))
    own = {"batch_stats": FrozenDict(variables["batch_stats"]), "key": jax.random.key(1)}
    return TrainState.create(apply_fn=NET.apply, params=variables["params"], tx=OPTIMIZER, **own)


def linen_step(state):
    key, data, dropout = jax.random.split(state.key, 3)
    x = jax.random.normal(data, (4, 8))

    def loss(params):
        variables = {"params": params, "batch_stats": state.batch_stats}
        y, changed = state.apply_fn(variables, x, rngs={"dropout": dropout}, mutable="batch_stats")
        return optax.l2_loss(y, abs(x)).mean(), FrozenDict(changed["batch_stats"])

    gradients, batch_stats = jax.grad(loss, has_aux=True)(state.params)
    return state.apply_gradients(grads=gradients, batch_stats=batch_stats, key=key)


def train_linen(run, report, shape, die_after=None):
    """Without `run` it never calls ckptd. A resume makes no arrays but those that it reads."""
    abstract = jax.eval_shape(linen_state)
    layout = linen.get_sharding(abstract, make_mesh(shape))
    step = jax.jit(linen_step, out_shardings=layout, donate_argnums=0)
    target = jax.jit(linen_state, out_shardings=layout).eval_shape()
    checkpointer = run and ckptd.Checkpointer(run)
    resumed = run and checkpointer.restore(target)
    state = resumed.state if resumed else jax.jit(linen_state, out_shardings=layout)()
    assert jax.tree.structure(state) == jax.tree.structure(target) and shardings(state) == shardings(target)
    assert state.params["Dense_0"]["kernel"].value.addressable_data(0).shape == (8 // shape[0], 8 // shape[1])
    digests = {int(state.step): digest(state)}
    while int(state.step) < 8:
        state = step(state)
        digests[int(state.step)] = digest(state)
        if run:
            checkpointer.save(int(state.step), state)
        if state.step == die_after:
            os.kill(os.getpid(), signal.SIGKILL)
    if run:
        checkpointer.close()
    Path(report).write_text(json.dumps({"digests": digests, "source": resumed and resumed.source}))


def run_example(run, model_axis, die_after=None, daemon=None):
    """It is killed after a save, or finds the disk full at the last."""
    save = ckptd.Checkpointer.save

    def eventful_save(self, step, state, **options):
        saved = save(self, step, state, **options)
        if step == die_after:
            os.kill(os.getpid(), signal.SIGKILL)
        if step == 6 and daemon:
            resource.prlimit(daemon, resource.RLIMIT_FSIZE, (1000, resource.RLIM_INFINITY))
        return saved

    ckptd.Checkpointer.save = eventful_save
    example = ROOT / "examples" / "jax" / "train.py"
    sys.argv = [str(example), run, "6", str(model_axis)]
    names = runpy.run_path(str(example), run_name="__main__" if run else "example")
    if not run:  # the same steps without ckptd
        with jax.set_mesh(make_mesh((4 // model_axis, model_axis))):
            model, optimizer, rngs = names["create"]()
            for _ in range(6):
                names["train_step"](model, optimizer, rngs)
        print("weights:", digest(nnx.state(model, nnx.Param)))


class Tied(nnx.Module):
    def __init__(self, value, width=8):
        self.table = nnx.Param(
            jnp.arange(8.0 * width).reshape(8, width) + value, out_sharding=("data", "model")
        )
        self.head = self.table
        self.layers = nnx.List([nnx.BatchStat(jnp.full(2, value, jnp.bfloat16))])
        self.calls = nnx.Variable(value)
        self.plain = jnp.full(2, value, jnp.int8)
        self.rngs = nnx.Rngs(value)


def assert_nnx_objects_reshard(run):
    with jax.set_mesh(make_mesh((2, 2))), ckptd.Checkpointer(run) as checkpointer:
        saved = Tied(3)
        checkpointer.save(1, saved)
    assert ckptd.DistributedCheckpoint.open(ckptd.RunHistory(run).latest().path).mesh.axis_sizes == (2, 2)

    def check(model, mesh):
        assert model.head is model.table and model.calls.get_value() == 3
        assert model.table.get_value().sharding == NamedSharding(mesh, PartitionSpec("data", "model"))
        arrays = [(each.table, each.layers, each.plain, each.rngs) for each in (model, saved)]
        assert digest(arrays[0]) == digest(arrays[1])

    for mesh in (make_mesh((4, 1)), make_mesh((1, 2), AxisType.Explicit)):
        with jax.set_mesh(mesh):
            model = Tied(0)
            assert ckptd.load(run, model).state is model
            check(model, mesh)
            graph, state = nnx.split(Tied(0))
            check(nnx.merge(graph, ckptd.load(run, state).state), mesh)
            abstract = nnx.eval_shape(lambda: Tied(0))
            table = ckptd.load(run, nnx.eval_shape(lambda: Tied(0)), keys=["head"]).state.table.get_value()
            assert (table.sharding, digest(table)) == (model.table.get_value().sharding, digest(saved.table))
            with pytest.raises(ckptd.StateMismatch, match="head"):
                ckptd.load(run, Tied(0, width=4))
    with pytest.raises(ckptd.Error, match="Restore inside `jax.set_mesh`"):
        ckptd.load(run, abstract)
    assert ckptd.load(run).state["head"].tolist() == saved.table.get_value().tolist()


def assert_weak_types_stay(run):
    """A Python number's array takes the dtype of what it meets, so a strong one would compute otherwise."""
    state = {
        "weak": jnp.asarray(0.1),
        "strong": jnp.float32(0.1),
        "step": jnp.asarray(7),
        "row": jnp.full(2, 0.1),
    }
    split = NamedSharding(make_mesh((2, 2)), PartitionSpec("data"))
    state["row"] = jax.device_put(state["row"], split)
    assert state["row"].weak_type
    with ckptd.Checkpointer(run) as checkpointer:
        checkpointer.save(1, state)
    swapped = {"weak": state["strong"], "strong": state["weak"], "step": 0, "row": jnp.zeros(2, device=split)}
    for restored in (ckptd.load(run).state, ckptd.load(run, swapped).state):
        assert [name for name, array in restored.items() if not array.weak_type] == ["strong"]
        assert digest(restored) == digest(state)
    assert restored["row"].sharding == split
