"""A converted layer gives the shape, the type and the values of the framework's own."""

import itertools

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from tests.support.layers import INIT, embed, filled, linear, lora, nnx, normal, unconverted
from tests.support.programs import assert_close

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

F32, BF16, F16 = jnp.float32, jnp.bfloat16, jnp.float16


def einsum(subscripts, kernel, bias=None, **options):
    return nnx.Einsum(subscripts, kernel, bias, **INIT, **options)


def assert_same(module, layer, *args):
    """The layer, converted to int8, multiplies by its codes, and gives what it gives with their values."""
    new = module.convert(layer, "int8")
    decisions = jdnn.explain(lambda: new(*args))
    assert any("int8" in d.problem for d in decisions) and "unpack" not in {d.operation for d in decisions}
    old = unconverted(module, layer, new)
    got, expected = jax.jit(lambda: (new(*args), old(*args)))()
    assert isinstance(new, jdnn.equinox.Conv if type(layer) is eqx.nn.Conv2d else type(layer))
    assert jax.tree.map(jax.typeof, got) == jax.tree.map(jax.typeof, expected)
    assert_close(got, expected)


class Doubled(nnx.Linear):
    def __call__(self, x):
        return 2 * super().__call__(x)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lora(), (3, 16)),
        (Doubled(16, 8, **INIT), (3, 16)),
        (linear(dot_general=lambda *args, **kwargs: -jax.lax.dot_general(*args, **kwargs)), (3, 16)),
        (nnx.LinearGeneral((3, 4), (2, 5), axis=(-1, 1), batch_axis={0: 2}, **INIT), (2, 3, 6, 4)),
        (einsum("btd,hdk->bhtk", (2, 6, 4), (2, 4)), (3, 5, 6)),
        (einsum("...nh,nhd->d...", (2, 4, 6), (6,)), (3, 5, 2, 4)),
        (einsum("ec,fec->fe", (5, 2, 4), (5, 2)), (2, 4)),
        (nnx.Conv(6, 8, (1, 1), strides=(1, 2), padding=(1, (2, -1)), input_dilation=2, **INIT), (5, 4, 6)),
        (nnx.Conv(6, 8, (3, 3), feature_group_count=2, **INIT), (2, 5, 4, 6)),
        (nnx.ConvTranspose(6, 8, 3, strides=2, **INIT), (2, 5, 6)),
    ],
    ids=lambda value: type(value).__name__,
)
def test_nnx_values(layer, shape, strict):
    assert_same(jdnn.nnx, layer, normal(*shape))


def test_an_einsum_takes_other_subscripts_in_a_call(strict):
    assert_same(jdnn.nnx, einsum("bd,hdk->bhk", (2, 6, 4)), normal(3, 2, 4), "bhk, hdk -> bd")


@pytest.mark.parametrize(
    ("layer", "args"),
    [
        (filled(eqx.nn.Conv2d, 6, 8, 3, stride=(2, 1), padding=1, padding_mode="REFLECT"), [normal(6, 5, 4)]),
        (filled(eqx.nn.Conv2d, 6, 8, 1), [normal(6, 5, 4)]),
        (filled(eqx.nn.Linear, 6, 1), [normal(6)]),
        (filled(eqx.nn.ConvTranspose1d, 6, 8, 3, stride=2), [normal(6, 5)]),
        (filled(eqx.nn.GRUCell, 6, 8), [normal(6), normal(8)]),
        (filled(eqx.nn.LSTMCell, 6, 8), [normal(6), (normal(8), normal(8))]),
    ],
    ids=lambda value: type(value).__name__,
)
def test_equinox_values(layer, args):
    assert_same(jdnn.equinox, layer, *args)


@pytest.mark.parametrize("framework", ["nnx", "equinox"])
def test_a_stack_of_convolutions(framework):
    layer = nnx.Conv(4, 4, 3, **INIT) if framework == "nnx" else filled(eqx.nn.Conv1d, 4, 4, 3, padding=1)
    module, stack, x = getattr(jdnn, framework), jax.tree.map(lambda w: jnp.stack([w, -w]), layer), normal(4, 4)
    new = module.convert(stack, "int8")
    old = unconverted(module, stack, new)
    scan = jax.jit(lambda stack: jax.lax.scan(lambda x, layer: (layer(x), None), x, stack)[0])
    assert_close(scan(new), scan(old))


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
        if name == "conv" and preferred == BF16:  # JAX refuses to narrow so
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
        ("nnx", nnx.Conv(4, 4, 1, mask=np.ones((1, 4, 4)), **INIT), "it goes to mul"),
        ("nnx", einsum("bd,d->bd", (4,)), "it is no matrix"),
        ("nnx", linear(param_dtype=np.complex64), "its type is not float32"),
        ("equinox", filled(eqx.nn.Conv1d, 4, 4, 1, dtype=np.complex64), "`jdnn.convert` reports"),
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


def test_a_tie_between_different_matrices_is_one_tensor():
    model = nnx.List([einsum("bd,hdk->bhk", (2, 6, 4)), einsum("bk,hdk->bhd", (2, 6, 4))])
    model[1].kernel = model[0].kernel
    first, second = jdnn.nnx.convert(model, "int8")
    assert first.kernel is second.kernel
    x = normal(3, 4)
    assert_close(second(x), np.einsum("bk,hdk->bhd", x, np.asarray(first.kernel, np.float64)))
