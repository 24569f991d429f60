"""Wrote `kernels.*` and `leaves.eqx` beside it, with the versions that `make.py` names. They are never written again.

That jdnn held an NNX kernel of any rank as matrices, so these have groups and axis orders that unfold in each way.
"""

from pathlib import Path

import equinox as eqx
import jax
import numpy as np
from flax import nnx, serialization

import jdnn

HERE = Path(__file__).parent
X = np.linspace(-1, 1, 48, dtype=np.float32).reshape(2, 4, 6)
OVERRIDES = {
    "0": {"group_size": 12, "symmetric": False},
    "1": {"group_size": 8},
    "2": "float32",
    "3": {"group_size": 2},
    "4": {"group_size": 4},
}


def layers():
    rngs = nnx.Rngs(0)
    general = [nnx.LinearGeneral((4, 6), 5, axis=(1, 2), rngs=rngs) for _ in range(2)]
    square = [nnx.Einsum("btd,fd->btf", (6, 6), rngs=rngs) for _ in range(2)]
    return nnx.List([*general, *square, nnx.Conv(6, 5, 1, rngs=rngs), nnx.Conv(6, 5, 3, rngs=rngs)])


def mlp():
    return eqx.nn.MLP(6, 20, 16, 1, key=jax.random.key(0))


if __name__ == "__main__":
    model = jdnn.nnx.convert(layers(), "int4", overrides=OVERRIDES)
    equinox = jdnn.equinox.convert(mlp(), "int4", group_size=4)
    results = {"nnx": [layer(X) for layer in model], "equinox": equinox(X[0, 0])}
    jdnn.save(HERE / "kernels.safetensors", {"state": jdnn.nnx.state(model), "results": results})
    (HERE / "kernels.msgpack").write_bytes(serialization.to_bytes(jdnn.nnx.state(model)))
    eqx.tree_serialise_leaves(HERE / "leaves.eqx", equinox)
