"""Classes that are registered as JAX pytrees."""

import dataclasses

import ckptd
import equinox as eqx
import jax
import jax.numpy as jnp
import pytest
from jax.example_libraries import optimizers
from resuming import Holder, resumed
from trees import store


@jax.tree_util.register_pytree_node_class
class Bag:
    """The names of its children are static data."""

    def __init__(self, **items):
        self.items = items

    def tree_flatten(self):
        return list(self.items.values()), tuple(self.items)

    @classmethod
    def tree_unflatten(cls, names, children):
        return cls(**dict(zip(names, children, strict=True)))


@dataclasses.dataclass(frozen=True)
class Settings:
    activation: object


@dataclasses.dataclass
class Layer:
    weight: jax.Array
    settings: Settings


jax.tree_util.register_dataclass(Layer, data_fields=["weight"], meta_fields=["settings"])


def array(seed):
    return jnp.arange(3.0) + seed


TREES = {
    "mlp": lambda seed: eqx.nn.MLP(2, 2, 4, 1, key=jax.random.key(seed)),
    "stateful": lambda seed: eqx.nn.make_with_state(eqx.nn.BatchNorm)(2, "batch", mode="ema"),
    "static": lambda seed: Layer(array(seed), Settings(jax.nn.relu)),
    "named": lambda seed: optimizers.adam(0.1)[0]({"w": array(seed)}),
    "partial": lambda seed: jax.tree_util.Partial(jnp.add, array(seed)),
    "nested": lambda seed: Bag(a=[Bag(w=array(seed), n=seed)], steps={"f": (jnp.tanh, array(seed))}),
}


@pytest.mark.parametrize("kind", TREES)
def test_a_pytree_comes_back_without_a_pickle(run, kind):
    old = TREES[kind](0)
    assert eqx.tree_equal(resumed(run, {"tree": old}, {"tree": TREES[kind](1)}).state["tree"], old)
    abstract = eqx.filter_eval_shape(lambda: TREES[kind](1))
    assert eqx.tree_equal(resumed(run, Holder(tree=old), Holder(tree=abstract)).state.parts["tree"], old)


def test_static_data_that_can_be_stored_comes_from_the_checkpoint(run):
    new = resumed(run, [Bag(a=array(1), b=array(2))], [Bag(b=array(0), a=array(0))]).state[0]
    assert eqx.tree_equal(new, Bag(a=array(1), b=array(2)))
    with pytest.raises(ckptd.StateMismatch, match='"0/1" is in the checkpoint but not'):
        ckptd.load(run, [Bag(a=array(0))])


def test_without_a_target_a_function_says_that_it_is_missing(run):
    store(run, TREES["mlp"](0))
    tree = ckptd.load(run).state
    with pytest.raises(ckptd.Error, match="no code, so 'relu' is missing"):
        tree(jnp.ones(2))
    assert eqx.tree_equal(resumed(run, tree, TREES["mlp"](1)).state, TREES["mlp"](0))


def test_a_leaf_that_may_hold_state_is_still_refused(run):
    with pytest.raises(ckptd.Error, match='"0".*does not know'):
        store(run, Bag(reader=object()))
