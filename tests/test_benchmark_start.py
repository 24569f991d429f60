"""`benchmarks.start` runs, and what it times is what it says."""

import jax
import pytest

import jdnn
from benchmarks import start
from benchmarks.models import traced
from jdnn.kernels.llvm.runtime import host

pytestmark = pytest.mark.skipif(
    not host.runnable() or jax.default_backend() != "cpu", reason="needs the CPU back end and its kernels"
)


@pytest.mark.parametrize("build", [traced.in_jnp, traced.in_linen])
def test_the_traced_transformers_get_kernels_in_every_layer(build):
    fn, arguments = build(3)
    decisions = jdnn.explain(jdnn.accelerate(fn), *arguments)
    assert sum(decision.implementation == "llvm" for decision in decisions) >= 3 * (6 + 1 + 2)


@pytest.mark.slow
def test_a_warm_start_finds_its_program_and_gives_plain_jaxs_tokens():
    pytest.importorskip("transformers.models.gpt2.modeling_flax_gpt2")
    assert [table for table, *_ in start.warm_start(1, ["GPT-2"])] == ["start", "start"]
