"""Trains data-parallel in several local processes, under JAX's own distributed runtime.

Each process holds a share of every batch and a copy of the parameters. The ops need nothing for
that: the batch stays where it is, and the loss and the norm's statistics are those of all processes
together. With one process the losses are the same.

The data is that of digits.py: Alpaydin and Kaynak (UCI, CC BY 4.0).
"""

import argparse
import socket
import subprocess
import sys

import jax
import numpy as np
import optax
from flax import nnx
from sklearn.datasets import load_digits

import jax_ops
from jax_ops.nnx import BatchNorm, Conv, HingeForest

BATCH = 96


class Network(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.conv = Conv(1, 8, (4, 4), 2, use_bias=False, rngs=rngs)
        self.norm = BatchNorm(8, activation="mish", rngs=rngs)
        self.forest = HingeForest(4 * 4 * 8, 50, depth=3, extra=(10,), rngs=rngs)

    def __call__(self, images: jax.Array) -> jax.Array:
        return self.forest(self.norm(self.conv(images)).reshape(len(images), -1)).sum(1) / 7


@nnx.jit
def train_step(
    model: Network, optimizer: nnx.Optimizer, images: jax.Array, labels: jax.Array
) -> jax.Array:
    loss, gradients = nnx.value_and_grad(lambda m: jax_ops.cross_entropy(m(images), labels))(model)
    optimizer.update(model, gradients)
    return loss


def train(steps: int) -> None:
    digits = load_digits()
    images, labels = (digits.images[..., None].astype("float32") - 5) / 6, digits.target
    mesh = jax.make_mesh((jax.device_count(),), ("data",))
    by_batch = jax.NamedSharding(mesh, jax.P("data"))
    # All processes draw the same parameters and the same batches, and each keeps its share.
    batches = np.random.default_rng(0).integers(len(images), size=(steps, BATCH))
    with jax.set_mesh(mesh):
        model = nnx.jit(lambda: Network(nnx.Rngs(0)))()
        optimizer = nnx.Optimizer(model, optax.sgd(0.3), wrt=nnx.Param)
        for step, batch in enumerate(batches, 1):
            own = np.split(batch, jax.process_count())[jax.process_index()]
            shares = (
                jax.make_array_from_process_local_data(by_batch, a[own]) for a in (images, labels)
            )
            loss = float(train_step(model, optimizer, *shares))
            if jax.process_index() == 0 and step % 10 == 0:
                print(f"step {step:3}   loss {loss:.5f}", flush=True)


def launch(processes: int) -> None:
    """Starts this program once for each process. On a cluster its scheduler does that."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, *sys.orig_argv[1:], "--coordinator", address, "--index"]
    workers = [subprocess.Popen([*command, str(index)]) for index in range(processes)]
    sys.exit(max(worker.wait() != 0 for worker in workers))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--processes", type=int, default=2)
    parser.add_argument("--steps", type=int, default=100)
    parser.add_argument("--platform", choices=["cpu", "cuda"], default="cpu", help="a device each")
    parser.add_argument("--coordinator", help="the first process's address")
    parser.add_argument("--index", type=int, help="of this process")
    options = parser.parse_args()
    if options.processes < 1 or BATCH % options.processes:
        parser.error(f"--processes must divide the batch of {BATCH}")
    if options.coordinator is None:
        launch(options.processes)
    jax.config.update("jax_platforms", options.platform)
    jax.distributed.initialize(
        options.coordinator,
        options.processes,
        options.index,
        local_device_ids=[options.index],
        coordinator_bind_address=options.coordinator,
        cluster_detection_method="deactivate",
    )
    train(options.steps)


if __name__ == "__main__":
    main()
