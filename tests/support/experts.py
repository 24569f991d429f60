"""Descriptions of ragged products, as in `cases`."""

from dataclasses import dataclass

import jax
import numpy as np

import jdnn
from jdnn import post
from jdnn.tensor import as_tensor
from tests.support import reference
from tests.support.cases import Case, Drawn, Expected, Of, Product, draw_chain, with_operands
from tests.support.reference import FLOATS, TYPES, Interval

_WILD = (-1, -(2**31), 2**31 - 1, 2**30, 2**16)


def random_sizes(rng, rows, groups, routing):
    """Sizes that are "even", "skewed", "short" of the rows, or "wild": some negative or far too large."""
    shares = np.full(groups, 1 / groups) if routing == "even" else rng.dirichlet(np.full(groups, 0.4))
    sizes = rng.multinomial(rng.integers(rows + 1) if routing == "short" else rows, shares)
    if routing == "wild":
        sizes = np.where(rng.random(groups) < 0.4, rng.choice([*_WILD, rows, rows + 1], groups), sizes)
    return sizes.astype(np.int32)


def groups_of_rows(sizes, rows):
    """The group of each row; the count of groups for a row past the last."""
    return np.searchsorted(np.cumsum(np.maximum(np.asarray(sizes, np.int64), 0)), np.arange(rows), side="right")


@dataclass(frozen=True, repr=False)
class Experts(Product):
    """`ragged_dot`, with a `bias` by group.

    Attributes:
        routing: See `random_sizes`; or the sizes themselves.
        mapped: Whether the rows are in any order, and the call is `jax.vmap` of a product with one layer.
    """

    routing: str | tuple = "skewed"
    mapped: bool = False

    def build(self, rng, platform="cpu"):
        (m, k), (count, _, n) = self.src.shape, self.weights.shape
        x, w = (of.draw(rng, max(k, 1) ** -0.25, "matmul", platform) for of in (self.src, self.weights))
        is_drawn = isinstance(self.routing, str)
        sizes = random_sizes(rng, m, count, self.routing) if is_drawn else np.int32(self.routing)
        groups = groups_of_rows(sizes, m)
        groups = rng.permutation(groups % count) if self.mapped else groups
        chain, operands = draw_chain(rng, self.post_ops)
        bias, dy = self.bias and self.bias.draw(rng), Of((m, n), self.out_type).draw(rng)
        wanted = [i for i, of in enumerate((self.src, self.weights)) if self.grad and of.type in FLOATS]

        def forward(src, weights, routes, bias, operands):
            post_ops = [getattr(post, name)(*rest) for name, rest in with_operands(chain, operands)]
            weights = as_tensor(weights, "weights").with_activations(self.activations)
            if not self.mapped:
                return jdnn.ragged_dot(src, weights, routes, None, TYPES[self.out_type], bias=bias, post_ops=post_ops)
            options = {"out_dtype": TYPES[self.out_type], "post_ops": post_ops}
            return jax.vmap(lambda row, i: jdnn.matmul(row, weights[i], **options))(src, routes)

        def fn(src, weights, diff_dst, *rest):
            given = dict(enumerate((x.view(src), w.view(weights))))
            with jax.default_matmul_precision(None if jax.default_backend() == "cpu" else "highest"):
                if not wanted:
                    return [forward(*given.values(), *rest)]
                y, pull_back = jax.vjp(
                    lambda free: forward(*(given | free).values(), *rest), {i: given[i] for i in wanted}
                )
                return [y, *pull_back(diff_dst)[0].values()]

        def expected():
            found = [Expected("dst", self._by_group(x, w, bias, chain, groups), self.out_type)]
            pulled = [
                _pull_back(*factors, groups)
                for factors in ((x.real, w.real, dy.real), (x.magnitude, w.magnitude, dy.magnitude))
            ]
            for i in wanted:
                of = (self.src, self.weights)[i]
                found.append(Expected(f"gradient {i}", reference.summed(pulled[0][i], pulled[1][i], m + n), of.type))
            return found

        routes = groups.astype(np.int32) if self.mapped else sizes
        return Case(self, fn, (x.argument, w.argument, dy.argument, routes, bias and bias.argument, operands), expected)

    def _by_group(self, x, w, bias, chain, groups):
        """Each row as in the dense product with its layer. One more layer, of zeros, is for the rows past the last."""
        (m, k), (count, _, n), x = self.src.shape, self.weights.shape, self._narrowed(x)
        result = [np.zeros((m, n)), np.zeros((m, n)), np.zeros((m, n), bool)]
        for group in np.unique(groups):
            own = (np.broadcast_to(v, (count, k, n))[group % count] * (group < count) for v in w[2:])
            row = bias and Drawn(None, None, np.broadcast_to(bias.real, (count, n))[group % count] * (group < count))
            y = self._result(x, Drawn(None, None, *own), [("add", row)] * bool(bias) + chain, None, k)
            result = [np.where((groups == group)[:, None], new, old) for new, old in zip(y, result, strict=True)]
        return Interval(*result)


def _pull_back(x, w, dy, groups):
    """The gradients of src and of the stack."""
    masked = [dy * (groups == group)[:, None] for group in range(len(w))]
    return sum(part @ layer.T for part, layer in zip(masked, w, strict=True)), np.stack([x.T @ part for part in masked])
