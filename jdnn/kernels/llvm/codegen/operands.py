"""A product's arrays on the kernel's loop axes, with each scale and zero point given to the stage that applies it."""

from __future__ import annotations

from dataclasses import replace

from jdnn.core import dtypes, epilogue
from jdnn.kernels.addressing import IndexMap, Term, layer_stride
from jdnn.kernels.llvm.codegen import elements, math, vectors
from jdnn.kernels.llvm.codegen.arrays import Array, Extent, Point
from jdnn.kernels.llvm.codegen.factors import A_GAIN, Columns, Factor, Rows
from jdnn.kernels.llvm.codegen.ir import I32, Type, Value
from jdnn.kernels.llvm.codegen.program import Task
from jdnn.kernels.llvm.plan.engines import PACK_DEPTH, View, looks_up, source_depth
from jdnn.kernels.llvm.plan.tiling import Tiles
from jdnn.kernels.problem import EXACT_TERMS, Memory, Operand, Product
from jdnn.layouts import round_up


class Operands:
    """The arrays of one kernel.

    Attributes:
        origin: The part of every point that is fixed for the call: the layer of a stack.
        run_scales: The scales applied after each run along k; `final_scales` are applied to the total.
        a_zero_point, b_zero_point: The zero points that the byte engines correct for after each run.
        total_type: The type in which runs are summed.
    """

    def __init__(self, problem: Product, tiles: Tiles, task: Task) -> None:
        self.problem, self.tiles, self.task = problem, tiles, task
        self.view = view = View.of(problem, tiles.swapped)
        self.axes = {"batch": view.batch, "m": view.m, "n": view.n, "k": view.k}
        self.load_depth = max(tiles.step, source_depth(tiles.b_source, view.b.data, tiles.engine))
        reaches = {"n": tiles.width, "k": round_up(view.k.size, self.load_depth)}
        self.extents = {name: Extent(x.size, reaches.get(name, x.size), x.limits) for name, x in self.axes.items()}
        self.origin: Point = {"layer": 0}
        layers = 1
        if problem.layer is not None:
            layers = problem.weights.data.shape[0]
            self.origin = {"layer": task.f.index(task.buffer(problem.layer).load(I32).convert("zext", "i64"))}
        self.extents["layer"] = Extent(layers, layers)

        scales = [x.scale for x in (problem.src, problem.weights) if x.scale is not None]
        varying = [scale for scale in scales if view.k.map(scale)]
        deferred = [s for s in varying if tiles.scales_runs and (tiles.engine != "fma" or s == view.b.scale)]
        self.run_scales = [self.array(scale) for scale in deferred]
        self.final_scales = [self.array(scale) for scale in scales if scale not in varying]
        corrects = tiles.engine in ("int8", "int4")

        def factor(x: Operand, **reach: int) -> Factor:
            scale = self.array(x.scale, **reach) if x.scale in varying and x.scale not in deferred else None
            zero_point = None if corrects or x.zero_point is None else self.array(x.zero_point, **reach)
            return Factor(self.array(x.data, **reach), scale, zero_point)

        self.a_is_signed = elements.is_signed(view.a.data.dtype)
        wants_signed = view.b.data.dtype not in dtypes.PACKED and vectors.partner_is_signed(tiles.isa, self.a_is_signed)
        b = factor(view.b)
        flips = corrects and elements.is_signed(b.dtype) != wants_signed
        self.b = Columns(b, tiles, flips, looks_up(view.b, tiles.engine, tiles.isa))
        self.a_zero_point, self.b_zero_point = (
            self.array(x.zero_point) if corrects and x.zero_point else None for x in (view.a, view.b)
        )
        self.a_in_place = self.array(view.a.data)
        self.a_depth = round_up(view.k.size, max(PACK_DEPTH, self.load_depth))
        overrun = 3 if self.a_in_place.maps["k"].run() < 4 else 0  # transposing takes four rows at a time
        reach = {"k": self.a_depth, "m": view.m.size + overrun}
        summed = self.array(view.a.zero_point, **reach) if corrects and view.a.zero_point else None
        self.a = Rows(factor(view.a, **reach), self.b, summed)
        self.needs_row_sums = corrects and (self.b.flips or self.b_zero_point is not None)

        exact = tiles.engine.startswith("int") and not self.run_scales
        self.total_type = Type(
            "float" if not exact else "i32" if view.k.size <= EXACT_TERMS else "i64", tiles.isa.lanes
        )
        self.extras = [self.array(extra) for extra in problem.extras]
        self.dst = self.array(problem.dst)

    def array(self, memory: Memory, **reach: int) -> Array:
        maps = {name: axis.map(memory) for name, axis in self.axes.items()}
        stride = layer_stride(memory)
        maps["layer"] = IndexMap((Term(1, None, stride),) if stride else ())
        array = Array(self.task.buffer(memory.slot), memory, maps, self.extents)
        for axis, count in reach.items():
            array = array.within(axis, count)
        return array

    def finish(self, total: Value, point: Point, reach: int | None = None) -> None:
        """Takes one vector of totals through the epilogue, and stores it. It ends by the column `reach`, if given."""
        problem, lanes, reach = self.problem, total.type.lanes, reach or self.tiles.width
        extras = [extra.within("n", reach) for extra in self.extras]
        if problem.stays_integer:
            terms = [extra.integers(point, "n", lanes).convert("sext", "i64") for extra in extras]
            bits = elements.saturate(sum(terms, total.convert("sext", "i64")) if terms else total, dtypes.S32)
        else:
            x = total.convert("sitofp", "float")
            x = x * (1 / (self.b.gain * A_GAIN)) if self.tiles.top_byte else x
            for scale in self.final_scales:
                x = x * scale.within("n", reach).floats(point, "n", lanes)
            x = epilogue.apply(problem.steps, math, x, (extra.floats(point, "n", lanes) for extra in extras))
            bits = elements.from_floats(x, problem.dst.dtype)
        f = total.f
        with f.when(self.extents["batch"].real(f, point["batch"])), f.when(self.extents["m"].real(f, point["m"])):
            self.dst.write(point, "n", bits, replace(self.extents["n"], reach=reach))
