import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from jdnn import post

nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
optax = pytest.importorskip("optax")

RNG = np.random.default_rng(0)
X = RNG.standard_normal((3, 16)).astype(np.float32)
TOKENS = np.array([1, 15, 4])


def init(key, shape, dtype):
    return jnp.asarray((RNG.standard_normal(shape) / 4).astype(dtype))


RNGS = nnx.Rngs(0)
INIT = {"kernel_init": init, "bias_init": init, "rngs": RNGS}


def linear(**options):
    return nnx.Linear(16, 16, **INIT, **options)


def value(variable):
    return np.asarray(jdnn.dequantize(jdnn.nnx.weights(variable)), np.float64)


def call(model, *args):
    return nnx.jit(lambda model, *args: model(*args))(model, *args)


class Tied(nnx.Module):
    def __init__(self):
        self.embed = nnx.Embed(16, 16, embedding_init=init, rngs=RNGS)
        self.blocks = nnx.List([linear(), linear(use_bias=False)])
        self.blocks[1].kernel = self.blocks[0].kernel
        self.again = self.blocks[0]
        self.head = linear()

    def __call__(self, tokens):
        return self.embed.attend(self.head(self.again(self.blocks[1](self.embed(tokens)))))


@pytest.mark.quick
def test_linear_fuses_bias_activation_and_residual():
    layer = jdnn.nnx.Linear(16, 16, activation=post.relu(0.1), **INIT)

    def forward(layer, x):
        return layer(x, post_ops=[post.add(x)])

    (decision,) = jdnn.explain(forward, layer, X)
    assert "bias | relu(0.1) | add" in decision.problem
    y, grads = nnx.jit(lambda m: (forward(m, X), nnx.grad(lambda m: forward(m, X).sum())(m)))(layer)
    z = X @ value(layer.kernel) + value(layer.bias)
    np.testing.assert_allclose(y, np.where(z > 0, z, 0.1 * z) + X, atol=1e-5)
    np.testing.assert_allclose(value(grads["kernel"]), X.T @ np.where(z > 0, 1, 0.1), atol=1e-5)


def test_convert_gives_each_path_its_type_and_keeps_ties():
    model = Tied()
    new = jdnn.nnx.convert(
        model, "int4", group_size=8, overrides={"head": "bfloat16", "emb*": {"dtype": "int8", "group_size": None}}
    )
    assert type(model.head) is nnx.Linear
    assert new.again is new.blocks[0]
    assert new.blocks[1].kernel is new.blocks[0].kernel
    assert new.head.bias is not model.head.bias
    held = [
        (isinstance(v, nnx.Param), jdnn.nnx.weights(v).dtype, jdnn.nnx.weights(v).groups[0])
        for v in (new.again.kernel, new.embed.embedding, new.head.kernel)
    ]
    assert held == [
        (False, jnp.int4, (8, 1)),
        (False, jnp.int8, (1, -1)),
        (True, jnp.bfloat16, None),
    ]
    table, w = value(new.embed.embedding), value(new.again.kernel)
    np.testing.assert_allclose(w, value(model.again.kernel), atol=0.1)
    np.testing.assert_allclose(table, value(model.embed.embedding), atol=0.01)
    hidden = (table[TOKENS] @ w @ w + value(model.again.bias)) @ value(new.head.kernel) + value(model.head.bias)
    np.testing.assert_allclose(call(new, TOKENS), hidden @ table.T, atol=1e-5)


def test_quantized_weights_stay_frozen_under_adamw():
    model = jdnn.nnx.convert(
        nnx.Sequential(linear(), linear()), "int4", group_size=8, overrides={"layers.0": "float32"}
    )
    optimizer = nnx.Optimizer(model, optax.adamw(0.01, weight_decay=0.1), wrt=nnx.Param)
    frozen, first = jax.tree.map(np.array, model.layers[1].kernel.get_value()), value(model.layers[0].kernel)

    @nnx.jit
    def step(model, optimizer):
        loss, grads = nnx.value_and_grad(lambda model: (model(X) ** 2).sum())(model)
        optimizer.update(model, grads)
        return loss

    losses = [float(step(model, optimizer)) for _ in range(3)]
    assert losses[0] > losses[1] > losses[2]
    jax.tree.map(np.testing.assert_array_equal, model.layers[1].kernel.get_value(), frozen)
    assert (value(model.layers[0].kernel) != first).all()


def test_attention():
    model = nnx.MultiHeadAttention(2, 16, decode=False, **INIT)
    new = jdnn.nnx.convert(model, "float32")
    assert len(jdnn.explain(new, X)) == 4
    np.testing.assert_allclose(call(new, X), call(model, X), atol=1e-5)


def test_a_stack_of_layers_scans():
    stack = linear()
    stack.kernel, stack.bias = (nnx.Param(init(None, shape, np.float32)) for shape in ((2, 16, 16), (2, 16)))
    new = jdnn.nnx.convert(stack, "int4", group_size=8)
    got = nnx.scan(lambda x, layer: layer(x), in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)(jnp.asarray(X), new)
    w, b = value(new.kernel), value(stack.bias)
    np.testing.assert_allclose(w, value(stack.kernel), atol=0.1)
    np.testing.assert_allclose(got, (X @ w[0] + b[0]) @ w[1] + b[1], atol=1e-5)


def test_a_checkpoint_from_another_platform_restores(tmp_path):
    def make(platform, dtype="int8"):
        model = nnx.Sequential(linear(), nnx.Dropout(0.5, rngs=nnx.Rngs(len(platform))), linear())
        return jdnn.nnx.convert(model, dtype, activations="bfloat16", overrides={"*0": "float32"}, platform=platform)

    there, here = make("cuda"), make("cpu")
    jdnn.save(tmp_path / "model", jdnn.nnx.state(there))
    state = jdnn.load(tmp_path / "model")
    assert state["layers.2.kernel"].layout != jdnn.nnx.weights(here.layers[2].kernel).layout
    np.testing.assert_allclose(call(jdnn.nnx.restore(here, state), X), call(there, X), atol=1e-5)
    assert (value(here.layers[0].kernel) != value(there.layers[0].kernel)).all()
    with pytest.raises(ValueError, match=r"state\['layers.2.kernel'\] must be a Tensor of float32"):
        jdnn.nnx.restore(make("cpu", "float32"), state)
    with pytest.raises(ValueError, match="got one more at 'extra'"):
        jdnn.nnx.restore(here, state | {"extra": X})


def test_a_layer_that_is_left_keeps_those_that_are_tied_to_it():
    class Gated(nnx.Linear):
        def __call__(self, x, gate):
            return gate * super().__call__(x)

    model = nnx.List([Gated(16, 16, **INIT), linear(), linear()])
    model[1].kernel = model[0].kernel
    with pytest.warns(UserWarning) as caught:
        new = jdnn.nnx.convert(model, "float32")
    gated, tied = (str(warning.message) for warning in caught)
    assert gated.startswith("'0' is left as it is: a call with its base class's arguments raised TypeError")
    assert tied == "'1' is left as it is: its weights are tied to '0.kernel', which cannot be converted"
    assert {warning.filename for warning in caught} == {__file__}
    assert [type(layer) for layer in new] == [Gated, nnx.Linear, jdnn.nnx.Linear]
    assert new[1].kernel is new[0].kernel


@pytest.mark.parametrize(
    ("dtype", "overrides", "error", "message"),
    [
        ("int8", {"haed": None}, ValueError, "must match a path among .*'head'.*got 'haed'"),
        ("int8", {"again": "int4", "blocks.1": "int8"}, ValueError, "tied weights one type"),
        ("int8", {"head": {"groups": 2}}, ValueError, "got 'groups'"),
        ("int8", {"head": "int32"}, TypeError, r"overrides\['head'\] must be"),
        ("int8", ["head"], TypeError, "overrides must map"),
        ("s8", None, TypeError, "write 'int8'"),
    ],
)
def test_bad_choices(dtype, overrides, error, message):
    with pytest.raises(error, match=message):
        jdnn.nnx.convert(Tied(), dtype, overrides=overrides)


def test_bad_arguments():
    for activation in (jax.nn.relu, post.relu, post.add(X)):
        with pytest.raises(TypeError, match="activation must be a post-op"):
            jdnn.nnx.Linear(16, 16, activation=activation, **INIT)
    with pytest.raises(TypeError, match=r"must be an nnx\.Module"):
        jdnn.nnx.convert({"w": X}, "int8")
    with pytest.raises(ValueError, match="must have a linear layer"):
        jdnn.nnx.convert(nnx.Sequential(), "int8")
