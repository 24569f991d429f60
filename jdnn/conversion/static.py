"""The recipes of ``activations="static_int8"``, and what the check needs to promote them."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jdnn.compiler.graph import Node
from jdnn.compiler.observing import Use
from jdnn.conversion.decisions import Program
from jdnn.conversion.recipes import Recipe
from jdnn.conversion.sites import Sites, Slot
from jdnn.formats import STATIC, Range, Ranges


class Place(NamedTuple):
    """What calibration has found for one slot.

    Attributes:
        saturated: The count of the slot's `values` that lie beyond the `range`.
        readers: As in `Sites`.
    """

    range: Range
    saturated: int
    values: int
    readers: frozenset[Slot]


@dataclass(frozen=True)
class Static(Recipe):
    """Its activations are "int8", with these `ranges`. It has the `places` of its src, and of a residual if any."""

    ranges: Ranges = field(kw_only=True)
    places: tuple[Place, ...] = field(default=(), compare=False)

    @property
    def dynamic(self) -> Recipe:
        return Recipe(**{own.name: getattr(self, own.name) for own in fields(Recipe)})

    @property
    def rounded(self) -> list[Range]:
        """In the order of the `places`."""
        return [self.ranges.src, *filter(None, [self.ranges.residual])]

    @property
    def saturated(self) -> float:
        places = self.places[: len(self.rounded)]
        return sum(place.saturated for place in places) / sum(place.values for place in places)

    @property
    def has_lost_its_residual(self) -> bool:
        return len(self.rounded) < len(self.places)

    @property
    def with_float_residual(self) -> Static:
        return replace(self, ranges=Ranges(self.ranges.src))

    def slots(self, key: int) -> list[Slot]:
        return [Slot(key, bool(i)) for i in range(len(self.rounded))]

    def without_activations(self) -> Recipe:
        return self.dynamic.without_activations()

    def __str__(self) -> str:
        residual = ", with a float residual" * self.has_lost_its_residual
        return f"{str(self.dynamic).removesuffix('int8')}static int8{residual}"


def calibrated(
    asked: Mapping[int, Recipe],
    uses: Mapping[int, Sequence[Use]],
    sites: Sites,
    histograms: Mapping[Slot, Any],
) -> tuple[dict[int, Recipe], dict[int, str]]:
    """The recipes with their ranges; and for each that can have none and is dynamic instead, the reason."""
    recipes, reasons = dict(asked), dict[int, str]()
    counts, earlier = Counter(site.slot for site in sites.at.values()), sites.earlier

    @functools.cache
    def range_of(group: frozenset[Slot]) -> Range | None:
        seen = [histograms[slot] for slot in group if slot in histograms]
        return replace(seen[0], counts=sum(own.counts for own in seen)).best_range()

    def place(slot: Slot) -> Place | None:
        if slot not in histograms or slot not in sites.groups or not (own := range_of(sites.groups[slot])):
            return None
        readers = frozenset(sites.readers.get(slot, ()))
        return Place(own, histograms[slot].beyond(own), int(histograms[slot].counts.sum()), readers)

    for key, recipe in asked.items():
        if recipe.activations != STATIC:
            continue
        recipes[key], products = replace(recipe, activations="int8"), [x for x in uses[key] if x.kind == "product"]
        if key in sites.depthwise and not counts[Slot(key)]:
            recipes[key] = recipe.without_activations()
        elif len({use.contracted for use in products}) > 1:
            reasons[key] = "not static, as its products sum over different axes of it"
        elif counts[Slot(key)] < len(products) or not products:
            reasons[key] = "not static, as it is used in a way that calibration does not follow"
        elif (src := place(Slot(key))) is None:
            reasons[key] = "not static, as calibration brings it nothing but zeros"
        else:
            residual = place(Slot(key, True))
            ranges = Ranges(src.range, residual.range, earlier.get(key, 0)) if residual else Ranges(src.range)
            recipes[key] = Static(**vars(recipes[key]), ranges=ranges, places=(src, *filter(None, [residual])))
    return consistent(recipes), reasons


def steps_up(recipe: Static) -> list[Recipe]:
    """The recipe, then with a float residual, and with scales that follow each input."""
    return list(dict.fromkeys([recipe, recipe.with_float_residual, recipe.dynamic]))


def consistent(recipes: Mapping[int, Recipe]) -> dict[int, Recipe]:
    """No residual is rounded whose floats are stored anyway, as another reader has been promoted."""
    result = dict(recipes)
    while True:
        static = {key: own for key, own in result.items() if isinstance(own, Static)}
        slots = {slot for key, own in static.items() for slot in own.slots(key)}
        useless = [key for key, own in static.items() if own.ranges.residual and not own.places[1].readers <= slots]
        if not useless:
            return result
        result |= {key: static[key].with_float_residual for key in useless}


class RangeMeter:
    """Prices ranges as `harm` does other roundings: the gradient of each slot's source is the harm of its range."""

    def __init__(self, program: Program, recipes: Mapping[int, Sequence[Recipe]]) -> None:
        self._ranges = {
            slot: own.places[slot.is_residual].range
            for key, (own, *_) in recipes.items()
            if isinstance(own, Static)
            for slot in own.slots(key)
        }
        self._sites = Sites(program, {slot.key for slot in self._ranges}).at if self._ranges else {}
        self.sources = [np.zeros((), np.float32) for _ in self._ranges]

    def edit(self, sources: Sequence[Any]) -> Callable[[Program, Node, list[Any]], list[Any]]:
        by_slot = dict(zip(self._ranges, sources, strict=True))

        def tap(program: Program, node: Node, arguments: list[Any]) -> list[Any]:
            if (site := self._sites.get(node)) is None or site.slot not in by_slot:
                return arguments
            own = self._ranges[site.slot]
            numbers = np.array([own.scale, *own.ends], np.float32)
            return [_tap(x, by_slot[site.slot], numbers) if i == site.position else x for i, x in enumerate(arguments)]

        return tap

    def harms(self, gradients: Sequence[Any]) -> dict[Slot, float]:
        return {slot: float(np.nan_to_num(x, posinf=1e30)) for slot, x in zip(self._ranges, gradients, strict=True)}


@jax.custom_vjp
def _tap(x: jax.Array, source: jax.Array, numbers: jax.Array) -> jax.Array:
    return x


@jax.jit
def _backward(saved: tuple[jax.Array, jax.Array], g: jax.Array) -> Any:
    x, gradient = (jnp.where(jnp.isfinite(y), y, 0).astype(np.float32) for y in (saved[0], g))
    scale, low, high = saved[1]
    return g, jnp.square((jnp.clip(jnp.rint(x / scale) * scale, low, high) - x) * gradient).sum(), None


_tap.defvjp(lambda x, source, numbers: (x, (x, numbers)), _backward)
