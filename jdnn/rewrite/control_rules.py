"""The rules for primitives that hold jaxprs. Each calls JAX's own function again, on the rewritten body."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

from jdnn.core import meshes
from jdnn.primitives import contraction, sharding
from jdnn.rewrite import schedules
from jdnn.rewrite.chains import Node
from jdnn.rewrite.interpreter import Interpreter, Left, rule
from jdnn.rewrite.recipes import is_frozen
from jdnn.rewrite.view_rules import as_view, tensor_split
from jdnn.rewrite.views import View, is_packed


def entered(*names: str) -> Callable[[Callable[..., Any]], Any]:
    """Registers a rule that is called only if the jaxprs hold a product or are given a `Tensor`."""

    def register(function: Callable[..., Any]) -> Any:
        @functools.wraps(function)
        def guarded(run: Interpreter, node: Node, *arguments: Any) -> Any:
            has_work = any(map(is_packed, arguments)) or schedules.calls_operations(node.equation)
            return function(run, node, *arguments) if has_work else Left()

        return rule(*names)(guarded)

    return register


@entered("closed_call")
def _call(run: Interpreter, node: Node, *arguments: Any) -> Any:
    return run(node.params["call_jaxpr"], arguments)


@entered("jit")
def _jit(run: Interpreter, node: Node, *arguments: Any) -> Any:
    params = node.params
    schedule = schedules.cached(params["jaxpr"], run.fuses)
    if run.uses is not None:
        return run.follow(schedule, arguments)
    if schedules.is_plain_jit(params):
        if schedule.jitted is None:
            schedule.jitted = jax.jit(_named(lambda *arguments: run.follow(schedule, arguments), params["name"]))
        if node.is_repeated:  # the layers of a model differ in name alone, and are to share one trace
            arguments = tuple(replace(x, name="") if is_packed(x) else x for x in arguments)
        return schedule.jitted(*arguments)

    ins, outs = (
        [s if isinstance(s, jax.sharding.Sharding) else None for s in params[side]]
        for side in ("in_shardings", "out_shardings")
    )
    arguments = tuple(x if is_packed(x) else run.as_array(x, "jit") for x in arguments)
    return jax.jit(
        _named(lambda *arguments: run.as_arrays(run.follow(schedule, arguments), "a result of jit"), params["name"]),
        in_shardings=[None if is_packed(x) else s for x, s in zip(arguments, ins, strict=True)],
        out_shardings=outs,
        compiler_options=dict(params["compiler_options_kvs"]),
    )(*arguments)


def _named(function: Any, name: str) -> Any:
    function.__name__ = function.__qualname__ = name
    return function


@entered("scan")
def _scan(run: Interpreter, node: Node, *arguments: Any) -> Any:
    """The body reads each layer of a stack in place, at an index that the loop counts."""
    params, length = node.params, node.params["length"]
    # JAX 0.11 replaced the counts by a tree.
    counts = map(len, params["ft_in"].unpack()[:2]) if "ft_in" in params else None
    consts, carried = counts or (params["num_consts"], params["num_carry"])
    fixed, initial, xs = arguments[:consts], arguments[consts : consts + carried], arguments[consts + carried :]
    avals = [var.aval for var in node.equation.invars[consts + carried :]]
    stacks, scanned = (
        zip(*(_scanned(run, *pair) for pair in zip(xs, avals, strict=True)), strict=True) if xs else ((), ())
    )

    def body(carry: list[Any], scanned: Any) -> tuple[list[Any], list[Any]]:
        position, slices = scanned
        slices = [x if stack is None else _step(stack, position, x) for stack, x in zip(stacks, slices, strict=True)]
        results = run.arrays(params["jaxpr"], [*fixed, *carry, *slices], "a result of scan")
        return results[:carried], results[carried:]

    positions = jnp.arange(length, dtype=np.int32) if any(stacks) else None
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(body, run.as_arrays(initial, "the carry of scan"), (positions, list(scanned)), **options)
    return [*carry, *ys]


def _scanned(run: Interpreter, x: Any, aval: Any) -> tuple[View | None, Any]:
    """The stack that the body is to index, if any, and what the loop is to slice."""
    if is_packed(x) and aval.shape[0] == 1:
        return x, None
    view = as_view(x, aval, 3) if hasattr(aval, "sharding") else None
    stack = view and view.as_stack(0)
    if not stack or sharding.logical_split(stack.tensor)[0]:
        return None, run.as_array(x, "scan, along an axis that does not stack matrices")
    twin = None if stack.is_packed and is_frozen(stack.stored) else stack.sliced
    return replace(stack, stored=lax.stop_gradient(stack.stored), twin=None), twin


def _step(stack: View, position: Any, twin: Any) -> View:
    layer = stack if stack.shape[0] == 1 else stack.layer(position, twin)
    return replace(layer, arrangement=replace(layer.arrangement, axes=layer.arrangement.axes[1:]))


@entered("while")
def _while(run: Interpreter, node: Node, *arguments: Any) -> Any:
    params = node.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def going(carry: list[Any]) -> Any:
        return run(params["cond_jaxpr"], [*arguments[:first], *carry])[0]

    def body(carry: list[Any]) -> list[Any]:
        results = run.arrays(params["body_jaxpr"], [*arguments[first:second], *carry], "the carry of while")
        if not (rank := params["cond_jaxpr"].out_avals[0].ndim):
            return results
        mask = going(carry)  # `vmap` has given each example a condition of its own, along the leading axes
        masks = (lax.broadcast_in_dim(mask, new.shape, range(rank)) for new in results)
        return list(map(lax.select, masks, results, carry))

    return lax.while_loop(lambda c: jnp.any(going(c)), body, run.as_arrays(arguments[second:], "the carry of while"))


@entered("cond")
def _cond(run: Interpreter, node: Node, index: Any, *arguments: Any) -> Any:
    leaves, tree = jax.tree.flatten(arguments)

    def traced(branch: Any) -> Any:
        return lambda *leaves: run.arrays(branch, jax.tree.unflatten(tree, leaves), "a result of cond")

    branches = [traced(branch) for branch in node.params["branches"]]
    if (platforms := node.params.get("branches_platforms")) is None:
        return lax.switch(index, branches, *leaves)
    named = {name: branch for names, branch in zip(platforms, branches, strict=True) for name in names or ["default"]}
    return lax.platform_dependent(*leaves, **named)


@entered("remat2")
def _checkpoint(run: Interpreter, node: Node, *arguments: Any) -> Any:
    params = node.params
    checkpointed = jax.checkpoint(
        lambda *arguments: run.arrays(params["jaxpr"], arguments, "a result of checkpoint"),
        prevent_cse=bool(np.any(params["prevent_cse"])),
        policy=params["policy"] and _counting_products(params["policy"]),
    )
    if not params["differentiated"]:
        return checkpointed(*arguments)
    # The recomputation in a backward pass, which only this parameter keeps from being merged with the forward pass.
    closed = jax.make_jaxpr(checkpointed)(*arguments)
    marked = [
        e.replace(params=e.params | {"differentiated": True}) if e.primitive.name == "remat2" else e
        for e in closed.jaxpr.eqns
    ]
    return jax.core.eval_jaxpr(closed.jaxpr.replace(eqns=marked), closed.consts, *jax.tree.leaves(arguments))


@functools.lru_cache(maxsize=64)
def _counting_products(policy: Callable[..., Any]) -> Callable[..., Any]:
    """A policy that treats jdnn's products as `policy` would the `dot_general`s that they replace."""

    def decide(primitive: Any, *avals: Any, **params: Any) -> Any:
        if primitive is not contraction.PRIMITIVES["matmul"]:
            return policy(primitive, *avals, **params)
        spec, x = params["call"].spec, params["call"].operands(avals)
        shared = [dim for dim in spec.src if dim is not None and dim in spec.weights]
        numbers = tuple(
            tuple(tuple(dims.index(d) for d in shared if (d in spec.dst) == kept) for dims in (spec.src, spec.weights))
            for kept in (False, True)
        )
        factors = (jax.core.ShapedArray(t.shape, spec.out_dtype) for t in (x.src, x.matrix))
        options = {"precision": None, "preferred_element_type": spec.out_dtype, "out_sharding": None}
        return policy(primitives.dot_general_p, *factors, dimension_numbers=numbers, **options)

    return decide


@entered("shard_map")
def _shard_map(run: Interpreter, node: Node, *arguments: Any) -> Any:
    params, mesh = node.params, node.params["mesh"]
    values, specs = [], []
    arrangements: list[Any] = []
    for x, spec in zip(arguments, params["in_specs"], strict=True):
        split = tensor_split(x, spec, mesh) if is_packed(x) else None
        if split is None:
            values.append(run.as_array(x, "shard_map, whose split goes through its blocks or groups"))
            specs.append(spec)
            arrangements.append(None)
        else:
            lengths = {a: x.arrangement.base[a] // meshes.shards(mesh, names) for a, names in enumerate(split) if names}
            values.append(x)
            specs.append(x.specs(split))
            arrangements.append(x.arrangement.resized(lengths))

    def body(*values: Any) -> tuple[Any, ...]:
        local = [x if own is None else replace(x, arrangement=own) for x, own in zip(values, arrangements, strict=True)]
        return tuple(run.arrays(params["jaxpr"], local, "a result of shard_map"))

    return jax.shard_map(
        body,
        mesh=mesh,
        in_specs=tuple(specs),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*values)
