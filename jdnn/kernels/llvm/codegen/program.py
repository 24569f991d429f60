"""What a generator hands to the runtime."""

from __future__ import annotations

import copy
from dataclasses import dataclass

from jdnn.kernels.llvm.codegen.index import Index
from jdnn.kernels.llvm.codegen.ir import I64, PTR, VOID, Module, Value
from jdnn.kernels.llvm.plan.isa import Isa
from jdnn.kernels.problem import RESULT


@dataclass(frozen=True)
class GeneratedKernel:
    """A module with the function ``task``, and how to run it.

    Attributes:
        phases: The number of tasks in each of three phases. A phase starts when the one before has ended.
        workers: The most threads that may take part; the scratch has room for so many.
    """

    module: Module
    phases: tuple[int, int, int]
    workers: int
    scratch_bytes: int = 0


class Task:
    """The function of a kernel with so many `arguments`, which the result and the scratch follow."""

    def __init__(self, arguments: int, isa: Isa) -> None:
        self.module = Module() if isa.model else Module(isa.features, isa.lanes)
        self.f = self.module.function("task", VOID, PTR, I64, I64)
        self.index: Index = self.f.index(self.f.arguments[1])
        self.worker: Index = self.f.index(self.f.arguments[2])
        self._arguments, self._scratch_offset = arguments, Index()

    def alone(self, scratch_bytes: int) -> Task:
        """This task as if its worker were the only one, with a scratch of so many bytes that no other touches."""
        alone = copy.copy(self)
        alone.worker, alone._scratch_offset = Index(), self.worker * scratch_bytes
        return alone

    def buffer(self, slot: int) -> Value:
        with self.f.at_entry():
            return self.f.arguments[0].load(PTR, 8 * (self._arguments if slot == RESULT else slot))

    @property
    def scratch(self) -> Value:
        return self.buffer(self._arguments + 1).at(self._scratch_offset)
