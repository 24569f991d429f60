"""Compares a program under jdnn with the same under plain JAX, in one of several modes."""

import contextlib
import random
import warnings
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import jdnn
from jdnn import explanation

_QUICK_BUILD = {"xla_backend_optimization_level": 0, "xla_llvm_disable_expensive_passes": True}
_TOLERANCES = {"float32": 2e-5, "float16": 2**-8, "bfloat16": 2**-5}
"""Of a result's largest value, by the narrowest type that the program computes in."""
_NUDGES, _SPREADS = 6, 8
"""A larger error is rounding only if it is within so many times what so many nudges of the inputs do to plain JAX."""


class Mismatch(AssertionError):
    pass


def _is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def _pattern(x):
    """Fixed values of the type of `x`, for tangents and cotangents."""
    return jnp.cos(jnp.arange(x.size, dtype="float32") * 2).reshape(x.shape).astype(x.dtype)


def _moving(arguments, prefixes):
    return {name: x for name, x in arguments.items() if name[0] in prefixes and _is_float(x)}


def _gradient(f, prefixes="xw"):
    def loss(moving, arguments):
        results = f(arguments | moving)
        terms = [(y * _pattern(y)).astype("float32").sum() for y in jax.tree.leaves(results) if _is_float(y)]
        return sum(terms, jnp.float32(0)), results

    return lambda arguments: jax.grad(loss, has_aux=True)(_moving(arguments, prefixes), arguments)


def _tangent(f):
    def tangent(arguments):
        moving = _moving(arguments, "xw")
        results, tangents = jax.jvp(lambda some: f(arguments | some), (moving,), (jax.tree.map(_pattern, moving),))
        return results, [t for t in jax.tree.leaves(tangents) if t.dtype != jax.dtypes.float0]

    return tangent


def _mapped(f):
    """Over every other argument, at any of its axes."""

    def mapped(arguments):
        names = [name for name, x in arguments.items() if not isinstance(x, jdnn.Tensor)][::-2]
        axes = {name: i % (arguments[name].ndim + 1) for i, name in enumerate(names)}
        stacks = {n: jnp.stack([x, jnp.flip(x)], axes[n]) for n, x in arguments.items() if n in axes}
        return jax.vmap(lambda some: f(arguments | some), (axes,), axis_size=2)(stacks)

    return mapped


MODES = {
    "values": lambda f, wrap: wrap(f),
    "grad outside": lambda f, wrap: _gradient(wrap(f)),
    "grad inside": lambda f, wrap: wrap(_gradient(f)),
    "jvp outside": lambda f, wrap: _tangent(wrap(f)),
    "jvp inside": lambda f, wrap: wrap(_tangent(f)),
    "vmap outside": lambda f, wrap: _mapped(wrap(f)),
    "vmap inside": lambda f, wrap: wrap(_mapped(f)),
    "grad of vmap": lambda f, wrap: _gradient(_mapped(wrap(f))),
    "vmap of grad": lambda f, wrap: _mapped(_gradient(wrap(f))),
    "grad of grad": lambda f, wrap: _gradient(_gradient(wrap(f))),
    "twice": lambda f, wrap: wrap(_gradient(wrap(f))),
    "packed": lambda f, wrap: wrap(f),
    "packed, grad outside": lambda f, wrap: _gradient(wrap(f), "x"),
    "packed, grad inside": lambda f, wrap: wrap(_gradient(f)),
    "packed, vmap outside": lambda f, wrap: _mapped(wrap(f)),
}
"""Each makes the function to compare from the program and from `accelerate`, or from nothing in its place."""
_SHARES = {"values": 5, "grad outside": 3, "grad inside": 2, "packed": 3}
_STORAGE = (
    *({}, {"dtype": "bfloat16"}, {"dtype": "uint4", "group_size": 8, "symmetric": False}),
    *({"dtype": "int8"}, {"dtype": "int8", "activations": "int8"}),
)


class Setting(NamedTuple):
    """How a program is tried. With `is_forced`, kernels run also where they would not pay."""

    mode: str
    storage: dict
    is_forced: bool

    @staticmethod
    def draw(seed):
        rng = random.Random(f"setting {seed}")
        (mode,) = rng.choices(list(MODES), [_SHARES.get(mode, 1) for mode in MODES])
        return Setting(mode, rng.choice(_STORAGE), rng.random() < 0.5)

    def __str__(self):
        return self.mode + f" as {self.storage}" * self.mode.startswith("packed") + ", forced" * self.is_forced


def _converted(f, arguments, setting):
    weights = {name: x for name, x in arguments.items() if name[0] == "w"}
    if not (weights and setting.mode.startswith("packed")):
        return arguments
    rest = {name: x for name, x in arguments.items() if name not in weights}
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fn uses no array")
        return rest | jdnn.convert(
            lambda weights, rest: f(weights | rest), weights, rest, max_error=float("inf"), **setting.storage
        )


def _of_a_dict(f):
    return lambda arguments: f(**arguments)


def _functions(program, setting):
    """The function under jdnn and the plain one, which share no trace, and the program itself."""
    ours, theirs = (_of_a_dict(program.function()) for _ in range(2))
    if "vmap" in setting.mode and setting.mode.startswith("packed"):  # map the same arguments on both sides
        held = lambda f: lambda arguments: _mapped(lambda xs: f(arguments | xs))(_moving(arguments, "x"))  # noqa: E731
        return held(jdnn.accelerate(ours)), held(theirs), ours
    return MODES[setting.mode](ours, jdnn.accelerate), MODES[setting.mode](theirs, lambda f: f), ours


@contextlib.contextmanager
def _configured(setting):
    with jdnn.config(implementation="llvm" if setting.is_forced else None), warnings.catch_warnings():
        warnings.filterwarnings("error", module="jdnn")
        warnings.filterwarnings("error", "jdnn")
        yield


def check(program, setting, *, runs):
    """Raises if jdnn differs from plain JAX. Returns jdnn's operations in it, or None if JAX refuses."""
    try:
        try:
            return _check(program, setting, runs, _QUICK_BUILD)
        except Mismatch:  # unoptimized, XLA itself rounds two copies of one expression differently
            return _check(program, setting, runs, None)
    except NotImplementedError as error:
        if setting.is_forced and "cannot run" in str(error):
            return check(program, setting._replace(is_forced=False), runs=runs)
        raise


def _check(program, setting, runs, options):
    ours, theirs, f = _functions(program, setting)
    outlines = {x.name: jax.ShapeDtypeStruct(x.shape, x.dtype) for x in program.inputs}
    try:
        wanted = jax.jit(theirs).trace(outlines)
    except Exception:  # such as the gradient of a while loop
        return None
    with _configured(setting):
        packed = jax.eval_shape(lambda arguments: _converted(f, arguments, setting), outlines)
        jitted = jax.jit(ours)
        got = jitted.trace(packed)
        types = [(jax.tree.structure(t.out_info), list(map(_type, t.jaxpr.out_avals))) for t in (got, wanted)]
        if types[0] != types[1]:
            raise Mismatch(f"the types are {types[0]}, where plain JAX has {types[1]}")
        calls = filter(explanation.is_call, explanation.equations(got.jaxpr.jaxpr))
        operations = [equation.params["call"].spec.name for equation in calls]
        if runs:
            repr(jdnn.explain(jitted, packed))
    if runs:
        try:
            plain = wanted.lower().compile(options)
        except Exception:  # such as a precision that this CPU lacks
            return None
        with _configured(setting):
            arguments = _converted(f, program.arguments(), setting)
            results = jitted.lower(arguments).compile(options)(arguments)
        values = {name: _values(x) for name, x in arguments.items()}
        narrows = setting.mode.startswith("packed") and "activations" in setting.storage  # as coarsely as bfloat16
        _compare(results, plain, values, "bfloat16" if narrows else _narrowest(program), ".max(" in program.source())
    return operations


def _type(aval):
    return aval.shape, aval.dtype, aval.weak_type


def _values(x):
    return jdnn.dequantize(x, x.logical_dtype) if isinstance(x, jdnn.Tensor) else x


def _narrowest(program):
    text = program.source() + " ".join(x.dtype for x in program.inputs)
    return "bfloat16" if "bfloat16" in text else "float16" if "float16" in text else "float32"


def _wide(results):
    return [np.asarray(x).astype(np.float64) for x in jax.tree.leaves(results)]


def _distance(x, y):
    """The largest difference. NaN equals NaN, and an infinity itself."""
    with np.errstate(all="ignore"):
        return np.nan_to_num(np.where((x == y) | (np.isnan(x) & np.isnan(y)), 0, abs(x - y)), nan=np.inf).max(initial=0)


def _nudged(arguments, dtype, seed):
    """Each float moved by a few roundings, as another order of summation would move what follows from it."""
    rng, step = np.random.default_rng(seed), float(jnp.finfo(dtype).eps) * (4 if dtype == "float32" else 1)
    nudge = lambda x: (np.asarray(x, np.float64) * (1 + step * rng.standard_normal(x.shape))).astype(x.dtype)  # noqa: E731
    return {name: nudge(x) if _is_float(x) else x for name, x in arguments.items()}


def _compare(results, plain, arguments, dtype, has_maxima):
    got, wanted, others = _wide(results), _wide(plain(arguments)), []
    for index, (x, y) in enumerate(zip(got, wanted, strict=True)):
        if has_maxima and np.isnan(y).any():  # XLA's maximum on a CPU drops a NaN or not, as it happens to be fused
            continue
        error, allowed = _distance(x, y), _TOLERANCES[dtype] * abs(y[np.isfinite(y)]).max(initial=0)
        if error <= allowed:
            continue
        others = others or [_wide(plain(_nudged(arguments, dtype, seed))) for seed in range(_NUDGES)]
        allowed += _SPREADS * max(_distance(other[index], y) for other in others)
        if error > allowed:
            raise Mismatch(f"result {index} is off by {error:.3g}, where rounding explains {allowed:.3g}")
