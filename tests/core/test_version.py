"""The hash that keeps one jdnn from running another's kernels, however it is installed."""

import compileall
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import jdnn
from jdnn.core import version
from jdnn.kernels.llvm.runtime import host


def install(folder, form, text):
    """A package of `version` and one module of this `text`. Gives its entry for `sys.path`."""
    shutil.rmtree(folder, ignore_errors=True)
    (core := folder / "package" / "core").mkdir(parents=True)
    shutil.copy(version.__file__, core)
    for path in (core.parent / "__init__.py", core / "__init__.py", core / "generator.py"):
        path.write_text(text * (path.stem == "generator"))
    if "bytecode" in form:
        compileall.compile_dir(folder, legacy=True, quiet=1)
        for path in list(folder.rglob("*.py")):
            path.unlink()
    return shutil.make_archive(folder, "zip", folder) if "zip" in form else folder


def run(script, path, **environment):
    environment = os.environ | {"PYTHONPATH": str(path), **environment}
    return subprocess.run(
        [sys.executable, "-P", "-c", script], env=environment, stdout=subprocess.PIPE, check=True
    ).stdout


def hash_of(path, after_import=""):
    return run(f"from package.core import version\n{after_import}\nprint(version.running().hex())", path)


@pytest.mark.parametrize("form", ["source", "zip", "bytecode", "zip of bytecode"])
def test_it_changes_with_any_module_and_only_then(tmp_path, form):
    first, second, again = (hash_of(install(tmp_path / "a", form, text)) for text in ("x = 1", "x = 2", "x = 1"))
    assert first == again != second


def test_the_same_source_has_one_hash_wherever_it_lies(tmp_path):
    assert hash_of(install(tmp_path / "a", "source", "x = 1")) == hash_of(install(tmp_path / "b", "zip", "x = 1"))


def test_a_process_whose_files_have_changed_passes_for_neither_version(tmp_path):
    folder = install(tmp_path / "a", "source", "x = 1")
    edit = f"open({str(folder / 'package/core/generator.py')!r}, 'w').write('x = 22')"
    assert len({hash_of(folder), hash_of(folder, edit), hash_of(folder)}) == 3


def test_modules_that_cannot_be_listed_share_nothing(tmp_path):
    """As in a frozen application whose importer does not support `pkgutil`."""
    folder = install(tmp_path / "a", "source", "x = 1")
    script = "import pkgutil; pkgutil.iter_modules = lambda *args: []\nfrom package.core import version\n"
    assert len({run(script + "print(version.running().hex())", folder) for _ in range(2)}) == 2


@pytest.mark.slow
@pytest.mark.skipif(not host.runnable(), reason="needs the CPU kernels")
def test_two_zipped_versions_with_one_cache_run_their_own_kernels(tmp_path):
    script = """if True:
        import jdnn, numpy as np
        x = np.ones((3, 3), np.float32)
        print(jdnn.matmul(x, x, post_ops=[jdnn.post.square()], implementation="llvm")[0, 0])
    """
    for name, formula, expected in (("a", "x * x", 9), ("b", "x * x * x", 27)):
        package = tmp_path / name / "jdnn"
        shutil.copytree(Path(jdnn.__file__).parent, package, ignore=shutil.ignore_patterns("__pycache__"))
        post = package / "post.py"
        post.write_text(post.read_text().replace("lambda m, x: x * x\n", f"lambda m, x: {formula}\n"))
        archive = shutil.make_archive(package.parent, "zip", package.parent)
        assert float(run(script, archive, JDNN_CACHE=str(tmp_path / "cache"), JAX_PLATFORMS="cpu")) == expected
