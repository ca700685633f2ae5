"""The task that this app trains. Replace its data and model with yours."""

from torch import nn

from sojourn import Config, Task
from sojourn.tasks.datasets import fashion_mnist_sample


def model() -> nn.Module:
    return nn.Sequential(nn.Flatten(), nn.Linear(28 * 28, 32), nn.Tanh(), nn.Linear(32, 10))


def build(config: Config) -> Task:
    """Data is a pair of inputs and targets, or any torch Dataset that gives such pairs."""
    sample = fashion_mnist_sample(config.task)
    images, labels = sample.train.tensors()
    size = config.fleet.size
    return Task(
        model=model,
        vehicles=[(images[index::size], labels[index::size]) for index in range(size)],
        test=sample.test.tensors(),
    )
