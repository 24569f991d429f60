"""What code that wants an array is told when it gets a `Tensor`, as a model does that is called without jdnn."""

from __future__ import annotations

from typing import Any, NoReturn

CURE = "converted weights are arrays only to a function that is called through `jdnn.jit`"

_OPERATORS = ("add", "sub", "mul", "truediv", "pow")
_ATTRIBUTES = (
    *("at", "reshape", "ravel", "flatten", "squeeze", "swapaxes", "take", "repeat", "dot"),
    *("sum", "mean", "std", "var", "min", "max"),
)


class NoArray(type):
    """The class of `Tensor`. Where JAX refuses an argument it prints the argument's class, and so the cure.

    No method can do that: `lax` replaces any `TypeError` with its own, and ``x @ t`` would call a `__jax_array__`.
    """

    def __repr__(cls) -> str:
        return f"<class 'jdnn.{cls.__name__}': {CURE}>"


def refuse_array_members(cls: type) -> None:
    """Adds the cure to the errors that Python raises for the operators and attributes of an array that `cls` lacks."""

    def operator(self: Any, *_: Any) -> NoReturn:
        raise TypeError(f"arithmetic other than @ needs an array, got {self!r}: {CURE}")

    def attribute(name: str) -> property:
        def get(self: Any) -> NoReturn:
            raise AttributeError(f"`.{name}` needs an array, got {self!r}: {CURE}", name=name, obj=self)

        return property(get)

    for name in ("neg", "abs", *_OPERATORS, *(f"r{name}" for name in _OPERATORS)):
        setattr(cls, f"__{name}__", operator)
    for name in _ATTRIBUTES:
        setattr(cls, name, attribute(name))
