"""Chooses the tiles and the tasks of a reorder or a shuffle on the CPU.

Vectors run along dst's fastest axis. A tile spans that axis and a second one: src's fastest if that is another,
and the tile is then transposed in registers; else dst's next. A post-op's operand of src's shape counts as src does.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

from jdnn.core import dtypes
from jdnn.core.dtypes import DType
from jdnn.kernels.addressing import CopyAxis, IndexMap, copy_axes
from jdnn.kernels.llvm.plan import threads
from jdnn.kernels.llvm.plan.isa import Isa, Machine
from jdnn.kernels.llvm.plan.traits import ArithmeticFor
from jdnn.kernels.problem import Copy, Plan
from jdnn.layouts import round_up

_TILE_ELEMENTS = 4096
LINE = 16
"""Elements of 32 bits in a cache line."""


@dataclass(frozen=True)
class CopyTiles:
    """Tiles of `height` along the loop `across`, by `width` along the last loop.

    Attributes:
        dtype: What is converted to. Where 4-bit values do not pair up along one axis, the kernel's own result has
            a byte for each, and they are packed afterwards.
    """

    isa: Isa
    dtype: DType
    lanes: int
    across: int
    height: int
    width: int
    transposes: bool
    tasks: int
    workers: int

    def __str__(self) -> str:
        how = "transposed" if self.transposes else "copied"
        return f"{self.isa.name}, tiles of {self.height}x{self.width} {how}, {self.tasks} tasks"


def loops_of(problem: Copy) -> tuple[CopyAxis, ...]:
    loops = copy_axes(problem)
    return loops if len(loops) > 1 else (CopyAxis(1, 1, (IndexMap(),) * len(problem.memories)), *loops)


def transposable(loops: Sequence[CopyAxis], position: int, across: int) -> bool:
    """Whether the memory at `position` is scattered along the last loop, and lies in fours along the loop `across`."""
    along, other = loops[-1].maps[position], loops[across].maps[position]
    return along.run() == 1 and other.run() % 4 == 0 and loops[across].size >= 4


def plan(problem: Copy, isa: Isa, machine: Machine, arithmetic_for: ArithmeticFor) -> Plan:
    dst = problem.dst.data
    dtype = dst.dtype
    if dtype in dtypes.PACKED and dst.layout.blocks and dst.layout.blocks[-1][1] % 2:
        problem = replace(problem, dst=replace(problem.dst, data=replace(dst, dtype=dtypes.U8)))
    *others, last = loops = loops_of(problem)
    src_run, dst_run = last.maps[0].run(), last.maps[-1].run()
    positions = map(problem.memories.index, problem.streams)
    fastest = next((i for at in positions for i in range(len(others)) if transposable(loops, at, i)), None)
    transposes, across = fastest is not None, len(others) - 1 if fastest is None else fastest
    lanes = isa.lanes if src_run < 4 or dtypes.bits(dst.dtype) == 32 else max(isa.lanes, LINE)
    if problem.moves_bits and dst.dtype not in dtypes.PACKED and min(src_run, dst_run) >= 4 * LINE:
        lanes = max(lanes, isa.lanes * 32 // dtypes.bits(dst.dtype))
    lanes = min(lanes, max(4, 1 << (last.padded - 1).bit_length()))
    if transposes:
        width = min(max(dst_run, LINE), 4 * LINE)
    else:
        # A gather reads each line of src several times, from all along the axis.
        width = _TILE_ELEMENTS if min(src_run, dst_run) >= 4 * LINE or src_run == 1 else 16 * LINE
    width = min(round_up(width, lanes), round_up(last.padded, lanes))
    # A transposed tile's rows may share cache sets, and a gather's offsets are worked out once for all rows.
    height = 4 * LINE if src_run == 1 or transposes else max(_TILE_ELEMENTS // width, 1)
    height = min(round_up(height, 4), round_up(loops[across].padded, 4 if transposes else 1))
    work = sum(memory.nbytes for memory in (*problem.streams, dst))
    workers = threads.COPY.workers(work, machine)
    tasks = min(threads.COPY.grains(work), threads.COPY.tasks(workers))
    tiles = CopyTiles(isa, dtype, lanes, across, height, width, transposes, tasks, workers)
    return Plan(problem, tiles)
