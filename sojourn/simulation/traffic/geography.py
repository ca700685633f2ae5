"""From longitude and latitude to a traffic source's metres."""

from dataclasses import dataclass
from functools import cache
from typing import Any, Self

import numpy as np

from sojourn.numerics import Floats


@dataclass(frozen=True)
class Projection:
    proj: str
    offset_m: tuple[float, float] = (0.0, 0.0)

    @classmethod
    def around(cls, longitude: float, latitude: float) -> Self:
        return cls(f"+proj=aeqd +lon_0={longitude:.4f} +lat_0={latitude:.4f} +ellps=WGS84")

    def to_metres(self, degrees: Floats) -> Floats:
        return np.asarray(np.column_stack(_transform(self.proj)(*degrees.T)) + self.offset_m)


@cache
def _transform(proj: str) -> Any:
    import pyproj  # slow to import, and most traffic is in metres

    return pyproj.Proj(proj)
