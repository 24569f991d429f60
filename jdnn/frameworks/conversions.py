"""What a converted module remembers, by which its arrays stand for the weights that it had."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from jdnn.core import dtypes
from jdnn.core.dtypes import DType
from jdnn.formats import Format
from jdnn.tensor import Tensor, cast_dtype, settled_format


@dataclass(frozen=True)
class Conversion:
    """The static attribute `jdnn_conversion` of a module. Paths start at the module.

    Attributes:
        formats: That of each float weight that the module holds as a plain array.
        witness: A float array that was not converted, such as the bias, and its type. A cast of the whole model shows
            in it, where the weights have no floats that the cast would change.
    """

    formats: tuple[tuple[str, Format], ...] = ()
    witness: tuple[str, DType] | None = None

    @staticmethod
    def of(plain: Mapping[str, Tensor], others: Mapping[str, Any]) -> Conversion:
        types = {path: getattr(x, "dtype", None) for path, x in others.items() if not isinstance(x, Tensor)}
        witnesses: list[Any] = [(path, dtype) for path, dtype in sorted(types.items()) if dtype in dtypes.FLOATS]
        formats = ((path, plain[path].format.with_types(plain[path].leaves)) for path in sorted(plain))
        return Conversion(tuple(formats), witnesses[0] if witnesses else None)

    def tensor(self, path: str, values: Mapping[str, Any]) -> Tensor | None:
        """The weights at `path` among the module's `values`, if they are converted, in the type that they now have."""
        t = values[path]
        if not isinstance(t, Tensor):
            if (format := dict(self.formats).get(path)) is None or getattr(t, "dtype", None) not in dtypes.FLOATS:
                return None
            t = Tensor(t, format=format)
        if self.witness is not None and cast_dtype(t) is None:
            witness, then = self.witness
            if (now := getattr(values.get(witness), "dtype", then)) != then and now in dtypes.FLOATS:
                return standing_for(t, now)
        return standing_for(t, t.logical_dtype)


def standing_for(t: Tensor, dtype: DType) -> Tensor:
    """`t` with this logical type. Its format names the type, as that of a converted layer's weights always does."""
    if dtype not in dtypes.FLOATS or (t.format.logical == dtype.name and cast_dtype(t) is None):
        return t
    return Tensor(*t.leaves, format=replace(settled_format(t), logical=dtype.name))
