"""The scheduler's speed on one core: encoders of 2 layers × 64, and whole decisions."""

import statistics
import time
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from mambapy.mamba import Mamba, MambaConfig

from sojourn.client.training import prepare_process
from sojourn.protocol.fleet import VehicleStatus
from sojourn.scheduler import Offer
from sojourn.scheduler.offer import Experience
from sojourn.scheduler.policies.learned import Learned, load_actor
from sojourn.scheduler.policies.networks import Shape, encoder

SIZES = (50, 200, 1000, 3000, 10_000)


def interleaved_ms(calls: dict[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(repeats):
        for name, call in calls.items():
            call()
            began_s = time.perf_counter()
            call()
            seconds[name].append(time.perf_counter() - began_s)
    return {name: 1000 * statistics.median(found) for name, found in seconds.items()}


def offer_of(count: int) -> Offer:
    random, zeros = np.random.default_rng(0), np.zeros(count, int)
    vehicles = replace(
        VehicleStatus.alike(range(count)),
        step_s=random.lognormal(-1, 0.8, count),
        full_steps=random.integers(10, 90, count),
        bandwidth_hz=np.full(count, 20e6),
        upload_bps=np.full(count, 20e6),
    )
    sojourn_s, past = random.uniform(3, 60, count), Experience(zeros, zeros, zeros, zeros * 1.0)
    return Offer(
        1, 0, 30, 20, vehicles, sojourn_s, sojourn_s, past, zeros, [], 2e6, 50e6, 0.2, True
    )


def decide(actor: torch.nn.Module, offer: Offer) -> None:
    fresh = replace(offer)  # with nothing cached
    fresh.fill(Learned(actor).schedule(fresh))


@torch.inference_mode()
def main() -> None:
    prepare_process(torch.device("cpu"), 0)
    ours = {name: encoder(Shape(name)).eval() for name in ("mamba", "lstm", "transformer")}
    mambapy, actor = Mamba(MambaConfig(d_model=64, n_layers=2)).eval(), load_actor()
    for count in SIZES:
        inputs = torch.randn(1, count, 64)
        calls = {name: partial(network, inputs, None) for name, network in ours.items()}
        # Flash attention, which torch's inference path for this layer passes over.
        calls["transformer, flash"] = partial(without_fast_path, calls["transformer"])
        calls |= {
            "mambapy": partial(mambapy, inputs),
            "decision": partial(decide, actor, offer_of(count)),
        }
        found = interleaved_ms(calls, 15 if count <= 1000 else 3)
        if count == SIZES[0]:
            print("| Vehicles | " + " | ".join(f"{name}, ms" for name in found) + " |")
        print(f"| {count} | " + " | ".join(f"{ms:.2f}" for ms in found.values()) + " |")


def without_fast_path(call: Callable[[], object]) -> None:
    torch.backends.mha.set_fastpath_enabled(False)
    call()
    torch.backends.mha.set_fastpath_enabled(True)


if __name__ == "__main__":
    main()
