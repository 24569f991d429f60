"""Chooses the register tile of the outer-product micro-kernel: MR, NR, the loads of B and the step along K."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from jdnn.kernels.addressing import UNBOUNDED
from jdnn.kernels.llvm.plan.gemm import Gemm
from jdnn.kernels.llvm.plan.isa import Isa
from jdnn.kernels.llvm.plan.traits import BLoad, Traits, a_is_ready, b_is_ready, b_load, load_depth
from jdnn.kernels.problem import EXACT_TERMS
from jdnn.layouts import ceil_div, round_up

CROSS_SUMS = "cross sums"

_MOST_ROWS = 8
"""Each row of a tile keeps its address in a register."""
_DECODED_AGAIN = 12
"""The most rows for which `decode_in_each_tile` pays, unless two tiles hold more."""


@dataclass(frozen=True)
class RegisterTile:
    """The choices for the micro-kernel.

    Attributes:
        microkernel, arithmetic: Its name, and that of its multiply-add.
        packs_b: Whether each block of B is decoded into scratch once, and not in registers by each tile.
        top_byte: See `Traits.has_top_byte`.
        mr: The rows of accumulators. Some tiles have one less, unless `row_unit` says otherwise.
        vectors: The accumulators in a row.
        step: The values along K that are multiplied together. K is padded to whole steps.
        unroll: The steps in one trip of the K loop.
        group: The values along K after which the accumulators are corrected, scaled and added to C; `UNBOUNDED` if
            nothing asks for that.
        scales_groups: Whether the scales that vary along K are applied then, and not to each value.
        rules: The names of the rules that shaped the plan, for people to read.
        row_unit: Each tile begins at a multiple of so many rows. If that is above 1, all but the last have MR.
    """

    microkernel: str
    arithmetic: str
    b_load: BLoad
    packs_b: bool
    top_byte: bool
    mr: int
    vectors: int
    step: int
    unroll: int
    group: int
    scales_groups: bool
    rules: tuple[str, ...]
    row_unit: int


class _Shape(NamedTuple):
    """A register tile on its way through `_RULES`. B `is_shared` if several row tiles would pack it between them."""

    mr: int
    vectors: int
    is_shared: bool


def leave_spare_rows(tile: _Shape, gemm: Gemm, arithmetic: Traits, isa: Isa) -> _Shape:
    """An arithmetic that keeps more than one register for each accumulator needs a lower tile."""
    return tile._replace(mr=tile.mr - arithmetic.spare_rows)


def widen_for_few_rows(tile: _Shape, gemm: Gemm, arithmetic: Traits, isa: Isa) -> _Shape:
    """Few rows leave registers free, and four vectors give enough independent sums to hide the multiply's latency."""
    return tile._replace(mr=gemm.m.size, vectors=4) if 4 * gemm.m.size <= tile.mr * tile.vectors else tile


def decode_in_one_tile(tile: _Shape, gemm: Gemm, arithmetic: Traits, isa: Isa) -> _Shape:
    """If all rows fit into half the registers, the other half decodes B as it streams past, and nothing is packed."""
    m = gemm.m.size
    if b_is_ready(gemm, arithmetic, isa) or m > isa.registers // 4:
        return tile
    return tile._replace(mr=m, vectors=4 if 4 * m <= isa.registers // 2 else 2)


def decode_in_each_tile(tile: _Shape, gemm: Gemm, arithmetic: Traits, isa: Isa) -> _Shape:
    """For two or three tiles, decoding words of B anew from L1 is quicker than storing and loading a packed block."""
    cheap = arithmetic.decodes_cheaply and b_load(gemm, arithmetic, isa) == "words"
    if tile.is_shared and cheap and tile.mr < gemm.m.size <= max(_DECODED_AGAIN, isa.registers // 2):
        return _Shape(isa.registers // 4, 2, is_shared=False)
    return tile


def limit_column_streams(tile: _Shape, gemm: Gemm, arithmetic: Traits, isa: Isa) -> _Shape:
    """Where B is contiguous along K each column is a stream of its own, and only few streams fit the caches."""
    streams = tile.mr == gemm.m.size and gemm.k.map(gemm.b.data).run() >= max(16, 2 * gemm.b_word_depth)
    return tile._replace(vectors=1) if streams else tile


def take_whole_panels(tile: _Shape, gemm: Gemm, arithmetic: Traits, isa: Isa) -> _Shape:
    """B is read in place panel by panel. Several streams flow faster than one, so spare registers take more."""
    m, panel = gemm.m.size, gemm.panel_width
    in_place = tile.mr >= m or b_is_ready(gemm, arithmetic, isa)  # a packed block has panels of its own
    if not (in_place and isa.lanes <= panel <= tile.vectors * isa.lanes and panel % isa.lanes == 0):
        return tile
    most = min(
        4 if arithmetic.decodes_slowly else 4 * isa.vectors,
        isa.registers // 2 // m,
        max(4, ceil_div(gemm.n.size, isa.lanes) // 8),  # leaves tiles to share among threads
    )
    vectors = panel // isa.lanes
    while 2 * vectors <= most:
        vectors *= 2
    return tile._replace(vectors=vectors)


def heighten_for_few_columns(tile: _Shape, gemm: Gemm, arithmetic: Traits, isa: Isa) -> _Shape:
    """The registers of columns that are not there go to rows, as far as there are registers to address them with."""
    needed = ceil_div(gemm.n.size, isa.lanes)
    return tile._replace(mr=min(tile.mr * tile.vectors // needed, 8), vectors=needed) if needed < tile.vectors else tile


def even_out_rows(tile: _Shape, gemm: Gemm, arithmetic: Traits, isa: Isa) -> _Shape:
    """Tiles of MR and MR - 1 rows cover any M, so none is left with a few rows and too few sums."""
    return tile._replace(mr=_even(gemm.m.size, tile.mr))


_RULES: tuple[Callable[[_Shape, Gemm, Traits, Isa], _Shape], ...] = (
    leave_spare_rows,
    widen_for_few_rows,
    decode_in_one_tile,
    decode_in_each_tile,
    limit_column_streams,
    take_whole_panels,
    heighten_for_few_columns,
    even_out_rows,
)
"""Applied in this order, starting from the tile that fills the instruction set's registers."""


def _even(m: int, most: int) -> int:
    return ceil_div(m, ceil_div(m, most))


def share_a_packed_block(tile: _Shape, gemm: Gemm) -> bool:
    """Several row tiles share a packed block if B needs decoding or masking, or would not stay in cache as it lies.

    A few tiles read a small B again for less than packing it would take, however it lies.
    """
    is_read_again = gemm.m.size <= 32 and gemm.b.data.nbytes <= 1 << 20 and not gemm.window
    leaves_cache = gemm.b_is_strided and not is_read_again
    return gemm.m.size > tile.mr and (tile.is_shared or leaves_cache or bool(gemm.k.limits))


def fit_the_channels(tile: RegisterTile, gemm: Gemm, arithmetic: Traits, isa: Isa) -> RegisterTile:
    """Channels are few, and often 80 or 96: the tile takes the width that wastes least, whatever B's panels are."""
    needed, spare = ceil_div(gemm.n.size, isa.lanes), 1 + (isa.by_lane or not arithmetic.is_latency_bound)

    def rows(vectors: int) -> int:
        most = min(_MOST_ROWS, (isa.registers - vectors - spare) // (vectors + isa.by_lane))
        return ceil_div(gemm.m.size, ceil_div(gemm.m.size, most))

    def cost(vectors: int, rows: int) -> float:
        """A load counts as half a multiply-add."""
        return round_up(needed, vectors) * (1 + (rows + vectors) / (2 * rows * vectors))

    best = min(range(1, isa.vectors + 2), key=lambda vectors: cost(vectors, rows(vectors)))
    is_free = (tile.packs_b or b_is_ready(gemm, arithmetic, isa)) and not arithmetic.spare_rows
    is_free &= tile.row_unit == 1
    if not is_free or gemm.m.size <= tile.mr or 1.05 * cost(best, rows(best)) > cost(tile.vectors, tile.mr):
        return tile
    return replace(tile, mr=rows(best), vectors=best, rules=(*tile.rules, fit_the_channels.__name__))


def trade_multiplications(tile: RegisterTile, gemm: Gemm, isa: Isa) -> RegisterTile:
    """With one integer multiplier, `CROSS_SUMS` pay where enough rows and columns share each other's corrections.

    They hold two words of A and of B, and their two sums, which leaves registers for four rows.
    """
    is_plain = tile.arithmetic == "int16" and tile.packs_b and tile.group == UNBOUNDED and tile.step % 4 == 0
    is_large = gemm.m.size >= 64 and min(gemm.n.size, gemm.k.size) >= 32
    if not (is_plain and is_large) or (isa.registers, tile.vectors) != (16, 2):
        return tile
    rules = (*tile.rules, trade_multiplications.__name__)
    return replace(tile, microkernel=CROSS_SUMS, mr=_even(gemm.m.size, 4), rules=rules)


def _group(gemm: Gemm, arithmetic: Traits, depth: int, packs_b: bool) -> tuple[int, bool]:
    """A group ends wherever something changes that is applied to its sum; and whether scales are among those."""
    a, b = gemm.a, gemm.b
    scales = (b.scale,) if arithmetic.scales_values else (a.scale, b.scale)
    group = gemm.group(*scales, *(a.zero_point, b.zero_point) * arithmetic.corrects)
    if arithmetic.scales_values and (packs_b or group % max(depth, 8) or b.offset):
        group = UNBOUNDED  # packing scales each value once for all tiles, and short groups are not worth their sums
    return group, group != UNBOUNDED and gemm.group(*scales) != UNBOUNDED


def _step(gemm: Gemm, arithmetic: Traits, isa: Isa, packs_b: bool, group: int) -> tuple[int, int]:
    """The values along K in a step, and the steps in a trip: four words where they need no decoding, else one load."""
    load = b_load(gemm, arithmetic, isa)
    ready = packs_b or load == "elements" or b_is_ready(gemm, arithmetic, isa)
    step = math.gcd((arithmetic.step_words or (4 if ready else 1)) * arithmetic.kr, group)
    single = arithmetic.kr == 1
    if gemm.b.high_bits and arithmetic.is_integer and load == "words" and not packs_b:
        step = math.gcd(gemm.b.per_word, group)  # so that each shift of the high bits is a constant
    if load != "elements" and not (packs_b and single):
        least = gemm.b_word_depth if packs_b else load_depth(load, gemm, arithmetic)
        may_shorten = ready and not (packs_b or gemm.window or arithmetic.step_words)
    else:
        least, may_shorten = 1, single and (packs_b or arithmetic.is_native(gemm.b))
    whole = math.gcd(step, gemm.k.size)  # with no last step to mask, A needs no packing
    if may_shorten and whole % least == 0 and a_is_ready(gemm, arithmetic):
        return whole, step // whole
    return max(step, least), 1


def _takes_top_byte(gemm: Gemm, arithmetic: Traits, load: BLoad, packs_b: bool, scales_groups: bool) -> bool:
    """It pays where words are decoded in the K loop, and needs each word to have one zero point and no scale.

    Its sums may overflow, and are not checked in every convolution, nor where the kernel quantizes A.
    """
    unscaled = scales_groups or gemm.group(gemm.b.scale) == UNBOUNDED
    by_word = unscaled and gemm.group(gemm.b.zero_point) % gemm.b_word_depth == 0
    is_checked = not gemm.window and (gemm.a_source is None or gemm.a.scale is None)
    return arithmetic.has_top_byte and load != "elements" and not packs_b and by_word and is_checked


def choose(microkernel: str, gemm: Gemm, arithmetic: Traits, isa: Isa) -> RegisterTile:
    tile, rules = _Shape(isa.mr, isa.vectors, is_shared=not b_is_ready(gemm, arithmetic, isa)), []
    for rule in _RULES:
        if (changed := rule(tile, gemm, arithmetic, isa)) != tile:
            tile = changed
            rules.append(rule.__name__)

    packs_b = share_a_packed_block(tile, gemm)
    rules += [share_a_packed_block.__name__] * packs_b
    return of_shape(microkernel, arithmetic, tile.mr, tile.vectors, packs_b, rules)


def of_shape(
    microkernel: str, arithmetic: Traits, mr: int, vectors: int, packs_b: bool, rules: Sequence[str]
) -> RegisterTile:
    """The loads, the step and the groups for a tile of this shape."""
    gemm, isa = arithmetic.gemm, arithmetic.isa
    load = b_load(gemm, arithmetic, isa)
    depth = load_depth(load, gemm, arithmetic)
    group, scales_groups = _group(gemm, arithmetic, depth, packs_b)
    packs_b |= group % depth != 0  # a load cannot straddle two groups
    if EXACT_TERMS < group < UNBOUNDED:
        group = math.gcd(group, EXACT_TERMS)
    step, unroll = _step(gemm, arithmetic, isa, packs_b, group)
    top_byte = _takes_top_byte(gemm, arithmetic, load, packs_b, scales_groups)
    return RegisterTile(
        microkernel,
        arithmetic.name,
        load,
        packs_b,
        top_byte,
        mr,
        vectors,
        step,
        unroll,
        group,
        scales_groups,
        (*rules,),
        row_unit=1,
    )
