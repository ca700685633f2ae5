"""Time and peak memory of `sojourn traffic` on a generated FCD file, and on a tenth of it."""

import argparse
import itertools
import os
import subprocess
import tempfile
import time
from pathlib import Path

ON_ROAD, TRIP_S = 2000, 500
VEHICLE = (
    '        <vehicle id="car{}" x="{:.2f}" y="{:.2f}" angle="90.00" type="DEFAULT_VEHTYPE" '
    'speed="12.00" pos="5.10" lane="483221881_0" slope="0.00"/>\n'
)


def write_fcd(path: Path, size_bytes: float) -> None:
    with path.open("w") as file:
        file.write("<fcd-export>\n")
        for second in itertools.takewhile(lambda _: file.tell() < size_bytes, itertools.count()):
            file.write(f'    <timestep time="{second}.00">\n')
            for lane in range(ON_ROAD):
                trip, age_s = divmod(second + lane, TRIP_S)
                file.write(VEHICLE.format(trip * ON_ROAD + lane, 12.0 * age_s, 3.0 * lane))
            file.write("    </timestep>\n")
        file.write("</fcd-export>\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=2.0)
    largest = parser.parse_args().gigabytes
    print("| GB | Seconds | Peak memory, MB |\n|---|---|---|")
    for gigabytes in (largest / 10, largest):
        with tempfile.TemporaryDirectory() as folder:
            write_fcd(path := Path(folder, "fcd.xml"), gigabytes * 1e9)
            began_s, cold = time.perf_counter(), os.environ | {"XDG_CACHE_HOME": folder}
            process = subprocess.Popen(
                ["sojourn", "traffic", path], env=cold, stdout=subprocess.DEVNULL
            )
            _, status, usage = os.wait4(process.pid, 0)
            if status:
                raise SystemExit("sojourn traffic failed")
            took_s = time.perf_counter() - began_s
            print(f"| {gigabytes:g} | {took_s:.1f} | {usage.ru_maxrss / 1024:.0f} |")


if __name__ == "__main__":
    main()
