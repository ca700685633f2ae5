"""A task on its way to Ray's workers. Stand-ins take the place of Ray and of the GPU."""

import os
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from flwr.app import Context, Message, RecordDict

from sojourn.config import settings
from sojourn.simulation.backends import broadcast, builtin


@pytest.fixture
def ray(monkeypatch):
    """Two machines, and an object store that holds one object."""
    ray = mock.Mock(nodes=lambda: ["head", "other"])
    ray.cloudpickle.dumps.return_value = b"reference"
    ray.get = lambda reference: ray.put.call_args.args[0]
    monkeypatch.setitem(sys.modules, "ray", ray)
    return ray


def workload(device, **more):
    return SimpleNamespace(device=torch.device(device), loads_from_settings=True, **more)


@pytest.mark.parametrize(
    ("device", "machines", "granted", "seen"),
    [
        ("cuda", None, "", None),
        ("cuda", ["3", "5"], "", "3,5"),
        ("cuda", ["3", "5"], "5", "5"),
        ("cpu", None, "", ""),
    ],
)
def test_a_run_on_cuda_gives_rays_workers_the_gpus(
    ray, monkeypatch, device, machines, granted, seen
):
    def train(message, context):
        found.append((os.environ.get("CUDA_VISIBLE_DEVICES"), dict(context.run_config)))
        return Message(RecordDict(), reply_to=message)

    found, ray.nodes = [], lambda: ["workstation"]
    ray.get_runtime_context().worker.original_visible_accelerator_ids = {"GPU": machines}
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", granted)
    envelope = builtin.Envelope(0, "train", RecordDict(), RecordDict())
    content = builtin.pack([envelope], {"seed": 1} | broadcast.offer(workload(device)))
    builtin.answer_batch(Message(content, 0, "train"), Context(0, 0, {}, RecordDict(), {}), train)
    assert found == [(seen, {"seed": 1})]


def test_a_task_from_a_gpu_opens_on_a_worker_without_one(ray, monkeypatch):
    model = torch.nn.Linear(2, 2)
    with mock.patch.object(torch.serialization, "location_tag", return_value="cuda:0"):
        added = broadcast.offer(workload("cuda", model=model))
    assert isinstance(ray.put.call_args.args[0], bytes)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    fetched = broadcast.fetch(settings.defaults() | added)
    assert fetched.device == fetched.model.weight.device == torch.device("cpu")
    assert torch.equal(fetched.model.weight, model.weight)


def test_data_that_vehicles_share_is_sent_once():
    data = torch.zeros(250_000)
    assert len(broadcast.pack(workload("cpu", parts=data.split(2500)))) < 1.1 * data.nbytes
