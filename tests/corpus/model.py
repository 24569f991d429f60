"""What a builder returns, and the random weights and inputs that it fills it with."""

import math
import re
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np


class Model(NamedTuple):
    apply: Callable
    params: Any
    inputs: tuple


def normal(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).standard_normal(shape, np.float32)


def uniform(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).random(shape, np.float32)


def integers(limit, *shape, seed=0):
    return np.random.default_rng([seed, *shape]).integers(limit, size=shape, dtype=np.int32)


def padded(limit, lengths, width):
    """Tokens from 1 to `limit` - 1, with zeros after each row's length."""
    return (1 + integers(limit - 1, len(lengths), width)) * (np.arange(width) < np.array(lengths)[:, None])


def draw(shapes, out_axis=-1):
    """Random arrays for a tree of shapes, as tuples or as `jax.eval_shape` gives them. No initializer has to compile.

    Gains and variances lie near 1, and biases are small but not zero. A matrix or a filter, whose outputs lie along
    `out_axis`, keeps the size of its input.
    """

    def array(path, leaf):
        name, shape = jax.tree_util.keystr(path, simple=True, separator="/"), getattr(leaf, "shape", leaf)
        values = normal(*shape, seed=zlib.crc32(name.encode()))
        if re.search(r"(scale|gamma|gain|var|variance)(/value)?$", name) or (len(shape) == 1 and "weight" in name):
            return jnp.asarray(np.exp(values / 5))
        if len(shape) < 2 or re.search(r"bias(/value)?$", name):
            return jnp.asarray(values / 5)
        return jnp.asarray(values / math.sqrt(math.prod(shape) / shape[out_axis]))

    def is_shape(x):
        return type(x) is tuple and len(x) > 0 and all(isinstance(n, int) for n in x)

    return jax.tree.map_with_path(array, shapes, is_leaf=is_shape)
