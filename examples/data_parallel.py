"""Trains one model in two processes on this machine, joined by `jax.distributed`, and again in one process.

Each process holds its half of every batch. The step is plain JAX under `jdnn.jit`, and XLA adds up the gradients.
"""

from __future__ import annotations

import argparse
import json
import socket
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np

import jdnn

BATCH, WIDTH, RATE = 256, 128, 0.2


def step(params, x, y):
    def loss(params):
        hidden = jax.nn.gelu(jax.nn.standardize(x) @ params["up"])
        return jnp.square(hidden @ params["down"] - y).mean()

    value, gradients = jax.value_and_grad(loss)(params)
    return jax.tree.map(lambda p, g: p - RATE * g, params, gradients), value


def train(steps):
    """What each process runs. Returns the losses, and the text of the compiled step."""
    mesh = jax.make_mesh((jax.device_count(),), ("batch",), (jax.sharding.AxisType.Auto,))
    rows, rng = jax.NamedSharding(mesh, jax.P("batch")), np.random.default_rng(0)
    params = dict(zip(("up", "down"), rng.standard_normal((2, WIDTH, WIDTH), np.float32) / WIDTH**0.5, strict=True))
    fast, losses = jdnn.jit(step, donate_argnums=0), []
    for _ in range(steps):
        x = np.split(rng.standard_normal((BATCH, WIDTH), np.float32), jax.process_count())[jax.process_index()]
        batch = jax.make_array_from_process_local_data(rows, (x, np.sin(x)))
        params, loss = fast(params, *batch)
        losses.append(float(loss))
    return losses, fast.lower(params, *batch).compile().as_text()


def launch(processes, steps):
    """Starts so many copies of this program, and gives what the first has found."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = "{}:{}".format(*probe.getsockname())
    command = [sys.executable, "-m", __spec__.name, f"--steps={steps}", f"--processes={processes}", f"--at={address}"]
    children = [subprocess.Popen([*command, f"--rank={i}"], stdout=subprocess.PIPE) for i in range(processes)]
    try:
        printed = [child.communicate(timeout=300)[0] for child in children]
    finally:
        for child in children:
            child.kill()
    if any(child.returncode for child in children):
        raise SystemExit("a process has failed")
    return json.loads(printed[0].splitlines()[-1])


def main(argv=None):
    parser = argparse.ArgumentParser(prog="python -m examples.data_parallel", description=__doc__.partition("\n")[0])
    parser.add_argument("--steps", type=int, default=50)
    parser.add_argument("--processes", type=int, default=2, choices=(1, 2, 4))
    parser.add_argument("--at", help=argparse.SUPPRESS)
    parser.add_argument("--rank", type=int, help=argparse.SUPPRESS)
    args = parser.parse_args(argv)
    if args.rank is None:
        found = {count: launch(count, args.steps) for count in (1, args.processes)}
        print("processes  first loss  last loss  kernels  all-gathers")
        for count, (losses, kernels, gathers) in found.items():
            print(f"{count:9}{losses[0]:12.6f}{losses[-1]:11.6f}{kernels:9}{gathers:13}")
        return found
    jax.config.update("jax_platforms", "cpu")
    alone = {"coordinator_bind_address": args.at, "cluster_detection_method": "deactivate"}
    jax.distributed.initialize(args.at, args.processes, args.rank, **alone)
    losses, text = train(args.steps)
    print(json.dumps([losses, text.count('custom_call_target="jdnn'), text.count(" all-gather(")]))


if __name__ == "__main__":
    main()
