"""A small Flower app: tell ten clouds of points apart, with PyTorch."""

import torch
from flwr.app import ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import Grid, ServerApp
from flwr.serverapp.strategy import FedAvg
from sojourn.simulation import MobileGrid
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

client = ClientApp()
server = ServerApp()


def network() -> nn.Module:
    return nn.Sequential(nn.Linear(10, 32), nn.ReLU(), nn.Linear(32, 10))


def points(seed: int) -> TensorDataset:
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(10, (640,), generator=generator)
    noise = torch.randn(640, 10, generator=generator)
    return TensorDataset(4 * nn.functional.one_hot(labels) + noise, labels)


@client.train()
def train(message: Message, context: Context) -> Message:
    model = network()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    data = points(seed=1 + int(context.node_config["partition-id"]))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for inputs, labels in DataLoader(data, batch_size=64, shuffle=True):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), labels).backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(data)})
    content = RecordDict({"arrays": ArrayRecord(model.state_dict()), "metrics": metrics})
    return Message(content, reply_to=message)


def test(server_round: int, arrays: ArrayRecord) -> MetricRecord:
    model = network()
    model.load_state_dict(arrays.to_torch_state_dict())
    inputs, labels = points(seed=0).tensors
    return MetricRecord({"accuracy": (model(inputs).argmax(1) == labels).float().mean().item()})


@server.main()
def main(grid: Grid, context: Context) -> None:
    grid = MobileGrid(grid, {"traffic.source": "highway"})
    strategy = FedAvg(fraction_evaluate=0.0)
    result = strategy.start(grid, ArrayRecord(network().state_dict()), 5, evaluate_fn=test)
    grid.write_run(result)
    print(f"Final accuracy: {result.evaluate_metrics_serverapp[5]['accuracy']:.3f}")
