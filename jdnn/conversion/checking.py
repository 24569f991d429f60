"""`convert`'s check: prices each array's rounding, promotes where needed, and measures the model that results."""

from __future__ import annotations

import contextlib
import math
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import jax
import numpy as np

from jdnn.compiler.observing import Use
from jdnn.conversion import headroom, promotion, smoothing, static
from jdnn.conversion.calls import Call
from jdnn.conversion.meter import Meter, NoValuesError, UnmeasurableError
from jdnn.conversion.promotion import Choice, Limits, Option
from jdnn.conversion.recipes import Recipe
from jdnn.core import dtypes
from jdnn.core.progress import progress
from jdnn.tensor import Tensor

Pack = Callable[..., Tensor]
"""Takes the identity of an array and a recipe; for a smoothed one, also its factors."""

NOTHING_QUANTIZED = "this call quantizes nothing"

_ROUNDS = 4
"""Choices that are tried. A second is needed only where the measured error belies the estimate."""
_MARGIN = 0.97
"""The share of `max_error` that an estimate may fill."""
_HEADROOM_MAY_ADD = 1.1
"""The factor by which headroom may raise an error that is not within the aim."""


@dataclass(frozen=True)
class Outcome:
    """The `recipes` by the identity of their arrays.

    Attributes:
        tensors: Those that have been packed on the way: all, or none.
        error: That of the whole, if it was measured.
        shares: Each array's part of the squared error.
        measure: Gives the error of other tensors in the same formats.
        unchecked: Why the check could not be made, if so.
    """

    recipes: Mapping[int, Recipe]
    tensors: Mapping[int, Tensor] = field(default_factory=dict)
    error: float | None = None
    shares: Mapping[int, float] = field(default_factory=dict)
    measure: Callable[[Mapping[int, Tensor]], float] | None = None
    unchecked: str = ""


def as_max_error(max_error: Any) -> float | None:
    if max_error is None:
        return None
    if isinstance(max_error, jax.Array | np.ndarray) and not isinstance(max_error, jax.core.Tracer):
        max_error = max_error if max_error.ndim else max_error.item()
    if isinstance(max_error, bool) or not isinstance(max_error, int | float | np.integer | np.floating):
        raise TypeError(f"max_error must be a number or None, got {max_error!r}")
    if not max_error > 0:
        raise ValueError(f"max_error must be positive, got {max_error}")
    return float(max_error)


def checked(
    call: Call,
    roles: Mapping[int, Use],
    recipes: Mapping[int, Recipe],
    fixed: Collection[int],
    pack: Pack,
    max_error: float | None,
    wants_error: bool,
    smoothable: Collection[int] = (),
    roomy: Collection[int] = (),
) -> Outcome:
    """The `recipes` after the check. Those of the arrays that are `fixed` stay, and the `roomy` may get headroom.

    If no promotion can come of it, nothing is run, unless the caller `wants_error`.
    """
    plain = Outcome(recipes)
    has_budget = max_error is not None and max_error < math.inf
    codes = {key for key, recipe in recipes.items() if recipe.dtype in dtypes.CODES}
    if not recipes or not (has_budget or (codes and wants_error) or (max_error is None and codes - {*fixed})):
        return plain if codes else Outcome(recipes, unchecked=NOTHING_QUANTIZED)
    try:
        with _lenient(), progress(desc="checking", total=3, unit="step") as bar:
            check = _Check(call, roles, plain, fixed, smoothable, roomy, pack, bar.update)
            outcome = check.run(max_error)
            check.meter.drop_gradients()
    except UnmeasurableError as error:
        if has_budget:
            raise ValueError(f"max_error needs results of fn to compare, and {error}") from None
        if not isinstance(error, NoValuesError):
            warnings.warn(f"convert has not checked its result: {error}", stacklevel=3)
        return Outcome(recipes, unchecked=str(error))
    except Exception as error:
        if has_budget:
            raise
        tensors = {key: pack(key, own) for key, own in recipes.items()}  # a bad option raises here
        message = f"convert could not run fn on the example, and so has not checked its result: {error!r:.300}"
        warnings.warn(message, stacklevel=3)
        return Outcome(recipes, tensors, unchecked=f"fn fails on the example with {error!r:.300}")
    if max_error is not None and outcome.error is not None and outcome.error > max_error:
        best = (
            f"{_rounded_up(outcome.error)}, the best reachable error"
            + ", with the types that overrides gives" * bool(fixed)
        )
        raise ValueError(f"max_error must be at least {best}, got {max_error}")
    return outcome


@contextlib.contextmanager
def _lenient() -> Iterator[None]:
    """JAX's strict modes are for the user's code, which has been traced under them."""
    with (
        jax.numpy_dtype_promotion("standard"),
        jax.numpy_rank_promotion("allow"),
        jax.transfer_guard("allow"),
        jax.debug_nans(False),
        jax.debug_infs(False),
    ):
        yield


def _rounded_up(x: float) -> str:
    unit = 10.0 ** (math.floor(math.log10(x)) - 2) if x < math.inf else 1.0
    return f"{np.ceil(x / unit) * unit:.3g}"


class _Check:
    def __init__(
        self,
        call: Call,
        roles: Mapping[int, Use],
        plain: Outcome,
        fixed: Collection[int],
        smoothable: Collection[int],
        roomy: Collection[int],
        pack: Pack,
        advance: Callable[[float], Any],
    ) -> None:
        self.arrays = {id(x): x for x in call.params}
        self.roles, self.plain, self.pack, self.advance = roles, plain, pack, advance
        self.free = [key for key in plain.recipes if key not in fixed]
        self.roomy = [key for key in self.free if key in roomy]
        self.ladders = {
            key: [recipe] if key in fixed else promotion.ladder(recipe, self._dtype(key))
            for key, recipe in plain.recipes.items()
        }
        for key in {*smoothable} & {*self.free}:
            self.ladders[key] += smoothing.instead_of(plain.recipes[key])
        self.meter = Meter(call, roles, self.ladders)
        self.options = {key: self._priced(key, own[:1]) for key, own in self.ladders.items()}
        self.offers: dict[tuple[int, Recipe], dict[int, Option]] = {}
        advance(1)

    def _dtype(self, key: int) -> Any:
        return np.dtype(jax.dtypes.canonicalize_dtype(self.arrays[key].dtype))

    def _priced(self, key: int, recipes: list[Recipe]) -> list[Option]:
        pairs = zip(recipes, self.meter.harms(key, recipes), strict=True)
        return [promotion.option(*pair, self.arrays[key].shape, self.roles[key]) for pair in pairs]

    def _all_options(self, keys: Collection[int], factor: float) -> dict[int, list[Option]]:
        """With their harms times a `factor`. Most models need only the first of each, so the rest are priced now."""
        for key in keys:
            if rest := self.ladders[key][len(self.options[key]) :]:
                self.options[key] += self._priced(key, rest)
        return {key: [own._replace(harm=own.harm * factor) for own in self.options[key]] for key in keys}

    def _choice(self, max_error: float | None, factor: float) -> Choice:
        """If each harm is so many times what its price says."""
        first = {key: own[0] for key, own in self.options.items()}
        if max_error is None:
            limits = Limits.of([self.plain.recipes[key] for key in self.free])
            if promotion.error({key: first[key] for key in self.free}) * math.sqrt(factor) <= limits.tolerated:
                return first
            chosen = promotion.within_limits(self._all_options(self.free, factor), limits)
        elif promotion.error(first) * math.sqrt(factor) <= max_error:
            return first
        else:
            chosen = promotion.within_budget(self._all_options(first, factor), _MARGIN * max_error)
        return first | {key: self.options[key][self.ladders[key].index(own.recipe)] for key, own in chosen.items()}

    def _settled(self, choice: Choice, max_error: float | None = 0.0, factor: float = 1.0) -> Choice:
        """With static recipes that agree with each other, and with headroom as far as the error allows."""
        recipes = static.consistent({key: own.recipe for key, own in choice.items()})
        changed = {key: own for key, own in recipes.items() if own != choice[key].recipe}
        settled = choice | {key: self._priced(key, [own])[0] for key, own in changed.items()}
        error = promotion.error(settled) * math.sqrt(factor)
        if max_error is None:
            most = max(Limits.of(list(self.plain.recipes.values())).aim, _HEADROOM_MAY_ADD * error)
        else:
            most = _MARGIN * max_error if max_error < math.inf else 0.0
        offers = {key: self._with_headroom(key, recipes[key]) for key in self.roomy if most > error}
        harms = {key: {words: option.harm for words, option in own.items()} for key, own in offers.items()}
        chosen = headroom.chosen(harms, {key: self.roles[key].work for key in offers}, (most**2 - error**2) / factor)
        return settled | {key: offers[key][words] for key, words in chosen.items()}

    def _with_headroom(self, key: int, recipe: Recipe) -> dict[int, Option]:
        if (key, recipe) not in self.offers:
            priced = self._priced(key, headroom.offers(recipe, self.arrays[key].shape, self.roles[key]))
            self.offers[key, recipe] = {option.recipe.headroom: option for option in priced}
        return self.offers[key, recipe]

    def _packed(self, key: int, recipe: Recipe) -> Tensor:
        return self.pack(key, recipe, self.meter.factors[key] if isinstance(recipe, smoothing.Smoothed) else None)

    def _tried(self, choice: Choice, last: Outcome) -> Outcome:
        recipes = {key: own.recipe for key, own in choice.items()}
        known = {(key, last.recipes[key]): t for key, t in last.tensors.items()}
        tensors = {
            key: known[key, own] if (key, own) in known else self._packed(key, own) for key, own in recipes.items()
        }
        total = sum(own.harm for own in choice.values()) or 1.0
        shares = {key: own.harm / total for key, own in choice.items()}
        return Outcome(recipes, tensors, self.meter.error(tensors), shares, _lenient()(self.meter.error))

    def run(self, max_error: float | None) -> Outcome:
        """The error is above `max_error` only if no choice meets that."""
        last, factor, best = self.plain, 1.0, None
        for number in range(_ROUNDS):
            choice = self._settled(self._choice(max_error, factor), max_error, factor)
            if number and all(own.recipe == last.recipes[key] for key, own in choice.items()):
                break
            self.advance(number == 0)
            last = self._tried(choice, last)
            self.advance(number == 0)
            assert last.error is not None
            estimate = promotion.error(choice)
            measured = (min(last.error, 10.0) / estimate) ** 2 if estimate else factor
            if max_error is None:
                if measured < 1.5 * factor:
                    return last
            elif last.error <= max_error:
                best = last if best is None or _bytes(last) <= _bytes(best) else best
                if measured > 0.85 * factor:
                    break
            factor = measured
        if max_error is None or best is not None:
            return best or last
        widest = self._all_options(self.options, 1.0)
        least = {key: min(own[::-1], key=lambda own: own.harm) for key, own in widest.items()}
        top = self._tried(self._settled(least), last)
        return min(last, top, key=lambda outcome: outcome.error or 0.0)


def _bytes(outcome: Outcome) -> int:
    return sum(t.nbytes for t in outcome.tensors.values())
