"""Executes the notebooks, and fails if a cell does. With --write, stores their new outputs."""

import argparse
import os
import sys
import tempfile
import time
from pathlib import Path

import nbformat
from nbclient import NotebookClient
from nbclient.exceptions import CellExecutionError
from traitlets.config import Config

HERE = Path(__file__).resolve().parent


def execute(path):
    """The notebook, run in an empty directory. Warnings name local paths, so they are printed and not kept."""
    notebook = nbformat.read(path, as_version=4)
    with tempfile.TemporaryDirectory() as directory:
        config = Config()
        if os.name == "posix":  # a socket in the private directory, instead of a TCP port
            config.KernelManager.update(transport="ipc", ip=os.path.join(directory, "kernel"))
        client = NotebookClient(notebook, config=config, timeout=600, record_timing=False, coalesce_streams=True)
        client.execute(cwd=directory)
    for cell in notebook.cells:
        for output in [output for output in cell.get("outputs", ()) if output.get("name") == "stderr"]:
            print(output.text, end="", file=sys.stderr)
            cell.outputs.remove(output)
    return notebook


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, help="which to run (default: all)")
    parser.add_argument("--write", action="store_true", help="store the outputs in the notebooks")
    args = parser.parse_args()
    if missing := [path for path in args.notebooks if not path.is_file()]:
        parser.error(f"no such notebook: {missing[0]}")
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(HERE.parent), os.environ.get("PYTHONPATH")]))
    failed = False
    for path in args.notebooks or sorted(HERE.glob("*.ipynb")):
        start = time.perf_counter()
        try:
            notebook = execute(path)
        except CellExecutionError as error:
            print(f"{path.name} failed:\n{error}", file=sys.stderr)
            failed = True
            continue
        if args.write:
            nbformat.write(notebook, path)
        print(f"{path.name}: {time.perf_counter() - start:.0f} s", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
