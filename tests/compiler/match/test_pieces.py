"""The row kernel reads slices and transposes in place, and writes concatenations: rotary embeddings and gates."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from jdnn.compiler.analyses import cost
from tests.support.programs import assert_close, normal, on_cpu

pytestmark = on_cpu


def halves(x, cos, sin):
    a, b = jnp.split(x, 2, -1)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


def rotate_half(x, cos, sin):
    half, (cos, sin) = x.shape[-1] // 2, (jnp.concatenate([y, y], -1) for y in (cos, sin))
    return x * cos + jnp.concatenate([-x[..., half:], x[..., :half]], -1) * sin


def pairs(x, cos, sin):
    a, b = jnp.unstack(x.reshape(*x.shape[:-1], -1, 2), axis=-1)
    return jnp.stack([a * cos - b * sin, b * cos + a * sin], -1).reshape(x.shape)


def rotate_every_two(x, cos, sin):
    turned = jnp.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape)
    return x * cos.repeat(2, -1) + turned * sin.repeat(2, -1)


def of_a_fused_projection(x, cos, sin):
    return halves(x.reshape(2, 37, -1)[..., x.shape[-1] :].reshape(2, 37, 4, -1), cos, sin).astype(jnp.bfloat16)


def gate(x, cos, sin):
    a, b = jnp.split(x, 2, -1)
    return jax.nn.silu(a) * b


def gate_of_pairs(x, cos, sin):
    return jax.nn.silu(x[..., ::2]) * (x[..., 1::2] + 1)


def softmax_of_a_transposed_slice(x, cos, sin):
    return jax.nn.softmax(x[:, 3:, 1:, :-1].swapaxes(0, 2))


FUNCTIONS = (halves, rotate_half, pairs, rotate_every_two, of_a_fused_projection, gate, gate_of_pairs)
FUNCTIONS += (softmax_of_a_transposed_slice,)


@pytest.fixture(autouse=True)
def at_any_price(monkeypatch):
    monkeypatch.setattr(cost, "loss", lambda *_: None)


def arguments(features=44):
    return normal((2, 37, 5, features), *[(1, 37, 1, features // 2)] * 2)


@pytest.mark.rotating
@pytest.mark.parametrize("fn", FUNCTIONS)
def test_one_kernel_reads_the_whole_array(fn, implementation):
    given = arguments(64 if fn is halves else 44)
    if implementation.startswith("llvm"):
        (decision,) = jdnn.explain(jdnn.jit(fn), *given)
        assert decision.implementation == "llvm" and str(list(given[0].shape)) in decision.problem.partition("|")[0]
    assert_close(jdnn.jit(fn)(*given), fn(*map(jnp.asarray, given)), 2**-8 if fn is of_a_fused_projection else 1e-6)


def test_an_export_has_the_same_values_from_xla():
    def every(*x):
        return [fn(*x).astype(jnp.float32) for fn in FUNCTIONS if fn is not of_a_fused_projection]

    assert_close(jax.export.export(jdnn.jit(every))(*arguments()).call(*arguments()), jax.jit(every)(*arguments()))


@pytest.mark.parametrize("fn", [rotate_half, pairs, gate])
def test_gradients_and_vmap(fn):
    def transformed(fn):
        gradient = jax.grad(lambda *x: jnp.sin(fn(*x)).sum(), (0, 1))
        return jax.jit(lambda x, *rest: jax.vmap(gradient, (0, None, None))(jnp.stack([x, -x]), *rest))

    assert_close(transformed(jdnn.accelerate(fn))(*arguments()), transformed(fn)(*arguments()))


def test_pieces_that_do_not_line_up_are_left_with_a_reason():
    def fn(x, cos, sin):
        return jnp.concatenate([cos[..., :11], x[:1, :, :1, :33]], -1) * jnp.concatenate([x[..., ::4] * 2] * 4, -1)

    explanation = jdnn.explain(jdnn.jit(fn), *arguments())
    assert any("equal pieces" in dict(miss.declined)["jdnn"] for miss in explanation.misses)
    assert_close(jdnn.jit(fn)(*arguments()), jax.jit(fn)(*arguments()))


def skip_connection(small, skipped, times=(2, 3)):
    return jnp.concatenate([small.repeat(times[0], 1).repeat(times[1], 2), skipped], -1)


@pytest.mark.parametrize(
    "channels, dtype, is_taken",
    [((16, 8), "float32", True), ((12, 12), "float32", True), ((8, 40), "float32", False), ((4, 4), "float32", False),
     ((16, 16), "bfloat16", False)],
    ids=str,
)  # fmt: skip
def test_a_skip_connection_with_its_upsampling_is_copied_bit_for_bit(channels, dtype, is_taken):
    rng, shapes = np.random.default_rng(0), [(2, 5, 7, channels[0]), (2, 10, 21, channels[1])]
    small, skipped = (rng.integers(0, 2**32, shape, np.uint32).view(np.float32) for shape in shapes)
    small, skipped = (x if dtype == "float32" else jnp.asarray(x).astype(dtype) for x in (small, skipped))
    kernels = [d for d in jdnn.explain(jdnn.jit(skip_connection), small, skipped) if d.implementation == "llvm"]
    assert len(kernels) == is_taken
    got, want = (jit(skip_connection)(small, skipped) for jit in (jdnn.jit, jax.jit))
    assert np.asarray(got).tobytes() == np.asarray(want).tobytes()


def test_a_skip_connections_gradients():
    gradient, given = jax.grad(lambda f, *x: jnp.sin(f(*x)).sum(), (1, 2)), normal((2, 5, 7, 16), (2, 10, 21, 8))
    assert_close(gradient(jdnn.jit(skip_connection), *given), gradient(skip_connection, *given))
