"""Ways to call a function that returns a tuple, which keep the types of its results."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import AxisType


def _is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def _zeros(f, *args):
    return jax.tree.map(jnp.zeros_like, f(*args))


def _fed_back(args, results):
    """The arguments of a loop's next step: a result takes the place of the first, if one has its type."""
    like = [y for y in results if args and _is_float(y) and (y.shape, y.dtype) == (args[0].shape, args[0].dtype)]
    return (args[0] + like[0] / 4, *args[1:]) if like else args


def jit(f):
    return jax.jit(f)


def jit_with_options(f):
    return jax.jit(f, inline=False, keep_unused=True, donate_argnums=())


def checkpoint(f):
    return jax.checkpoint(f)


def checkpoint_saving_dots(f):
    return jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable, prevent_cse=False)


def scan(f):
    """The results are the carry."""
    return lambda *args: lax.scan(lambda last, _: (f(*_fed_back(args, last)), None), _zeros(f, *args), length=2)[0]


def scan_over_arguments(f):
    def call(*args):
        stacks = [jnp.stack([x, x / 2 if _is_float(x) else x]) for x in args]
        results = lax.scan(lambda _, xs: (None, f(*xs)), None, stacks, length=2, reverse=True)[1]
        return tuple(y[0] + y[1] if _is_float(y) else y[0] for y in results)

    return call


def while_loop(f, one):
    return lambda *args: lax.fori_loop(0, one + 1, lambda _, last: f(*_fed_back(args, last)), _zeros(f, *args))


def cond(f, one):
    return functools.partial(lax.cond, one > 0, f, functools.partial(_zeros, f))


def vmap(f):
    def call(*args):
        stacks = [jnp.stack([x, x], x.ndim // 2) for x in args[:1]]
        axes = [args[0].ndim // 2, *[None] * len(args[1:])] if args else []
        return tuple(y[1] for y in jax.vmap(f, tuple(axes), axis_size=2)(*stacks, *args[1:]))

    return call


def _shard_map(f, devices, check_vma):
    if not jax.sharding.get_abstract_mesh().empty:
        return f
    mesh = jax.make_mesh((devices,), ("x",), (AxisType.Auto,))
    return jax.shard_map(f, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=check_vma)


def shard_map(f):
    return _shard_map(f, 1, check_vma=False)


def shard_map_varying(f):
    """On two devices, with a first argument that varies over them as far as its type goes."""
    if not jax.sharding.get_abstract_mesh().empty:
        return f

    def local(*args):
        results = f(*(lax.pcast(x, "x", to="varying") for x in args[:1]), *args[1:])
        first = lambda y: lax.psum(jnp.where(lax.axis_index("x") == 0, y, jnp.zeros_like(y)), "x")  # noqa: E731
        return tuple(first(y).astype(y.dtype) for y in results)

    return _shard_map(local, 2, check_vma=True)


def custom_jvp(f):
    """With a rule that is wrong on purpose, so that losing it shows."""
    ruled = jax.custom_jvp(f)

    @ruled.defjvp
    def rule(primals, tangents):
        results, moved = jax.jvp(f, primals, tangents)
        return results, tuple(t * 2 if _is_float(y) else t for y, t in zip(results, moved, strict=True))

    return ruled


def custom_vjp(f):
    """The same."""
    ruled = jax.custom_vjp(f)

    def backward(args, cotangents):
        gradients = jax.vjp(f, *args)[1](cotangents)
        return tuple(g * 3 if _is_float(x) else None for x, g in zip(args, gradients, strict=True))

    ruled.defvjp(lambda *args: (f(*args), args), backward)
    return ruled


_ALL = (
    *(jit, jit_with_options, checkpoint, checkpoint_saving_dots, scan, scan_over_arguments, while_loop, cond, vmap),
    *(shard_map, shard_map_varying, custom_jvp, custom_vjp),
)
BY_NAME = {wrapper.__name__: wrapper for wrapper in _ALL}
COUNTED = ("while_loop", "cond")
"""These also take a traced 1."""
WITHOUT_CLOSURES = ("custom_jvp", "custom_vjp", "shard_map", "shard_map_varying")
