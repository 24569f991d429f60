"""The order in which an einsum of many operands contracts them, so that packed ones meet their partners in products.

A product reads a packed operand as it lies. Any step that sums none of its axes would have to dequantize it.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from jdnn.core import dtypes
from jdnn.layouts import Shape

_SYMBOLIC_SIZE = 64
"""What a size that is not known counts as."""


class Term(NamedTuple):
    """An operand: the label of each axis, and whether it is to stay packed."""

    labels: str
    packed: bool = False


def outline(shape: Shape) -> Any:
    """What `jnp.einsum_path` needs of an operand."""
    return jax.ShapeDtypeStruct([_SYMBOLIC_SIZE if jax.export.is_symbolic_dim(n) else n for n in shape], dtypes.F32)


def steps(
    terms: Sequence[Term], result: str, sizes: Mapping[str, int], path: Sequence[Sequence[int]]
) -> Iterator[tuple[Sequence[int], str]]:
    """Yields the positions of the operands to contract, and the labels of what then joins the end of the rest.

    It follows `path` until that would dequantize an operand that need not be, and goes on by the cheapest way.
    """
    terms, ahead = list(terms), list(path)
    while len(terms) > 1:
        positions, *ahead = ahead or _cheapest(terms, result, sizes)
        if detour := _detour(terms, result, sizes, positions):
            positions, ahead = detour, []
        labels = _kept(terms, result, positions)
        yield positions, labels
        terms = [*(term for i, term in enumerate(terms) if i not in positions), Term(labels)]


def _cheapest(terms: Sequence[Term], result: str, sizes: Mapping[str, int]) -> Sequence[Sequence[int]]:
    outlines = (outline(tuple(sizes[label] for label in term.labels)) for term in terms)
    return jnp.einsum_path(f"{','.join(term.labels for term in terms)}->{result}", *outlines, optimize="auto")[0]


def _kept(terms: Sequence[Term], result: str, positions: Sequence[int]) -> str:
    """The labels that contracting the terms at `positions` leaves."""
    if len(positions) == len(terms):
        return result
    needed = result + "".join(term.labels for i, term in enumerate(terms) if i not in positions)
    return "".join(label for label in dict.fromkeys("".join(terms[i].labels for i in positions)) if label in needed)


def _detour(terms: Sequence[Term], result: str, sizes: Mapping[str, int], positions: Sequence[int]) -> Sequence[int]:
    """The step to take instead, if that at `positions` is no product for a packed term and another leads to one.

    An axis is summed once all the other terms that have it are one. That term is the partner.
    """
    kept = _kept(terms, result, positions)
    for at in positions:
        if not terms[at].packed or (len(positions) == 2 and set(terms[at].labels) - set(kept)):
            continue
        summed = (label for label in terms[at].labels if label not in result)
        groups = [[i for i, term in enumerate(terms) if i != at and label in term.labels] for label in summed]
        steps = [[*group, at] for group in groups if group]
        if steps:
            *partner, _ = step = min(steps, key=lambda step: _work([terms[i] for i in step], sizes))
            return step if len(partner) == 1 else partner
    return ()


def _work(terms: Sequence[Term], sizes: Mapping[str, int]) -> int:
    return math.prod(sizes[label] for label in {label for term in terms for label in term.labels})
