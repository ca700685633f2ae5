"""Milliseconds for one DP-SGD step of 64 samples on one core: ours beside Opacus's modes.

Every rival is timed on each memory layout of the model, and its best time counts among those
that give the right sum: on channels-last, several of Opacus's modes do not. A step is the
forward and backward work, clipping, noise and the SGD update.
"""

import copy
import statistics
import time
import warnings
from collections.abc import Callable

import numpy as np
import torch
from opacus.grad_sample import GradSampleModuleFastGradientClipping, wrap_model
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import nn

from sojourn.client.training import prepare_process
from sojourn.privacy.clipping import clipped_sum
from sojourn.privacy.dpsgd import PrivateOptimizer
from sojourn.privacy.ledger import Noise, SecureNoise, SeededNoise
from sojourn.tasks import models

BATCH, CLIP = 64, 1.0
SETTINGS = {"max_grad_norm": CLIP, "expected_batch_size": BATCH}
INPUTS, TARGETS = torch.randn(BATCH, 1, 28, 28), torch.randint(10, (BATCH,))
Step = Callable[[], None]


def ours(model: nn.Module, sigma: float, noise: Noise) -> Step:
    sgd = torch.optim.SGD(model.parameters(), 0.01, fused=True)
    optimizer = PrivateOptimizer(sgd, noise, noise_multiplier=sigma, **SETTINGS)

    def step() -> None:
        optimizer.accumulate(clipped_sum(model, nn.functional.cross_entropy, INPUTS, TARGETS, CLIP))
        optimizer.step()

    return step


def opacus(model: nn.Module, sigma: float, mode: str) -> Step:
    sgd, loss = torch.optim.SGD(model.parameters(), 0.01, foreach=True), nn.CrossEntropyLoss()
    if mode.startswith(("ghost", "fast")):
        model = GradSampleModuleFastGradientClipping(
            model, max_grad_norm=CLIP, use_ghost_clipping=mode == "ghost"
        )
        optimizer = DPOptimizerFastGradientClipping(sgd, noise_multiplier=sigma, **SETTINGS)
        loss = DPLossFastGradientClipping(model, optimizer, loss)
    else:
        model = wrap_model(model, mode)
        optimizer = DPOptimizer(sgd, noise_multiplier=sigma, **SETTINGS)

    def step() -> None:
        optimizer.zero_grad(set_to_none=True)
        loss(model(INPUTS), TARGETS).backward()
        optimizer.step()

    return step


def contenders(model: nn.Module, sigma: float) -> dict[tuple[str, int], tuple[nn.Module, Step]]:
    found = {}
    seeded = SeededNoise(np.random.default_rng(0))
    for name, noise in (("Sojourn", seeded), ("Sojourn, secure noise", SecureNoise())):
        twin = copy.deepcopy(model)
        found[name, 0] = twin, ours(twin, sigma, noise)
    for mode in ("hooks", "functorch", "ew", "fast", "ghost"):
        for index, layout in enumerate((torch.contiguous_format, torch.channels_last)):
            twin = copy.deepcopy(model).to(memory_format=layout)
            found[f"Opacus {mode}", index] = twin, opacus(twin, sigma, mode)
    return found


def main() -> None:
    warnings.simplefilter("ignore")
    prepare_process(torch.device("cpu"), 0)
    print("| Model | Program | ms per step | Against Sojourn | Clipped sum differs by |")
    print("|---|---|---|---|---|")
    for name, repeats in (("lenet", 40), ("cnn", 7)):
        model, sums = models.build(name, (1, 28, 28), 10), {}
        for key, (twin, step) in contenders(model, sigma=0).items():
            try:
                step()
            except RuntimeError:  # some modes cannot take channels-last
                continue
            sums[key] = torch.cat([parameter.grad.flatten() for parameter in twin.parameters()])
        own = ("Sojourn", 0)
        gaps = {key: (found - sums[own]).norm() / sums[own].norm() for key, found in sums.items()}
        noisy = contenders(model, sigma=1)
        steps = {key: noisy[key][1] for key, gap in gaps.items() if gap < 1e-3}
        seconds: dict[tuple[str, int], list[float]] = {key: [] for key in steps}
        for _ in range(repeats):
            for key, step in steps.items():
                step()  # the others have just cooled the caches
                began_s = time.perf_counter()
                step()
                seconds[key].append(time.perf_counter() - began_s)
        for program in dict.fromkeys(program for program, _ in steps):
            took_s, key = min((statistics.median(seconds[k]), k) for k in steps if k[0] == program)
            ratio = took_s / statistics.median(seconds[own])
            print(f"| {name} | {program} | {took_s * 1000:.1f} | {ratio:.2f} | {gaps[key]:.0e} |")


if __name__ == "__main__":
    main()
