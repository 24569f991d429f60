"""A call with any arguments as a function of its arrays, for the tools that look at a program."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import jax
import numpy as np


def of_arrays(fn: Callable[..., Any], args: Any, kwargs: Any) -> tuple[Callable[..., Any], dict[int, Any]]:
    """The function, and its argument. It gives the arrays that `fn` returns, and those that it puts into its own."""
    leaves, tree = jax.tree.flatten((args, kwargs))

    def traced(arrays: dict[int, Any]) -> list[jax.Array]:
        args, kwargs = jax.tree.unflatten(tree, [arrays.get(i, leaf) for i, leaf in enumerate(leaves)])
        results, given = jax.tree.leaves(fn(*args, **kwargs)), set(map(id, arrays.values()))
        written = [x for x in jax.tree.leaves((args, kwargs)) if id(x) not in given]
        return [x for x in (*results, *written) if isinstance(x, jax.Array)]

    return traced, {i: x for i, x in enumerate(leaves) if isinstance(x, jax.Array | np.ndarray | jax.ShapeDtypeStruct)}
