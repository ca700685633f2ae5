"""A torch model's state as Flower arrays, and back."""

import torch
from flwr.app import ArrayRecord
from torch import nn

from sojourn.protocol.weights import pack, view


def to_arrays(model: nn.Module) -> ArrayRecord:
    arrays = ArrayRecord()
    for name, tensor in model.state_dict().items():
        arrays[name] = pack(tensor.numpy(force=True))
    return arrays


def load_arrays(model: nn.Module, arrays: ArrayRecord) -> None:
    for name, tensor in model.state_dict().items():
        if tensor.is_cpu:
            tensor.numpy()[...] = view(arrays[name])
        else:
            tensor.copy_(torch.tensor(view(arrays[name])))
