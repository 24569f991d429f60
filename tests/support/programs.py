"""What the tests of transformations and sharding share: inputs, comparison, and a look inside programs."""

import re
from collections import Counter

import jax
import numpy as np
import pytest

import jdnn

KERNEL = "triton" if jax.default_backend() == "gpu" else "llvm"
on_cpu = pytest.mark.skipif(jax.default_backend() != "cpu", reason="needs the host's devices")


def normal(*shapes, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    return [(rng.standard_normal(shape) / 2).astype(dtype) for shape in shapes]


def is_tensor(x):
    return isinstance(x, jdnn.Tensor)


def unpacked(tree):
    """Each `Tensor` as the array for which it stands."""
    return jax.tree.map(lambda t: jdnn.dequantize(t, t.logical_dtype) if is_tensor(t) else t, tree, is_leaf=is_tensor)


def assert_close(got, want, tolerance=1e-5):
    """Compares two pytrees, relative to each leaf's largest value. A `Tensor` stands for its logical values."""
    got, want = (jax.tree.leaves(tree, is_leaf=is_tensor) for tree in (got, want))
    for x, y in zip(got, want, strict=True):
        x, y = (np.asarray(jdnn.dequantize(z) if is_tensor(z) else z) for z in (x, y))
        assert x.shape == y.shape
        x, y = (z.astype(np.complex128) for z in (x, y))
        np.testing.assert_allclose(x, y, rtol=0, atol=tolerance * np.abs(y).max(initial=0), equal_nan=False)


def operations(fn, *args):
    return Counter(decision.operation for decision in jdnn.explain(fn, *args))


def collectives(compiled):
    return set(
        re.findall(r" (all-gather|all-reduce|reduce-scatter|all-to-all|collective-permute)\S*\(", compiled.as_text())
    )


def calls_a_kernel(compiled):
    return bool(re.search(r'custom_call_target="[^"]*(jdnn|triton)', compiled.as_text()))


def partly_slow(values, fast):
    """Parameters of a test, of which all that are not among the `fast` ones are marked as slow."""
    return [pytest.param(value, marks=[pytest.mark.slow] * (value not in fast)) for value in values]
