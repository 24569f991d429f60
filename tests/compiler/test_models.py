"""Real models, from every framework, through `convert` and `accelerate`."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from tests.support import models
from tests.support.programs import assert_close, unpacked

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")

WEIGHTS = {"linen": 7, "nnx": 6, "equinox": 7, "haiku": 3, "bert": 6, "gpt2": 4, "vit": 7, "resnet": 5, "whisper": 8}
"""How many matrices each model multiplies by."""
MARKS = {"linen": pytest.mark.quick, "whisper": pytest.mark.slow}


@pytest.fixture(autouse=True)
def in_float32():
    with jax.default_matmul_precision("highest"):
        yield


@pytest.mark.parametrize("name", [pytest.param(name, marks=MARKS.get(name, ())) for name in models.MODELS])
def test_quantized_weights_stay_packed_and_give_the_models_values(name):
    apply, params, x = models.MODELS[name]()
    fast = jdnn.accelerate(apply)

    def both(params, x):  # one program, as compiling takes the time
        packed, report = jdnn.convert(apply, params, x, dtype="int8", return_report=True)
        assert sum(leaf.converted for leaf in report) == WEIGHTS[name]
        decisions = jdnn.explain(fast, packed, x)
        assert "unpack" not in {decision.operation for decision in decisions}
        assert any("int8" in decision.problem and " | " in decision.problem for decision in decisions)
        return fast(packed, x), apply(unpacked(packed), x)

    call, arrays = models.jitted(both, params)
    assert_close(*call(arrays, x), 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", models.MODELS)
def test_packed_floats_get_the_models_gradients(name):
    apply, params, x = models.MODELS[name]()
    gradients = []
    gradient = eqx.filter_grad(lambda params: jnp.sin(apply(params, x)).sum())
    for fn, own in ((jdnn.accelerate(gradient), jdnn.convert(apply, params, x)), (gradient, params)):
        call, arrays = models.jitted(fn, own)
        gradients.append(np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(call(arrays))]))
    assert_close(*gradients, 1e-4)


def test_mixed_precision_casts_keep_weights_packed():
    apply, params, x = models.linen(dtype=jnp.bfloat16)
    packed = jax.eval_shape(lambda params: jdnn.convert(apply, params, x, dtype="int4", group_size=16), params)
    assert "unpack" not in {decision.operation for decision in jdnn.explain(jdnn.accelerate(apply), packed, x)}
    assert jax.eval_shape(jdnn.accelerate(apply), packed, x) == jax.eval_shape(apply, params, x)
