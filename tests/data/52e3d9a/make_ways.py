"""Wrote `ways/`, with the versions that `make.py` names and Orbax 0.12.13. It is never written again.

It holds converted models and their optimizers' states, after one step, in each way that the manual gave. Several of
those drop the layouts, so the models are packed for CUDA, whose layouts are the same on every machine.
"""

import pickle
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx, serialization

import jdnn

HERE, PLATFORM = Path(__file__).parent / "ways", "cuda"
X = np.linspace(-1, 1, 48, dtype=np.float32).reshape(2, 4, 6)
ADAFACTOR = optax.adafactor(0.1, min_dim_size_to_factor=2)
OPTIMIZERS = {"adam": optax.adam(0.1), "logical": jdnn.optax.logical(ADAFACTOR)}


def filled(model, seed):
    rng = np.random.default_rng(seed)

    def draw(x):
        return jnp.asarray(rng.standard_normal(x.shape, np.float32) / 4) if hasattr(x, "shape") else x

    return jax.tree.map(draw, model)


def nnx_layers():
    rngs = nnx.Rngs(0)
    return nnx.List(
        [
            nnx.LinearGeneral((4, 6), 5, axis=(1, 2), rngs=rngs),  # its groups cut across the kernel's axes
            nnx.Einsum("btd,fd->btf", (6, 6), rngs=rngs),
            nnx.Conv(6, 5, 1, rngs=rngs),
            nnx.Linear(6, 1, rngs=rngs),
            nnx.LinearGeneral((4, 6), (2, 3), axis=(1, 2), rngs=rngs),  # floats, from here on
            nnx.Einsum("btd,fd->btf", (6, 6), rngs=rngs),
            nnx.Linear(6, 20, rngs=rngs),
        ]
    )


def equinox_layers():
    key = jax.random.key(0)
    return 2 * [eqx.nn.Conv1d(4, 20, 1, key=key)] + [eqx.nn.Linear(6, n, key=key) for n in (1, 20, 20)]


def nnx_model(seed, platform=PLATFORM):
    model = filled(nnx.eval_shape(nnx_layers), seed)
    return jdnn.nnx.convert(model, "int4", group_size=8, overrides={"[456]": "float32"}, platform=platform)


def equinox_model(seed, platform=PLATFORM):
    model = filled(eqx.filter_eval_shape(equinox_layers), seed)
    return jdnn.equinox.convert(model, "int4", group_size=2, overrides={"[14]": "float32"}, platform=platform)


def results(model):
    inputs = [X] * len(model) if isinstance(model, nnx.Module) else [X[0]] * 2 + [X[0, 0]] * 3
    return jnp.concatenate([layer(x).ravel() for layer, x in zip(model, inputs, strict=True)])


def loss(model):
    return jnp.square(results(model)).mean()


@nnx.jit
def nnx_step(model, optimizer):
    optimizer.update(model, nnx.grad(loss)(model))
    return results(model)


def floats(model):
    return eqx.filter(model, eqx.is_inexact_array)


@eqx.filter_jit
def equinox_step(optimizer, model, state):
    updates, state = optimizer.update(eqx.filter_grad(loss)(model), state, floats(model))
    model = eqx.apply_updates(model, updates)
    return model, state, results(model)


def without_frozen(tree):
    """`jdnn.save` takes Equinox's quantized weights only from `state`."""

    def is_frozen(x):
        return isinstance(x, jdnn.equinox.Frozen)

    return jax.tree.map(lambda x: None if is_frozen(x) else x, tree, is_leaf=is_frozen)


def main(folder, platform):
    import orbax.checkpoint as ocp

    trees, pure, expected = {}, {}, {}
    for name, tx in OPTIMIZERS.items():
        model = nnx_model(0, platform)
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)
        nnx_step(model, optimizer)
        trees[f"nnx-{name}"] = jax.device_get([nnx.state(model), nnx.state(optimizer)])
        pure[name] = list(map(nnx.to_pure_dict, trees[f"nnx-{name}"]))
        if name == "adam":
            states = {"nnx": jdnn.nnx.state(model)}
            expected["nnx"] = results(model)
        expected[f"nnx-{name}"] = nnx_step(model, optimizer)

        model = equinox_model(0, platform)
        model, state, y = equinox_step(tx, model, tx.init(floats(model)))
        trees[f"equinox-{name}"] = [model, state]
        if name == "adam":
            states["equinox"], expected["equinox"] = jdnn.equinox.state(model), y
        expected[f"equinox-{name}"] = equinox_step(tx, model, state)[2]

    folder.mkdir()
    jdnn.save(folder / "expected.safetensors", expected)
    jdnn.save(folder / "states.safetensors", states)
    (folder / "states.msgpack").write_bytes(serialization.to_bytes(states))
    jdnn.save(folder / "trees.safetensors", without_frozen(trees))
    (folder / "trees.pickle").write_bytes(pickle.dumps((trees, pure)))
    (folder / "pure.msgpack").write_bytes(serialization.to_bytes(pure))
    eqx.tree_serialise_leaves(folder / "trees.eqx", trees)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "orbax", trees)

    # A square kernel, whose data has its own shape; and layers that were left then
    square = jdnn.nnx.convert(filled(nnx.eval_shape(square_layer), 0), "float32", platform="cuda")
    left = jdnn.nnx.convert(filled(nnx.eval_shape(left_layers), 0), "int8")
    cell = jdnn.equinox.convert(filled(eqx.filter_eval_shape(left_cell), 0), "int8")
    jdnn.save(folder / "square.safetensors", nnx.state(square))
    jdnn.save(folder / "left.safetensors", [jdnn.nnx.state(left), nnx.state(left), jdnn.equinox.state(cell), cell])
    (folder / "left.msgpack").write_bytes(serialization.to_bytes(jdnn.nnx.state(left)))
    eqx.tree_serialise_leaves(folder / "left.eqx", cell)


def square_layer():
    return nnx.Linear(4, 4, rngs=nnx.Rngs(0))


def left_layers():
    return nnx.List([nnx.Conv(6, 5, 3, rngs=nnx.Rngs(0))])


def left_cell():
    return [eqx.nn.GRUCell(6, 4, key=jax.random.key(0))]


if __name__ == "__main__":
    main(HERE, PLATFORM)
