import contextlib
import itertools
import shutil
import subprocess
import threading
from unittest import mock

import numpy as np
import pytest
import traci
from sumolib.miscutils import getFreeSocketPort

from sojourn.config import settings
from sojourn.errors import InputError
from sojourn.simulation.placement import survey
from sojourn.simulation.traffic import cache, programs, sumo_frames
from sojourn.simulation.traffic.sources import open_traffic

ROUTES = """<routes><vType id="t" sigma="0" speedDev="0" maxSpeed="10"/>
<person id="walker" depart="25200"><walk edges="A0B0"/></person>
<vehicle id="007" type="t" depart="25203" departSpeed="10" departPos="0">
<route edges="A0B0"/></vehicle>
<vehicle id="7" type="t" depart="25600"><route edges="B0A0"/></vehicle></routes>"""


@pytest.fixture
def scenario(tmp_path):
    """Begins at seven, steps by half a second, has no end, and writes beside itself."""
    folder = tmp_path / "my town"
    (folder / "logs").mkdir(parents=True)
    line = ["--grid", "--grid.x-number", "2", "--grid.y-number", "1", "--grid.length", "200"]
    programs.run("netgenerate", [*line, "-o", "a.net.xml"], "a street", folder)
    (folder / "a.rou.xml").write_text(ROUTES)
    (folder / "a.add.xml").write_text(
        '<additional><inductionLoop id="d" lane="A0B0_0" pos="9" file="logs/d.xml"/></additional>'
    )
    (folder / "a.sumocfg").write_text(
        '<configuration><n v="a.net.xml"/><r v="a.rou.xml"/><a v="a.add.xml"/><begin v="25200"/>'
        '<step-length v="0.5"/><log v="log.txt"/><fcd-output v="fcd.xml"/>'
        '<fcd-output.geo v="true"/><device.fcd.probability v="0"/>'
        '<remote-port v="1"/></configuration>'
    )
    return folder / "a.sumocfg"


def frames(source, count=None, **more):
    config = settings.load({"traffic": {"source": source, **more}})
    with contextlib.ExitStack() as resources:
        return list(itertools.islice(open_traffic(config, resources).frames, count))


def same(these, those):
    """Apart from a last, empty frame, which SUMO writes or not by the step in which it ends."""
    these, those = (found if len(found[-1].trips) else found[:-1] for found in (these, those))
    return len(these) == len(those) and all(
        np.array_equal(a.trips, b.trips) and np.allclose(a.position_m, b.position_m, atol=0.011)
        for a, b in zip(these, those, strict=True)
    )


def test_time_counts_from_the_start_and_only_vehicles_are_listed(scenario):
    found = frames(scenario)
    assert [len(frame.trips) for frame in found[:5]] == [0, 0, 0, 1, 1]
    assert (found[5].position_m[0, 0], found[5].velocity_mps[0, 0]) == (20, 10)
    assert len({trip for frame in found for trip in frame.trips}) == 2  # "007" is not "7"


def test_the_scenarios_folder_is_unchanged(scenario):
    before = {path: path.stat().st_mtime_ns for path in scenario.parent.rglob("*")}
    frames(scenario), frames(scenario, live=True)
    assert {path: path.stat().st_mtime_ns for path in scenario.parent.rglob("*")} == before


def test_live_traffic_is_the_recorded_traffic(scenario):
    assert same(frames(scenario, live=True), frames(scenario))
    assert same(frames("highway", 20, live=True), frames("highway", 20))


def test_attaching_to_a_running_sumo(scenario):
    port = getFreeSocketPort()
    command = ["-n", "a.net.xml", "-r", "a.rou.xml", "-b", "25200", "-e", "25210"]
    command = [programs.program("sumo"), *command, "--remote-port", str(port)]
    with subprocess.Popen(command, cwd=scenario.parent, stdout=subprocess.DEVNULL):
        assert same(frames(f"traci://127.0.0.1:{port}"), frames(scenario, duration=10))


def test_attaching_to_a_sumo_that_has_another_client(scenario):
    def drive():
        other = traci.connect(port, host="127.0.0.1", waitBetweenRetries=0.05)
        other.setOrder(1)
        other.simulationStep(25210)
        other.close()

    port = getFreeSocketPort()
    command = ["-n", "a.net.xml", "-r", "a.rou.xml", "-b", "25200", "-e", "25210"]
    command = [programs.program("sumo"), *command, "--remote-port", str(port), "--num-clients", "2"]
    with subprocess.Popen(command, cwd=scenario.parent, stdout=subprocess.DEVNULL):
        threading.Thread(target=drive, daemon=True).start()
        assert same(frames(f"traci://127.0.0.1:{port}"), frames(scenario, duration=10))


@pytest.mark.parametrize(
    "listed",
    ["b.rou.xml, a.rou.xml", " b.rou.xml ,\n a.rou.xml", "b.rou.xml, ${TOWN}/a.rou.xml"],
)
def test_a_list_of_files_is_read_as_sumo_reads_it(scenario, tmp_path, monkeypatch, listed):
    monkeypatch.setenv("TOWN", str(scenario.parent))
    folder = shutil.copytree(scenario.parent, tmp_path / "Bologna, 100%")
    (folder / "b.rou.xml").write_text("<routes/>")
    (folder / "b.sumo.cfg").write_text(
        f'<sumo-configuration><input><net-file value="a.net.xml"/><route-files value="{listed}"/>'
        '</input><begin value="7:00:00"/><end value="25205"/></sumo-configuration>'
    )
    programs.run("sumo", ["-c", "b.sumo.cfg"], "the scenario", folder)
    assert [len(frame.trips) for frame in frames(folder / "b.sumo.cfg")] == [0, 0, 0, 1, 1]


@pytest.mark.parametrize("live", [False, True])
def test_only_a_scenarios_road_vehicles_count_unless_others_are_asked_for(scenario, live):
    def facts(classes):
        config = {"source": scenario, "live": live, "classes": classes, "duration": 60}
        return survey(settings.load({"traffic": config}))

    (scenario.parent / "types.xml").write_text(
        '<additional><vType id="a" vClass="bicycle"/><vType id="b" vClass="bus"/>'
        '<vTypeDistribution id="c"><vType id="c1" vClass="tram"/></vTypeDistribution>'
        '<!-- <vType id="d" vClass="ship"/> --><vType id="d"/></additional>'
    )
    (scenario.parent / "a.add.xml").write_text(
        '<additional><include href="types.xml"/></additional>'
    )
    vehicles = "".join(
        f'<vehicle id="{kind}" type="{kind}" depart="{25200 + 10 * n}">'
        '<route edges="A0B0"/></vehicle>'
        for n, kind in enumerate(["d", "b", "c", "a", "DEFAULT_BIKETYPE"])
    )
    box = '<container id="box" depart="25200"><tranship edges="A0B0"/></container>'
    (scenario.parent / "a.rou.xml").write_text(f"<routes>{box}{vehicles}</routes>")
    road = facts("road")
    assert (road["vehicles"], road["left_out_bicycle"], road["left_out_tram"]) == (2, 2, 1)
    assert [facts(classes)["vehicles"] for classes in ("all", "bus, Bicycle")] == [5, 3]
    with pytest.raises(InputError, match="It has: bicycle, bus, passenger, tram"):
        facts("ship")
    with pytest.raises(InputError, match="'buss', which is no class"):
        facts("buss")


def test_the_cache_goes_by_content_and_grows_on_demand(scenario, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    frames(scenario, 10)
    assert len(list((tmp_path / "cache").rglob("*.npz"))) == 1
    moved = shutil.copytree(scenario.parent, tmp_path / "moved") / "a.sumocfg"
    with mock.patch.object(sumo_frames, "record", wraps=sumo_frames.record) as sumo:
        frames(moved, cache.CHUNK_FRAMES)
        assert sumo.call_count == 0
        assert same(frames(moved), frames(scenario, live=True))
        frames(moved)
        assert sumo.call_count == 1
    (moved.parent / "a.rou.xml").write_text(ROUTES.replace("25203", "25201"))
    assert len(frames(moved, 2)[1].trips) == 1


def test_a_damaged_cache_is_computed_again(scenario, tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    whole = frames(scenario)
    next((tmp_path / "cache").rglob("0.npz")).write_bytes(b"PK\x03\x04 cut short")
    assert same(frames(scenario), whole)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.rou.xml", ROUTES.replace("B0A0", "nowhere"), "nowhere"),
        ("a.rou.xml", ROUTES[:-30], r"a\.rou\.xml"),
        ("a.net.xml", "", r"a\.net\.xml"),
        ("a.sumocfg", "<configuration/>", "net-file"),
        ("a.sumocfg", "hello", "cannot run"),
    ],
)
def test_a_broken_scenario_is_refused_before_its_first_frame(scenario, name, text, cause):
    (scenario.parent / name).write_text(text)
    with pytest.raises(InputError, match=cause):
        frames(scenario, 1)


@pytest.mark.parametrize(("density", "speed"), [(20, 30), (5, 30), (50, 10)])
def test_the_highway_has_the_asked_density_and_speed(density, speed):
    found = frames("highway", 400, density=density, speed_mps=speed)
    assert np.mean([len(frame.trips) for frame in found]) / 4 == pytest.approx(density, rel=0.12)
    speeds = np.abs(np.concatenate([frame.velocity_mps[:, 0] for frame in found]))
    assert speeds.mean() == pytest.approx(speed, rel=0.07)


def test_the_grid_keeps_about_forty_vehicles_in_a_cell():
    inside = [(np.hypot(*(f.position_m - 500).T) < 300).sum() for f in frames("grid", 600)]
    assert np.mean(inside) == pytest.approx(40, rel=0.15)


def test_an_impossible_highway_is_refused():
    with pytest.raises(InputError, match="at most 34 vehicles"):
        frames("highway", density=60)
