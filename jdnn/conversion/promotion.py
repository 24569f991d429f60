"""Chooses which arrays get a better recipe, from what each recipe would cost and how much harm it would do."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from jdnn.compiler.observing import Use
from jdnn.conversion.harm import FEWEST_CHANNELS
from jdnn.conversion.recipes import Recipe
from jdnn.conversion.static import Static, steps_up
from jdnn.core import dtypes
from jdnn.core.dtypes import DType
from jdnn.core.storage import WHOLE
from jdnn.layouts import Shape, ceil_div

_GROUP_SIZES = (128, 64, 32)
_FLOAT_TIME, _GROUP_TIME = 3.7, 18
"""Beside a product of int8 by int8: the time of one with float inputs, and the terms that each group's scale costs."""
_STATIC_TIME = 0.9, 0.4
"""The same with static ranges, for a matrix product and for a convolution."""
_RESIDUAL_TIME = 0.5
"""What a residual in floats adds to that."""
_LEAST_RETURN = 3.0
"""A promotion that adds 1% to the cost must take so many percent off the squared error. Where all layers do the same
harm for their size, one from 4 bits to 8 returns 1.7."""
_LEAST_ROOM = 0.03
"""Promotions may always add this share to the bytes and to the time."""
_LEAST_GAIN = 0.9
"""Promotions that together leave more than this share of the error are not made."""


class Option(NamedTuple):
    """One way to store an array.

    Attributes:
        harm: What it adds to the squared error.
        size: The number of weights.
        work, slowness: The multiply-adds of its products, and the time of each beside one of int8 by int8.
    """

    recipe: Recipe
    harm: float
    size: int
    bytes: float
    work: int
    slowness: float

    @property
    def time(self) -> float:
        return self.work * self.slowness


Choice = dict[int, Option]
Options = Mapping[int, Sequence[Option]]
"""For each array; first the recipe that was asked for."""


class Limits(NamedTuple):
    """What `convert` holds a type to, without `max_error`.

    Attributes:
        tolerated: Up to this error nothing is promoted.
        bytes, time: On their way to the `aim`, promotions may raise the model's by these factors. What a tied table has
            got by default counts towards that.
    """

    tolerated: float
    bytes: float
    time: float = 1.12

    @staticmethod
    def of(recipes: Sequence[Recipe]) -> Limits:
        if any(recipe.dtype in dtypes.PACKED for recipe in recipes):
            return Limits(0.2, 1.5)
        if any(recipe.dtype in dtypes.FLOAT_CODES for recipe in recipes):
            return Limits(0.13, 1.15)
        return Limits(0.1 if any(isinstance(recipe, Static) for recipe in recipes) else 0.065, 1.15)

    @property
    def aim(self) -> float:
        return 0.75 * self.tolerated

    @property
    def ruin(self) -> float:
        """Above this error, no cost is too high."""
        return 2 * self.tolerated


def ladder(recipe: Recipe, source: DType) -> list[Recipe]:
    """`recipe`, and each that has finer groups, a wider type or float activations, up to the array's own type."""
    if isinstance(recipe, Static):
        return list(dict.fromkeys(own for first in steps_up(recipe) for own in _ladder(first, source)))
    return _ladder(recipe, source)


def _ladder(recipe: Recipe, source: DType) -> list[Recipe]:
    stored = [recipe]
    if recipe.dtype in dtypes.CODES:
        size = math.inf if recipe.group_size in (None, WHOLE) else recipe.group_size or 0
        stored += [replace(recipe, group_size=finer) for finer in _GROUP_SIZES if finer < size]
    if recipe.dtype in (*dtypes.PACKED, *dtypes.FLOAT_CODES):
        stored += [recipe.in_8_bits(size) for size in (None, *_GROUP_SIZES)]
    kept = recipe.activations if recipe.activations == "bfloat16" else None
    floats = [dtypes.BF16] * (recipe.dtype in dtypes.CODES and source == dtypes.F32) + [source]
    stored += [Recipe(dtype, activations=kept) for dtype in floats]
    return list(dict.fromkeys([*stored, *(own.without_activations() for own in stored)]))


def option(recipe: Recipe, harm: float, shape: Shape, role: Use) -> Option:
    size, terms = math.prod(shape), math.prod(shape[a] for a in role.contracted)
    length = shape[role.word_axis]
    groups, slowness = 1, 1.0
    if recipe.group_size is not None and 0 < recipe.group_size < terms:
        groups = ceil_div(length, recipe.group_size) * (terms // length if role.channels is None else 1)
        slowness += _GROUP_TIME / recipe.group_size * (groups > 1)
    if isinstance(recipe, Static):
        slowness *= _STATIC_TIME[role.channels is not None] * (1 + _RESIDUAL_TIME * recipe.has_lost_its_residual)
    elif recipe.activations != "int8" or (role.channels is not None and length < FEWEST_CHANNELS):
        slowness = _FLOAT_TIME
    stored = size * dtypes.bits(recipe.dtype) / 8
    if recipe.dtype in dtypes.CODES:
        stored += size / terms * groups * (np.dtype(recipe.scale_dtype or np.float32).itemsize + (not recipe.symmetric))
    return Option(recipe, harm, size, stored, role.work, slowness)


def error(choice: Choice) -> float:
    return math.sqrt(sum(own.harm for own in choice.values()))


def within_limits(options: Options, limits: Limits) -> Choice:
    """Promotes the arrays that do far more harm than their cost explains, best return first."""
    first = {key: own[0] for key, own in options.items()}
    choice = dict(first)
    size, time = sum(own.bytes for own in choice.values()), sum(own.time for own in choice.values()) or 1.0
    room = _room(list(choice.values()), limits)

    def cost(old: Option, new: Option) -> float:
        return (new.bytes - old.bytes) / size + max(new.time - old.time, 0.0) / time

    def fits(old: Option, new: Option) -> bool:
        return new.bytes - old.bytes <= room[0] and new.time - old.time <= room[1]

    while (now := error(choice)) > limits.aim:
        step = _best_step(options, choice, cost, math.inf, fits)
        if step is None or step.rate < _LEAST_RETURN * now**2:
            step = _best_step(options, choice, cost, now**2 - limits.ruin**2) if now > limits.ruin else None
        if step is None:
            break
        room = [room[0] - step.new.bytes + step.old.bytes, room[1] - step.new.time + step.old.time]
        choice[step.key] = step.new
    return first if _LEAST_GAIN * error(first) < error(choice) and error(first) <= limits.ruin else choice


def _room(asked: Sequence[Option], limits: Limits) -> list[float]:
    """The bytes and the time that promotions may add."""
    size, time = sum(own.bytes for own in asked), sum(own.time for own in asked)
    plain_size = min(own.bytes / own.size for own in asked) * sum(own.size for own in asked)
    least = min(own.slowness for own in asked)
    are_plain = (own.slowness == _FLOAT_TIME or isinstance(own.recipe, Static) for own in asked)
    plain_time = sum(own.time if is_plain else own.work * least for own, is_plain in zip(asked, are_plain, strict=True))
    pairs = ((limits.bytes * plain_size, size), (limits.time * plain_time, time))
    return [max(most - now, _LEAST_ROOM * now) for most, now in pairs]


def within_budget(options: Options, budget: float) -> Choice:
    """Few bytes for an error within the `budget`, and then little time; the least error, if there is no such choice."""
    choice = {key: own[0] for key, own in options.items()}
    time = sum(own.time for own in choice.values()) or 1.0

    def cost(old: Option, new: Option) -> float:
        return new.bytes - old.bytes + (new.time - old.time) / time

    while (excess := error(choice) ** 2 - budget**2) > 0 and (step := _best_step(options, choice, cost, excess)):
        choice[step.key] = step.new
    for key in sorted(choice, key=lambda key: -cost(options[key][0], choice[key])):  # a later step may have been enough
        slack = max(budget**2 - error(choice) ** 2, 0.0)
        enough = (own for own in options[key] if own.harm <= choice[key].harm + slack)
        choice[key] = min(enough, key=lambda own: max(cost(options[key][0], own), 0.0))
    return choice


class _Step(NamedTuple):
    rate: float
    key: int
    old: Option
    new: Option


def _best_step(
    options: Options,
    choice: Choice,
    cost: Callable[[Option, Option], float],
    needed: float,
    fits: Callable[[Option, Option], bool] = lambda old, new: True,
) -> _Step | None:
    """The one that removes the most harm for its cost. What it removes beyond the `needed` does not count."""
    steps = (
        _Step(min(old.harm - new.harm, needed) / max(cost(old, new), 1e-12), key, old, new)
        for key, old in choice.items()
        for new in options[key]
        if new.harm < 0.99 * old.harm and fits(old, new)
    )
    return max(steps, key=lambda step: step.rate, default=None)
