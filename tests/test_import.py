"""`import jdnn` is quick because it puts work off. What it puts off must still be there when it is needed."""

import os
import shutil
import subprocess
import sys

import pytest

from jdnn.core import imports


def run(script):
    environment = os.environ | {"JAX_PLATFORMS": "cpu"}
    done = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]


_FIRST_USE = """
import sys
import jax, numpy as np, jdnn

late = ("llvmlite", "jdnn.kernels.llvm.codegen", "jdnn.compiler", "jdnn.conversion", "jdnn.checkpoints", "flax")
assert not sys.modules.keys() & late, sys.modules.keys() & late
assert set(jdnn.__all__) <= set(dir(jdnn))
jax.make_user_context = None  # a new one would make every `jit` trace again

def loss(x):  # its derivative goes to the compiler
    return jdnn.matmul(x, x, post_ops=[jdnn.post.square()]).sum()

x = np.ones((64, 64), np.float32)
with jax.checking_leaks():
    np.testing.assert_array_equal(jax.jit(jax.grad(loss))(x), np.full(x.shape, 4 * 64 * 64))
assert "jdnn.compiler" in sys.modules
from jdnn import *
assert accelerate is sys.modules["jdnn.compiler.accelerate"].accelerate and not hasattr(jdnn, "unknown")
"""


@pytest.mark.quick
def test_the_large_parts_are_imported_on_first_use():
    run(_FIRST_USE)


@pytest.mark.parametrize("form", ["folder", "zip"])
def test_an_action_follows_its_import(tmp_path, monkeypatch, form):
    name, other, seen = f"watched_{form}", f"other_{form}", []
    for module in (name, other):
        (tmp_path / "modules").mkdir(exist_ok=True)
        (tmp_path / "modules" / f"{module}.py").write_text("value = 7")
    folder = tmp_path / "modules"
    monkeypatch.syspath_prepend(shutil.make_archive(folder, "zip", folder) if form == "zip" else folder)
    monkeypatch.setattr(sys, "meta_path", list(sys.meta_path))
    for _ in range(2):
        imports.after_import(name, lambda: seen.append(sys.modules[name].value))
    assert not seen
    __import__(name), __import__(other)
    assert seen == [7, 7]
    imports.after_import(name, lambda: seen.append("at once"))
    assert seen == [7, 7, "at once"]
