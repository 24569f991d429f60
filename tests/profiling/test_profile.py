"""`profile`. Nothing here depends on how long anything takes."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from jdnn.kernels.llvm.runtime import host
from jdnn.profiling import timeline
from jdnn.profiling.table import Profile, Timing

pytestmark = pytest.mark.quick


@pytest.mark.skipif(host.current() is None, reason="needs the CPU kernels")
def test_kernels_and_xlas_operations_are_counted_in_each_step_of_a_scan():
    def model(stack, x, *, name):
        def layer(x, w):
            with jax.named_scope(name):
                return jnp.sin(jdnn.matmul(x, w, post_ops=[jdnn.post.relu()], implementation="llvm")), None

        return jax.lax.scan(layer, x, stack)[0], "no array"

    args = np.ones((3, 32, 32), np.float32), jnp.ones((8, 32))
    profile = jdnn.profile(model, *args, name="<block>", repeats=2)
    (decision,) = jdnn.explain(lambda *args: model(*args, name="block")[0], *args)
    (kernel,) = (row for row in profile if row.implementation == "llvm")
    assert (kernel.operation, kernel.problem, kernel.tiles) == ("product", decision.problem, decision.tiles)
    assert (kernel.calls, kernel.scopes) == (3, ("while/body/<block>",))
    (sine,) = (row for row in profile if row.operation == "sine")
    assert (sine.implementation, sine.problem, sine.calls) == ("xla", "f32[8,32] -> f32[8,32]", 3)
    assert "while" not in {row.operation for row in profile}
    times = [row.seconds for row in profile]
    assert times == sorted(times, reverse=True)
    assert kernel.seconds > 0
    assert sum(times) <= profile.seconds
    assert "at while/body/<block>/sin" in str(profile)
    assert "&lt;block&gt;" in profile._repr_html_()
    assert "<block>" not in profile._repr_html_()


def test_a_fusion_is_named_by_its_operations():
    (row,) = jdnn.profile(lambda x: jnp.sin(x) * x, jnp.ones((4, 6)), repeats=1)
    assert (row.operation, row.problem, row.calls) == ("sine multiply", "f32[4,6] -> f32[4,6]", 1)


def test_a_transformation_of_no_scope_is_left_out():
    (row,) = jdnn.profile(jax.named_scope("outer")(jax.vmap(jax.lax.sin)), jnp.ones((4, 6)), repeats=1)
    assert row.scopes == ("outer/sin",)


def test_a_loop_that_xla_compiles_whole_has_a_row():
    profile = jdnn.profile(lambda x: jax.lax.fori_loop(0, 50, lambda _, x: jnp.sin(x), x), jnp.ones(2), repeats=1)
    assert any("sine" in row.operation for row in profile)


def test_overlapping_operations_count_once():
    spans = [("a", 0, 10), ("b", 4, 14), ("a", 20, 22), ("instant", 21, 21)]
    assert timeline.shares(timeline.Span(*span) for span in spans) == {"a": 4 + 2, "b": 10, "instant": 0}


def test_the_table_sums_up_what_it_leaves_out():
    kernel = Timing("llvm", "product", "a x b", "", ("net/layer_0/up", "net/layer_1/up"), 2, 0.005)
    others = [Timing("xla", name, "c -> c", "", (), 3, 0.002) for name in ("add", "copy")]
    assert Profile((kernel, *others), 0.01).table(1).splitlines() == [
        "10.000 ms: 50% in jdnn's kernels, 40% in XLA's operations, 10% between them",
        "       ms  share  calls  runs on",
        "    5.000  50.0%      2  llvm     product: a x b  at net/layer_*/up",
        "    4.000  40.0%      6  xla      2 more",
    ]


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match="fn must be a function, got int"):
        jdnn.profile(1)
    with pytest.raises(ValueError, match="repeats must be a positive integer, got 0"):
        jdnn.profile(jnp.sin, 1.0, repeats=0)
    with pytest.raises(TypeError, match="args must hold values, got a ShapeDtypeStruct"):
        jdnn.profile(jnp.sin, jax.ShapeDtypeStruct((2,), jnp.float32))
    with pytest.raises(ValueError, match="rows must be None or an integer from 0, got -1"):
        Profile((), 1.0).table(-1)
