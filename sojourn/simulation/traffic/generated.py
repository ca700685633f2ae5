"""The two roads that need no files: a highway and a Manhattan grid, both driven by IDM."""

import itertools
import math
from pathlib import Path
from urllib.parse import quote

from sojourn.errors import InputError
from sojourn.simulation.traffic import programs
from sojourn.simulation.traffic.programs import Scenario

FOREVER_S = 10**9
CAR_M, MIN_GAP_M = 5.0, 2.5
HIGHWAY_LANES = 2
MIN_HEADWAY_S = 0.5  # also the step length: drivers cannot react faster than SUMO steps
BLOCK_M, JUNCTIONS, APPROACH_M = 200.0, 5, 100.0
GRID_PACE = 0.47  # the measured ratio of mean speed to speed limit, at the default density


def highway(
    scratch: Path,
    seed: int,
    density: float = 20.0,
    speed_mps: float = 30.0,
    length_m: float = 1000.0,
) -> Scenario:
    gap_m = 1000 / density - CAR_M
    # Drivers keep one second, or less where the density asks for it.
    headway_s = min(1.0, 0.7 * (gap_m - MIN_GAP_M) / speed_mps)
    if headway_s < MIN_HEADWAY_S:
        densest = 1000 / (MIN_HEADWAY_S * speed_mps / 0.7 + MIN_GAP_M + CAR_M)
        raise InputError(
            f"At {speed_mps:g} m/s a lane holds at most {math.floor(densest)} vehicles per km. "
            "Lower traffic.density or traffic.speed-mps."
        )
    # IDM slows in a queue. With this desired speed, it settles at the asked one at this gap.
    desired_mps = speed_mps / (1 - ((MIN_GAP_M + speed_mps * headway_s) / gap_m) ** 2) ** 0.25
    nodes = f'<nodes><node id="w" x="0" y="0"/><node id="e" x="{length_m}" y="0"/></nodes>'
    edges = "".join(
        f'<edge id="{a}{b}" from="{a}" to="{b}" numLanes="{HIGHWAY_LANES}" speed="{desired_mps}"/>'
        for a, b in ("we", "ew")
    )
    (scratch / "nodes.xml").write_text(nodes)
    (scratch / "edges.xml").write_text(f"<edges>{edges}</edges>")
    arguments = ["-n", "nodes.xml", "-e", "edges.xml", "--no-turnarounds", "-o", "road.net.xml"]
    programs.run("netconvert", arguments, "the highway", scratch)
    flows = [
        f'id="{edge}{lane}" from="{edge}" to="{edge}" departLane="{lane}" '
        f'departSpeed="{speed_mps}" period="exp({density * speed_mps / 1000})"'
        for edge in ("we", "ew")
        for lane in range(HIGHWAY_LANES)
    ]
    driver = f'tau="{headway_s}" speedDev="0.05" maxSpeed="{2 * desired_mps}"'
    return endless_scenario(
        scratch, scratch / "road.net.xml", seed, driver, flows, 2 * length_m / speed_mps
    )


def grid(scratch: Path, seed: int, density: float = 7.0, speed_mps: float = 13.9) -> Scenario:
    columns = "ABCDEFGHIJ"[:JUNCTIONS]
    signals = [f"{column}{row}" for column in columns for row in range(JUNCTIONS)]
    arguments = [
        *("--grid", "--grid.number", str(JUNCTIONS), "--grid.length", str(BLOCK_M)),
        *("--grid.attach-length", str(APPROACH_M), "--default.speed", str(speed_mps)),
        *("--tls.set", ",".join(signals), "--tls.cycle.time", "60"),
        *("--no-turnarounds", "-o", "road.net.xml"),
    ]
    programs.run("netgenerate", arguments, "the grid", scratch)
    gates = []  # each end of a street, and the junction that it leads to
    for index, column in enumerate(columns):
        gates += [(f"bottom{index}", f"{column}0"), (f"top{index}", f"{column}{JUNCTIONS - 1}")]
        gates += [(f"left{index}", f"A{index}"), (f"right{index}", f"{columns[-1]}{index}")]
    # Little's law, with a mean trip about as long as a street.
    street_m = (JUNCTIONS - 1) * BLOCK_M + 2 * APPROACH_M
    on_road = density * 4 * JUNCTIONS * street_m / 1000
    trip_s = street_m / (GRID_PACE * speed_mps)
    pairs = list(itertools.permutations(gates, 2))
    flows = [
        f'id="{start}-{end}" from="{start}{first}" to="{last}{end}" departSpeed="max" '
        f'period="exp({on_road / trip_s / len(pairs):.9f})"'
        for (start, first), (end, last) in pairs
    ]
    return endless_scenario(
        scratch, scratch / "road.net.xml", seed, 'speedDev="0.1"', flows, 2 * trip_s
    )


def endless_scenario(
    scratch: Path,
    net: Path,
    seed: int,
    driver: str,
    flows: list[str],
    warm_up_s: float,
    paths: str = "",
) -> Scenario:
    """Return a scenario in which these flows of cars drive on the network for ever."""
    routes = scratch / "cars.rou.xml"
    routes.write_text(
        f'<routes><vType id="car" carFollowModel="IDM" length="{CAR_M}" minGap="{MIN_GAP_M}" '
        f"{driver}/>{paths}"
        + "".join(f'<flow type="car" begin="0" end="{FOREVER_S}" {flow}/>' for flow in flows)
        + "</routes>",
        encoding="utf-8",
    )
    options = {
        "net-file": quote(str(net)),
        "route-files": str(routes),
        "step-length": str(MIN_HEADWAY_S),
        "seed": str(seed),
        "max-depart-delay": "60",  # or a full road's queue of waiting cars grows for ever
        "weights.random-factor": "1.5",  # spreads trips over the many equally short routes
    }
    return Scenario("the generated road", scratch, options, math.ceil(warm_up_s))
