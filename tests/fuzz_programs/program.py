"""A random program as data, which prints as the Python that it is."""

import itertools
import re
import zlib
from dataclasses import dataclass, replace
from typing import NamedTuple

import jax
import jax.ad_checkpoint
import jax.numpy as jnp
import numpy as np

from tests.fuzz_programs import wrappers

NAMESPACE = {"jax": jax, "jnp": jnp, "lax": jax.lax, "nn": jax.nn, "np": np, **wrappers.BY_NAME}
"""What a program's text may name."""

_NAME = re.compile(r"\b[xwv]\d+\b|\bone\b")


class Input(NamedTuple):
    """An argument. Its name starts with w if `convert` is given it.

    Attributes:
        scale: The standard deviation of floats, the share of true booleans, or the bound of integers.
    """

    name: str
    shape: tuple[int, ...]
    dtype: str
    scale: float = 1.0

    def value(self, seed):
        rng = np.random.default_rng([seed, zlib.crc32(self.name.encode())])
        if self.name == "one":
            return np.int32(1)
        if self.dtype == "bool":
            return np.asarray(rng.random(self.shape) < self.scale)
        if np.dtype(self.dtype).kind in "iu":
            return rng.integers(0, self.scale, self.shape).astype(self.dtype)
        return np.asarray(rng.standard_normal(self.shape) * self.scale).astype(self.dtype)


ONE = Input("one", (), "int32")
"""A traced 1, for indices, conditions and trip counts."""


class Scope(NamedTuple):
    """An inner function, and the wrapper that calls it. One that `closes` over values takes only its first."""

    name: str
    wrapper: str
    closes: bool


class Statement(NamedTuple):
    """``name = text``, inside these `scopes`, outermost first."""

    name: str
    text: str
    shape: tuple[int, ...]
    dtype: str
    scopes: tuple[Scope, ...] = ()

    @property
    def operands(self):
        return list(dict.fromkeys(_NAME.findall(self.text)))


@dataclass(frozen=True)
class Program:
    seed: int
    inputs: tuple[Input, ...]
    statements: tuple[Statement, ...]
    results: tuple[str, ...]

    def pruned(self):
        """Without what no result needs."""
        needed, kept = set(self.results), []
        for statement in reversed(self.statements):
            if statement.name in needed:
                needed.update(statement.operands)
                needed.update(["one"] * any(scope.wrapper in wrappers.COUNTED for scope in statement.scopes))
                kept.append(statement)
        return replace(self, inputs=tuple(x for x in self.inputs if x.name in needed), statements=tuple(kept[::-1]))

    def renamed(self, old, new):
        """With the value `new` wherever `old` was used."""
        statements = (s._replace(text=re.sub(rf"\b{old}\b", new, s.text)) for s in self.statements)
        results = tuple(dict.fromkeys(new if name == old else name for name in self.results))
        return replace(self, statements=tuple(statements), results=results)

    def arguments(self):
        return {x.name: x.value(self.seed) for x in self.inputs}

    def function(self):
        """A new function each time, so that no trace is shared. It takes the arguments by name."""
        namespace = dict(NAMESPACE)
        exec(self.source(), namespace)
        return namespace["f"]

    def source(self):
        lines = _block(self.statements, 0, set(self.results))
        return "\n".join(_definition("f", [x.name for x in self.inputs], lines, self.results))

    def __str__(self):
        types = (f"{x.name}: {x.dtype}{list(x.shape)}" for x in self.inputs)
        return f"# {', '.join(types)}\n{self.source()}"


def _definition(name, parameters, lines, results):
    body = [*lines, f"return {', '.join(results)},"]
    return [f"def {name}({', '.join(parameters)}):", *(f"    {line}" for line in body)]


def _block(statements, depth, used_later):
    """The lines of `statements`, which share their first `depth` scopes."""
    lines, groups = [], [(s, list(g)) for s, g in itertools.groupby(statements, lambda s: s.scopes[depth : depth + 1])]
    for position, (scopes, group) in enumerate(groups):
        if not scopes:
            lines += [f"{s.name} = {s.text}" for s in group]
            continue
        (scope,), own = scopes, [s.name for s in group]
        later = used_later.union(*(s.operands for _, rest in groups[position + 1 :] for s in rest))
        counts = any(inner.wrapper in wrappers.COUNTED for s in group for inner in s.scopes[depth + 1 :])
        taken = [name for s in group for name in s.operands if name not in own] + ["one"] * counts
        taken = list(dict.fromkeys(taken))[: 1 if scope.closes else None]
        given = [name for name in own if name in later]
        lines += _definition(scope.name, taken, _block(group, depth + 1, later), given)
        counter = ", one" * (scope.wrapper in wrappers.COUNTED)
        lines.append(f"{', '.join(given)}, = {scope.wrapper}({scope.name}{counter})({', '.join(taken)})")
    return lines
