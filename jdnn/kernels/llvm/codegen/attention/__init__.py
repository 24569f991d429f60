"""The CPU kernels of attention, which hold the scores of one strip of rows by one block of keys at a time.

`forward` and `backward` have the loop nests. `head` addresses the arguments and knows which keys a row sees, and
`blocks` packs operands and multiplies them with the product's micro-kernel.
"""

from __future__ import annotations

from jdnn.kernels.llvm.codegen.attention import backward, forward
from jdnn.kernels.llvm.codegen.program import GeneratedKernel
from jdnn.kernels.llvm.plan.attention import AttentionTiles
from jdnn.kernels.problem import Attention


def generate(problem: Attention, tiles: AttentionTiles) -> GeneratedKernel:
    return (forward if problem.direction == "forward" else backward).generate(problem, tiles)
