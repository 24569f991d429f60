"""Wrote the files beside it, with jdnn at 52e3d9a, jax 0.10.2, Flax 0.12.8, Equinox 0.13.8 and Optax 0.2.9.

They stand for what users have saved, so they are never written again. `tests/test_released.py` opens them.
"""

import pickle
import tempfile
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
from flax import nnx, serialization

import jdnn
from jdnn import post
from tests.support import pretrained

HERE = Path(__file__).parent
jax.config.update("jax_traceback_in_locations_limit", 0)
rng = np.random.default_rng(0)


def draw(*shape):
    return rng.standard_normal(shape, np.float32) / 4


def dump(name, tree):
    (HERE / f"{name}.pickle").write_bytes(pickle.dumps(tree))


def values(tree):
    return jax.tree.map(lambda t: np.asarray(jdnn.dequantize(t)), tree, is_leaf=lambda t: isinstance(t, jdnn.Tensor))


# Tensors, and what else the public functions return
x, w = draw(3, 32), draw(2, 32, 12)
with tempfile.TemporaryDirectory() as folder:
    pretrained.write_gguf(Path(folder, "a.gguf"), {kind: (kind, (12, 32)) for kind in ("Q5_1", "IQ4_NL")})
    gptq = pretrained.write_folder(Path(folder, "gptq"), *pretrained.gptq(16, 32, size=16, act_order=True)[:2])
    coded = jdnn.load_pretrained(folder) | jdnn.load_pretrained(gptq)
tensors = {name: t.T for name, t in coded.items()} | {
    "int4": jdnn.prepack(w[0], "int4", group_size=16, symmetric=False),
    "narrowing": jdnn.prepack(w[0], "int8", activations="int8"),
    "blocked": jdnn.pack(w[0], "BA8b4a"),
    "layer": jdnn.prepack(w, "float8_e4m3fn")[1],
}
jdnn.save(HERE / "tensors.safetensors", tensors)
(HERE / "tensors.msgpack").write_bytes(serialization.to_bytes(tensors))
dump(
    "objects",
    {
        "x": x,
        "tensors": tensors,
        "values": values(tensors),
        "post_ops": [post.relu(0.5), post.apply(lambda x, y: x * x + y, np.float32(2))],
        "functions": {name: getattr(jdnn, name) for name in jdnn.__all__ if callable(getattr(jdnn, name))},
    },
)


# What `convert` returns
def apply(params, x):
    hidden = jnp.tanh(x @ params["up"] + params["bias"])
    return jnp.einsum("bh,hde->bde", hidden, params["heads"]).sum(-1) @ params["head"].T


params = {"up": draw(32, 16), "bias": draw(16), "heads": draw(16, 8, 2), "head": draw(12, 8)}
converted = {}
for dtype in ("float32", "int8"):
    packed, report = jdnn.convert(apply, params, x, dtype=dtype, return_report=True)
    converted[dtype] = {"packed": packed, "report": report, "values": values(packed)}
    jdnn.save(HERE / f"converted-{dtype}.safetensors", packed)
fast = jax.jit(jdnn.accelerate(apply))
dump("converted", converted | {"explanation": jdnn.explain(fast, packed, x), "profile": jdnn.profile(fast, packed, x)})
(HERE / "accelerated.export").write_bytes(jax.export.export(fast)(packed, x).serialize())
(HERE / "closed.export").write_bytes(jax.export.export(jax.jit(lambda x: fast(packed, x)))(x).serialize())


# Models, with each kind of layer that the frameworks' `convert` makes
def nnx_layers():
    rngs, zeros = nnx.Rngs(0), nnx.initializers.zeros
    inits = {"kernel_init": nnx.initializers.ones, "bias_init": zeros, "rngs": rngs}  # these can be pickled
    return {
        "linear": (nnx.Linear(32, 12, **inits), x),
        "fused": (jdnn.nnx.Linear(32, 12, activation=post.tanh(), **inits), x),
        "general": (nnx.LinearGeneral(32, (2, 3), **inits), x),
        "einsum": (nnx.Einsum("bd,hdk->bhk", (2, 32, 3), (2, 3), **inits), x),
        "lora": (nnx.LoRALinear(32, 12, lora_rank=2, a_initializer=zeros, b_initializer=zeros, **inits), x),
        "conv": (nnx.Conv(32, 12, (1,), **inits), x[None]),
        "embed": (nnx.Embed(12, 8, embedding_init=zeros, rngs=rngs), np.int32([3, 1])),
    }


def equinox_layers():
    key = jax.random.key(0)
    return {
        "linear": (eqx.nn.Linear(32, 12, key=key), x[0]),
        "fused": (jdnn.equinox.Linear(32, 12, activation=post.tanh(), key=key), x),
        "conv": (eqx.nn.Conv1d(32, 12, 1, key=key), x.T),
        "embed": (eqx.nn.Embedding(12, 8, key=key), np.array(3, np.int32)),
    }


for framework, layers in (("nnx", nnx_layers()), ("equinox", equinox_layers())):
    module, models, states = getattr(jdnn, framework), {}, {}
    for name, (layer, inputs) in layers.items():
        if framework == "nnx":
            nnx.update(layer, jax.tree.map(lambda p: jnp.asarray(draw(*p.shape)), nnx.state(layer)))
        for dtype in ("float32", "int8"):
            model = module.convert(layer, dtype, overrides={"*": dtype})
            assert type(model).__module__ == module.__name__
            states[f"{name}-{dtype}"] = module.state(model)
            models[f"{name}-{dtype}"] = {"plain": layer, "model": model, "x": inputs, "y": np.asarray(model(inputs))}
    jdnn.save(HERE / f"{framework}.safetensors", states)
    dump(framework, models)


# Training, stopped after one step. `expected` is the second step's result for plain arrays.
def loss(apply, *args):
    return jnp.square(apply(*args, x)).mean()


def nnx_step(model, optimizer):
    optimizer.update(model, nnx.grad(lambda model: loss(model))(model))


def step(optimizer, apply, params, state):
    updates, state = optimizer.update(jax.grad(lambda params: loss(apply, params))(params), state, params)
    return optax.apply_updates(params, updates), state


def call(layer, x):
    return jax.vmap(layer)(x)


adafactor, runs = optax.adafactor(0.1, min_dim_size_to_factor=8), {}
logical, linear = jdnn.optax.logical(adafactor), equinox_layers()["linear"][0]
for name, optimizer, own, fn, plain, packed in (
    ("adam", optax.adam(0.1), optax.adam(0.1), apply, params, converted["float32"]["packed"]),
    ("logical", adafactor, logical, apply, params, converted["float32"]["packed"]),
    ("equinox", adafactor, logical, call, linear, jdnn.equinox.convert(linear, "float32")),
):
    packed, state = step(own, jdnn.accelerate(fn) if fn is apply else fn, packed, own.init(packed))
    plain, _ = step(optimizer, fn, *step(optimizer, fn, plain, optimizer.init(plain)))
    runs[name] = {"params": packed, "state": state, "expected": np.asarray(fn(plain, x))}

plain = nnx_layers()["linear"][0]
plain.kernel[...] = jnp.asarray(w[0])
model = jdnn.nnx.convert(plain, "float32")
optimizer, plain_optimizer = (
    nnx.Optimizer(model, logical, wrt=nnx.Param),
    nnx.Optimizer(plain, adafactor, wrt=nnx.Param),
)
for pair in ((model, optimizer), (plain, plain_optimizer), (plain, plain_optimizer)):
    nnx_step(*pair)
runs["nnx"] = {"params": model, "state": optimizer.opt_state, "expected": np.asarray(plain(x))}
states = {name: run["state"] for name, run in runs.items()} | {"nnx": nnx.state(optimizer)}
for name, state in states.items():
    jdnn.save(HERE / f"optimizer-{name}.safetensors", state)
dump("training", runs)
