"""How much an update counts. The server applies these rules, or the vehicle, under a mask."""

import math
from typing import Literal

Amplification = Literal["none", "sqrt", "full", "scheduled"]


def amplification_factor(
    rule: Amplification, steps: float, full_steps: float, cap: float, max_alpha: float
) -> float:
    """α of MR-VFL's Eq. 13: between 1 and β = S/s, from the steps really done."""
    beta = full_steps / steps
    wanted = {"none": 1.0, "sqrt": math.sqrt(beta), "full": beta, "scheduled": cap}[rule]
    return max(1.0, min(wanted, beta, max_alpha))
