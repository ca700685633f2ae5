"""Units come from the header or the settings, and wrongly assumed ones are refused."""

import os
import subprocess
import sys

import numpy as np
import pytest

from sojourn.errors import InputError
from tests.simulation.traffic.test_traces import facts, write


def drive(path, header, second=1, metre=1, speed_mps=20):
    """One car that drives for 10 s, where a second and a metre are written as these numbers."""
    rows = (f"1,{t * second!r},{speed_mps * t * metre!r},0" for t in range(11))
    return write(path / "a.csv", *header.split("\n"), *rows)


@pytest.mark.parametrize(
    ("header", "second", "metre", "more"),
    [
        ("id,timestamp_ms,x,y", 1000, 1, {}),
        ("id,Time (ms),X [ft],Y [ft]", 1000, 1 / 0.3048, {}),
        ("id,timeMillis,x_cm,y_cm", 1000, 100, {}),
        ("id,time in minutes,x/km,y/km", 1 / 60, 0.001, {}),
        ("id,t [µs],pos_x_feet,pos_y_feet", 10**6, 1 / 0.3048, {}),
        ("id,elapsed_ms,x,y", 1000, 1, {}),
        ("id,time,x,y\n-,[ms],[ft],[ft]", 1000, 1 / 0.3048, {}),
        ("no,when (ms),east (ft),north (ft)", 1000, 1 / 0.3048, {"columns": "id,time,x,y"}),
        ("id,time,x,y", 1000, 1 / 0.3048, {"time-unit": "ms", "length-unit": "ft"}),
        ("id,time (s),x (m),y (m)", 1000, 0.001, {"time-unit": "ms", "length-unit": "km"}),
        ("id,frame,x,y", 30, 1, {"frame-rate": 30}),
        ("id,time,x,y", 29.97, 1, {"frame-rate": 29.97}),
    ],
)
def test_stated_units_are_honoured(tmp_path, header, second, metre, more):
    found = facts(drive(tmp_path, header, second, metre), **more)
    assert (found["duration_s"], found["width_m"]) == (10, 200)


@pytest.mark.parametrize(
    ("header", "second", "metre", "more", "cause"),
    [
        ("id,time,x,y", 1000, 1, {}, r"0\.02 m/s\. Most likely its times are milliseconds"),
        ("id,time,x,y", 10**9, 1, {}, "Most likely its times are nanoseconds"),
        ("id,time,x,y", 1, 1 / 0.3048, {}, "Most likely its positions are feet"),
        ("id,time_s,x,y", 1, 100, {}, "Most likely its positions are centimetres"),
        ("id,time_s,x,y", 1, 0.001, {}, "Most likely its positions are kilometres"),
        ("id,time,x_m,y_m", 1 / 60, 1, {}, "Most likely its times are minutes"),
        ("id,time,lon,lat", 1000, 1e-5, {}, "Most likely its times are milliseconds"),
        ("id,frame,x,y", 25, 1, {}, "traffic.frame-rate=25"),
        ("id,time,x (px),y (px)", 1, 1, {}, "positions in px"),
        ("id,time,lon,lat", 1, 1e-5, {"length-unit": "ft"}, "which is in degrees"),
        ("id,time,x,y", 1, 1, {"time-unit": "s", "frame-rate": 1}, "not both"),
        ("id,time,x,y", 1, 1, {"classes": "bus"}, "names no classes"),
    ],
)
def test_wrong_units_are_refused_with_their_cause(tmp_path, header, second, metre, more, cause):
    with pytest.raises(InputError, match=cause):
        facts(drive(tmp_path, header, second, metre), **more)


def test_a_crawl_is_believed_once_its_units_are_given(tmp_path):
    path = drive(tmp_path, "id,time,x,y", speed_mps=0.1)
    assert facts(path, time_unit="s", length_unit="m")["width_m"] == 1


def test_milliseconds_are_noticed_in_a_drive_with_stops_noise_and_a_stray_fix(tmp_path):
    east_m = np.cumsum(np.arange(300) % 100 < 40) * 12.0
    east_m[150] += 10**6
    noisy = np.random.default_rng(0).normal(0, 0.5, (300, 2)) + np.outer(east_m, [1, 0])
    rows = (f"1,{1000 * n},{x},{y}" for n, (x, y) in enumerate(noisy))
    with pytest.raises(InputError, match="Most likely its times are milliseconds"):
        facts(write(tmp_path / "a.csv", "id,time,x,y", *rows))


def test_times_that_a_spreadsheet_cut_to_minutes_are_repeats(tmp_path):
    rows = (f"1,12:{n // 3:02},{400 * n},0" for n in range(30))
    assert facts(write(tmp_path / "a.csv", "id,time,x,y", *rows))["repeated_rows"] == 20


def test_the_jitter_of_a_parked_car_is_no_wrong_unit(tmp_path):
    jitter = np.random.default_rng(0).normal(0, 1e-5, (200, 2))
    rows = (f"1,{30 * n},{11 + east},{45 + north}" for n, (east, north) in enumerate(jitter))
    assert facts(write(tmp_path / "a.csv", "id,time,lon,lat", *rows))["duration_s"] == 5970


@pytest.mark.parametrize(
    "setting", [{"time-unit": "ms"}, {"length-unit": "ft"}, {"frame-rate": 25}, {"classes": "bus"}]
)
def test_a_setting_for_tables_is_refused_elsewhere(tmp_path, setting):
    for source in ("highway", write(tmp_path / "a.gpx", "<gpx/>")):
        with pytest.raises(InputError, match=f"traffic.{next(iter(setting))} does not apply"):
            facts(source, **setting)


@pytest.mark.parametrize(
    ("lines", "more", "cause"),
    [
        (["1;12:00:00;0;0", "1;12:00:01;9;0"], {"time-unit": "ms"}, "whose times are no numbers"),
        (["1;0;950;0", "1;10;1.250;0"], {}, "1250 or 1.25"),
        ([f"1;{t};{x + 9 * t};0" for x in (0, 500) for t in range(5)], {}, "two places at once"),
    ],
)
def test_what_cannot_be_meant_is_named(tmp_path, lines, more, cause):
    with pytest.raises(InputError, match=cause):
        facts(write(tmp_path / "a.csv", "id;time;x;y", *lines), **more)


@pytest.mark.skipif(sys.platform != "linux", reason="other systems do not enforce the limit")
def test_a_small_table_is_read_in_two_gigabytes_of_address_space(tmp_path):
    command = 'ulimit -v 2000000; exec "$0" -m sojourn traffic "$1" --json'
    done = subprocess.run(
        ["bash", "-c", command, sys.executable, drive(tmp_path, "id,time,lon,lat", metre=1e-5)],
        env=os.environ | {"XDG_CACHE_HOME": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert '"rows": 11' in done.stdout, done.stderr
