"""Time one product, in benchdnn's notation, beside plain JAX."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import math
import os
import statistics
import string
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jdnn
from jdnn.cli import notation
from jdnn.core import dtypes, storage
from jdnn.core.dtypes import DType
from jdnn.core.settings import IMPLEMENTATIONS
from jdnn.layouts import Layout, as_layout
from jdnn.ops.product import FACTOR_TYPES, RESULT_TYPES
from jdnn.tensor import Tensor, as_tensor, logical_values

_ROUNDS = 5


class Pass(NamedTuple):
    """A product: jdnn's function, its two factors and its result by role, and the same as an einsum."""

    function: Callable[..., Any]
    factors: tuple[str, str]
    result: str
    subscripts: str


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("problem", metavar="PROBLEM", help="a matmul, 1x4096:4096x4096, or an inner product, mb32ic256ih6oc4096")
    add("--dt", default="f32", help="one type or SRC:WEIGHTS:DST, such as u8:s8:f32 or bf16:s4:bf16 (default: f32)")
    add("--dir", default="FWD_D", choices=("FWD_D", "BWD_D", "BWD_W"), help="an inner product's pass (default: FWD_D)")
    add("--stag", help="the layout of src (default: row-major)")
    add("--wtag", default="any", help="the layout of the weights (default: any, which prepacks them)")
    add("--dtag", help="the layout of dst (default: row-major)")
    add("--group-size", type=int, metavar="N", help="scale 8- or 4-bit weights in groups of N along K")
    add("--implementation", choices=IMPLEMENTATIONS, help="force one (default: automatic dispatch)")
    add("--seconds", type=float, default=1.0, metavar="S", help="how long to time each contender (default: 1)")


def report(args: argparse.Namespace) -> dict[str, Any]:
    problem = notation.problem(args.problem)
    types = dict(zip(("src", "weights", "dst"), notation.three_dtypes(args.dt), strict=True))
    if not 0 < args.seconds <= 3600:
        raise ValueError(f"--seconds must be above 0 and at most 3600, got {args.seconds}")
    step, shapes = _pass(problem, args.dir), _shapes(problem)
    for role in types:
        allowed = RESULT_TYPES if role == step.result else FACTOR_TYPES
        if types[role] not in allowed:
            names = ", ".join(name for name, dtype in dtypes.SHORT_NAMES.items() if dtype in allowed)
            raise ValueError(f"the {role} type in --dt must be among {names}, got {args.dt!r}")
    tags = {"src": ("--stag", args.stag), "weights": ("--wtag", args.wtag), "dst": ("--dtag", args.dtag)}
    layouts = {
        role: None if tag in (None, "any") else as_layout(tag, flag, shapes[role]) for role, (flag, tag) in tags.items()
    }
    _check_memory(shapes, layouts)

    rng = np.random.default_rng(0)
    operands = {role: _random(rng, shapes[role], types[role]) for role in step.factors}
    if "weights" in operands:
        scaled = args.group_size is not None or types[step.factors[0]] not in dtypes.CODES
        operands["weights"] = _weights(operands["weights"], problem.op, args.group_size, scaled)
    elif args.group_size is not None:
        raise ValueError(f"--group-size needs a pass that reads the weights, got --dir={args.dir}")
    x, y = (t if layouts[role] is None else jdnn.pack(t, layouts[role] or "") for role, t in operands.items())

    options = {"out_dtype": types[step.result], "out_layout": layouts[step.result]}
    ours = jax.jit(functools.partial(step.function, implementation=args.implementation, **options))
    decisions = jdnn.explain(ours, x, y)
    error = _error(ours(x, y), x, y, step.subscripts)
    plain = _plain_forms(x, y, step.subscripts, types[step.result])
    seconds = _medians({"jdnn": functools.partial(ours, x, y), **plain}, args.seconds)
    own, form = seconds.pop("jdnn"), min(seconds, key=seconds.__getitem__)
    operations = 2 * math.prod(shapes["dst"]) * math.prod(problem.src[1 if problem.op != "matmul" else -1 :])
    return {
        "problem": args.problem,
        "dt": args.dt,
        "device": jax.local_devices()[0].device_kind,
        "decisions": [dataclasses.asdict(decision) for decision in decisions],
        "error": error,
        "jdnn": {"ms": own * 1e3, "gops": operations / own / 1e9, "gb_per_s": (x.nbytes + y.nbytes) / own / 1e9},
        "plain_jax": {"ms": seconds[form] * 1e3, "gops": operations / seconds[form] / 1e9, "form": form},
        "speedup": seconds[form] / own,
    }


def render(report: dict[str, Any]) -> str:
    rows, ours, plain = [], report["jdnn"], report["plain_jax"]
    for decision in report["decisions"]:
        rows += [(decision["operation"], decision["problem"])]
        rows += [("runs on", f"{decision['implementation']} ({report['device']}) {decision['tiles']}".strip())]
        rows += [("reorders", reorder) for reorder in decision["reorders"]]
        rows += [(f"not {name}", reason) for name, reason in decision["declined"]]
    rows += [
        ("error", f"{report['error']:.1e} of the largest value, against float64"),
        ("jdnn", f"{ours['ms']:.4g} ms, {ours['gops']:.4g} Gop/s, reading {ours['gb_per_s']:.3g} GB/s"),
        ("plain JAX", f"{plain['ms']:.4g} ms, {plain['gops']:.4g} Gop/s, as {plain['form']}"),
        ("speedup", f"{report['speedup']:.2f}x"),
    ]
    return notation.table(rows)


def _pass(problem: notation.Shapes, direction: str) -> Pass:
    if problem.op == "matmul":
        if direction != "FWD_D":
            raise ValueError(f"--dir must be FWD_D for a matmul, got {direction}")
        return Pass(jdnn.matmul, ("src", "weights"), "dst", "...mk,...kn->...mn")
    k = string.ascii_lowercase[: len(problem.src) - 1]
    return {
        "FWD_D": Pass(jdnn.inner_product, ("src", "weights"), "dst", f"m{k},n{k}->mn"),
        "BWD_D": Pass(jdnn.inner_product_backward_data, ("dst", "weights"), "src", f"mn,n{k}->m{k}"),
        "BWD_W": Pass(_diff_weights, ("src", "dst"), "weights", f"m{k},mn->n{k}"),
    }[direction]


def _diff_weights(src: Tensor, diff_dst: Tensor, **options: Any) -> Any:
    return jdnn.inner_product_backward_weights(src, diff_dst, with_bias=False, **options).diff_weights


def _shapes(problem: notation.Shapes) -> dict[str, tuple[int, ...]]:
    outlines = (jax.ShapeDtypeStruct(shape, dtypes.F32) for shape in problem[1:])
    dst = jax.eval_shape(getattr(jdnn, problem.op), *outlines).shape  # refuses shapes that do not fit
    return {"src": problem.src, "weights": problem.weights, "dst": dst}


def _check_memory(shapes: dict[str, tuple[int, ...]], layouts: dict[str, Layout | None]) -> None:
    """The float64 check and the contenders' copies take about 32 bytes an element."""
    padded = ((layouts[role] or Layout.plain(len(shape))).padded_shape(shape) for role, shape in shapes.items())
    needed = 32 * sum(map(math.prod, padded))
    if hasattr(os, "sysconf") and needed > (there := os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")):
        raise ValueError(f"PROBLEM must fit {there / 2**30:.3g} GiB of memory, got one of {needed / 2**30:.3g} GiB")


def _random(rng: np.random.Generator, shape: tuple[int, ...], dtype: DType) -> Tensor:
    if dtypes.is_integer(dtype):
        return as_tensor(rng.integers(*dtypes.limits(dtype), shape, np.int16, endpoint=True).astype(dtype), "operand")
    return as_tensor(rng.standard_normal(shape, np.float32).astype(dtype), "operand")


def _weights(t: Tensor, op: str, group_size: int | None, scaled: bool) -> Tensor:
    """Narrow weights get scales if the other factor is a float or groups are asked for, and else stay bare codes."""
    if t.dtype not in dtypes.CODES and group_size is not None:
        raise ValueError(f"--group-size needs weights of 8 or 4 bits, got {t.dtype}")
    if t.dtype in dtypes.CODES and scaled:
        return jdnn.prepack(t, op=op, group_size=-1 if group_size is None else group_size)
    return jdnn.prepack(t, op=op)


def _error(result: Any, x: Tensor, y: Tensor, subscripts: str) -> float:
    """The greatest difference from float64 over the greatest value. A wrong result is not timed."""
    got = np.asarray(result)
    a, b = (np.asarray(jdnn.dequantize(t), np.float64) for t in (x, y))
    exact = np.matmul(a, b) if "..." in subscripts else np.einsum(subscripts, a, b, optimize=True)
    low, high = dtypes.limits(got.dtype)
    if got.dtype == dtypes.F16:  # overflows where the narrower types saturate
        got = np.clip(got, low, high)
    size, exact = np.abs(exact).max() or 1.0, np.clip(exact, low, high)
    error = float(np.abs(got.astype(np.float64) - exact).max() / size)
    rounding = 0.5 / size if dtypes.is_integer(got.dtype) else float(jnp.finfo(got.dtype).eps)
    if not error <= rounding + 0.02:  # the sum itself may use bfloat16 or TF32
        raise RuntimeError(f"the result must agree with float64, got an error of {error:.1e} of the largest value")
    return error


def _plain_forms(x: Tensor, y: Tensor, subscripts: str, dtype: DType) -> dict[str, Callable[[], Any]]:
    """The ways to write the product in plain JAX, on row-major codes. Which is fastest depends on the shape."""
    shape, groups = y.shape, y.groups
    integer = x.dtype in dtypes.INTEGER_CODES and y.dtype in dtypes.INTEGER_CODES and not y.is_quantized
    wide = dtypes.S32 if integer else dtypes.F32

    def decoded(codes: jax.Array, per_group: tuple[Any, Any], flip: bool) -> jax.Array:
        if not y.is_quantized:
            return codes
        order = (lambda items: (*items[:-2], items[-1], items[-2])) if flip else tuple
        scale, zero_point = (
            g and storage.spread(leaf, order(shape), order(g)) for leaf, g in zip(per_group, groups, strict=True)
        )
        return storage.decode(codes, scale, zero_point, x.dtype if x.dtype in dtypes.FLOATS else dtypes.F32)

    def form(product: Callable[[jax.Array, jax.Array], jax.Array], flip: bool = False) -> Callable[[], Any]:
        def run(a: jax.Array, codes: jax.Array, per_group: tuple[Any, Any]) -> jax.Array:
            b = decoded(codes, per_group, flip)
            if a.dtype != b.dtype:
                a, b = a.astype(wide), b.astype(wide)
            return dtypes.cast(product(a, b), dtype)

        weights = jax.tree.map(lambda leaf: leaf.mT if flip else leaf, (logical_values(y), (y.scale, y.zero_point)))
        return functools.partial(jax.jit(run), logical_values(x), *weights)

    def dot(subscripts: str) -> Callable[[jax.Array, jax.Array], jax.Array]:
        return functools.partial(jnp.einsum, subscripts, preferred_element_type=wide)

    forms = {"a dot": form(dot(subscripts))}
    if "..." in subscripts:
        forms["a dot with [N, K] weights"] = form(dot("...mk,...nk->...mn"), flip=True)
        if x.shape[-2] == 1:
            forms["(w * x).sum(-1)"] = form(lambda a, b: (a.astype(wide) * b.astype(wide)).sum(-1), flip=True)
    return forms


def _medians(contenders: dict[str, Callable[[], Any]], seconds: float) -> dict[str, float]:
    """The median seconds of a call. The contenders take turns, so that a busy spell falls on all."""
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for call in contenders.values():
        jax.block_until_ready(call())
    for _ in range(_ROUNDS):
        for name, call in contenders.items():
            deadline = time.perf_counter() + seconds / _ROUNDS
            while True:
                start = time.perf_counter()
                jax.block_until_ready(call())
                samples[name].append((end := time.perf_counter()) - start)
                if end >= deadline:
                    break
    return {name: statistics.median(times) for name, times in samples.items()}
