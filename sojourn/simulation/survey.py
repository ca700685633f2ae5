"""What a traffic source holds, and how the roadside units would see it."""

import contextlib
import itertools
from typing import Any

import numpy as np

from sojourn.config import Config
from sojourn.simulation import placement
from sojourn.simulation.traffic.sources import open_traffic

ENDLESS_S = 600.0  # how much is surveyed of traffic that never ends


def survey(config: Config) -> dict[str, Any]:
    trips: set[int] = set()
    covered_trips: set[int] = set()
    entered_s: dict[int, float] = {}
    sojourns_s, corners_m = list[float](), np.array([[np.inf] * 2, [-np.inf] * 2])
    rows = peak = covered_rows = 0
    time_s = 0.0
    with contextlib.ExitStack() as resources:
        traffic = open_traffic(config, resources)
        cells, frames = placement.place(traffic, config.roadside)
        count = round(ENDLESS_S / traffic.step_s) if traffic.endless else None
        for index, frame in enumerate(itertools.islice(frames, count)):
            time_s, inside = index * traffic.step_s, set[int]()
            if len(frame.trips):
                inside = set(frame.trips[cells.covers(frame.position_m)].tolist())
                points_m = frame.position_m
                corners_m = np.array(
                    [
                        np.minimum(corners_m[0], points_m.min(0)),
                        np.maximum(corners_m[1], points_m.max(0)),
                    ]
                )
            sojourns_s += [time_s - entered_s.pop(trip) for trip in entered_s.keys() - inside]
            entered_s |= dict.fromkeys(inside - entered_s.keys(), time_s)
            trips.update(frame.trips.tolist())
            covered_trips |= inside
            rows, peak = rows + len(frame.trips), max(peak, len(frame.trips))
            covered_rows += len(inside)
    width_m, height_m = (corners_m[1] - corners_m[0]).tolist()
    quantiles = (
        np.quantile(sojourns_s, [0.1, 0.5, 0.9]).round(1).tolist() if sojourns_s else [None] * 3
    )
    return {
        "vehicles": len(trips),
        "duration_s": time_s,
        "width_m": round(width_m, 2),
        "height_m": round(height_m, 2),
        "vehicle_rows": rows,
        "peak_concurrent": peak,
        "units_m": cells.centres_m.round(1).tolist(),
        "vehicles_covered": len(covered_trips),
        "mean_in_coverage": round(covered_rows / (time_s / traffic.step_s + 1), 2),
        **dict(zip(("sojourn_p10_s", "sojourn_median_s", "sojourn_p90_s"), quantiles, strict=True)),
        **traffic.counts,
    }
