"""Our worker pool and our SGD, each beside the library class that could replace it.

    python benchmarks/plumbing.py

The pools send a batch of ten models to one forked worker, which sends it back.
"""

import contextlib
import multiprocessing
import statistics
import subprocess
import sys
import timeit
from concurrent.futures import ProcessPoolExecutor

import numpy as np
import torch
from flwr.app import ArrayRecord, Message, RecordDict
from flwr.clientapp import ClientApp

from sojourn.client.training import SGD
from sojourn.simulation.backends.pool import WorkerPool

LENET = [150, 6, 2400, 16, 30720, 120, 10080, 84, 840, 10]  # the sizes of its arrays
FIRST_STEP = """
import time, torch
from sojourn.client.training import SGD
weights = torch.zeros(1, requires_grad=True)
weights.grad, began_s = torch.ones(1), time.perf_counter()
{}([weights], 0.1, 0.5).step()
print(time.perf_counter() - began_s)
"""


def echo(message, context=None):
    return Message(message.content, reply_to=message)


def compare(title, unit, scale, ours, library, rounds=20):
    """Alternate between the two, so that a busy machine slows both alike."""
    times_s = [[timeit.timeit(each, number=1) for each in (ours, library)] for _ in range(rounds)]
    report(title, unit, *(scale * statistics.median(each) for each in zip(*times_s, strict=True)))


def report(title, unit, ours, library):
    print(f"{title:<34}{ours:9.1f} {unit}{library:9.1f} {unit}")


def pools(title, sizes):
    def model():
        return ArrayRecord([np.ones(size, np.float32) for size in sizes])

    app, fork = ClientApp(), multiprocessing.get_context("fork")
    app.train()(echo)
    with contextlib.closing(WorkerPool(app, 1)) as ours, ProcessPoolExecutor(1, fork) as library:
        message = Message(RecordDict({str(index): model() for index in range(10)}), 0, "train")
        compare(
            *(title, "ms", 1e3),
            lambda: ours.send_and_receive([message]),
            lambda: library.submit(echo, message).result(),
        )


def optimizers():
    torch.set_num_threads(1)
    weights = [torch.zeros(size, requires_grad=True) for size in LENET]
    for each in weights:
        each.grad = torch.ones_like(each)
    ours, library = SGD(weights, 0.1, 0.5), torch.optim.SGD(weights, 0.1, 0.5, fused=True)
    compare("SGD, a step of LeNet", "µs", 1e6, ours.step, library.step, rounds=2000)
    codes = (FIRST_STEP.format(name) for name in ("SGD", "torch.optim.SGD"))
    first_s = (float(subprocess.check_output([sys.executable, "-c", code])) for code in codes)
    report("SGD, a worker's first step", "ms", *(1e3 * each for each in first_s))


if __name__ == "__main__":
    print(f"{'':<34}{'Ours':>12}{'Library':>12}")
    pools("Pool, ten LeNets there and back", LENET)
    pools("Pool, ten models of 2 MB", [1 << 19])
    optimizers()
