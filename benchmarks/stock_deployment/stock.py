"""The demo's job as a Flower user would write it: stock FedAvg, and Opacus on each node."""

import time

import numpy as np
import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from opacus import PrivacyEngine
from torch.utils.data import DataLoader, TensorDataset

from sojourn.config.keys import TaskSettings
from sojourn.tasks import datasets, models

NODES, ROUNDS, EXAMPLES = 6, 4, 1900

client = ClientApp()
server = ServerApp()


@client.train()
def train(message: Message, context: Context) -> Message:
    torch.set_num_threads(1)
    data = datasets.fashion_mnist_sample(TaskSettings()).train.batch(np.arange(EXAMPLES))
    model = models.gabor((1, 28, 28), 10)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    private, optimizer, loader = PrivacyEngine().make_private(
        module=model,
        optimizer=torch.optim.SGD(model.parameters(), 0.05, 0.5),
        data_loader=DataLoader(TensorDataset(*data), 64),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
    )
    for inputs, targets in loader:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(private(inputs), targets).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": EXAMPLES})
    return Message(
        RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}),
        reply_to=message,
    )


@server.main()
def main(grid: Grid, context: Context) -> None:
    ends_s: list[float] = []
    result = FedAvg(fraction_evaluate=0, min_train_nodes=NODES, min_available_nodes=NODES).start(
        grid,
        ArrayRecord(models.gabor((1, 28, 28), 10).state_dict()),
        ROUNDS,
        evaluate_fn=lambda *_: ends_s.append(time.perf_counter()),
    )
    assert len(result.train_metrics_clientapp) == ROUNDS, "its nodes failed"
    print("round_s", np.diff(ends_s).tolist())
