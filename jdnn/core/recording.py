"""Records a formula over `Math` as a `Program`."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any

from jdnn.core.dtypes import DType
from jdnn.core.programs import RUNNING, Argument, Instruction, Program

_RENAMED = {"where": "select", "maximum": "max", "minimum": "min"}


class Recorder:
    """A `Math` whose tiles are `Symbol`s. Each operation on them is appended to `instructions`."""

    def __init__(self) -> None:
        self.instructions: list[Instruction] = []

    def record(self, name: str, *arguments: Any) -> Symbol:
        self.instructions.append((name, *(x.argument if isinstance(x, Symbol) else repr(float(x)) for x in arguments)))
        return Symbol(self, len(self.instructions) - 1)

    def inline(self, program: Program, inputs: Mapping[str, Symbol]) -> Symbol:
        """Appends `program`, with these symbols for its inputs."""
        first = len(self.instructions)

        def renamed(argument: Argument) -> Argument:
            if isinstance(argument, int):
                return first + argument
            return inputs[argument].argument if argument in inputs else argument

        self.instructions += [(name, *map(renamed, arguments)) for name, *arguments in program]
        return Symbol(self, len(self.instructions) - 1)

    def program(self, result: Symbol) -> Program:
        if result.argument != (len(self.instructions) - 1 if self.instructions else RUNNING):
            self.record("copy", result)
        return tuple(self.instructions)

    def narrow(self, x: Symbol, dtype: DType) -> Symbol:
        return self.record(dtype.name, x)

    def __getattr__(self, name: str) -> Callable[..., Symbol]:
        return lambda *arguments: self.record(_RENAMED.get(name, name), *arguments)


def _operator(name: str, reflected: bool = False) -> Any:
    return lambda *symbols: symbols[0].recorder.record(name, *symbols[:: -1 if reflected else 1])


class Symbol:
    """An input of the program, or the result of an instruction."""

    def __init__(self, recorder: Recorder, argument: Argument) -> None:
        self.recorder, self.argument = recorder, argument

    __add__, __sub__, __mul__, __truediv__, __neg__ = map(_operator, ("add", "sub", "mul", "div", "neg"))
    __radd__, __rsub__, __rmul__, __rtruediv__ = (_operator(name, True) for name in ("add", "sub", "mul", "div"))
    __eq__, __ne__, __lt__, __le__, __gt__, __ge__ = map(_operator, ("eq", "ne", "lt", "le", "gt", "ge"))
