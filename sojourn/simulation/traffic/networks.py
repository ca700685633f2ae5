"""SUMO road networks: their place on Earth and their shape, and how maps become one."""

import gzip
from collections.abc import Iterator
from pathlib import Path
from xml.etree import ElementTree

import numpy as np

from sojourn.errors import InputError
from sojourn.numerics import Floats
from sojourn.simulation.traffic import programs
from sojourn.simulation.traffic.geography import Projection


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
    """One lane of each street, as a line of points."""
    for element in _elements(net):
        lanes = element.findall("lane") if element.tag == "edge" else []
        if lanes and "function" not in element.attrib:
            points = [point.split(",")[:2] for point in lanes[-1].attrib["shape"].split()]
            yield np.array(points, float)


def from_osm(extract: Path, kind: str, scratch: Path) -> tuple[Path, dict[str, int]]:
    """The extract's streets for cars as a network, and what the extract holds."""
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
