"""Arrays of other libraries, such as PyTorch's, are refused with the way to pass them."""

import re

import jax
import numpy as np
import pytest

import jdnn
from jdnn import post

A = np.ones((4, 4), np.float32)


class Foreign:
    """What jdnn can see of a `torch.Tensor`."""

    shape, ndim, dtype = A.shape, A.ndim, "torch.float32"
    __dlpack__ = detach = None


CALLS = {
    "src": lambda x: jdnn.matmul(x, A),
    "weights": lambda x: jdnn.prepack(x, "int8"),
    "y of post.add": lambda x: jdnn.matmul(A, A, post_ops=[post.add(x)]),
    "scale": lambda x: jdnn.quantize(A, "int8", scale=x),
    "indices": lambda x: jdnn.take(A, x),
    "rhs": lambda x: jdnn.dot_general(A, x, (((1,), (0,)), ((), ()))),
    "each operand": lambda x: jdnn.einsum("ab,bc,cd", A, x, A),
    "flat": lambda x: jdnn.Tensor.from_buffer(x, (4, 4)),
    "tree[0]": lambda x: jdnn.save("unwritten", [x]),
}


@pytest.mark.parametrize("name", CALLS)
def test_the_error_says_how_to_pass_it(name):
    with pytest.raises(
        TypeError, match=rf"^{re.escape(name)} must be .*Foreign: pass `jax.numpy.from_dlpack\(x.detach"
    ):
        CALLS[name](Foreign())


@pytest.mark.slow
def test_the_advice_works_with_pytorch():
    torch = pytest.importorskip("torch")
    x = torch.arange(32.0, requires_grad=True).bfloat16().reshape(4, 8).T[::2]
    with pytest.raises(TypeError, match=r"got a torch\.Tensor") as error:
        jdnn.matmul(x, A)
    passed = eval(str(error.value).split("`")[1], {"jax": jax, "x": x})
    np.testing.assert_array_equal(jdnn.matmul(passed, A), np.arange(32.0).reshape(4, 8).T[::2] @ A)
