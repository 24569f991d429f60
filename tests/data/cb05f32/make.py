"""Wrote the files beside it, with jdnn at cb05f32, jax 0.10.2 and the Flax and Equinox of that day.

They stand for what users have saved, so they are never written again. `tests/test_released.py` opens them.
"""

import functools
import pickle
from pathlib import Path

import equinox as eqx
import jax
import numpy as np
from flax import nnx

import jdnn
from jdnn import post

HERE = Path(__file__).parent
rng = np.random.default_rng(0)
x, w = rng.standard_normal((3, 32), np.float32), rng.standard_normal((2, 32, 24), np.float32)
packed = jdnn.prepack(w[0], "int4", group_size=16, symmetric=False)
tensors = {
    "int4": packed,
    "blocked": jdnn.pack(w[0], "BA8b4a"),
    "transposed": jdnn.prepack(w[0].T, "int8", op="inner_product").T,
    "layer": jdnn.prepack(w, "float8_e4m3fn")[1],
}
values = {name: np.asarray(jdnn.dequantize(t)) for name, t in tensors.items()}
jdnn.save(HERE / "tensors.safetensors", tensors)

functions = {name: getattr(jdnn, name) for name in jdnn.__all__ if callable(getattr(jdnn, name))}
objects = {
    "x": x,
    "tensors": tensors,
    "values": values,
    "layout": jdnn.Layout.parse("nChw16c"),
    "post_ops": [post.relu(0.5), post.add(np.float32(2))],
    "functions": functions,
    "partial": functools.partial(jdnn.quantize, dtype="int8"),
    "explanation": jdnn.explain(lambda x: x @ packed, x),
    "gradients": jdnn.inner_product_backward_weights(x, x[:, :2]),
}
(HERE / "objects.pickle").write_bytes(pickle.dumps(objects))

models = {}
for dtype in ("int8", "bfloat16"):
    layer = jdnn.nnx.convert(jdnn.nnx.Linear(32, 8, activation=post.tanh(), rngs=nnx.Rngs(0)), dtype)
    jdnn.save(HERE / f"nnx-{dtype}.safetensors", {"state": jdnn.nnx.state(layer), "y": layer(x)})
    models[f"nnx-{dtype}"] = layer, np.asarray(layer(x))
    layer = jdnn.equinox.convert(jdnn.equinox.Linear(32, 8, activation=post.tanh(), key=jax.random.key(0)), dtype)
    jdnn.save(HERE / f"equinox-{dtype}.safetensors", {"state": jdnn.equinox.state(layer), "y": layer(x)})
    assert isinstance(layer, eqx.Module)
    models[f"equinox-{dtype}"] = layer, np.asarray(layer(x))
(HERE / "models.pickle").write_bytes(pickle.dumps(models))

with jax.default_device(jax.devices("cpu")[0]):
    jax.config.update("jax_traceback_in_locations_limit", 0)
    exported = jax.export.export(jax.jit(lambda x, w: jdnn.matmul(x, w, out_layout="aB8b")))(x, packed)
(HERE / "matmul.export").write_bytes(exported.serialize())
