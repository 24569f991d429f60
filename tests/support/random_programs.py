"""Random JAX programs that know nothing of jdnn: products, views, elementwise work, shared values and control flow.

Every block maps an array of one shape to another of that shape, so blocks nest and repeat freely.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

ELEMENTWISE = [
    lambda h, y: jax.nn.relu(h),
    lambda h, y: jax.nn.gelu(h),
    lambda h, y: jax.nn.gelu(h, approximate=False) + y,
    lambda h, y: jax.nn.silu(h) * y,
    lambda h, y: h + y,
    lambda h, y: y - h / 2,
    lambda h, y: jnp.where(y > 0, h, -0.25),
    lambda h, y: jax.nn.softplus(h) * lax.rsqrt(1 + y * y),
    lambda h, y: jnp.tanh(h) + lax.stop_gradient(h) / 4,
    lambda h, y: jnp.clip(h, -1, 1) ** 2,
    lambda h, y: jnp.sin(h),
    lambda h, y: h - h.mean(-1, keepdims=True),
]


class Drawer:
    """Draws blocks: functions ``block(params, h, i)``, where `i` is a traced 1, with their parameters."""

    def __init__(self, seed, dtype=np.float32, loops=True):
        self.rng, self.dtype, self.loops = np.random.default_rng(seed), dtype, loops
        self.shape = (self.pick(1, 2, 3), self.pick(1, 4, 5), self.pick(12, 24, 32))
        self.story = [f"shape {self.shape}"]

    def pick(self, *options):
        return options[self.rng.integers(len(options))]

    def choose(self, options):
        name = self.pick(*options)
        self.story.append(name)
        return options[name]

    def array(self, *shape, size=1.0):
        return jnp.asarray(self.rng.standard_normal(shape) * size, self.dtype)

    def matrix(self, k, n):
        """A parameter, and how it is viewed as ``[k, n]``."""
        shape, view = self.choose(
            {
                "plain": ((k, n), lambda w, i: w),
                "transposed": ((n, k), lambda w, i: w.T),
                "heads in": ((2, k // 2, n), lambda w, i: w.reshape(k, n)),
                "heads out": ((n // 4, k, 4), lambda w, i: w.swapaxes(0, 1).reshape(k, n)),
                "interleaved": ((k, n), lambda w, i: w.reshape(2, k // 2, n).swapaxes(0, 1).reshape(k, n)),
                "scrambled": ((n, k), lambda w, i: w.reshape(k, n)),
                "with ones": ((1, k, 1, n), lambda w, i: w[0, :, 0]),
                "layer": ((3, k, n), lambda w, i: w[2]),
                "traced layer": ((3, n, k), lambda w, i: w[i - 3].T),
                "inner layer": ((k, 2, n), lambda w, i: w[:, i]),
                "columns": ((k, n + 3), lambda w, i: w[:, 3:]),
                "computed": ((k, n), lambda w, i: w * 0.5),
                "cast": ((k, n), lambda w, i: lax.stop_gradient(w.astype(np.float32))),
            }
        )
        return self.array(*shape, size=k**-0.5), lambda w, i: view(w, i).astype(self.dtype)

    def product(self, k, n):
        w, view = self.matrix(k, n)
        multiply = self.choose(
            {
                "@": lambda h, w: h @ w,
                "flat": lambda h, w: (h.reshape(-1, k) @ w).reshape(*h.shape[:2], n),
                "left": lambda h, w: jnp.moveaxis(lax.dot_general(w, h, (((0,), (2,)), ((), ()))), 0, 2),
                "vmap": lambda h, w: jax.vmap(jax.vmap(lambda row: w.T @ row))(h),
                "heads": lambda h, w: jnp.einsum("btd,dhk->bhtk", h, w.reshape(k, 2, -1)).swapaxes(1, 2),
                "two sums": lambda h, w: jnp.einsum("tbhk,hkn->btn", h.swapaxes(0, 1).reshape(*h.shape[1::-1], 4, -1),
                                                    w.reshape(4, -1, n)),
                "batched": lambda h, w: jnp.einsum("btgk,gkn->btgn", h.reshape(*h.shape[:2], 2, -1),
                                                   w.reshape(2, -1, n)).sum(2),
            }
        )  # fmt: skip
        numbers = self.rng.integers(len(ELEMENTWISE), size=self.rng.integers(4))
        self.story.append(f"then {numbers}")
        shapes = [(), (n,), (*self.shape[:2], n), (self.shape[1], 1), (self.shape[0], 1, n)]
        operands = [self.array(*self.pick(*shapes)) for _ in numbers]
        shares, spreads = self.rng.random(2) < 0.25

        def block(params, h, i):
            h = first = multiply(h, view(params["w"], i)).reshape(*h.shape[:2], n)
            for number, y in zip(numbers, params["y"], strict=True):
                h = ELEMENTWISE[number](h, jnp.broadcast_to(y, h.shape) if spreads else y)
            return h + first.max(-1, keepdims=True) / 8 if shares else h

        return block, {"w": w, "y": operands}

    def layer(self):
        d, n = self.shape[-1], self.pick(8, 20, 32)
        kind = self.choose({name: name for name in ("one", "mlp", "gated", "tied", "attention")})
        if kind == "one":
            return self.product(d, d)
        (up, p), (gate, q), (down, r) = self.product(d, n), self.product(d, n), self.product(n, d)
        if kind == "mlp":
            return (lambda p, h, i: h + down(p[1], up(p[0], h, i), i)), [p, r]
        if kind == "gated":
            return (lambda p, h, i: down(p[2], up(p[0], h, i) * gate(p[1], h, i), i)), [p, q, r]
        if kind == "attention":
            return (lambda p, h, i: jax.nn.softmax(up(p[0], h, i) @ gate(p[1], h, i).mT / n) @ h), [p, q]
        rows = self.rng.integers(-n, n, self.shape[:2])
        return (lambda w, h, i: (h + w[rows + i - 1]) @ w.T @ w + w[:1]), self.array(n, d, size=d**-0.5)

    def block(self, depth):
        if depth == 0:
            return self.layer()
        names = ["pair", "jit", "checkpoint", "cond", "scan", "custom_jvp", "custom_vjp", "vmap", "shard_map"]
        kind = self.choose({name: name for name in names + ["while"] * self.loops})
        inner, params = self.block(depth - 1)
        if kind == "pair":
            second, more = self.block(depth - 1)
            return (lambda p, h, i: second(p[1], inner(p[0], h, i), i)), [params, more]
        if kind == "scan":
            length, reverse = self.pick(1, 2, 3), self.pick(False, True)
            stack = jax.tree.map(lambda x: jnp.stack([x * (1 - j / 2) for j in range(length)]), params)
            return (lambda p, h, i: lax.scan(lambda h, p: (inner(p, h, i), None), h, p, reverse=reverse)[0]), stack
        return WRAPPERS[kind](inner), params


def _custom_jvp(inner):
    """With a rule that is wrong on purpose, so that losing it shows."""
    f = jax.custom_jvp(inner)

    @f.defjvp
    def rule(primals, tangents):
        h, tangent = jax.jvp(lambda p, h: inner(p, h, primals[2]), primals[:2], tangents[:2])
        return h, tangent * 2

    return f


def _custom_vjp(inner):
    f = jax.custom_vjp(inner)

    def backward(saved, g):
        p, h, i = saved
        return *jax.vjp(lambda p, h: inner(p, h, i), p, h)[1](g * 3), None

    f.defvjp(lambda *args: (inner(*args), args), backward)
    return f


def _shard_map(inner):
    mesh = jax.make_mesh((1,), ("one",), (jax.sharding.AxisType.Auto,))

    def block(p, h, i):
        if not jax.sharding.get_abstract_mesh().empty:
            return inner(p, h, i)
        return jax.shard_map(inner, mesh=mesh, in_specs=jax.P(), out_specs=jax.P(), check_vma=False)(p, h, i)

    return block


WRAPPERS = {
    "jit": jax.jit,
    "checkpoint": jax.checkpoint,
    "cond": lambda inner: lambda p, h, i: lax.cond(i > 0, inner, lambda p, h, i: -h, p, h, i),
    "while": lambda inner: lambda p, h, i: lax.fori_loop(0, i + 1, lambda _, h: inner(p, h, i), h),
    "vmap": lambda inner: lambda p, h, i: jax.vmap(inner, (None, 0, None))(p, jnp.stack([h, h / 2]), i).mean(0),
    "custom_jvp": _custom_jvp,
    "custom_vjp": _custom_vjp,
    "shard_map": _shard_map,
}


def draw(seed, dtype=np.float32, loops=True):
    """A function, its arguments, and the story of how it was drawn. Without `loops` it has no `while`."""
    drawer = Drawer(seed, dtype, loops)
    block, params = drawer.block(drawer.pick(1, 2, 2, 3))
    return block, (params, drawer.array(*drawer.shape), np.int32(1)), ", ".join(drawer.story)
