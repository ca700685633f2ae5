"""Well-known data sets, made up in their layouts, are read with no settings."""

import json

import pytest

from sojourn.config import settings
from sojourn.errors import InputError
from sojourn.simulation.traffic import classes, programs, sources
from tests.simulation.traffic.test_traces import FIXES, facts, frames, is_the_two_cars, rows, write

NGSIM = (
    "Vehicle_ID,Frame_ID,Total_Frames,Global_Time,Local_X,Local_Y,Global_X,Global_Y,v_length,"
    "v_Width,v_Class,v_Vel,v_Acc,Lane_ID,Preceding,Following,Space_Headway,Time_Headway"
)
PLT = [
    "Geolife trajectory",
    "WGS 84",
    "Altitude is in Feet",
    "Reserved 3",
    "0,2,255,A,0,0,2,8",
    "0",
]


def of(car):
    return [fix for fix in FIXES if fix[0] == car]


def ngsim(car, start_s=0, frames=201):
    """A truck that drives 1,500 ft in 20 s."""
    return [
        [car, 10 * t, frames, 1113433135000 + 1000 * (start_s + t), 6, 75 * t, 0, 0, 15, 6, 3]
        + [0] * 7
        for t in range(21)
    ]


@pytest.mark.parametrize("columns", ["", "id,-,-,time,x,y"])
@pytest.mark.parametrize("aligned", [False, True])
def test_ngsim_is_in_feet_and_reuses_its_ids(tmp_path, aligned, columns):
    table = ngsim(1) + ngsim(2) + ngsim(1, start_s=900, frames=202)
    lines = [NGSIM, *(",".join(map(str, row)) for row in table)]
    if aligned:
        lines = [" ".join(f"{cell:>6}" for cell in row) for row in table]
    found = facts(write(tmp_path / "a.txt", *lines), columns=columns, classes="truck")
    assert (found["vehicles"], found["duration_s"], found["height_m"]) == (3, 920, 457.2)


def highd(path):
    fixes = (f"{n + 1},{car},{1.2 * n:.1f},{4 * car},4,2,30,0" for car in (1, 2) for n in range(51))
    return write(path, "frame,id,x,y,width,height,xVelocity,precedingId", *fixes)


@pytest.mark.parametrize("columns", ["", "time,id,x,y"])
def test_highd_counts_25_frames_a_second(tmp_path, columns):
    found = facts(highd(tmp_path / "tracks.csv"), columns=columns)
    assert (found["vehicles"], found["duration_s"], found["width_m"]) == (2, 2, 60)


def test_highds_other_files_give_its_rate_and_classes_and_count_as_its_contents(tmp_path):
    path = highd(tmp_path / "01_tracks.csv")
    config = settings.load({"traffic.source": path})
    before = facts(path)["duration_s"], sources.digest(config)
    write(tmp_path / "01_recordingMeta.csv", "id,frameRate,locationId", "1,10,2")
    write(tmp_path / "01_tracksMeta.csv", "id,numFrames,class", "1,51,Car", "2,51,Truck")
    found = facts(tmp_path, classes="truck")
    assert (found["vehicles"], found["left_out_passenger"]) == (1, 1)
    assert (before[0], facts(path)["duration_s"]) == (2, 5)
    assert sources.digest(config) != before[1]


def test_recordings_that_each_start_anew_follow_each_other(tmp_path):
    highd(tmp_path / "01_tracks.csv"), highd(tmp_path / "02_tracks.csv")
    found = facts(tmp_path)
    assert (found["recordings"], found["vehicles"], found["vehicle_rows"]) == (2, 4, 12)
    assert (found["duration_s"], found["peak_concurrent"]) == (5, 2)


@pytest.mark.parametrize("cases", [1, 2])
def test_interaction_is_in_milliseconds_and_lists_pedestrians(tmp_path, cases):
    lines = [
        f"{case},{track},{n},{100 * n},{kind},{step_m * n},4"
        for case in range(cases)
        for track, kind, step_m in ((1, "car", 1.5), (2, "pedestrian/bicycle", 0.1))
        for n in range(1, 22)
    ]
    path = write(
        tmp_path / "a.csv", "case_id,track_id,frame_id,timestamp_ms,agent_type,x,y", *lines
    )
    found = facts(path)
    assert (found["vehicles"], found["left_out_bicycle"], found["width_m"]) == (cases, cases, 30)
    assert (found["duration_s"], facts(path, classes="all")["vehicles"]) == (
        3 * cases - 1,
        2 * cases,
    )


def test_ved_counts_milliseconds_from_the_start_of_each_trip(tmp_path):
    first = rows("1.5,{car},70{car},{t}000,{lat},{lon}")
    second = rows("1.75,{car},80{car},{t}000,{lat},{lon}", of(1))
    header = "DayNum,VehId,Trip,Timestamp(ms),Latitude[deg],Longitude[deg]"
    assert is_the_two_cars(facts(write(tmp_path / "a.csv", header, *first)))
    found = facts(write(tmp_path / "b.csv", header, *first, *second))
    assert (found["vehicles"], found["duration_s"], found["vehicle_rows"]) == (2, 6 * 3600 + 20, 63)


def test_a_logger_that_is_faster_than_its_receiver_gives_an_even_drive(tmp_path):
    """As in VED: five rows a second, and a new position every third second."""
    lines = (f"1,{200 * n},{60 * (n // 15)},0" for n in range(151))
    path = write(tmp_path / "a.csv", "id,time_ms,x,y", *lines)
    assert [frame.velocity_mps[0, 0] for frame in frames(path)] == [20] * 31
    assert facts(path)["held_fixes"] == 140


@pytest.mark.parametrize("columns", ["", "lat,lon,-,-,-,date,time"])
def test_geolife_has_a_preamble_and_may_label_its_modes(tmp_path, columns):
    (folder := tmp_path / "010" / "Trajectory").mkdir(parents=True)
    form = "{lat},{lon},0,492,39744.1,2008-10-{day},{clock}"
    for car in (1, 2):
        write(folder / f"{car}.plt", *PLT, *rows(form, of(car)))
    write(folder / "3.plt", *PLT, *rows(form.replace("-10-", "-11-"), of(1)))
    write(
        folder.with_name("labels.txt"),
        "Start Time\tEnd Time\tTransportation Mode",
        "2008/11/13 23:00:00\t2008/11/14 01:00:00\tsubway",
        "2008/10/13 23:00:00\t2008/10/14 00:00:00\ttaxi",
    )
    found = facts(tmp_path, columns=columns)
    assert is_the_two_cars(found)
    assert found["left_out_subway"] == 1


ROME = rows("{car};2014-02-{day} {clock}.7+01;POINT({lat} {lon})")


@pytest.mark.parametrize(
    ("lines", "columns"),
    [
        (ROME, ""),
        (ROME, "id,time,lat,lon"),
        (["DriverID;Timestamp;Position", *ROME], ""),
        ([f"{row};" for row in ROME], ""),
        (["id,time,position", *rows("{car},{t},POINT({lon} {lat})")], ""),
        (["id,time,geometry", *rows("{car},{t},POINT ({lon} {lat})")], ""),
        (["user_id;tracked_at;latitude;longitude", *rows("{car};{t};{lat};{lon}")], ""),
        (["id   time  lon  lat", *rows("  {car}  {t:>4} {lon}  {lat}")], ""),
        (["0,2,255,A,9", "0", *rows("{car},{t},{lon},{lat}")], "id,time,lon,lat"),
    ],
)
def test_rome_and_other_ways_to_write_a_point(tmp_path, lines, columns):
    found = facts(write(tmp_path / "a.txt", *lines), columns=columns)
    assert is_the_two_cars(found)
    assert found["rows"] == 6


def test_t_drive(tmp_path):
    fixes = [(car, t, lon + 105, lat - 5) for car, t, lon, lat in FIXES]
    lines = "1,2008-02-13 23:59:55,0.0,0.0", *rows("{car},2008-02-{day} {clock},{lon},{lat}", fixes)
    found = facts(write(tmp_path / "1.txt", *lines))
    assert (found["vehicle_rows"], found["zero_fixes"], round(found["height_m"])) == (42, 1, 222)


def test_porto_has_a_trip_in_each_row_and_a_fix_every_15_seconds(tmp_path):
    line = json.dumps([[-8.6, 41.1 + n / 1000] for n in range(9)])
    trips = [(1, 0, False, line), (2, 1, False, line), (2, 600, False, line)]
    trips += [(3, 0, False, "[]"), (4, 0, True, line)]
    path = write(
        tmp_path / "train.csv",
        '"TRIP_ID","CALL_TYPE","TAXI_ID","TIMESTAMP","MISSING_DATA","POLYLINE"',
        *(f'"{a}{b}","C","{a}","{1372636858 + b}","{c}","{d}"' for a, b, c, d in trips),
    )
    found = facts(path)
    assert (found["vehicles"], found["duration_s"], found["vehicle_rows"]) == (2, 720, 3 * 121)
    assert (round(found["height_m"]), found["rows_without_position"]) == (888, 9)
    with pytest.raises(InputError, match="Porto's layout"):
        facts(path, columns="-,-,id,time,lon,lat")


def test_pneuma_has_a_vehicle_in_each_row(tmp_path):
    lines = [
        f"{car}; {kind}; 222; 40; "
        + "".join(rows("{lat}; {lon}; 40; 0; 0; {t}; ", of(min(car, 2))))
        for car, kind in ((1, "Taxi"), (2, "Medium Vehicle"), (3, "Bicycle"))
    ]
    header = "track_id; type; traveled_d; avg_speed; lat; lon; speed; lon_acc; lat_acc; time"
    found = facts(write(tmp_path / "a.csv", header, *lines))
    assert is_the_two_cars(found)
    assert found["left_out_bicycle"] == 1
    with pytest.raises(InputError, match="vehicle 1 ends within a fix"):
        facts(write(tmp_path / "b.csv", header, lines[0][:-9]))


def feature(kind, coordinates, **properties):
    geometry = {"type": kind, "coordinates": coordinates}
    return {"type": "Feature", "geometry": geometry, "properties": properties}


POINTS = [feature("Point", [lon, lat, 9], id=car, time=t) for car, t, lon, lat in FIXES]
LINES = [[[lon, lat, 0, t] for _, t, lon, lat in of(car)] for car in (1, 2)]
TIMES = [f"2024-03-14T12:00:{t:02}Z" for t in (0, 10, 20)]


@pytest.mark.parametrize(
    "features",
    [
        POINTS,
        [feature("LineString", line) for line in LINES],
        [
            feature("LineString", line, name="drive", time=TIMES[0], coordTimes=TIMES)
            for line in LINES
        ],
        [feature("MultiLineString", [a], coordinateProperties={"times": [TIMES]}) for a in LINES],
    ],
)
def test_geojson(tmp_path, features):
    whole = json.dumps({"type": "FeatureCollection", "features": features}, indent=1)
    assert is_the_two_cars(facts(write(tmp_path / "a.geojson", whole, encoding="utf-8-sig")))
    assert is_the_two_cars(facts(write(tmp_path / "a.json", *map(json.dumps, features))))


def test_geojson_in_another_reference_system(tmp_path):
    crs = {"type": "name", "properties": {"name": "urn:ogc:def:crs:EPSG::32632"}}
    points = [feature("Point", [500_000, 5e6 + 10 * t], time=t) for t in range(11)]
    path = write(tmp_path / "a.geojson", json.dumps({"crs": crs, "features": points}))
    assert facts(path)["height_m"] == pytest.approx(100, abs=0.1)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (json.dumps(feature("LineString", [[11, 45], [11, 46]])), "2 points and 0 times"),
        (json.dumps({"features": POINTS})[:-9], "cut short"),
        ('{"name": 1}', "no GeoJSON"),
    ],
)
def test_json_without_a_drive_is_named(tmp_path, text, cause):
    with pytest.raises(InputError, match=cause):
        facts(write(tmp_path / "a.geojson", text))


@pytest.fixture(scope="module")
def street(tmp_path_factory):
    """A car, a bicycle, a container, and a person who comes first and has the car's id."""
    folder = tmp_path_factory.mktemp("street")
    line = ["--grid", "--grid.x-number", "2", "--grid.y-number", "1", "--grid.length", "200"]
    programs.run("netgenerate", [*line, "-o", "a.net.xml"], "a street", folder)
    write(
        folder / "a.rou.xml",
        '<routes><person id="0" depart="86396"><walk edges="A0B0"/></person>',
        '<container id="box" depart="86397"><tranship edges="A0B0"/></container>',
        '<vehicle id="0" depart="86398"><route edges="A0B0"/></vehicle>',
        '<vehicle id="1" depart="86398" type="DEFAULT_BIKETYPE"><route edges="B0A0"/></vehicle>',
        "</routes>",
    )
    return folder


@pytest.mark.parametrize("begin", ["86396", "86398"])
@pytest.mark.parametrize(
    "options",
    [
        "--fcd-output a.xml",
        "--fcd-output a.csv",
        "--fcd-output a.csv --mesosim",
        "--fcd-output a.csv --output.column-header plain",
        "--fcd-output a.csv --fcd-output.attributes x,y,type,acceleration",
        "--fcd-output a.csv --fcd-output.attributes all",
        "--fcd-output a.csv --human-readable-time --output.column-separator ,",
        "--fcd-output a.parquet --output.column-header plain",
        "--emission-output a.xml",
        "--emission-output a.csv",
        "--full-output a.xml",
    ],
)
def test_sumos_outputs_hold_one_road_vehicle(street, options, begin):
    scenario = ["-n", "a.net.xml", "-r", "a.rou.xml", "-b", begin, "-e", "86403"]
    programs.run("sumo", [*scenario, *options.split()], "it", street)
    found = facts(street / options.split()[1])
    assert (found["vehicles"], found["vehicle_rows"], found["left_out_bicycle"]) == (1, 5, 1)
    assert found["repeated_rows"] == 0


@pytest.mark.parametrize("header", ["timestep_time;vehicle_id;vehicle_x;vehicle_y", "time;id;x;y"])
def test_a_person_is_told_by_what_sumo_leaves_blank(tmp_path, header):
    lines = [row for t in range(3) for row in (f"{t};car;{9 * t};0;0.00", f"{t};p;{t};3;")]
    found = facts(write(tmp_path / "a.csv", f"{header};acceleration", *lines))
    assert (found["vehicles"], found["left_out_pedestrian"]) == (1, 1)


def test_a_label_names_its_class():
    expected = {
        "Car": "passenger",
        "veh_passenger": "passenger",
        "Motor Bike": "motorcycle",
        "delivery_bike": "bicycle",
        "container_truck": "truck",
        "passengerTrain": "rail",
        "pt_tram": "tram",
        "cable_car": "cable_car",
        "speeder": "other",
    }
    assert {label: classes.class_of(label) for label in expected} == expected
    assert all(classes.class_of(name) == name for name in classes.CLASSES)
