"""A chain of post-ops as one program."""

import jax.numpy as jnp
import numpy as np

from jdnn import post
from jdnn.core import epilogue, programs
from jdnn.kernels.xla.math import XlaMath


def lowered(*chain):
    return epilogue.lower(post_op.step for post_op in chain)


def test_named_and_traced_post_ops_become_one_program():
    assert lowered() == ()
    assert lowered(post.add(1.0), post.relu(), post.apply(jnp.multiply, 2.0), post.linear(3, -0.0)) == (
        *(("add", "x", "y0"), ("le", 0, "0.0"), ("select", 1, "0.0", 0)),
        *(("mul", 2, "y1"), ("mul", "3.0", 3), ("add", 4, "-0.0")),
    )


def test_operands_keep_their_places_if_one_is_unused():
    program = lowered(post.apply(lambda x, unused, y: y - x, 0.0, 0.0), post.ge(0.0), post.sum(0.0))
    x, operands = jnp.float32([1, 5]), map(jnp.float32, (np.nan, 4, 2, 7, 10, 3))
    np.testing.assert_array_equal(programs.run(program, XlaMath(x.dtype), x, operands), [41, 40])
