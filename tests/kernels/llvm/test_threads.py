"""How each kind of kernel is divided among threads, and that several threads then run its tasks."""

import os
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jdnn
from jdnn.kernels import dispatch
from jdnn.kernels.llvm.codegen.ir import I32, I64, PTR, VOID
from jdnn.kernels.llvm.plan import isa
from jdnn.kernels.llvm.runtime import host, jit

pytestmark = pytest.mark.skipif(
    not host.runnable() or jax.default_backend() != "cpu", reason="needs the CPU back end and its kernels"
)


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, "float32")


def normalized(x):
    return jax.nn.softmax(x) * x


def attention_gradient(q):
    return jax.grad(lambda q: jdnn.dot_product_attention(q, q, q).sum())(q)


KERNELS = {
    "product": (jdnn.matmul, [(2048, 1024), (1024, 2048)], [(8, 32), (32, 32)]),
    "one row": (jdnn.inner_product, [(1, 4096), (4096, 4096)], [(1, 64), (64, 64)]),
    "split sum": (jdnn.matmul, [(4, 2**18), (2**18, 32)], [(4, 64), (64, 32)]),
    "ragged": (lambda x, w: jdnn.ragged_dot(x, w, [1, 3]), [(512, 512), (2, 512, 512)], [(4, 32), (2, 32, 32)]),
    "convolution": (jdnn.convolution, [(8, 64, 56, 56), (64, 64, 3, 3)], [(1, 4, 6, 6), (8, 4, 3, 3)]),
    "pooling": (lambda x: jdnn.max_pool(x, 2), [(8, 64, 112, 112)], [(1, 16, 16, 16)]),
    "attention": (lambda q: jdnn.dot_product_attention(q, q, q), [(2, 1024, 8, 64)], [(1, 16, 2, 16)]),
    "attention's gradient": (attention_gradient, [(2, 1024, 8, 64)], [(1, 16, 2, 16)]),
    "rows": (jdnn.accelerate(normalized), [(4096, 768)], [(16, 768)]),
    "copy": (lambda x: jdnn.reorder(x, "ba"), [(4096, 4096)], [(64, 64)]),
}
"""A function, shapes that keep eight threads busy, and shapes that are not worth a second."""


def generated(fn, shapes, threads):
    """The last kernel that `fn` calls, on a machine with so many `threads`."""
    plans, choose = [], dispatch.choose

    def recording(*args, **options):
        choice = choose(*args, **options)
        plans.extend([choice.plan] * (choice.implementation == "llvm"))
        return choice

    with (
        mock.patch.object(host, "machine", lambda: isa.Machine(threads)),
        mock.patch.object(dispatch, "choose", recording),
        jdnn.config(implementation="llvm"),
    ):
        jdnn.explain(fn, *(floats(*shape) for shape in shapes))
    return jit.generate(plans[-1])


@pytest.mark.parametrize("name", KERNELS)
def test_large_work_gives_every_thread_the_same_number_of_tasks(name):
    fn, large, _ = KERNELS[name]
    kernel = generated(fn, large, 8)
    tasks = kernel.phases[1]
    assert kernel.workers == 8 and tasks >= 8
    assert tasks % 8 == 0 or tasks >= 4 * 8  # or so many that the last matters little


@pytest.mark.parametrize("name", KERNELS)
def test_small_work_stays_on_the_calling_thread(name):
    fn, _, small = KERNELS[name]
    assert generated(fn, small, 64).workers == 1


@pytest.mark.parametrize("name", ["one row", "split sum", "ragged", "pooling", "rows", "copy"])
def test_one_thread_gets_one_task(name):
    fn, large, _ = KERNELS[name]
    kernel = generated(fn, large, 1)
    assert (kernel.workers, kernel.phases[1]) == (1, 1)


def test_workers_follow_the_work():
    counts = [generated(jdnn.accelerate(normalized), [(rows, 1024)], 64).workers for rows in (8, 16, 100, 512, 4096)]
    assert counts == [1, 2, 12, 64, 64]


def with_rendezvous(kernel):
    """Each task first waits until two workers have started one, and gives up after ten seconds."""
    module, (task,) = kernel.module, kernel.module.functions
    task.name = "work"
    module.globals.append("@started = internal global i64 0")
    f = module.function("task", VOID, PTR, I64, I64)
    f.emit(I64, f"atomicrmw or ptr @started, {f.value(1) << f.arguments[2]} seq_cst")
    with f.loop(0, 10_000):
        started = f.emit(I64, "atomicrmw or ptr @started, i64 0 seq_cst")
        with f.when(started & started - 1 != 0):
            f.call("work", VOID, *f.arguments)
            f.ret()
        f.call("usleep", I32, f.value(1000, I32))
    return kernel


@pytest.mark.skipif(host.machine().threads < 2 or os.name != "posix", reason="needs two cores, and usleep")
def test_a_call_runs_its_tasks_on_several_threads(monkeypatch):
    """A task that no second worker joins gives up, and leaves its part of the result wrong."""
    generate = jit.generate
    monkeypatch.setenv("JDNN_CACHE", "off")
    monkeypatch.setattr(jit, "generate", lambda plan: with_rendezvous(generate(plan)))
    rng = np.random.default_rng(0)
    x, w = (rng.integers(-9, 9, shape).astype(np.float32) for shape in ((397, 131), (131, 259)))
    y = jax.jit(lambda x, w: jdnn.matmul(x, w, implementation="llvm"))(jnp.asarray(x), jnp.asarray(w))
    np.testing.assert_array_equal(y, x @ w)
