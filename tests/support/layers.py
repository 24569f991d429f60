"""Layers of both frameworks with weights from NumPy, which costs no compilation."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn

# The newest Flax may not yet import with the newest JAX.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

RNG = np.random.default_rng(0)


def normal(*shape, dtype=np.float32):
    return jnp.asarray((RNG.standard_normal(shape) / 4).astype(dtype))


class _NoKeys:
    def params(self):
        return None


def _init(key, shape, dtype):
    return normal(*shape, dtype=dtype)


INIT = {"kernel_init": _init, "bias_init": _init, "rngs": _NoKeys()}


def linear(rows=16, columns=16, **options):
    return nnx.Linear(rows, columns, **INIT, **options)


def lora(**options):
    return nnx.LoRALinear(16, 8, lora_rank=2, a_initializer=_init, b_initializer=_init, **INIT, **options)


def embed(rows=16, **options):
    return nnx.Embed(rows, 16, embedding_init=_init, rngs=_NoKeys(), **options)


def unconverted(module, model, new):
    """`model` with the values of `new`, which `convert` made of it."""
    state = module.state(new)
    for path, value in state.items():
        if isinstance(value, jdnn.Tensor):
            holder = new
            for step in path.split("."):
                holder = holder[int(step)] if step.isdigit() else getattr(holder, step)
            state[path] = holder[...]
    return module.restore(model, state)


def abstract(cls, *args, **kwargs):
    """An Equinox module without values."""
    return eqx.filter_eval_shape(lambda: cls(*args, **kwargs, key=jax.random.key(0)))


def filled(cls, *args, **kwargs):
    """An Equinox module."""

    def fill(leaf):
        return normal(*leaf.shape, dtype=leaf.dtype) if isinstance(leaf, jax.ShapeDtypeStruct) else leaf

    return jax.tree.map(fill, abstract(cls, *args, **kwargs))
