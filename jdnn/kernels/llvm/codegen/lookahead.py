"""What a product prefetches, and when. `prefetch` has the means."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from jdnn.kernels.llvm.codegen import prefetch
from jdnn.kernels.llvm.codegen.arrays import Array, Point, moved
from jdnn.kernels.llvm.codegen.grid import Block, Grid, Tile
from jdnn.kernels.llvm.codegen.index import Index
from jdnn.kernels.llvm.codegen.prefetch import Footprint, Prefetcher
from jdnn.layouts import ceil_div, round_up

_BURST = 8 * prefetch.LINE
"""A tile's share of a prefetch is issued at once up to this size, and else step by step."""
_GROUPS_AHEAD = 256
"""How many values along K ahead of a stream its scales and zero points are fetched."""
_ROWS_AT_ONCE = 8
_SHORT_ROW = 256
"""What follows so few columns in memory is already fetched, or another group's. The tile below is fetched instead."""
_HIDES_A_MISS, _COLD_TILES = 64, 40
"""The terms that take as long as a line from memory; and up to how many row tiles the first one's misses show."""
_STREAMS, _FEW_TILES = 4, 8
"""Where so few row tiles use a block, memory sets the pace, and serves the next block faster as so many streams."""


def for_block(
    grid: Grid, b: Array, panel_width: int, corner: Point, k_block: Index, n_block: Index
) -> list[Prefetcher]:
    """Panels that are read once are each fetched a fixed way ahead; else the next block is, during this one."""
    tiles = grid.tiles
    depth, tile_count = min(tiles.kc, grid.k), grid.row_tiles // tiles.m_tasks * (tiles.nc // tiles.nr)
    width = min(panel_width, tiles.nc) if tile_count == 1 else tiles.nc
    # The hardware alone keeps up with four streams, or one of 32-bit values, and a prefetch would only slow it.
    leads = (tiles.leads_streams or tiles.single_stream) and tile_count == 1
    followed = not leads and (tiles.nc >= 4 * width or (grid.m <= 2 and b.bits == 32))
    if grid.k_blocks * grid.n_blocks == 1 or (followed and tiles.b_load != "transposed"):
        return []
    if tile_count == 1 and (panel := Footprint.of(b, {"k": depth, "n": width})) and panel.count == 1:
        ahead = prefetch.DISTANCE if panel.size >= 4 * prefetch.DISTANCE else panel.size * tiles.nc // width
        ahead, level = (prefetch.LEAD, 1) if leads and ahead == prefetch.DISTANCE else (ahead, 2)
        ahead, level = (prefetch.PAGE, 1) if tiles.single_stream and tiles.nc == width else (ahead, level)
        starts = (b.pointer(moved(corner, "n", n)).at(ahead) for n in range(0, tiles.nc, width))
        return [Prefetcher(start, panel, 1, level) for start in starts]
    footprint = Footprint.of(b, {"k": depth, "n": tiles.nc})
    if footprint is None or (grid.row_tiles == 1 and footprint.count > 1):  # the hardware follows long rows
        return []
    following = k_block + 1
    k, n = following % grid.k_blocks * tiles.kc, (n_block + following // grid.k_blocks) * tiles.nc
    streams = _STREAMS if tiles.leads_streams and grid.row_tiles <= _FEW_TILES else 1
    return [Prefetcher(b.pointer({**corner, "k": k, "n": n}), footprint, tile_count, streams=streams)]


def next_rows_of_a(grid: Grid, a: Array, point: Point, column: Index) -> None:
    """Each tile fetches its share of the rows that come after it. In a narrow block that pays only from memory."""
    tiles, panels = grid.tiles, grid.tiles.nc // grid.tiles.nr
    if tiles.a_packing in ("shared", "band") or tiles.strip > 1 or (panels < 4 and a.memory.nbytes <= prefetch.IN_L3):
        return
    if footprint := Footprint.of(a, {"m": tiles.mr, "k": min(tiles.kc, grid.k)}):
        Prefetcher(a.pointer(moved(point, "m", tiles.mr)), footprint, panels).fetch(column // tiles.nr)


def next_band(grid: Grid, src: Array, point: Point, block: Block) -> None:
    """Tasks pass through src from end to end. Each tile fetches a share of what the next will pack."""
    tiles = grid.tiles
    rows, per_row = grid.m // tiles.m_tasks, src.memory.nbytes // grid.m
    shares = ceil_div(grid.n, tiles.nr) * grid.batch
    ahead = src.base.at((Index.of(point["m"]) + rows) * per_row)
    with src.f.when(block.is_last):
        share = Index.of(point["n"]) // tiles.nr * grid.batch + point["batch"]
        Prefetcher(ahead, Footprint(per_row * tiles.mr), shares).fetch(share)


def for_epilogue(grid: Grid, arrays: Sequence[Array], block: Block, point: Point) -> None:
    """The lines of a large result or residual are fetched a few tiles ahead, and a bias's while the tile is summed."""
    tiles, f = grid.tiles, arrays[0].f
    ahead = tiles.nr * min(tiles.nc // tiles.nr - 1, 4, ceil_div(256, tiles.kc))
    later = moved(point, "m", tiles.mr) if grid.n_blocks == 1 and grid.n <= _SHORT_ROW else moved(point, "n", ahead)
    for array in (x for x in arrays if x.maps["n"].run() >= tiles.nr and tiles.split_k == 1):
        if array.maps["m"] and array.memory.nbytes > prefetch.CACHED:
            with f.when(block.is_last):
                for row in range(tiles.mr):
                    prefetch.prefetch_vectors(array, moved(later, "m", row), tiles.nr)
        elif not array.maps["m"] and tiles.kc >= _HIDES_A_MISS and grid.row_tiles // tiles.m_tasks <= _COLD_TILES:
            prefetch.prefetch_vectors(array, point, tiles.nr)


def before_tile(block: Block, tile: Tile) -> None:
    for prefetcher in block.prefetchers:
        if prefetcher.pace <= _BURST:
            prefetcher.fetch(tile.number)


def before_step(grid: Grid, block: Block, tile: Tile, k: Index) -> None:
    for prefetcher in block.prefetchers:
        if prefetcher.pace > _BURST:
            by_step = replace(prefetcher, shares=prefetcher.shares * grid.block_steps)
            by_step.fetch(tile.number * grid.block_steps + k // grid.tiles.step)


def before_group(grid: Grid, arrays: Sequence[Array], point: Point) -> None:
    """A stream's scales and high bits lie a row apart, where the hardware does not look. A group may read several."""
    tiles = grid.tiles
    if grid.row_tiles > 1 or tiles.group >= grid.k:
        return
    ahead, depth = Index.of(point["k"]) + round_up(_GROUPS_AHEAD, tiles.group), round_up(grid.k, tiles.group)
    for array in arrays:
        at = {**moved(point, "n", ahead // depth * tiles.nc), "k": ahead % depth}
        for k in range(0, tiles.group, array.maps["k"].constant_run)[:_ROWS_AT_ONCE]:
            prefetch.prefetch_vectors(array, moved(at, "k", k), tiles.nr)
