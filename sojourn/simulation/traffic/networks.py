"""SUMO road networks: their shape, their import from OpenStreetMap, and random trips on them."""

import gzip
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree
from xml.sax import SAXException
from xml.sax.saxutils import quoteattr

import numpy as np
import sumolib

from sojourn.errors import InputError
from sojourn.numerics import Floats, stream
from sojourn.simulation.traffic import programs
from sojourn.simulation.traffic.frames import Projection
from sojourn.simulation.traffic.generated import GRID_PACE, endless_scenario
from sojourn.simulation.traffic.programs import Scenario

ROUTES, TRIES = 300, 1500
MAX_TRIP_M = 4000.0
MAX_ON_ROAD = 2000


def _elements(net: Path) -> Iterator[ElementTree.Element]:
    with gzip.open(net) if net.suffix == ".gz" else net.open("rb") as file:
        for _, element in ElementTree.iterparse(file):
            yield element
            if element.tag != "lane":
                element.clear()


def projection_of(net: Path) -> Projection | None:
    location = next((e.attrib for e in _elements(net) if e.tag == "location"), {})
    if not location.get("projParameter", "").startswith("+"):
        return None
    east_m, north_m = map(float, location["netOffset"].split(",")[:2])
    return Projection(location["projParameter"], (east_m, north_m))


def streets_of(net: Path) -> Iterator[Floats]:
    """Yield one lane of each street, as a line of points."""
    for element in _elements(net):
        lanes = element.findall("lane") if element.tag == "edge" else []
        if lanes and "function" not in element.attrib:
            points = [point.split(",")[:2] for point in lanes[-1].attrib["shape"].split()]
            yield np.array(points, float)


def from_osm(extract: Path, kind: str, scratch: Path) -> tuple[Path, dict[str, int]]:
    """Convert an extract's streets for cars to a network. Return it, and the extract's counts."""
    import osmium  # slow to import, and needed only here

    plain, net, nodes = scratch / "streets.osm", scratch / "road.net.xml", set()
    counts = dict.fromkeys(("nodes", "ways", "relations", "highway_ways", "signal_nodes"), 0)
    counts["highway_ways_with_missing_nodes"] = 0
    try:
        # netconvert reads neither PBF nor bzip2.
        source = osmium.FileProcessor(osmium.io.File(str(extract), kind))
        with osmium.SimpleWriter(str(plain)) as writer:
            for item in source:
                writer.add(item)
                counts[{"n": "nodes", "w": "ways", "r": "relations"}[item.type_str()]] += 1
                if isinstance(item, osmium.osm.Node):
                    nodes.add(item.id)
                    counts["signal_nodes"] += item.tags.get("highway") == "traffic_signals"
                elif isinstance(item, osmium.osm.Way) and "highway" in item.tags:
                    counts["highway_ways"] += 1
                    counts["highway_ways_with_missing_nodes"] += any(
                        n.ref not in nodes for n in item.nodes
                    )
        box = source.header.box()
    except RuntimeError as error:
        raise InputError(f"{extract} is not a whole OpenStreetMap extract: {error}.") from None
    if not counts["highway_ways"]:
        raise InputError(f"{extract} holds no streets.")
    arguments = [
        *("--osm-files", str(plain), "-o", str(net), "--keep-edges.by-vclass", "passenger"),
        *("--remove-edges.by-type", "highway.service,highway.track", "--geometry.remove"),
        *("--junctions.join", "--tls.guess-signals", "--tls.discard-simple", "--tls.join"),
        *("--no-turnarounds.except-deadend", "--keep-edges.components", "1"),
    ]
    if box.valid():  # ways that cross the extract's edge bring nodes from far outside it
        corners = (box.bottom_left.lon, box.bottom_left.lat, box.top_right.lon, box.top_right.lat)
        arguments.append("--keep-edges.in-geo-boundary=" + ",".join(map(str, corners)))
    programs.run("netconvert", arguments, str(extract), scratch)
    return net, counts


def on_network(
    net_file: Path, name: str, scratch: Path, seed: int, density: float = 3.0
) -> Scenario:
    """Return a scenario with endless random trips on a network that comes without any."""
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
        odds = lane_m * (np.hypot(*(places_m - places_m[start]).T) < MAX_TRIP_M)
        end = random.choice(len(edges), p=odds / odds.sum())
        route, _ = net.getOptimalPath(edges[start], edges[end], fastest=True, vClass="passenger")
        routes += [route] if route else []
        if len(routes) == ROUTES:
            break
    routes = routes or [[edges[int(lane_m.argmax())]]]

    # Little's law gives the rate of departures that keeps up the density.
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
