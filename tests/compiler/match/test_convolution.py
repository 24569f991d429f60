"""`accelerate` and `convert` on convolutional models."""

import random
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from numpy.testing import assert_allclose

import jdnn
from tests.support import problems

pytestmark = pytest.mark.skipif(jax.default_backend() != "cpu", reason="a GPU leaves convolutions to XLA")

rng = np.random.default_rng(0)
SHAPES = {"first": (16, 16, 3, 3), "grouped": (16, 8, 3, 3), "last": (16, 16, 1, 1), "gain": (16, 1, 1)}
PARAMS = {name: rng.standard_normal(shape, np.float32) / 8 for name, shape in SHAPES.items()}
X = rng.standard_normal((2, 16, 7, 6), np.float32)


def block(params, x):
    """A residual block with channels first."""
    h = jax.nn.relu(lax.conv(x, params["first"], (1, 1), "SAME") * params["gain"] + 0.5)
    h = jnp.tanh(lax.conv_general_dilated(h, params["grouped"], (2, 2), "SAME", feature_group_count=2))
    return jax.nn.relu(lax.conv(h, params["last"], (1, 1), "VALID") + h)


def assert_close(found, expected, tolerance=1e-4):
    jax.tree.map(lambda x, y: assert_allclose(x, y, atol=tolerance * abs(y).max()), found, expected)


@pytest.mark.quick
def test_epilogues_are_fused_and_channels_stay_last():
    packed, fast = jdnn.convert(block, PARAMS, X), jax.jit(jdnn.accelerate(block))
    assert [name for name, leaf in packed.items() if not isinstance(leaf, jdnn.Tensor)] == ["gain"]
    assert packed["first"].layout == jdnn.prepack(PARAMS["first"], op="convolution").layout
    decisions = jdnn.explain(fast, packed, X)
    assert [(d.operation, d.implementation) for d in decisions] == [("convolution", "llvm")] * 3
    assert all("apply(" in d.problem for d in decisions)
    assert all(d.problem.split(" x ")[0].endswith(":acdb") for d in decisions[1:])
    assert_close(fast(packed, X), block(PARAMS, X))


def test_the_convolutions_of_a_gradient_become_backward_passes():
    step = jax.grad(lambda params, x: jnp.square(block(params, x)).sum())
    fast = jax.jit(jdnn.accelerate(step))
    operations = [d.operation for d in jdnn.explain(fast, PARAMS, X) if d.implementation == "llvm"]
    assert operations.count("convolution_backward_weights") == 3
    assert_close(fast(PARAMS, X), jax.jit(step)(PARAMS, X))


def test_channels_stay_last_across_what_is_no_epilogue():
    def model(params, x):
        h = lax.conv(x, params["first"], (1, 1), "SAME")
        h = (h - h.mean((2, 3), keepdims=True))[:, None]
        h = lax.reduce_window(h, -jnp.inf, lax.max, (1, 1, 1, 3, 3), (1,) * 5, "VALID")[:, 0]
        return lax.conv(h, params["last"], (1, 1), "SAME")

    fast = jax.jit(jdnn.accelerate(model))
    pooling, last = (d.problem.split(" | ")[0].split(" x ")[0] for d in jdnn.explain(fast, PARAMS, X)[1:])
    assert (pooling, last) == ("float32[2, 1, 16, 7, 6]:abdec", "float32[2, 16, 5, 4]:acdb")
    assert_close(fast(PARAMS, X), jax.jit(model)(PARAMS, X))


def test_a_quantized_stack_of_layers_with_channels_last():
    def model(stack, x):
        def layer(x, w):
            return jnp.tanh(lax.conv_general_dilated(x, w, (1,), "SAME", dimension_numbers=("NWC", "WIO", "NWC"))), None

        return lax.scan(layer, x, stack)[0]

    stack, x = rng.standard_normal((2, 3, 16, 16), np.float32) / 7, rng.standard_normal((2, 9, 16), np.float32)
    packed = jdnn.convert(model, stack, x, dtype="int8")
    assert packed.scale.shape == (2, 1, 1, 16)
    assert "unpacked" not in repr(jdnn.explain(jdnn.accelerate(model), packed, x))
    assert_close(jax.jit(jdnn.accelerate(model))(packed, x), model(jdnn.dequantize(packed), x))


def mobile(params, x):
    """Channels first outside and last inside, with pooling, and a depthwise and a grouped layer."""
    options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "window_strides": (1, 1), "padding": "SAME"}
    h = lax.conv_general_dilated(jnp.array(x.transpose(0, 2, 3, 1)), params["wide"], feature_group_count=2, **options)
    h = lax.reduce_window(jax.nn.relu6(h), -jnp.inf, lax.max, (1, 3, 3, 1), (1, 2, 2, 1), "SAME")
    return jax.nn.relu6(lax.conv_general_dilated(h, params["depthwise"], feature_group_count=96, **options))


MOBILE = {"wide": rng.standard_normal((1, 1, 8, 96), np.float32), "depthwise": np.ones((3, 3, 1, 96), np.float32)}


def test_convert_packs_for_the_groups_and_does_not_narrow_a_depthwise_layer():
    packed = jdnn.convert(mobile, MOBILE, X, dtype="int8", activations="int8")
    assert (packed["wide"].activations, packed["depthwise"].activations) == ("int8", None)
    decisions = jdnn.explain(jdnn.accelerate(mobile), packed, X)
    assert [(d.implementation, d.reorders) for d in decisions] == [("llvm", ())] * 3
    assert decisions[0].problem.startswith("float32[2, 16, 7, 6] ")  # read where it lies


@pytest.mark.parametrize("order", [(jax.grad, jdnn.accelerate), (jdnn.accelerate, jax.grad)], ids=["outside", "inside"])
def test_a_gradient_leaves_xla_no_window(order):
    gradient = order[0](order[1](lambda params, x: jnp.square(mobile(params, x)).sum()))
    text = jax.jit(gradient).lower(MOBILE, X).as_text()
    assert not re.search(r"stablehlo\.(convolution|reduce_window|select_and_scatter)", text)


def random_network(r):
    """Two convolutions with their axes in any order, and a pooling between them. Small integers keep it exact."""
    g = next(g for g in iter(lambda: problems.geometry(r, False, input_dilation=True), None) if 0 not in g.src + g.dst)
    rank = len(g.src)
    usual = [tuple(range(rank)), (0, rank - 1, *range(1, rank - 1))]
    image, filters, features = (r.choice([*usual, tuple(r.sample(range(rank), rank))]) for _ in range(3))
    window = [1 if axis in features[:2] else r.randint(1, 3) for axis in range(rank)]
    pool = r.choice([(-jnp.inf, lax.max), (0.0, lax.add)])

    def network(params, x):
        numbers = lax.ConvDimensionNumbers(image, filters, features)
        h = lax.conv_general_dilated(
            x, params[0], g.strides, g.padding, g.input_dilation, g.dilation, numbers, g.groups
        )
        h = lax.reduce_window(jax.nn.relu(h) - h, *pool, window, [min(n, 2) for n in window], "SAME")
        return lax.conv_general_dilated(
            h, params[1], [1] * (rank - 2), "SAME", None, None, numbers._replace(lhs_spec=features)
        )

    values = np.random.default_rng(0)
    shapes = ((g.weights, filters), ((5, g.dst[1], *[2] * (rank - 2)), filters), (g.src, image))
    *params, x = (
        values.integers(-1, 2, shape).astype(np.float32).transpose(np.argsort(spec)) for shape, spec in shapes
    )
    return network, params, x


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(24))
def test_a_random_network(seed):
    network, params, x = random_network(random.Random(seed))

    def passes(f):
        def run(params, x):
            y, pull_back = jax.vjp(f, params, x)
            return y, pull_back(jnp.sign(y))

        return run

    expected = jax.jit(passes(network))(params, x)
    with jdnn.config(implementation="llvm"):
        forms = passes(jdnn.accelerate(network)), jdnn.accelerate(passes(network))
        assert_close(jax.jit(forms[seed % 2])(params, x), expected, 1e-6)
        assert_close(jax.jit(jdnn.accelerate(network))(jdnn.convert(network, params, x), x), expected[0], 1e-6)


def test_the_gradient_of_a_depthwise_filter_pays():
    """XLA would multiply every channel by every other."""

    def loss(w, x):
        numbers = "NHWC", "HWIO", "NHWC"
        return jnp.sin(lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, numbers, 96)).sum()

    outlines = (jax.ShapeDtypeStruct(shape, "float32") for shape in ((3, 3, 1, 96), (16, 6, 6, 96)))
    with jdnn.config(implementation=None):
        decisions = jdnn.explain(jdnn.jit(jax.grad(loss)), *outlines)
    assert [decision.implementation for decision in decisions] == ["llvm"] * 2
