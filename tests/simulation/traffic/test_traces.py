"""Recorded traffic, as it really comes."""

import contextlib
import gzip
import os

import numpy as np
import pytest

from sojourn.config import settings
from sojourn.errors import InputError
from sojourn.simulation.placement import survey
from sojourn.simulation.traffic import programs
from sojourn.simulation.traffic.sources import open_traffic

# Two cars drive north at 0.0001° a second, which is 11.12 m, past midnight.
FIXES = [(car, t, 11 + car / 100, 45 + t / 10_000) for car in (1, 2) for t in (0, 10, 20)]
CLOCK = {0: "23:59:50", 10: "00:00:00", 20: "00:00:10"}
DAY = {0: 13, 10: 14, 20: 14}


def facts(path, **more):
    return survey(settings.load({"traffic": {"source": path, **more}}))


def frames(path, **more):
    with contextlib.ExitStack() as resources:
        config = settings.load({"traffic": {"source": path, **more}})
        return list(open_traffic(config, resources).frames)


def rows(form, fixes=FIXES):
    return [
        form.format(
            car=car,
            t=t,
            lon=f"{lon:.4f}",
            lat=f"{lat:.4f}",
            n=n,
            clock=CLOCK.get(t),
            day=DAY.get(t),
        )
        for n, (car, t, lon, lat) in enumerate(fixes)
    ]


def write(path, *lines, encoding="utf-8"):
    path.write_text("\n".join(lines) + "\n", encoding=encoding)
    return path


def is_the_two_cars(found):
    expected = {"vehicles": 2, "duration_s": 20, "vehicle_rows": 42}
    size_m = found["width_m"], found["height_m"]
    return expected.items() <= found.items() and size_m == pytest.approx((788.5, 222.3), abs=0.2)


@pytest.mark.parametrize(
    "lines",
    [
        ["id,time,lon,lat", *rows("{car},{t},{lon},{lat}")],
        ["\ufeffLatitude;Longitude;Track_ID;Time (s)", *rows("{lat};{lon};{car};{t}")],
        ["ID;T;LON;LAT", *(row.replace(".", ",") for row in rows("{car};{t};{lon};{lat}"))],
        [
            "Fleet export, March",
            "",
            "id\ttime\tx\ty",
            "",
            *rows("{car}\t{t}\t{lon}\t{lat}"),
            "\t\t\t",
        ],
        ["id,trajectory_id,timestamp,lng,lat\r", *rows("{n},{car},17103{t:05}000,{lon},{lat}\r")],
        ["vehicle,time,lon,lat", *rows("{car},2024-03-{day}T{clock}+01:00,{lon},{lat}")[::-1]],
        ["vehicle,time,lon,lat", *rows("{car},{day}.03.2024 {clock},{lon},{lat}")],
        ["vehicle,date_utc,time_utc,lon,lat", *rows("{car},2024-03-{day},{clock},{lon},{lat}")],
        ["vehicle,date,time,lon,lat", *rows("{car},3/{day}/24,{clock},{lon},{lat}")],
        ["id,time,lon,lat", *rows("{car},{t},{lon},{lat}") * 2, "Total,60,66.09,270.006"],
        ["id,time,lon,lat", *rows("{car},{t},{lon},{lat}"), "1,5,0,0", "2,15,11.5,45", "2,16,,"],
    ],
)
def test_a_table_as_people_save_it_reads_like_a_clean_one(tmp_path, lines):
    assert is_the_two_cars(facts(write(tmp_path / "a.csv", *lines)))


def test_other_encodings_and_packings(tmp_path):
    lines = "id,time,lon,lat", *rows("é{car},{t},{lon},{lat}")
    for encoding in ("utf-16", "cp1252"):
        assert is_the_two_cars(
            facts(write(tmp_path / f"{encoding}.csv", *lines, encoding=encoding))
        )
    (tmp_path / "a.csv.gz").write_bytes(gzip.compress("\n".join(lines).encode()))
    assert is_the_two_cars(facts(tmp_path / "a.csv.gz"))


def test_zones_are_honoured(tmp_path):
    mixed = "1,2024-03-14T12:00:00Z,11,45", "1,2024-03-14T13:00:09+01:00,11,45.001"
    assert facts(write(tmp_path / "a.csv", "id,time,lon,lat", *mixed))["duration_s"] == 9


def test_a_folder_with_a_headless_file_per_vehicle_and_latitude_first(tmp_path):
    write(tmp_path / "README.txt", "Two cabs")
    for car in (1, 2):
        write(
            tmp_path / f"cab{car}.txt",
            *rows("{lat} {lon} 0 {t}", [f for f in FIXES if f[0] == car]),
        )
    assert is_the_two_cars(facts(tmp_path, columns="lat,lon,-,time"))
    with pytest.raises(InputError, match=r"traffic\.columns=id,time,lon,lat"):
        facts(tmp_path)


def test_gpx(tmp_path):
    point = '<trkpt lon="{lon}" lat="{lat}"><time>2024-03-{day}T{clock}Z</time></trkpt>'
    for car in (1, 2):
        points = "".join(rows(point, [f for f in FIXES if f[0] == car]))
        write(
            tmp_path / f"{car}.GPX",
            f'<gpx version="1.1"><trk><trkseg>{points}</trkseg></trk></gpx>',
        )
    assert is_the_two_cars(facts(tmp_path))


def test_bad_fixes_are_dropped_and_counted_and_a_gap_is_not_driven_across(tmp_path):
    extra = "1,5,0,0", "1,15,12,45", "1,10,11.01,45.001", "1,7200,11.01,45.1", "1,7201,11.01,45.1"
    found = facts(
        write(tmp_path / "a.csv", "id,time,lon,lat", *rows("{car},{t},{lon},{lat}"), *extra)
    )
    assert (found["zero_fixes"], found["jumps"], found["repeated_rows"]) == (1, 1, 1)
    assert (found["vehicles"], found["vehicle_rows"], found["duration_s"]) == (2, 44, 7201)


@pytest.mark.parametrize(
    ("lines", "cause"),
    [
        (
            ["car_id,trip_id,time,x,y", "1,1,0,0,0", "1,1,1,9,0", "1,2,2,19,0"],
            "'car_id' and 'trip_id'",
        ),
        (
            ["id,time,x,y", "1,01/02/2024 23:59,0,0", "1,02/02/2024 00:00,9,0"],
            "day or the month first",
        ),
        (["id,time,x,y", "1,23:59:59,0,0", "1,00:00:01,9,0"], "midnight"),
        (["id,time,x,y", "1,0,0.5,0", '1,1,"1,234",0'], "'1,234'"),
        (["id,time,x,y", "1,0,0,0", "1,soon,9,0"], "'soon'"),
        (["id,time,x,y", "1,0,0,0", "1,1,9"], "cut short"),
        (["id,time,x,y", "1,0,0,0", "1,1710300000,9,0"], "400 days"),
        (["id,time,lon,lat", "1,0,37.7,-122.4", "1,1,37.7,-122.4"], "swapped"),
        (["time,x,y", "0,0,0", "0,500,0", "1,9,0", "1,509,0"], "no column that names them"),
        (["id,x,y", "1,0,0"], "no time column"),
        (["id,time,x,y"], "no positions"),
        (["PK\x03\x04workbook"], "workbook"),
        (['<fcd-export><timestep time="0"><vehicle id="a" x="1" y="2"/>'], "cut short"),
        (['<fcd-export><timestep time="0"><vehicle id="a" x="1"/>'], "lacks a usable"),
        (["<routes/>"], "<routes>"),
        (['$ns_ at 1 "$node_(0) setdest 1 2 3"'], "never sets X_"),
        (["<osm><node"], "not a whole OpenStreetMap"),
        (["<net><edge"], "not a whole SUMO network"),
    ],
)
def test_what_is_ambiguous_or_broken_is_named(tmp_path, lines, cause):
    with pytest.raises(InputError, match=cause):
        facts(write(tmp_path / "a.csv", *lines))


def test_a_file_past_its_limit_is_refused_unread(tmp_path):
    os.truncate(write(tmp_path / "a.gpx", "<gpx>"), 10**9)
    with pytest.raises(InputError, match=r"limit for gpx is 0\.25 GB"):
        facts(tmp_path / "a.gpx")


def test_ns2_moves_may_be_cut_short_by_the_next(tmp_path):
    start = "$node_(0) set X_ 100", "$node_(0) set Y_ 0", "$node_(0) set Z_ 0", "# a comment"
    moves = '$ns_ at 0.0 "$node_(0) setdest 200 0 10"', '$ns_ at 2.0 "$node_(0) setdest 120 15 5"'
    found = frames(write(tmp_path / "a.tcl", *start, *moves))
    assert [f.position_m[0].tolist() for f in found[1::2]] == [[110, 0], [120, 5], [120, 15]]


def test_a_vehicle_that_vanishes_from_fcd_is_the_same_one_and_absent_meanwhile(tmp_path):
    here = '<vehicle id="007" x="212900" y="-5"/><person id="p" x="0" y="0"/>'
    steps = [
        f'<timestep time="{25200 + t}">{here * (t in (98, 99, 101))}</timestep>' for t in range(199)
    ]
    path = write(tmp_path / "a.xml", "<fcd-export>", *steps, "</fcd-export>")
    assert [len(frame.trips) for frame in frames(path)] == [1, 1, 0, 1]
    assert (facts(path)["vehicles"], facts(path)["units_m"]) == (1, [[212900, -5]])


OSM = """<osm version="0.6"><bounds minlat="44.99" minlon="10.99" maxlat="45.01" maxlon="11.02"/>
<node id="1" lat="45" lon="11"/><node id="2" lat="45" lon="11.005"/>
<node id="3" lat="45" lon="11.01"/>
<node id="4" lat="46" lon="12"/><node id="5" lat="46.01" lon="12"/>
<way id="1"><nd ref="1"/><nd ref="2"/><nd ref="3"/><nd ref="99"/>
<tag k="highway" v="primary"/></way>
<way id="2"><nd ref="4"/><nd ref="5"/><tag k="highway" v="primary"/></way></osm>"""


def test_maps_get_generated_demand_within_their_bounds(tmp_path):
    import osmium

    write(tmp_path / "a.osm", OSM)
    (tmp_path / "a.osm.gz").write_bytes(gzip.compress(OSM.encode()))
    with osmium.SimpleWriter(
        str(tmp_path / "a.osm.pbf"), header=osmium.FileProcessor(tmp_path / "a.osm").header
    ) as writer:
        for item in osmium.FileProcessor(tmp_path / "a.osm"):
            writer.add(item)
    found = [facts(tmp_path / name, duration=200) for name in ("a.osm", "a.osm.gz", "a.osm.pbf")]
    assert found[0] == found[1] == found[2]
    assert (found[0]["vehicles"] > 5, 700 < found[0]["width_m"] < 800) == (True, True)
    assert found[0]["highway_ways_with_missing_nodes"] == 1

    write(tmp_path / "units.csv", "Sites", "Name;Lat;Lon", "west;45;11", "", "east;45;11,005")
    placed = {"traffic.source": tmp_path / "a.osm", "roadside.table": tmp_path / "units.csv"}
    west, east = np.array(survey(settings.load(placed))["units_m"])
    assert np.hypot(*(east - west)) == pytest.approx(394, abs=1)
    assert survey(settings.load(placed))["vehicles_covered"] > 5
    write(tmp_path / "plain.csv", "x;y", "11;45", "11.005;45")
    for unnamed in ({"table": tmp_path / "plain.csv"}, {"positions": "11,45; 11.005,45"}):
        config = {"traffic": {"source": tmp_path / "a.osm", "duration": 9}, "roadside": unnamed}
        assert np.array_equal(survey(settings.load(config))["units_m"], [west, east])
    with pytest.raises(InputError, match="no place on Earth"):
        survey(settings.load(placed | {"traffic.source": "highway"}))
    write(tmp_path / "units.csv", "x,y", "1,2", "3,")
    with pytest.raises(InputError, match="only one of its two"):
        survey(settings.load(placed))


@pytest.mark.parametrize("geo", ["false", "true"])
@pytest.mark.parametrize("suffix", ["xml", "xml.gz", "csv", "parquet"])
def test_sumos_own_fcd_in_every_form(tmp_path, suffix, geo):
    write(tmp_path / "a.osm", OSM)
    programs.run("netconvert", ["--osm-files", "a.osm", "-o", "a.net.xml"], "a map", tmp_path)
    walker = '<person id="w" depart="0"><walk edges="1"/></person>'
    car = '<vehicle id="007" depart="3" departSpeed="10" type="t"><route edges="1"/></vehicle>'
    write(
        tmp_path / "a.rou.xml",
        f'<routes><vType id="t" maxSpeed="10" sigma="0"/>{walker}{car}</routes>',
    )
    output = ["--fcd-output", f"fcd.{suffix}", "--fcd-output.geo", geo, "--step-length", "0.5"]
    programs.run(
        "sumo", ["-n", "a.net.xml", "-r", "a.rou.xml", "-e", "23.5", *output], "it", tmp_path
    )
    found = facts(tmp_path / f"fcd.{suffix}")
    assert (found["vehicles"], found["duration_s"]) == (1, 20)
    assert found["width_m"] == pytest.approx(200, abs=1)
    assert facts(tmp_path / "a.net.xml", duration=99)["vehicles"] > 2
