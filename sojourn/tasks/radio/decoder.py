"""From an agent's three choices for each vehicle to NOMA groups, powers and offloading ratios.

They are whether it sends, its power, and how far its ratio leans from the one at which vehicle
and unit would finish together. Senders are dealt to the sub-channels by received power, so the
first two also choose the groups.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from sojourn.radio import noma
from sojourn.radio.edge import Seen

CHOICES = 3
POWER_RANGE_DB = 30.0
LEAN = 2.5  # of the ratio's logit


class Forecast(NamedTuple):
    """An allocation, and what its unit can expect of it. It has gradients to the choices."""

    channel: Tensor
    power: Tensor
    offload: Tensor
    sinr: Tensor
    local_s: Tensor
    remote_s: Tensor

    def allocation(self) -> noma.Allocation:
        return noma.Allocation(*(part.detach().numpy() for part in self[:3]))


def decode(seen: Tensor, choice: Tensor) -> Forecast:
    """Each choice lies between -1 and 1, and a vehicle sends if its first is positive."""
    column, (wish, level, lean) = seen.clamp(min=1e-3).unbind(-1), choice.unbind(-1)
    sends = (seen[..., Seen.TASKS] > 0) & (wish > 0)
    power = 10 ** ((level - 1) * POWER_RANGE_DB / 20)
    received = column[Seen.SNR] / column[Seen.NOISE_RISE] * power * sends
    channels = seen[..., Seen.CHANNELS].numpy().astype(np.int64)
    channel = torch.from_numpy(noma.deal(received.detach().numpy(), sends.numpy(), channels))

    mates = channel[..., None] == channel[..., None, :]
    mates.diagonal(dim1=-2, dim2=-1).fill_(False)
    left = torch.where(received[..., None, :] < received[..., None], 1.0, noma.Receiver.residual)
    sinr = received / (1 + ((mates * left) @ received[..., None])[..., 0])
    upload_s = column[Seen.BITS] / (column[Seen.WIDTH_HZ] * torch.log2(1 + sinr) + 1e3)
    whole_s = column[Seen.CYCLES] / column[Seen.CPU_HZ]
    offload = sends * torch.sigmoid(torch.log(whole_s / upload_s) + LEAN * lean)
    edge_s = (offload * column[Seen.CYCLES]).sum(dim=-1, keepdim=True) / column[Seen.UNIT_HZ]
    remote_s = offload * upload_s + edge_s * sends
    return Forecast(channel, power, offload, sinr, (1 - offload) * whole_s, remote_s)
