"""`Tensor` as a pytree, its views, and its bytes."""

import copy
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal

import jdnn
from jdnn import Tensor
from tests.support import cases, reference
from tests.support.cases import Of

X = np.arange(1, 31, dtype=np.float32).reshape(3, 10)


def draw(*args, **kwargs):
    return Of(*args, **kwargs).draw(np.random.default_rng(0))


@pytest.mark.quick
def test_attributes():
    t = draw((70, 10), "u4", "Ba16b", (32, 1), (-1, 1), "bf16").argument
    assert (t.shape, t.dtype, t.layout.tag, t.ndim, t.size, len(t)) == ((70, 10), jnp.uint4, "Ba16b", 2, 700, 70)
    assert (t.data.shape, t.data.dtype, t.scale.shape, t.zero_point.shape) == ((1, 70, 8), np.uint8, (3, 10), (1, 10))
    assert t.nbytes == 560 + 60 + 10
    assert repr(t).startswith("Tensor(uint4[70, 10], layout='Ba16b', scale=bfloat16 per (32, 1)")


@pytest.mark.quick
def test_shape_and_dtype_come_from_the_leaves():
    t = cases.tensor(X, "aB8b")
    stacked = jax.tree.map(lambda a: np.stack([a, a]).astype(np.float16), t)
    assert (stacked.shape, stacked.dtype, stacked.layout.tag) == ((2, 3, 10), np.float16, "abC8c")
    assert jax.tree.map(lambda a: a[:2], t).shape == (2, 10)


def test_unflattening_takes_labels():
    t = draw((8, 4), "s8", "Ba16b", (4, 1)).argument
    assert jax.tree.leaves(jax.tree.map(lambda _: "label", t)) == ["label"] * 2
    assert "label" in repr(jax.tree.map(lambda _: "label", t))


@pytest.mark.parametrize(
    "of, cut",
    [
        (Of((3, 10), tag="aB8b"), lambda a: a[:, :1]),
        (Of((3, 16), tag="aB8b"), lambda a: a[..., :4]),
        (Of((70, 4), "s8", scale=(32, 1)), lambda a: a[: len(a) // 2]),
        (Of((64, 4), "s8", scale=(64 // 2, 1)), lambda a: a[: max(2, len(a) // 2)]),
    ],
)
def test_a_cut_through_padding_a_block_or_a_group_raises(of, cut):
    with pytest.raises(ValueError, match="cannot be split"):
        jdnn.dequantize(jax.tree.map(cut, of.draw(np.random.default_rng(0)).argument))


@pytest.mark.parametrize(
    "call",
    [
        lambda t: t.astype("bfloat16"),
        lambda t: jdnn.pack(t, "aB8b"),
        lambda t: jdnn.as_quantized(t, 2.0),
        lambda t: jdnn.quantize(t, "uint8", scale=1.0, zero_point=9),
        lambda t: jdnn.prepack(t),
    ],
)
def test_results_have_zero_padding_whatever_came(call):
    assert reference.load(jax.jit(call)(cases.tensor(X, "aB8b"))).shape == X.shape


def test_a_transpose_is_a_view():
    x = draw((9, 7), "s4", "Ba4b", (4, 1), (1, 2))
    view = x.argument.T
    assert view.data is x.argument.data and (view.shape, view.layout.tag) == ((7, 9), "Ab4a")
    assert_array_equal(jdnn.dequantize(view), x.real.T.astype(np.float32))


def test_layers_of_a_stack():
    x = draw((3, 9, 7), "u4", "aCb4c", (4, 1), ())
    right = x.real.astype(np.float32)
    layer = jax.jit(lambda t, i: jdnn.dequantize(t[i]))
    assert_array_equal([layer(x.argument, i) for i in (1, -1, 7)], right[[1, 2, 2]])
    assert_array_equal([jdnn.dequantize(t) for t in x.argument], right)
    assert_array_equal(jdnn.dequantize(x.argument[1].T), right[1].T)
    with pytest.raises(IndexError, match=r"within the 3 layers .* got 3"):
        x.argument[3]
    with pytest.raises(IndexError, match="take"):
        cases.tensor(X, "Ab2a")[0]


def test_the_operator_is_matmul_on_either_side():
    t = cases.tensor(X, "aB8b")
    assert_array_equal(X.T @ t, X.T @ X)
    assert_array_equal(jnp.asarray(X.T) @ t, X.T @ X)
    assert_array_equal(t @ X.T, X @ X.T)
    assert_array_equal(np.asarray(t), X)


def test_unpack_of_a_quantized_tensor_names_dequantize():
    x = draw((4, 4), "s4", scale=())
    with pytest.raises(TypeError, match="dequantize"):
        jdnn.unpack(x.argument)
    assert_array_equal(x.argument.codes(), x.codes.astype(jnp.int4), strict=True)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda t: pickle.loads(pickle.dumps(t))])
def test_copies(clone):
    x = draw((9, 7), "s4", "Ba4b", (4, 1))
    assert_array_equal(jdnn.dequantize(clone(x.argument)), x.real.astype(np.float32))


@pytest.mark.parametrize("name", ["f32", "bf16", "s8", "f8_e5m2"])
def test_buffers_hold_the_physical_bytes(name):
    values = X.astype(reference.TYPES[name])
    raw = reference.store(values, "Ba4b").ravel()
    for flat in (raw, raw.tobytes(), reference.store(values, "Ba4b", dirty=True).ravel().view(np.uint8)):
        t = Tensor.from_buffer(flat, X.shape, "Ba4b", dtype=values.dtype)
        assert_array_equal(reference.load(t), values, strict=True)
    assert_array_equal(t.to_buffer(), raw.view(np.uint8), strict=True)


def test_nibbles_pair_by_offset_across_rows():
    t = Tensor.from_buffer(bytes([0x21, 0x43, 0x65, 0xF7, 0x08]), (3, 3), dtype="int4")
    assert reference.load(t).tolist() == [[1, 2, 3], [4, 5, 6], [7, -1, -8]]
    assert bytes(np.asarray(t.to_buffer())) == bytes([0x21, 0x43, 0x65, 0xF7, 0x08])


@pytest.mark.parametrize(
    "shape, strides", [((3, 4), (7, 1)), ((3, 4), (1, 5)), ((2, 3, 2), (3, 20, 1)), ((4, 1), (3, 0)), ((0, 2), (4, 1))]
)
def test_strides_give_leading_dimensions(shape, strides):
    flat = np.arange(50, dtype=np.float32)
    right = np.lib.stride_tricks.as_strided(flat, shape, [4 * stride for stride in strides])
    assert_array_equal(reference.load(Tensor.from_buffer(flat, shape, strides=strides)), right)


def test_from_buffer_copies():
    flat = np.zeros(4096, np.float32)
    t = Tensor.from_buffer(flat, flat.shape)
    flat += 1
    assert not np.asarray(t).any()


@pytest.mark.parametrize(("leaf", "name"), [(0, "data"), (2, "zero_point")])
def test_a_leaf_of_a_native_4_bit_type_is_refused(leaf, name):
    codes = np.ones((4, 1), np.int8)
    leaves, tree = jax.tree.flatten(jdnn.as_quantized(codes, np.ones((4, 1), np.float32), codes))
    leaves[leaf] = codes.astype("int4")
    with pytest.raises(TypeError, match=f"the {name} of a Tensor must have a type of 8 bits or more, got int4"):
        jdnn.matmul(tree.unflatten(leaves), np.ones((1, 3), np.float32))
