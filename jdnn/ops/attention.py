"""Scaled dot-product attention."""

from __future__ import annotations

import math
import operator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, PartitionSpec

from jdnn.core import dtypes, eager, meshes, settings
from jdnn.layouts import Layout
from jdnn.primitives.attention import Attend, Operands, attend
from jdnn.stacks import layer_of
from jdnn.tensor import Tensor, TensorLike, as_array, as_tensor, logical_values

_WIDEST_WINDOW = 1 << 30


@eager.cached("query", "key", "value", "bias", "mask", "query_seq_lengths", "key_value_seq_lengths")
def dot_product_attention(
    query: TensorLike,
    key: TensorLike,
    value: TensorLike,
    bias: Any = None,
    mask: Any = None,
    *,
    scale: Any = None,
    is_causal: bool = False,
    query_seq_lengths: Any = None,
    key_value_seq_lengths: Any = None,
    local_window_size: int | tuple[int, int] | None = None,
    implementation: str | None = None,
    return_residual: bool = False,
) -> Any:
    """`jax.nn.dot_product_attention`: ``softmax(scale * query @ key.T + bias) @ value`` for each head.

    On a CPU it is one kernel, whose memory is linear in the lengths, and so is its gradient.

    Args:
        query: ``[B, T, N, H]``, or without B: T positions of N heads with H features.
        key: ``[B, S, K, H]``, or without B, where K divides N. A `Tensor` is read where it lies if it is a layer of a
            stack, or a view that swaps S and K.
        value: The same, and it may have another number of features.
        bias: Numbers that broadcast to ``[B, N, T, S]``, and are added to the scores.
        mask: Booleans that broadcast likewise. False hides a key from a query.
        scale: ``1 / sqrt(H)`` by default.
        is_causal: Whether the query at position ``t`` sees only the keys up to ``t``.
        query_seq_lengths: ``[B]`` integers. The result is zero from there on.
        key_value_seq_lengths: ``[B]`` integers. The keys from there on are hidden.
        local_window_size: How many keys to the left and to the right of its own position a query sees.
        implementation: "xla" or "llvm" forces one. "cudnn" hands the call to `jax.nn`.
        return_residual: Whether to return also ``[B, T, N]``, the logarithm of each softmax's denominator.
    """
    if isinstance(implementation, str) and implementation == "cudnn":
        theirs: Any = jax.nn.dot_product_attention
        return theirs(
            *(_values(x, name) for x, name in ((query, "query"), (key, "key"), (value, "value"))),
            *(bias, mask),
            scale=scale,
            is_causal=is_causal,
            query_seq_lengths=query_seq_lengths,
            key_value_seq_lengths=key_value_seq_lengths,
            local_window_size=local_window_size,
            implementation="cudnn",
            return_residual=return_residual,
        )
    q, k, v = _values(query, "query"), _unquantized(key, "key"), _unquantized(value, "value")
    scores, dtype = _shape_of_scores(q, k, v), q.dtype
    if isinstance(scale, jax.core.Tracer):  # the kernel's scale is a constant; narrow queries would be rounded again
        wide = dtypes.accumulator(dtype)
        q, scale = q.astype(wide) * _scalar(scale).astype(wide), 1.0
        k, v = (t if t.dtype == wide else Tensor(logical_values(t).astype(wide)) for t in (k, v))
    (keys, key_layer, keys_by_head), (values, value_layer, values_by_head) = _stored(k), _stored(v)
    spec = Attend(
        _scale(scale, q.shape[-1]),
        _window(local_window_size, is_causal),
        (keys_by_head, values_by_head),
        more_results=bool(return_residual),
        implementation=settings.resolve(implementation),
    )
    x = Operands(
        *(q, keys, values, _bias(bias, scores), _mask(mask, scores)),
        query_lengths=_lengths(query_seq_lengths, "query_seq_lengths", scores[0]),
        key_lengths=_lengths(key_value_seq_lengths, "key_value_seq_lengths", scores[0]),
        key_layer=key_layer,
        value_layer=value_layer,
    )
    mesh = meshes.mesh_of(jax.tree.leaves(x))
    out, *statistics = _on_shards(spec, x, mesh) if mesh.explicit_axes else attend(spec, x)
    out = out.reshape(*q.shape[:-1], v.shape[-1]).astype(dtype)
    if not return_residual:
        return out
    return out, (statistics[0] + jnp.log(statistics[1])).reshape(q.shape[:-1]).astype(dtype)


def _unquantized(x: Any, name: str) -> Tensor:
    t = as_tensor(x, name)
    if t.is_quantized or t.dtype not in (*dtypes.FLOATS, dtypes.WIDE[0]):
        raise TypeError(f"{name} must be unquantized floats of 16 bits or more, got {t!r}")
    if t.ndim not in (3, 4):
        raise ValueError(f"{name} must be [batch, length, heads, features], with or without batch, got shape {t.shape}")
    return t


def _values(x: Any, name: str) -> jax.Array:
    return logical_values(_unquantized(x, name))


def _shape_of_scores(q: jax.Array, k: Tensor, v: Tensor) -> tuple[Any, ...]:
    (batch, queries, heads, features), key, value = ((1, *x.shape)[-4:] for x in (q, k, v))
    for name, t in (("key", k), ("value", v)):
        if t.dtype != q.dtype:
            raise TypeError(f"{name} must have the query's type {q.dtype}, got {t.dtype}")
    if (key[0], key[3]) != (batch, features):
        raise ValueError(f"key must have the batch and the features of the query {q.shape}, got shape {k.shape}")
    if value[:3] != key[:3]:
        raise ValueError(f"value must have the batch, length and heads of the key {k.shape}, got shape {v.shape}")
    if key[2] != heads and (key[2] == 0 or heads == 0 or heads % key[2] != 0):
        raise ValueError(f"the heads of key must divide the query's {heads} heads, got shape {k.shape}")
    return batch, heads, queries, key[1]


def _stored(t: Tensor) -> tuple[Any, Any, bool]:
    """The array that the kernel reads, the index if it is a stack, and whether its heads come before its positions."""
    plain = tuple(range(t.ndim))
    by_head = Layout((*plain[:-3], plain[-2], plain[-3], plain[-1]))
    if t.layout != by_head and not t.layout.is_plain:
        return logical_values(t), None, False
    stored, layer = layer_of(t) or (t, None)
    data = stored.data
    return data, layer, t.layout == by_head


def _scalar(scale: Any) -> jax.Array:
    array = scale if isinstance(scale, jax.Array) else np.asarray(scale)
    if array.shape or not (dtypes.is_integer(array.dtype) or jnp.issubdtype(array.dtype, jnp.floating)):
        raise TypeError(f"scale must be one real number, got {scale!r}")
    return array  # type: ignore[return-value]


def _scale(scale: Any, features: Any) -> float:
    if scale is not None:
        return float(_scalar(scale))
    if jax.export.is_symbolic_dim(features):
        raise ValueError(f"scale must be given where the number of features is symbolic, got {features} features")
    return 1 / math.sqrt(max(features, 1))


def _window(size: Any, is_causal: Any) -> tuple[int | None, int | None]:
    if not isinstance(is_causal, bool | np.bool_ | int):
        raise TypeError(f"is_causal must be True or False at trace time, got {is_causal!r}")
    if size is None:
        return None, 0 if is_causal else None
    try:
        left, right = map(operator.index, size if isinstance(size, tuple | list) else (size, size))
    except (TypeError, ValueError):
        raise TypeError(f"local_window_size must be one or two integers known at trace time, got {size!r}") from None
    left, right = (max(-_WIDEST_WINDOW, min(side, _WIDEST_WINDOW)) for side in (left, right))
    return left, min(right, 0) if is_causal else right


def _broadcasting(x: jax.Array, name: str, scores: tuple[Any, ...]) -> jax.Array:
    if x.ndim > 4 or any(n != 1 and n != wanted for n, wanted in zip(x.shape[::-1], scores[::-1], strict=False)):
        raise ValueError(f"{name} must broadcast to [batch, heads, queries, keys], here {scores}, got shape {x.shape}")
    return jnp.expand_dims(x, tuple(range(3 - x.ndim))) if x.ndim < 3 else x


def _bias(bias: Any, scores: tuple[Any, ...]) -> jax.Array | None:
    if bias is None:
        return None
    x = as_array(bias, "bias")
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"bias must be real, got {x.dtype}")
    return _broadcasting(x if x.dtype in (*dtypes.FLOATS, dtypes.WIDE[0]) else x.astype(dtypes.F32), "bias", scores)


def _mask(mask: Any, scores: tuple[Any, ...]) -> jax.Array | None:
    if mask is None:
        return None
    x = as_array(mask, "mask")
    if x.dtype != dtypes.BOOL:
        raise TypeError(f"mask must be booleans, got {x.dtype}: a mask that is added to the scores is a bias")
    return _broadcasting(x, "mask", scores)


def _lengths(lengths: Any, name: str, batch: Any) -> jax.Array | None:
    if lengths is None:
        return None
    x = jnp.asarray(lengths) if isinstance(lengths, list | tuple) else as_array(lengths, name)
    if not dtypes.is_integer(x.dtype):
        raise TypeError(f"{name} must be integers, got {x.dtype}")
    if x.shape != (batch,):
        raise ValueError(
            f"{name} must have one length for each of the {batch} entries of the batch, got shape {x.shape}"
        )
    return dtypes.cast(x, dtypes.S32)


def _on_shards(spec: Attend, x: Operands, mesh: AbstractMesh) -> list[jax.Array]:
    """Under Explicit axes each device takes the query's share of the batch and the heads, with whole sequences."""
    query_split = meshes.split_of(x.query)
    entries, heads = query_split[0] if x.query.ndim == 4 else (), query_split[-2]
    key_heads = x.key.shape[-3 if spec.heads_first[0] else -2]
    if key_heads != 1 and key_heads % meshes.shards(mesh, heads):
        heads = ()

    def split(array: Any, *names: meshes.Names) -> PartitionSpec | None:
        if array is None:
            return None
        padded = (*[()] * array.ndim, *names)[len(names) :]
        return meshes.as_spec(() if n == 1 else own for n, own in zip(array.shape, padded, strict=True))

    def cached(array: Any, layer: Any, heads_first: bool) -> PartitionSpec | None:
        own = (entries, heads, (), ()) if heads_first else (entries, (), heads, ())
        return split(array, *own[4 - array.ndim + (layer is not None) :])

    in_specs = Operands(
        split(x.query, entries, (), heads, ()),
        cached(x.key, x.key_layer, spec.heads_first[0]),
        cached(x.value, x.value_layer, spec.heads_first[1]),
        split(x.bias, entries, heads, (), ()),
        split(x.mask, entries, heads, (), ()),
        split(x.query_lengths, entries),
        split(x.key_lengths, entries),
        split(x.key_layer),
        split(x.value_layer),
    )

    def local(x: Operands) -> list[jax.Array]:
        out, *statistics = attend(spec, x)
        return [out.reshape(*x.query.shape[:-1], -1), *(y.reshape(x.query.shape[:-1]) for y in statistics)]

    taken = meshes.as_split(in_specs.query, x.query.ndim)
    out_specs = [meshes.as_spec(taken), *[meshes.as_spec(taken[:-1])] * 2 * spec.more_results]
    with meshes.using(mesh):
        mapped = jax.shard_map(local, in_specs=(in_specs,), out_specs=out_specs, axis_names=set(mesh.explicit_axes))
        results = jax.jit(lambda x: mapped(jax.tree.map(jax.reshard, x, in_specs)))(x)
    wanted = [(*query_split[:-1], ()), *[query_split[:-1]] * 2]
    return [meshes.resharded(result, own, mesh) for result, own in zip(results, wanted, strict=False)]
