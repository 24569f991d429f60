"""A converted layer gives the shape, the type and the values of the framework's own."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from tests.support.layers import INIT, embed, filled, linear, lora, nnx, normal

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

F32, BF16, F16 = jnp.float32, jnp.bfloat16, jnp.float16


def einsum(subscripts, kernel, bias=None, **options):
    return nnx.Einsum(subscripts, kernel, bias, **INIT, **options)


def assert_same(new, old, *args, products=1):
    assert len(jdnn.explain(lambda: new(*args))) == products
    got, expected = jax.jit(lambda: (new(*args), old(*args)))()
    assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
    np.testing.assert_allclose(got, expected, atol=1e-5)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lora(), (3, 16)),
        (nnx.LinearGeneral((3, 4), (2, 5), axis=(-1, 1), batch_axis={0: 2}, **INIT), (2, 3, 6, 4)),
        (einsum("btd,hdk->bhtk", (2, 6, 4), (2, 4)), (3, 5, 6)),
        (einsum("...nh,nhd->d...", (2, 4, 6), (6,)), (3, 5, 2, 4)),
        (einsum("ec,fec->fe", (5, 2, 4), (5, 2)), (2, 4)),
        (nnx.Conv(6, 8, (1, 1), strides=2, **INIT), (2, 5, 4, 6)),
        (nnx.Conv(6, 8, (1, 1), strides=(1, 2), padding=(1, (2, -1)), input_dilation=2, **INIT), (5, 4, 6)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_nnx_values(layer, shape, strict):
    assert_same(jdnn.nnx.convert(layer, "float32"), layer, normal(*shape))


def test_an_einsum_takes_other_subscripts_in_a_call(strict):
    layer = einsum("bd,hdk->bhk", (2, 6, 4))
    new = jdnn.nnx.convert(layer, "float32")
    assert_same(new, layer, normal(3, 2, 4), "bhk, hdk -> bd")
    assert_same(new, layer, normal(3, 4), "bk,hdk->bhd", products=0)
    with pytest.raises(ValueError, match="must be explicit"):
        new(normal(3, 6), "bd,hdk")


def test_a_table_of_one_row_takes_any_index():
    layer = embed(1)
    assert_same(jdnn.nnx.convert(layer, None, overrides={"": "float32"}), layer, np.int32([0, 5]), products=0)


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (filled(eqx.nn.Conv2d, 6, 8, 1, stride=(2, 1), padding=1, padding_mode="REFLECT"), (6, 5, 4)),
        (filled(eqx.nn.Conv1d, 6, 8, 1, stride=2, padding="SAME", use_bias=False), (6, 5)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_equinox_values(layer, shape, strict):
    new = jdnn.equinox.convert(layer, "float32")
    assert new.weight.shape == layer.weight.shape
    assert_same(new, layer, normal(*shape))


def test_an_adapter_trains_over_a_frozen_layer():
    layer = jdnn.nnx.convert(nnx.eval_shape(lora), "int4")
    grads = nnx.eval_shape(nnx.grad(lambda layer: layer(jnp.ones(16)).sum()), layer)
    assert [path for path, _ in nnx.to_flat_state(grads)] == [("bias",), ("lora", "lora_a"), ("lora", "lora_b")]


def test_an_einsums_result_has_the_sharding_asked_for():
    layer = einsum("btd,hdk->hbtk", (2, 6, 4), (2, 4))
    new, spec = jdnn.nnx.convert(layer, "float32"), jax.P("y", "x", None, None)
    with jax.set_mesh(jax.make_mesh((2, 2), ("x", "y"), axis_types=(jax.sharding.AxisType.Explicit,) * 2)):
        y = jax.eval_shape(lambda x: new(x, out_sharding=spec), jax.ShapeDtypeStruct((4, 5, 6), F32))
    assert (y.shape, y.sharding.spec) == ((2, 4, 5, 4), spec)


LAYERS = {
    "linear": linear,
    "jdnn": lambda **options: jdnn.nnx.Linear(16, 8, **INIT, **options),
    "lora": lora,
    "general": lambda **options: nnx.LinearGeneral(16, (2, 4), **INIT, **options),
    "einsum": lambda use_bias, **options: einsum("bd,hdk->bhk", (2, 16, 4), (2, 4) if use_bias else None, **options),
    "conv": lambda **options: nnx.Conv(16, 8, 1, **INIT, **options),
}
INPUTS = [jax.ShapeDtypeStruct((2, 16), dtype) for dtype in (F32, BF16, F16, jnp.int32, jnp.uint8)]
INPUTS.append(jax.ShapeDtypeStruct((2, 16), F32, weak_type=True))
TYPES = list(itertools.product((None, F32, BF16, F16), (F32, BF16), (None, F32, BF16), (True, False), INPUTS))


@pytest.mark.parametrize("share", [24, pytest.param(1, marks=pytest.mark.slow)])
@pytest.mark.parametrize("name", LAYERS)
def test_result_types_are_flaxs(name, share):
    rng = np.random.default_rng(list(LAYERS).index(name))
    reported = (None, F32, BF16, True, INPUTS[0])
    for dtype, param_dtype, preferred, use_bias, x in [
        reported,
        *(TYPES[i] for i in rng.permutation(len(TYPES))[::share]),
    ]:
        if name == "conv" and preferred == BF16:  # JAX refuses to narrow a convolution
            preferred = F32
        options = {"dtype": dtype, "param_dtype": param_dtype, "preferred_element_type": preferred}
        layer = LAYERS[name](use_bias=use_bias, **options)
        stock = linear(16, 8, use_bias=use_bias, **options) if name == "jdnn" else layer

        def results(x, layer=layer, stock=stock, stored=str(rng.choice(["int8", "float32", "bfloat16"]))):  # noqa: B008
            return stock(x), (layer if name == "jdnn" else jdnn.nnx.convert(layer, stored))(x)

        expected, got = jax.eval_shape(results, x)
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype), (options, use_bias, x)


@pytest.mark.parametrize("options", [{}, {"dtype": BF16}, {"param_dtype": BF16}, {"dtype": F32, "param_dtype": BF16}])
def test_a_tables_result_types_are_flaxs(options):
    layer = embed(**options)

    def results(layer, x):
        return [y.dtype for y in (layer(jnp.zeros(2, int)), layer.attend(x))]

    def check(xs):
        new = jdnn.nnx.convert(layer, None, overrides={"": "int8"})
        assert [results(new, x) for x in xs] == [results(layer, x) for x in xs]

    jax.eval_shape(check, INPUTS)


@pytest.mark.parametrize(
    ("framework", "layer", "reason"),
    [
        ("nnx", nnx.Conv(4, 4, (3, 3), **INIT), "only if it is 1x1"),
        ("nnx", nnx.Conv(4, 4, 1, feature_group_count=2, **INIT), "in one group"),
        ("nnx", nnx.Conv(4, 4, 1, mask=np.ones((1, 4, 4)), **INIT), "it has a mask"),
        ("nnx", nnx.ConvTranspose(4, 4, 1, **INIT), "no transposed convolution"),
        ("nnx", einsum("bd,d->bd", (4,)), "'bd,d->bd' is no matrix product"),
        ("nnx", einsum("bd,dd->b", (4, 4)), "is no matrix product"),
        ("nnx", einsum("bd,df->bf", (4, 4), einsum_op=lambda *args, **_: 0), "its own einsum_op"),
        ("nnx", linear(param_dtype=np.complex64), "complex"),
        ("equinox", filled(eqx.nn.Conv2d, 4, 4, 3), "only if it is 1x1"),
        ("equinox", filled(eqx.nn.ConvTranspose1d, 4, 4, 1), "no transposed convolution"),
        ("equinox", filled(eqx.nn.GRUCell, 4, 4), "a recurrent cell"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_is_left_is_named_with_its_reason(framework, layer, reason):
    module = getattr(jdnn, framework)
    model = nnx.List([layer, layer]) if framework == "nnx" else [layer, layer]
    with pytest.warns(UserWarning, match=f"each of '0', '1' is left as it is: .*{reason}"):
        new = module.convert(model, "int8")
    assert type(new[0]) is type(layer)
    module.convert(model, "int8", overrides={"*": None})  # what was asked for needs no warning


def test_a_tie_between_different_matrices_is_left():
    model = nnx.List([einsum("bd,hdk->bhk", (2, 6, 4)), einsum("bk,hdk->bhd", (2, 6, 4))])
    model[1].kernel = model[0].kernel
    with pytest.warns(UserWarning, match="each of '0', '1' is left as it is: its weights are tied to '1.kernel'"):
        assert type(jdnn.nnx.convert(model, "int8")[0]) is nnx.Einsum
