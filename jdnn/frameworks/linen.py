"""A clear error for a Linen module that is given converted weights without jdnn.

Linen compares the shapes of a parameter's leaves with what it would initialize, before it calls any method of a
`Tensor`, and has no hook there. So its own error is replaced.
"""

from __future__ import annotations

import functools
import sys
from typing import Any

from jdnn.core import imports
from jdnn.core.misuse import CURE
from jdnn.tensor import Tensor


def explain_shape_errors() -> None:
    imports.after_import("flax.core.scope", _wrap)


def _wrap() -> None:
    scope, errors, meta = (sys.modules[f"flax.{name}"] for name in ("core.scope", "errors", "core.meta"))
    original = scope.Scope.param

    @functools.wraps(original)
    def param(self: Any, name: str, *args: Any, **kwargs: Any) -> Any:
        try:
            return original(self, name, *args, **kwargs)
        except errors.ScopeParamShapeError:
            if not isinstance(value := meta.unbox(self.get_variable("params", name)), Tensor):
                raise
        raise TypeError(f"the parameter {name!r} of {self.path_text!r} must be an array, got {value!r}: {CURE}")

    scope.Scope.param = param
