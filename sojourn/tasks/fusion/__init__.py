"""Kernel fusion and a faster memory layout for any model's convolutions."""

import copy
from collections.abc import Callable

import torch
from torch import Tensor, nn

TOLERANCE = 1e-3  # of a tensor's norm; sums are taken in another order

Objective = Callable[[nn.Module], Tensor]


def optimise_convolutions(model: nn.Module, objective: Objective, fuse: bool) -> None:
    """Apply each rewrite that leaves `objective`, a loss on one batch, and its gradients alone.

    fuse: also fuse convolutions with their pooling, which suits plain training on a CPU.
    """
    if not any(isinstance(layer, nn.Conv2d) for layer in model.modules()):
        return
    for rewrite in (_fuse_pooling, _store_channels_last) if fuse else (_store_channels_last,):
        try:
            with torch.random.fork_rng(devices=[]):
                plain, trial = copy.deepcopy(model), copy.deepcopy(model)
                rewrite(trial, objective)
                expected, found = (_results(each, objective) for each in (plain, trial))
        except Exception:  # such as a `view` that counts on the usual order in memory
            continue
        if (expected - found).norm() <= TOLERANCE * expected.norm():
            rewrite(model, objective)


def _results(model: nn.Module, objective: Objective) -> Tensor:
    trained, parts = [p for p in model.parameters() if p.requires_grad], []
    for training in (False, True):
        torch.default_generator.manual_seed(0)
        loss = objective(model.train(training))
        parts += [loss, *torch.autograd.grad(loss, trained, materialize_grads=True)]
    return torch.cat([part.detach().flatten() for part in parts])


def _store_channels_last(model: nn.Module, _: Objective) -> None:
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d) and "forward" not in vars(layer):
            layer.to(memory_format=torch.channels_last)  # type: ignore[call-overload]


def _fuse_pooling(model: nn.Module, objective: Objective) -> None:
    from sojourn.tasks.fusion.pooled_convolution import Deferral, is_fusable  # loads Numba

    deferrals = [
        Deferral(layer)
        for layer in model.modules()
        if isinstance(layer, nn.Conv2d) and is_fusable(layer) and "forward" not in vars(layer)
    ]
    for deferral in deferrals:
        vars(deferral.layer)["forward"] = deferral
    with torch.no_grad():
        objective(model.eval())
    for deferral in deferrals:
        if not deferral.was_fused:
            del vars(deferral.layer)["forward"]
