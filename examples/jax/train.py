"""Trains a small Flax model with Optax on all devices. Kill it at any time, and start it again.

usage: train.py RUN_DIRECTORY [STEPS [MODEL_AXIS]]
needs: pip install flax optax

JAX_NUM_CPU_DEVICES=4 makes a mesh out of one CPU. MODEL_AXIS may differ from one start to the next.
"""

import hashlib
import sys

import ckptd
import jax
import numpy as np
import optax
from flax import nnx
from jax.sharding import AxisType

WIDTH = 64


class Mlp(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        def split(*axes: str | None) -> nnx.Initializer:
            return nnx.with_partitioning(nnx.initializers.lecun_normal(), axes)

        self.up = nnx.Linear(WIDTH, 4 * WIDTH, kernel_init=split("data", "model"), rngs=rngs)
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.down = nnx.Linear(4 * WIDTH, WIDTH, kernel_init=split("model", "data"), rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return self.down(self.dropout(nnx.gelu(self.up(x))))


@nnx.jit
def create() -> tuple[Mlp, nnx.Optimizer, nnx.Rngs]:
    model = Mlp(nnx.Rngs(0))
    return model, nnx.Optimizer(model, optax.adamw(1e-3), wrt=nnx.Param), nnx.Rngs(1)


@nnx.jit
def train_step(model: Mlp, optimizer: nnx.Optimizer, rngs: nnx.Rngs) -> jax.Array:
    x = jax.random.normal(rngs(), (32, WIDTH))
    loss, gradients = nnx.value_and_grad(lambda model: optax.l2_loss(model(x), abs(x)).mean())(model)
    optimizer.update(model, gradients)
    return loss


def train(directory: str, steps: int = 5000, model_axis: int = 1) -> None:
    mesh = jax.make_mesh(
        (jax.device_count() // model_axis, model_axis), ("data", "model"), (AxisType.Auto,) * 2
    )
    with jax.set_mesh(mesh), ckptd.Checkpointer(directory) as ckpt:
        model, optimizer, rngs = create()
        state = {"model": model, "optimizer": optimizer, "rngs": rngs}
        resumed = ckpt.restore(state)  # in place, and each array onto the sharding that it has now
        if resumed:
            print(f"resumed step {resumed.step} from {resumed.source}", flush=True)
        for step in range(resumed.step + 1 if resumed else 1, steps + 1):
            loss = train_step(model, optimizer, rngs)
            ckpt.save(step, state, metrics={"loss": loss})
            if step % max(steps // 10, 1) == 0:
                print(f"step {step}: loss {loss:.4f}", flush=True)
        ckpt.finish(steps, state)
    weights = b"".join(
        np.asarray(weight).tobytes() for weight in jax.tree.leaves(nnx.state(model, nnx.Param))
    )
    print("weights:", hashlib.sha256(weights).hexdigest())


if __name__ == "__main__":
    if len(sys.argv) not in (2, 3, 4):
        sys.exit(__doc__)
    train(sys.argv[1], *map(int, sys.argv[2:]))
