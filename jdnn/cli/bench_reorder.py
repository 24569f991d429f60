"""The reorder of `jdnn bench --reorder`."""

from __future__ import annotations

import argparse
import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

import jdnn
from jdnn.cli import notation, trial
from jdnn.core import dtypes
from jdnn.core.epilogue import PostOp
from jdnn.kernels.xla import math as post_math
from jdnn.layouts import Layout, as_layout
from jdnn.tensor import Tensor, as_tensor, logical_values


def prepare(args: argparse.Namespace) -> trial.Trial:
    shape, (old, new) = notation.shape(args.problem, "PROBLEM"), notation.dtypes_of(args.dt, "SRC:DST")
    if 0 in shape:
        raise ValueError(f"the sizes in PROBLEM must be positive, got {args.problem!r}")
    if dtypes.E8M0 in (old, new):
        raise ValueError(f"the types in --dt must be those of values, and e8m0 is one of scales, got {args.dt!r}")
    if (args.dir, args.wtag, args.group_size) != ("FWD_D", "any", None):
        raise ValueError("--dir, --wtag and --group-size need a product, got --reorder")
    source, target = (
        Layout.plain(len(shape)) if tag is None else as_layout(tag, flag, shape)
        for flag, tag in (("--stag", args.stag), ("--dtag", args.dtag))
    )
    chain = notation.post_ops(args.attr_post_ops, shape, target, new)
    operands = [x for _, rest in chain for x in rest if isinstance(x, notation.Operand)]
    arrays = {str(i): x for i, x in enumerate([notation.Operand(shape, t, old) for t in (source, target)] + operands)}
    trial.check_memory({i: x.shape for i, x in arrays.items()}, {i: x.layout for i, x in arrays.items()})

    rng = np.random.default_rng(0)

    def drawn(x: notation.Operand | float) -> Tensor | float:
        return jdnn.pack(trial.random(rng, x.shape, x.dtype), x.layout) if isinstance(x, notation.Operand) else x

    def reorder(x: Tensor, post_ops: Sequence[PostOp], implementation: str | None) -> Tensor:
        dtype = None if new == old else new
        return jdnn.reorder(x, target, dtype=dtype, post_ops=post_ops, implementation=implementation)

    post_ops = [getattr(jdnn.post, name)(*map(drawn, rest)) for name, rest in chain]
    arguments = jax.device_put((drawn(notation.Operand(shape, source, old)), post_ops))
    ours, plain = (jax.jit(functools.partial(reorder, implementation=name)) for name in (args.implementation, "xla"))
    size = math.prod(shape)
    error = trial.checked_error(ours(*arguments), _exact(*arguments), outliers=size // 10_000 * bool(chain))
    forms = {"a pad, a reshape and a transpose": functools.partial(plain, *arguments)}
    return trial.Trial(ours, arguments, forms, error, size)  # type: ignore[arg-type]


def _exact(x: Tensor, post_ops: Sequence[PostOp]) -> np.ndarray:
    operands = [logical_values(as_tensor(operand, "operand")) for op in post_ops for operand in op.operands]
    with jax.enable_x64():
        values = logical_values(x).astype(jnp.float64)
        return np.asarray(post_math.apply([op.step for op in post_ops], values, operands))
