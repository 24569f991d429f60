"""`jit`, `scan`, `while`, `cond`, `checkpoint` and `shard_map`, with their bodies compiled."""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import primitives

from jdnn.compiler.analyses import views
from jdnn.compiler.compiler import Compiler
from jdnn.compiler.graph import Node, Value
from jdnn.compiler.importer import scan_counts
from jdnn.compiler.match import bodies
from jdnn.compiler.match.pattern import Candidate, Miss, Pattern
from jdnn.compiler.rewriter import Rewriter
from jdnn.compiler.simplify.inlining import is_plain_jit
from jdnn.compiler.storage import Storage, is_frozen, is_packed
from jdnn.core import meshes
from jdnn.primitives import contraction, sharding

_jitted: weakref.WeakKeyDictionary[Any, dict[Compiler, Callable[..., Any]]] = weakref.WeakKeyDictionary()
"""Kept for as long as the function's own trace, so that an eager call compiles it once."""


def _match(node: Node, rewriter: Rewriter) -> Iterator[Candidate | Miss]:
    """A loop would move a plain view at each step, so it gets one only to index it."""
    first = {"scan": lambda: sum(scan_counts(node)), "jit": lambda: 0, "cond": lambda: 1, "remat2": lambda: 0}
    viewed = range(first[node.name](), len(node.inputs)) if node.name in first else ()
    fixed = scan_counts(node)[0] if node.name == "scan" else len(node.inputs) * (node.name == "remat2")
    yield from bodies.candidate(node, rewriter, _CALLS[node.name], viewed, range(fixed))


def _arrays(compiler: Compiler, use: str, some: Sequence[Any], values: Sequence[Value]) -> list[Any]:
    """The arguments for these `values`, where JAX's function takes nothing but arrays."""
    if not any(isinstance(x, Storage) for x in some):
        return list(some)
    return compiler.function(lambda *arrays: list(arrays), [value.aval for value in values], some, results_for=use)


def _jit(compiler: Compiler, node: Node, arguments: list[Any]) -> Any:
    params, jaxpr = node.params, weakref.ref(node.params["jaxpr"])

    def body(*arguments: Any) -> list[Any]:
        return compiler.call(jaxpr(), arguments, results_for=None if is_plain else "a result")

    is_plain, body.__name__ = is_plain_jit(params), params["name"]
    if is_plain:
        known = {} if compiler.observer else _jitted.setdefault(params["jaxpr"], {})
        return known.setdefault(compiler, jax.jit(body))(*arguments)
    ins, outs = (
        [s if isinstance(s, jax.sharding.Sharding) else None for s in params[side]]
        for side in ("in_shardings", "out_shardings")
    )
    arguments = [x.array() if isinstance(x, Storage) and not x.is_packed else x for x in arguments]
    ins = [None if is_packed(x) else s for x, s in zip(arguments, ins, strict=True)]
    return jax.jit(body, in_shardings=ins, out_shardings=outs)(*arguments)


def _scan(compiler: Compiler, node: Node, arguments: list[Any]) -> Any:
    """The body reads each layer of a stack in place, at an index that the loop counts."""
    params, (consts, carried) = node.params, scan_counts(node)
    fixed, end = arguments[:consts], consts + carried
    pairs = [_scanned(compiler, *pair) for pair in zip(arguments[end:], node.inputs[end:], strict=True)]
    stacks = [stack for stack, _ in pairs]

    def body(carry: list[Any], scanned: Any) -> tuple[list[Any], list[Any]]:
        position, slices = scanned
        slices = [x if stack is None else _step(stack, position, x) for stack, x in zip(stacks, slices, strict=True)]
        results = compiler.call(params["jaxpr"], [*fixed, *carry, *slices])
        return results[:carried], results[carried:]

    positions = jnp.arange(params["length"], dtype=np.int32) if any(stacks) else None
    initial = _arrays(compiler, "the carry of scan", arguments[consts:end], node.inputs[consts:end])
    options = {name: params[name] for name in ("length", "reverse", "unroll")}
    carry, ys = lax.scan(body, initial, (positions, [sliced for _, sliced in pairs]), **options)
    return [*carry, *ys]


def _scanned(compiler: Compiler, x: Any, value: Value) -> tuple[Storage | None, Any]:
    """The stack that the body is to index, if any, and what the loop is to slice."""
    if is_packed(x) and value.shape[0] == 1:
        return x, None
    view = x if isinstance(x, Storage) else Storage.of(x) if views.is_readable(value, 3) else None
    may_be_tangent = not (compiler.fuses or is_packed(x))  # whose gradient cannot be stopped
    stack = view.as_stack(0) if view and not may_be_tangent else None
    if not stack or sharding.logical_split(stack.tensor)[0]:
        return None, _arrays(compiler, "scan, along an axis that does not stack matrices", [x], [value])[0]
    twin = None if stack.is_packed and is_frozen(stack.stored) else stack.sliced
    return replace(stack, stored=lax.stop_gradient(stack.stored), twin=None), twin


def _step(stack: Storage, position: Any, twin: Any) -> Storage:
    layer = stack if stack.shape[0] == 1 else stack.layer(position, twin)
    return replace(layer, arrangement=replace(layer.arrangement, axes=layer.arrangement.axes[1:]))


def _while(compiler: Compiler, node: Node, arguments: list[Any]) -> Any:
    params = node.params
    first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]

    def going(carry: list[Any]) -> Any:
        return compiler.call(params["cond_jaxpr"], [*arguments[:first], *carry])[0]

    def body(carry: list[Any]) -> list[Any]:
        results = compiler.call(params["body_jaxpr"], [*arguments[first:second], *carry])
        if not (rank := params["cond_jaxpr"].out_avals[0].ndim):
            return results
        mask = going(carry)  # `vmap` has given each example a condition of its own, along the leading axes
        masks = (lax.broadcast_in_dim(mask, jnp.shape(new), range(rank)) for new in results)
        return list(map(lax.select, masks, results, carry))

    initial = _arrays(compiler, "the carry of while", arguments[second:], node.inputs[second:])
    return lax.while_loop(lambda carry: jnp.any(going(carry)), body, initial)


def _cond(compiler: Compiler, node: Node, arguments: list[Any]) -> Any:
    (index, *leaves), tree = jax.tree.flatten(arguments)

    def compiled(branch: Any) -> Any:
        return lambda *leaves: compiler.call(branch, jax.tree.unflatten(tree, [index, *leaves])[1:])

    branches = [compiled(branch) for branch in node.params["branches"]]
    if (platforms := node.params.get("branches_platforms")) is None:
        return lax.switch(index, branches, *leaves)
    named = {name: branch for names, branch in zip(platforms, branches, strict=True) for name in names or ["default"]}
    return lax.platform_dependent(*leaves, **named)


def _checkpoint(compiler: Compiler, node: Node, arguments: list[Any]) -> Any:
    params = node.params
    checkpointed = jax.checkpoint(
        lambda *arguments: compiler.call(params["jaxpr"], arguments),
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


def _shard_map(compiler: Compiler, node: Node, arguments: list[Any]) -> Any:
    params, mesh = node.params, node.params["mesh"]
    given, specs = [], []
    arrangements: list[Any] = []
    for x, value, spec in zip(arguments, node.inputs, params["in_specs"], strict=True):
        split = views.tensor_split(x, spec, mesh) if is_packed(x) else None
        if split is None:
            given += _arrays(compiler, "shard_map, whose split goes through its blocks or groups", [x], [value])
            specs.append(spec)
            arrangements.append(None)
        else:
            lengths = {a: x.arrangement.base[a] // meshes.shards(mesh, names) for a, names in enumerate(split) if names}
            given.append(x)
            specs.append(x.specs(split))
            arrangements.append(x.arrangement.resized(lengths))

    def body(*given: Any) -> tuple[Any, ...]:
        local = [x if own is None else replace(x, arrangement=own) for x, own in zip(given, arrangements, strict=True)]
        return tuple(compiler.call(params["jaxpr"], local))

    return jax.shard_map(
        body,
        mesh=mesh,
        in_specs=tuple(specs),
        out_specs=tuple(params["out_specs"]),
        axis_names=params["newly_manual_axes"],
        check_vma=params["check_vma"],
    )(*given)


def _match_barrier(node: Node, rewriter: Rewriter) -> Iterator[Candidate | Miss]:
    """Packed weights pass an optimization barrier as they are."""
    arguments = [views.packed(value, rewriter) or value for value in node.inputs]
    if any(map(is_packed, arguments)):
        yield Candidate([node], node.outputs, lax.optimization_barrier, (arguments,), is_required=True)


_CALLS = {"jit": _jit, "scan": _scan, "while": _while, "cond": _cond, "remat2": _checkpoint, "shard_map": _shard_map}
PATTERN = Pattern(_match, _CALLS, name="call", is_a_kernel=False)
BARRIER = Pattern(_match_barrier, ["optimization_barrier"], is_a_kernel=False)
