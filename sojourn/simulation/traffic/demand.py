"""Random trips on a road network that comes without any."""

from pathlib import Path
from xml.sax import SAXException
from xml.sax.saxutils import quoteattr

import numpy as np
import sumolib

from sojourn.errors import InputError
from sojourn.numerics import stream
from sojourn.simulation.traffic.generated import GRID_PACE, endless_scenario
from sojourn.simulation.traffic.scenario import Scenario

ROUTES, TRIES = 300, 1500
LONGEST_TRIP_M = 4000.0
MAX_ON_ROAD = 2000


def on_network(
    net_file: Path, name: str, scratch: Path, seed: int, density: float = 3.0
) -> Scenario:
    try:
        net = sumolib.net.readNet(str(net_file), lxml=False)
    except (SAXException, OSError, EOFError, KeyError, ValueError) as error:
        raise InputError(f"{name} is not a whole SUMO network: {error}.") from None
    edges = [edge for edge in net.getEdges() if edge.allows("passenger")]
    if not edges:
        raise InputError(f"{name} has no street that cars may use.")
    lane_m = np.array([edge.getLength() * edge.getLaneNumber() for edge in edges])
    places_m = np.array([edge.getFromNode().getCoord() for edge in edges])

    random, routes = stream(seed, "demand"), []
    for start in random.choice(len(edges), TRIES, p=lane_m / lane_m.sum()):
        odds = lane_m * (np.hypot(*(places_m - places_m[start]).T) < LONGEST_TRIP_M)
        end = random.choice(len(edges), p=odds / odds.sum())
        route, _ = net.getOptimalPath(edges[start], edges[end], fastest=True, vClass="passenger")
        routes += [route] if route else []
        if len(routes) == ROUTES:
            break
    routes = routes or [[edges[int(lane_m.argmax())]]]

    # Little's law
    trip_s = (
        np.mean([sum(e.getLength() / e.getSpeed() for e in route) for route in routes]) / GRID_PACE
    )
    per_s = min(density * lane_m.sum() / 1000, MAX_ON_ROAD) / trip_s / len(routes)
    paths = "".join(
        f'<route id="{index}" edges={quoteattr(" ".join(edge.getID() for edge in route))}/>'
        for index, route in enumerate(routes)
    )
    start = f'departLane="best" departSpeed="max" period="exp({per_s:.9f})"'
    flows = [f'id="{index}" route="{index}" {start}' for index in range(len(routes))]
    warm_up_s = min(2 * trip_s, 600)
    scenario = endless_scenario(scratch, net_file, seed, 'speedDev="0.1"', flows, warm_up_s, paths)
    # Junctions guessed from a map can lock up, and a jam would then grow for ever.
    scenario.options.update({"time-to-teleport": "90", "time-to-teleport.remove": "true"})
    return scenario
