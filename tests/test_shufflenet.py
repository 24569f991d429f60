"""The ShuffleNet example against plain JAX."""

import functools
import re

import jax
import numpy as np
import pytest

import jdnn
from examples import shufflenet
from tests.support.programs import on_cpu

pytestmark = on_cpu


@pytest.mark.thorough
def test_the_losses_are_those_of_plain_jax():
    training, params = shufflenet.load_data()[0], shufflenet.initial_params(units=1)
    _, losses, _ = shufflenet.train(shufflenet.model, shufflenet.blocked(params), *training, steps=5, batch=4)
    _, expected, _ = shufflenet.train(shufflenet.plain_model, params, *training, steps=5, batch=4)
    np.testing.assert_allclose(losses, expected, rtol=1e-4)


def test_every_pass_runs_on_a_kernel_and_no_image_leaves_its_blocks():
    params = jax.eval_shape(shufflenet.blocked, shufflenet.initial_params())
    gradient = jax.grad(functools.partial(shufflenet.loss, shufflenet.model))
    decisions = jdnn.explain(gradient, params, np.zeros((32, 1, 16, 16), np.float32), np.zeros(32, np.int32))
    assert {(d.implementation, d.reorders) for d in decisions} == {("llvm", ())}
    layouts = re.findall(r"\[32, \d\d, (?:8, 8|16, 16)\](:\w+)?", repr(decisions))
    assert set(layouts) == {":aBcd16b"}


@pytest.mark.slow
def test_it_learns(capsys):
    shufflenet.main(["--plain-steps", "2"])
    assert float(re.search(r"accuracy ([\d.]+)%", capsys.readouterr().out)[1]) > 95
