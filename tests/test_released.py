"""What was saved with a released jdnn opens in this one. `data/<commit>/make.py` wrote the files."""

import pickle
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest

import jdnn
from jdnn import post

SAVED = Path(__file__).parent / "data" / "cb05f32"


@pytest.fixture(scope="module")
def objects():
    return pickle.loads((SAVED / "objects.pickle").read_bytes())


def assert_product(got, x, weights):
    np.testing.assert_allclose(got, x.astype(np.float64) @ weights, atol=0.01)


@pytest.mark.quick
def test_pickled_and_saved_tensors(objects):
    for tensors in (objects["tensors"], jdnn.load(SAVED / "tensors.safetensors")):
        assert tensors.keys() == objects["values"].keys()
        for name, t in tensors.items():
            np.testing.assert_array_equal(jdnn.dequantize(t), objects["values"][name])
            assert_product(objects["x"] @ t, objects["x"], objects["values"][name])


def test_pickled_functions_and_results(objects):
    assert all(function is getattr(jdnn, name) for name, function in objects["functions"].items())
    assert objects["partial"].func is jdnn.quantize
    assert objects["layout"] == jdnn.Layout.parse("aBcd16b")
    assert jdnn.matmul(np.float32([-4]), np.float32([2]), post_ops=objects["post_ops"]) == -2
    assert "matmul" in repr(objects["explanation"]) and "<table" in objects["explanation"]._repr_html_()
    assert_product(objects["gradients"].diff_weights, objects["x"][:, :2].T, objects["x"])


def test_a_pickle_opens_before_jdnn_is_imported():
    program = "import pickle, sys; pickle.loads(b'cjdnn.epilogue\\nStep\\n.'); pickle.load(open(sys.argv[1], 'rb'))"
    subprocess.run([sys.executable, "-c", program, SAVED / "objects.pickle"], check=True, cwd=SAVED.parents[2])


@pytest.mark.parametrize("dtype", ["int8", "bfloat16"])
@pytest.mark.parametrize("framework", ["nnx", "equinox"])
def test_pickled_and_saved_models(objects, framework, dtype, strict):
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)  # the pickle holds models of both frameworks
    with jax.numpy_dtype_promotion("standard"):
        pickled, y = pickle.loads((SAVED / "models.pickle").read_bytes())[f"{framework}-{dtype}"]
        module, seed = (
            getattr(jdnn, framework),
            {"rngs": nnx.Rngs(1)} if framework == "nnx" else {"key": jax.random.key(1)},
        )
        fresh = module.convert(module.Linear(32, 8, activation=post.tanh(), **seed), dtype)
        restored = module.restore(fresh, jdnn.load(SAVED / f"{framework}-{dtype}.safetensors")["state"])
        for model in (pickled, restored):
            np.testing.assert_allclose(model(objects["x"]), y, atol=1e-5)


@pytest.mark.quick
@pytest.mark.skipif(jax.default_backend() != "cpu", reason="it was exported for the CPU")
def test_exported_function(objects):
    exported = jax.export.deserialize(bytearray((SAVED / "matmul.export").read_bytes()))
    result = exported.call(objects["x"], objects["tensors"]["int4"])
    assert result.layout.tag == "aB8b"
    assert_product(jdnn.unpack(result), objects["x"], objects["values"]["int4"])
