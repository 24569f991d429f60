"""Programs that leave their thread or process: export, compilation caches, jax.distributed, threads, forks."""

import os
import pickle
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
from jax import export
from jax.experimental import serialize_executable
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P

import jdnn
from jdnn import post
from tests.support.programs import KERNEL, assert_close, calls_a_kernel, normal, on_cpu

pytestmark = pytest.mark.usefixtures("strict")

X, W = normal((4, 32), (32, 20))


def start(script, *args):
    """A fresh Python on the CPU that can import this checkout."""
    path = os.pathsep.join([str(Path(jdnn.__file__).parents[1]), os.environ.get("PYTHONPATH", "")])
    return subprocess.Popen(
        [sys.executable, "-c", script, *map(str, args)],
        env=os.environ | {"PYTHONPATH": path, "JAX_PLATFORMS": "cpu"},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def outputs(*processes):
    try:
        found = [process.communicate(timeout=240) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "\n".join(errors for _, errors in found)
    return [printed.strip() for printed, _ in found]


def model(x, w):
    return jdnn.shuffle(jdnn.matmul(x, w, post_ops=[post.relu()], out_layout="aB8b"), groups=2)


def expected(x, w):
    y = np.maximum(x @ np.asarray(jdnn.dequantize(w), np.float64), 0)
    return y.reshape(len(x), 2, -1).swapaxes(1, 2).reshape(y.shape)


@pytest.mark.quick
def test_export_with_a_symbolic_batch_for_several_platforms():
    w = jdnn.prepack(W, "int4", group_size=16)
    x = jax.ShapeDtypeStruct(export.symbolic_shape("b, 32"), np.float32)
    exported = export.export(jax.jit(model), platforms=("cpu", "cuda", "tpu"))(x, w)
    assert "custom_call" not in exported.mlir_module().replace("custom_call @shape_assertion", "")
    loaded = export.deserialize(exported.serialize())
    for rows in (1, 4):
        assert_close(loaded.call(X[:rows], w), expected(X[:rows], w))


@pytest.mark.parametrize("dtype", [np.float32, np.int8])
def test_export_with_every_size_symbolic(dtype):
    def f(x, w):
        return jdnn.einsum("mk,kn", jdnn.reorder(x, "aB8b"), jdnn.pack(w, "BA4a4b"))

    x, w = ((z * 8).astype(dtype) for z in (X[:, :29], W[:29]))
    exported = export.export(jax.jit(f))(*export.symbolic_args_specs((x, w), ("m, k", "k, n")))
    assert_close(export.deserialize(exported.serialize()).call(x, w), x.astype(np.float64) @ w)


def test_export_keeps_the_gradient():
    def f(x, w):
        return jdnn.matmul(x, w, post_ops=[post.square()]).sum() / 2

    w = jdnn.pack(W, "Ba8b")
    exported = export.export(jax.jit(f))(jax.ShapeDtypeStruct(export.symbolic_shape("b, 32"), np.float32), w)
    loaded = export.deserialize(exported.serialize(vjp_order=1))
    assert_close(jax.jit(jax.grad(loaded.call, (0, 1)))(X, w), (X @ W @ W.T, X.T @ X @ W))


@on_cpu
def test_export_of_a_sharded_program():
    mesh = jax.make_mesh((4,), ("d",), axis_types=(AxisType.Explicit,))
    w = jdnn.pack(W, "Ba4b")
    w = jax.device_put(w, jdnn.partition_specs(w, NamedSharding(mesh, P("d"))))
    x = jax.device_put(X, NamedSharding(mesh, P(None, "d")))
    with jax.set_mesh(mesh):
        found = export.deserialize(export.export(jax.jit(model))(x, w).serialize()).call(x, w)
    assert_close(found, expected(X, W))


def test_export_refuses_a_forced_kernel():
    with jdnn.config(implementation=KERNEL), pytest.raises(NotImplementedError, match="exported"):
        export.export(jax.jit(model))(X, W)


LOAD_EXPORTED = """
import sys
sys.modules["jdnn"] = sys.modules["llvmlite"] = sys.modules["triton"] = None
import numpy as np
from jax import export
exported = export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
np.save(sys.argv[2], exported.call(np.load(sys.argv[2])))
"""


def test_export_loads_in_a_process_without_jdnn(tmp_path):
    w = jdnn.prepack(W, "int4", group_size=16)
    exported = export.export(jax.jit(lambda x: jdnn.unpack(model(x, w))), platforms=("cpu",))(X)
    (tmp_path / "model").write_bytes(exported.serialize())
    np.save(tmp_path / "x.npy", X)
    outputs(start(LOAD_EXPORTED, tmp_path / "model", tmp_path / "x.npy"))
    assert_close(np.load(tmp_path / "x.npy"), expected(X, w))


COMPILE_WITH_CACHE = """
import sys
import jax, numpy as np, jdnn
jax.config.update("jax_compilation_cache_dir", sys.argv[1])
jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
events = []
jax.monitoring.register_event_listener(lambda event, **_: events.append(event.rpartition("/")[2]))
x, w = np.random.default_rng(0).integers(-8, 8, (2, 24, 24)).astype("f")
cases = {"relu": np.maximum(x @ w, 0), "abs": np.abs(x @ w)}
for name in sys.argv[2:]:
    f = jax.jit(lambda x, w: jdnn.matmul(x, w, post_ops=[getattr(jdnn.post, name)()], implementation="llvm"))
    np.testing.assert_array_equal(f(x, w), cases[name])
print(events.count("cache_hits"), events.count("cache_misses"))
"""


@on_cpu
@pytest.mark.quick
@pytest.mark.thorough
def test_persistent_cache_across_processes(tmp_path):
    """The second process meets the kernels in the other order, which would show a name that is a mere counter."""
    assert outputs(start(COMPILE_WITH_CACHE, tmp_path, "relu", "abs")) == ["0 2"]
    assert outputs(start(COMPILE_WITH_CACHE, tmp_path, "abs", "relu")) == ["2 0"]


LOAD_EXECUTABLE = """
import pickle, sys
import jax, numpy as np
for name in sys.argv[3:]:
    __import__(name)
from jax.experimental import serialize_executable
serialized, args = pickle.load(open(sys.argv[1], "rb"))
np.save(sys.argv[2], serialize_executable.deserialize_and_load(*serialized)(*args))
"""


@on_cpu
@pytest.mark.parametrize("order", [1, -1], ids=["jdnn first", "jdnn last"])
def test_serialized_executable_runs_in_a_fresh_process(tmp_path, order):
    with jdnn.config(implementation="llvm"):
        compiled = jax.jit(lambda x, w: jdnn.unpack(model(x, w))).lower(X, W).compile()
    assert calls_a_kernel(compiled)
    (tmp_path / "executable").write_bytes(pickle.dumps((serialize_executable.serialize(compiled), (X, W))))
    modules = ("jdnn", serialize_executable.__name__)[::order]
    outputs(start(LOAD_EXECUTABLE, tmp_path / "executable", tmp_path / "y.npy", *modules))
    assert_close(np.load(tmp_path / "y.npy"), expected(X, W))


ONE_OF_TWO = """
import sys
import jax, numpy as np, jdnn
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
address = f"127.0.0.1:{sys.argv[1]}"
jax.config.update("jax_num_cpu_devices", 2)
jax.distributed.initialize(
    address, 2, int(sys.argv[2]), coordinator_bind_address=address, cluster_detection_method="deactivate"
)
mesh = jax.make_mesh((2, 2), ("model", "data"), axis_types=(AxisType.Explicit,) * 2)
x, w = np.random.default_rng(0).integers(-7, 8, (2, 32, 32)).astype("f")

def put(t, spec):
    shardings = jdnn.partition_specs(t, NamedSharding(mesh, spec))
    return jax.tree.map(lambda a, s: jax.make_array_from_callback(a.shape, s, np.asarray(a).__getitem__), t, shardings)

def loss(x, w, frozen):
    hidden = jdnn.matmul(x, w, post_ops=[jdnn.post.relu()])  # column parallel
    return jdnn.matmul(hidden, frozen).sum()  # row parallel: the sum crosses the processes

frozen = jdnn.as_quantized(w.astype("int8"), np.ones((4, 32), "f"), dtype="int4", layout="Ba8b")
args = put(x, P("data")), put(jdnn.pack(w, "Ba8b"), P(None, "model")), put(frozen, P("model"))
with jax.set_mesh(mesh), jdnn.config(implementation="llvm"):
    step = jax.jit(jax.value_and_grad(loss, 1)).lower(*args).compile()
    value, gradient = step(*args)
    gradient = jdnn.unpack(gradient)
assert "jdnn" in step.as_text() and "all-gather" not in step.as_text()
assert value == (np.maximum(x @ w, 0) @ w).sum()
for shard in gradient.addressable_shards:
    np.testing.assert_array_equal(shard.data, (x.T @ ((x @ w > 0) * w.sum(1)))[shard.index])
print("processes:", jax.process_count())
"""


@on_cpu
@pytest.mark.thorough
def test_two_processes_joined_by_jax_distributed():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    for printed in outputs(start(ONE_OF_TWO, port, 0), start(ONE_OF_TWO, port, 1)):
        assert "processes: 2" in printed


@pytest.mark.quick
def test_16_threads_compile_and_call_at_once():
    """Pairs of threads ask for the same new kernel, and each thread has its own `config`."""
    barrier = threading.Barrier(16)

    def work(i):
        x, w = normal((3 + i % 8, 41), (41, 19), seed=i)
        name = "xla" if i % 8 == 7 else KERNEL
        f = jax.jit(lambda x, w: jdnn.matmul(x, w, post_ops=[post.relu()], precision="highest"))
        with jdnn.config(implementation=name):
            barrier.wait(timeout=120)
            for _ in range(20):
                assert_close(f(x, w), np.maximum(x.astype(np.float64) @ w, 0))
            return jdnn.explain(f, x, w)[0].implementation == name

    with ThreadPoolExecutor(16) as pool:
        assert all(pool.map(work, range(16)))


TO_THE_END = """
import atexit, os, threading
import jax, numpy as np, jdnn
from jdnn.ops import tiled

def work(where, rows):
    x = np.ones((rows, 40), np.float32)
    print(where, jdnn.matmul(x, x.T, implementation="llvm")[0, 0], flush=True)
    if where != "child":
        codes = jdnn.prepack(np.ones((256, 64), np.float32), "int8", group_size=32).data
        print(np.asarray(codes).min(), flush=True)

if (child := os.fork()) == 0:  # once its back end is up, JAX itself hangs in a child
    work("child", 2)
    os._exit(0)
os.waitpid(child, 0)
tiled.SMALL = tiled.CPU_TILE = tiled.THREAD_TILE = 4096
atexit.register(work, "atexit", 4)
threading.Thread(target=lambda: (threading.main_thread().join(), work("thread", 3))).start()
"""


@on_cpu
@pytest.mark.quick
@pytest.mark.thorough
def test_new_shapes_in_a_forked_child_after_the_main_thread_and_at_exit():
    assert outputs(start(TO_THE_END)) == ["child 40.0\nthread 40.0\n127\natexit 40.0\n127"]
