"""A user's task in a file of its own, which trains in a moment."""

TASK = """
import torch
from torch import nn
from sojourn import Task

random = torch.Generator().manual_seed(0)
y = torch.randint(3, (800,), generator=random)
x = 3 * nn.functional.one_hot(y, 4).float() + torch.randn(800, 4, generator=random)
model, more = lambda: nn.Linear(4, 3), {{}}
{changes}
task = Task(model, [(x[i:600:6], y[i:600:6]) for i in range(6)], (x[600:], y[600:]), **more)
"""
REGRESSION = "y, model = x.sum(1), lambda: nn.Linear(4, 1)"
SETTINGS = {
    "traffic.source": "parked",
    "round.growth": "constant",
    "round.vehicles": 6,
    "scheduler.name": "random",
    "train.epochs": 2,
    "privacy.enabled": False,
    "secure-aggregation.enabled": False,
    "report": False,
    "workers": 1,
}


def write(folder, changes=""):
    """Return the settings that run it."""
    (folder / "small.py").write_text(TASK.format(changes=changes))
    return SETTINGS | {"task.name": f"{folder}/small.py:task"}
