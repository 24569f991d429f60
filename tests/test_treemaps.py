"""Optimizers, tree maps and casts give what plain arrays give, or raise an error that names a way that does."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jdnn
from tests.support.programs import assert_close, is_tensor, normal, unpacked

X, W, BIAS, GRADIENT = normal((4, 32), (32, 20), (20,), (32, 20))
BF16 = jnp.bfloat16
RUNS = {"eager": lambda fn: fn, "jit": jax.jit}


def apply(params, x=X):
    return jnp.tanh(x @ params["w"] / 8 + params["b"])


def loss(params):
    return jnp.square(apply(params)).sum()


def converted(dtype, **options):
    return jdnn.convert(apply, {"w": jnp.asarray(W), "b": jnp.asarray(BIAS)}, dtype=dtype, **options)


def is_matrix(params):
    return jax.tree.map(lambda p: p.ndim == 2, params)


SHAPED = {
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=2),
    "muon": optax.contrib.muon(0.1),
    "centralize": optax.centralize(),
    "mask": optax.adamw(0.1, weight_decay=0.5, mask=is_matrix),
}


def cast(tree, dtype=BF16):
    return jax.tree.map(lambda x: x.astype(dtype) if jnp.issubdtype(x.dtype, jnp.floating) else x, tree)


@pytest.mark.quick
@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
@pytest.mark.parametrize("dtype", ["int8", "float32"])
def test_a_gradient_in_the_storage_raises(dtype, run):
    with pytest.raises(TypeError, match="jit` round the whole step"):
        run(lambda params: eqx.filter_grad(jdnn.accelerate(loss))(params))(converted(dtype))


def test_a_gradient_in_a_layer_of_a_stack_raises():
    fast = jdnn.accelerate(lambda w: (X @ w).sum())
    with pytest.raises(TypeError, match="its storage has no gradient"):
        jax.jit(jax.grad(lambda stack: fast(stack[1])))(jdnn.prepack(np.stack([W, W])))


@pytest.mark.quick
def test_a_gradient_that_nothing_reads_does_not():
    def of_the_bias(fn):
        def scanned(params):
            return jax.lax.scan(lambda total, _: (total + jax.checkpoint(fn)(params), None), 0.0, length=2)[0]

        return jax.jit(lambda params: jax.grad(scanned, allow_int=True)(params)["b"])

    params = converted("int8")
    assert_close(of_the_bias(jdnn.accelerate(loss))(params), of_the_bias(loss)(unpacked(params)))


def test_the_ways_to_keep_a_tensor_frozen_work():
    params, fast = converted("int8"), jdnn.accelerate(loss)
    expected = jax.grad(loss)(unpacked(params))["b"]
    trained, frozen = eqx.partition(params, eqx.is_inexact_array, is_leaf=is_tensor)
    assert_close(jax.grad(lambda trained: fast(eqx.combine(trained, frozen)))(trained)["b"], expected)

    def merged(trained):
        return jax.tree.map(lambda t, p: p if t is None else t, trained, params, is_leaf=lambda t: t is None)

    trained = jax.tree.map(lambda x: None if is_tensor(x) else x, params, is_leaf=is_tensor)
    assert_close(jax.grad(lambda trained: fast(merged(trained)))(trained)["b"], expected)


@pytest.mark.parametrize("name", ["adafactor", "centralize", "mask"])
def test_an_accelerated_step_sees_plain_arrays(name):
    def step(params, optimizer=SHAPED[name]):
        return optimizer.update(jax.grad(loss)(params), optimizer.init(params), params)[0]

    params = converted("float32")
    assert_close(jax.jit(jdnn.accelerate(step))(params), jax.jit(step)(unpacked(params)), 1e-4)


@pytest.mark.quick
@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
@pytest.mark.parametrize("dtype", ["int8", "int4", "float8_e4m3fn"])
def test_arithmetic_on_codes_raises(dtype, run):
    params = converted(dtype)
    for f in (lambda p: p * 0.5, lambda p: p * 2, lambda p: p / 4, lambda p: p + 1, lambda p: -p):
        with pytest.raises(TypeError, match=r"jdnn.accelerate\(lambda t: jax.tree.map\(f, t\)\)"):
            run(lambda params, f=f: jax.tree.map(f, params))(params)


def test_an_accelerated_tree_map_sees_the_values():
    params = converted("int8")
    halved = jdnn.accelerate(lambda t: jax.tree.map(lambda p: p * 0.5, t))(params)
    np.testing.assert_array_equal(halved["w"], unpacked(params)["w"] / 2)


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_tree_maps_that_move_leaves_pass(run):
    t, other = (jdnn.prepack(w, "int4", group_size=16) for w in (W, GRADIENT))

    def moved(t, other):
        stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), t, other)
        chosen = jax.tree.map(lambda a, b: jnp.where(False, a, b), t, other)
        return jax.tree.map(lambda leaf: leaf[1], stack), chosen, jax.tree.map(lambda _, leaf: leaf, t, other)

    for found in run(moved)(t, other):
        np.testing.assert_array_equal(jdnn.dequantize(found), jdnn.dequantize(other))
    leaves, tree = jax.tree.flatten(t)
    assert pickle.loads(pickle.dumps(tree)).unflatten(leaves).format == t.format


@pytest.mark.quick
@pytest.mark.parametrize("dtype", ["int8", "float32", "float16"])
def test_the_logical_type_follows_a_cast(dtype, tmp_path):
    half = cast(converted(dtype))
    jdnn.save(tmp_path / "w", half["w"])
    for t in (half["w"], half["w"].T.T, jdnn.pack(half["w"], "ab"), jdnn.load(tmp_path / "w")):
        assert t.logical_dtype == BF16
    y = jax.jit(jdnn.accelerate(apply))(half, X.astype(BF16))
    assert y.dtype == BF16
    np.testing.assert_allclose(y.astype(np.float32), apply({"w": W, "b": BIAS}), atol=0.05)


def updates_of(optimizer):
    return lambda params, grads: optimizer.update(grads, optimizer.init(params), params)[0]


@pytest.mark.parametrize("run", RUNS.values(), ids=RUNS)
def test_elementwise_optimizers_update_a_packed_tensor(run):
    optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1), optax.trace(0.5))
    update, params, grads = run(updates_of(optimizer)), jdnn.pack(W, "BA8b4a"), jdnn.pack(GRADIENT, "BA8b4a")
    assert_close(jdnn.unpack(update(params, grads)), jax.jit(updates_of(optimizer))(W, GRADIENT))


@pytest.mark.parametrize("layout", ["BA8b4a", "aB8b", "aB4b", "ba"])
@pytest.mark.parametrize("name", SHAPED)
def test_other_optimizers_are_right_or_raise(name, layout):
    params, grads = ({"w": jdnn.pack(jnp.asarray(w), layout)} for w in (W, GRADIENT))
    update = updates_of(SHAPED[name])
    for run in RUNS.values():
        try:
            found = run(update)(params, grads)
        except ValueError as error:
            assert "jdnn.optax.logical" in str(error)
        else:
            assert_close(unpacked(found), jax.jit(update)(*unpacked((params, grads))))


def test_a_mean_over_padding_raises():
    t = jdnn.pack(W, "aB8b")
    with pytest.raises(ValueError, match=r"jdnn\.optax\.logical"):
        jax.eval_shape(updates_of(optax.clip_by_block_rms(0.1)), t, t)
