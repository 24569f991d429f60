"""The architectures of `tests/corpus` against plain JAX. All are traced and a few run; `-m corpus` runs the rest."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from jdnn.kernels import dispatch, triton
from tests import corpus
from tests.support.programs import KERNEL, is_tensor, unpacked

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

RUN_BY_DEFAULT = {"textbook_attention", "dit", "left_padded_generation"}
TOO_SMALL = {"rwkv"}
"""Products of a small matrix and a vector in a loop, where no kernel pays."""


@pytest.fixture(autouse=True)
def in_float32():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.fixture(autouse=True)
def quick_compilation(_quick_compilation, name):
    """Leaves out XLA's optimizations under `-m corpus` too: compiling is nearly all of the time."""
    before = jax.config.read("jax_disable_most_optimizations")
    # Unoptimized, XLA rounds two copies of a value differently, and plain JAX's gradient of a maximum then goes astray.
    jax.config.update("jax_disable_most_optimizations", name != "pointnet")
    yield
    jax.config.update("jax_disable_most_optimizations", before)


def running(names, by_default=RUN_BY_DEFAULT):
    marks = [pytest.mark.corpus, pytest.mark.slow]
    return [pytest.param(name, marks=[] if name in by_default else marks) for name in names]


@functools.cache
def built(name):
    try:
        corpus.import_framework(name)
    except ImportError as error:
        pytest.skip(f"{corpus.FRAMEWORK[name]} cannot be imported with jax {jax.__version__}: {error}")
    return corpus.build(name)


def is_float(x):
    return jnp.issubdtype(x.dtype, jnp.floating)


def with_loss(apply):
    """Gives a random weighted sum of all results, and the results."""

    def loss(params, *inputs):
        results, rng = apply(params, *inputs), np.random.default_rng(0)
        floats = [x.astype(jnp.float32) for x in jax.tree.leaves(results) if is_float(x)]
        return sum(jnp.sum(x * np.float32(rng.standard_normal(x.shape) / np.sqrt(x.size))) for x in floats), results

    return loss


@functools.cache
def reference(name):
    """Plain JAX's gradients and results. They are one program, which serves all weights."""
    apply = built(name).apply
    if name in corpus.FORWARD_ONLY:
        return jax.jit(lambda *args: (None, apply(*args)))
    return jax.jit(jax.grad(with_loss(apply), has_aux=True))


def assert_same(name, got, want, floor=0.0):
    """The same tree, types and integers, and floats that differ by rounding, relative to the leaf's largest."""
    tolerance = 2**-4 if name in corpus.IN_BFLOAT16 else 1e-4
    assert jax.tree.structure(got) == jax.tree.structure(want)
    for (path, y), x in zip(jax.tree.leaves_with_path(want), jax.tree.leaves(got), strict=True):
        where = jax.tree_util.keystr(path)
        assert (x.shape, x.dtype) == (y.shape, y.dtype), where
        if is_float(y):
            x, y = np.asarray(x, np.float64), np.asarray(y, np.float64)
            assert np.isfinite(y).all(), where
            np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * max(np.abs(y).max(), floor), err_msg=where)
        else:
            np.testing.assert_array_equal(x, y, err_msg=where)


@pytest.mark.parametrize("name", corpus.NAMES)
def test_tracing_keeps_the_types_and_chooses_a_kernel(name):
    apply, params, inputs = built(name)
    apply = jax.jit(apply)  # so that the model's Python runs once
    fast = jax.jit(jdnn.accelerate(apply))
    assert fast.eval_shape(params, *inputs) == apply.eval_shape(params, *inputs)
    with jdnn.config(implementation=KERNEL if name in TOO_SMALL else None):
        assert KERNEL in {decision.implementation for decision in jdnn.explain(fast, params, *inputs)}


@pytest.mark.parametrize("name", running(corpus.NAMES))
def test_values(name):
    apply, params, inputs = built(name)
    assert_same(name, jax.jit(jdnn.accelerate(apply))(params, *inputs), reference(name)(params, *inputs)[1])


@pytest.mark.parametrize("form", ["outside", "inside"])
@pytest.mark.parametrize("name", running(name for name in corpus.NAMES if name not in corpus.FORWARD_ONLY))
def test_gradients(name, form):
    apply, params, inputs = built(name)
    if form == "outside":
        gradient = jax.grad(with_loss(jdnn.accelerate(apply)), has_aux=True)
    else:
        gradient = jdnn.accelerate(jax.grad(with_loss(apply), has_aux=True))
    (got, results), (want, wanted_results) = jax.jit(gradient)(params, *inputs), reference(name)(params, *inputs)
    assert_same(name, results, wanted_results)
    # Some gradients are zero but for rounding, such as that of a bias before a normalization.
    largest = max(np.abs(np.asarray(x)).max() for x in jax.tree.leaves(want))
    assert largest > 0
    assert_same(name, got, want, floor=largest / 100)


@pytest.mark.parametrize("dtype", ["float32", "int8"])
@pytest.mark.parametrize("name", running(corpus.NAMES))
def test_converted_weights_give_the_values_of_the_dequantized_ones(name, dtype):
    apply, params, inputs = built(name)

    @jax.jit  # one program compiles sooner than one for each weight
    def convert(params, *inputs):
        packed = jdnn.convert(apply, params, *inputs, dtype=dtype)
        return packed, params if dtype == "float32" else unpacked(packed)

    packed, dequantized = convert(params, *inputs)
    assert any(map(is_tensor, jax.tree.leaves(packed, is_leaf=is_tensor)))
    assert_same(name, jax.jit(jdnn.accelerate(apply))(packed, *inputs), reference(name)(dequantized, *inputs)[1])


@pytest.mark.skipif(triton.unavailable() is not None, reason=str(triton.unavailable()))
@pytest.mark.parametrize("name", running(corpus.NAMES, by_default={"textbook_attention"}))
def test_a_gpu_gets_the_quantized_products_and_keeps_the_rest(name, monkeypatch):
    apply, params, inputs = built(name)
    monkeypatch.setattr(dispatch, "default_platform", lambda: "cuda")
    packed = jax.eval_shape(functools.partial(jdnn.convert, apply, dtype="int8"), params, *inputs)
    fast = jax.jit(jdnn.accelerate(apply))
    decisions = jdnn.explain(fast, packed, *inputs)
    assert not {"attention", "rowwise", "pooling"} & {decision.operation for decision in decisions}
    products = [d for d in decisions if d.operation in ("matmul", "ragged_dot") and "int8" in d.problem]
    assert [str(d) for d in products if d.implementation != "triton"] == []
    text = fast.trace(packed, *inputs).lower(lowering_platforms=("cuda",)).as_text()
    assert "triton_kernel_call" in text or not products
