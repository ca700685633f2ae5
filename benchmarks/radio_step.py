"""A step of the radio environment against the plain loops that its tests check it with.

PYTHONPATH=. python benchmarks/radio_step.py
"""

import time

import numpy as np

from sojourn.radio.edge import EdgeNetwork
from sojourn.radio.noma import Allocation
from sojourn.simulation.radio_env import RadioEnv
from tests.radio.reference import Reference

SLOTS = 100


def step_s(network: EdgeNetwork | Reference, actions: object) -> float:
    times_s = []
    for _ in range(SLOTS):
        began_s = time.perf_counter()
        network.step(actions)
        network.observe()
        times_s.append(time.perf_counter() - began_s)
    return float(np.median(times_s))


if __name__ == "__main__":
    print("| Units | Worlds at once | Plain loops, µs | Arrays, µs a world | Ratio |")
    for units in (5, 20):
        scenario, random = RadioEnv({"roadside.units": units}).scenario, np.random.default_rng(0)
        world, coverage = scenario.world, scenario.train
        actions = random.random((*coverage.origin.shape[1:], 3)) * [world.channels, 1, 1]
        slow_s = step_s(Reference(world, coverage, SLOTS, random), actions.tolist())
        for worlds in (1, 16):
            wanted = Allocation(
                *np.moveaxis(np.repeat(actions[None], worlds, axis=0), -1, 0).copy()
            )
            fast_s = step_s(EdgeNetwork(world, coverage, worlds, SLOTS, random), wanted) / worlds
            print(
                f"| {units} | {worlds} | {1e6 * slow_s:.0f} | {1e6 * fast_s:.0f} "
                f"| {slow_s / fast_s:.1f} |"
            )
