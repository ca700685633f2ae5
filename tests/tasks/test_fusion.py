import copy
import random

import pytest
import torch
from torch import nn
from torch.nn import functional

from sojourn.client.training import SGD
from sojourn.tasks.fusion import optimise_convolutions


class Written(nn.Module):
    """A user's model, with whatever it does after its convolution."""

    def __init__(self, after, layer=None):
        super().__init__()
        self.layer, self.after = layer or nn.Conv2d(1, 6, 5, padding=2), after

    def forward(self, images):
        return self.after(self.layer(images))


def results(model, images):
    images = images.clone().requires_grad_()
    outputs = model(images)
    weights = torch.linspace(-1, 2, outputs.numel()).view(outputs.shape)
    return outputs, *torch.autograd.grad((outputs * weights).sum(), [images, *model.parameters()])


def optimised(model, images, fused=True):
    model = copy.deepcopy(model)
    optimise_convolutions(model, lambda each: each(images).square().mean(), fuse=True)
    assert ("forward" in vars(model.layer)) == fused  # a rewrite that fails is dropped silently
    return model


def assert_same(model, fast, images):
    torch.testing.assert_close(results(fast, images), results(model, images), atol=2e-3, rtol=1e-3)


@pytest.mark.parametrize(
    ("layer", "size"),
    [
        (nn.Conv2d(1, 6, 5, padding=2), (28, 28)),
        (nn.Conv2d(6, 16, 5), (14, 15)),
        (nn.Conv2d(3, 37, (3, 2), padding=(0, 3), bias=False), (9, 4)),
        (nn.Conv2d(6, 16, 5), (6, 6)),
    ],
)
def test_the_fused_operation_has_torchs_values_and_gradients(layer, size):
    torch.manual_seed(0)
    layer.reset_parameters()
    model = Written(lambda x: functional.max_pool2d(x.relu(), 2), layer)
    images = torch.randn(3, layer.in_channels, *size)
    fast = optimised(model, images)
    assert vars(fast.layer)["forward"].was_fused
    for batch in (images, images[:1], torch.zeros_like(images)):  # zeros are all ties
        assert_same(model, fast, batch)


@pytest.mark.parametrize(
    ("after", "fused"),
    [
        (nn.Sequential(nn.ReLU(inplace=True), nn.MaxPool2d(2, 2)), True),
        (lambda x: functional.relu(functional.max_pool2d(x, (2, 2))).view(2, -1), True),
        (lambda x: functional.max_pool2d(x, 2).sum() + x.mean(), True),
        (lambda x: functional.max_pool2d(x, 2, stride=1), False),
        (lambda x: functional.max_pool2d(x, 3).view(2, -1), False),
        (lambda x: functional.max_pool2d(x.mul_(-1), 2), False),
        (lambda x: functional.max_pool2d(x.tanh(), 2), False),
    ],
)
def test_a_model_computes_the_same_however_it_is_written(after, fused):
    torch.manual_seed(0)
    model, images = Written(after), torch.randn(2, 1, 12, 12)
    assert_same(model, optimised(model, images, fused), images)


def test_a_branch_that_the_trial_did_not_take_still_runs_as_written():
    choice = random.Random(1)
    pools = [lambda x: functional.max_pool2d(x, 2)]
    model, images = Written(lambda x: choice.choice(pools)(x)), torch.randn(2, 1, 12, 12)
    fast = optimised(model, images)
    pools[:] = [lambda x: torch.cat([x, x.relu()]) * x.shape[1]]
    assert_same(model, fast, images)


def test_a_nan_is_not_pooled_away():
    model, images = Written(nn.MaxPool2d(2)), torch.randn(2, 1, 12, 12)
    fast = optimised(model, images)
    images[0, 0, 5, 5] = torch.nan
    assert torch.equal(fast(images).isnan(), model(images).isnan())


@pytest.mark.parametrize("momentum", [0, 0.9])
def test_our_sgd_takes_torchs_steps(momentum):
    ours, theirs = (nn.Parameter(torch.arange(5.0)) for _ in range(2))
    optimizers = {
        ours: SGD([ours], 0.1, momentum),
        theirs: torch.optim.SGD([theirs], 0.1, momentum),
    }
    for _ in range(3):
        for parameter, optimizer in optimizers.items():
            parameter.grad = parameter.detach().sin()
            optimizer.step()
    torch.testing.assert_close(ours, theirs)


def test_a_glance_without_gradients_does_not_cut_the_layer_off():
    glances = []

    def after(outputs):
        with torch.no_grad():
            for glance in glances:
                glance(outputs)
        return functional.max_pool2d(outputs.relu(), 2)

    model, images = Written(after), torch.randn(2, 1, 12, 12)
    fast = optimised(model, images)
    glances.append(torch.mean)
    assert_same(model, fast, images)
