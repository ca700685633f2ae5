"""Traffic is known by what its files hold."""

import gzip
import os
import shutil

import pytest

from sojourn.config import settings
from sojourn.simulation.traffic import sources

FILES = {
    "town/a.sumocfg": '<configuration><input><n v="a.net.xml"/><additional value="a.add.xml"/>'
    '<route-files value="a.rou.xml, my%20cars.rou.xml"/></input><seed value="1"/>'
    '<fcd-output value="out.xml"/></configuration>',
    "town/a.net.xml": "<net>1</net>",
    "town/a.rou.xml": '<routes>1<include href = "parts/b.xml"/></routes>',
    "town/parts/b.xml": "<routes>1<include href='c.xml'/></routes>",
    "town/parts/c.xml": '<routes>1<include href="b.xml"/></routes>',
    "town/my cars.rou.xml": "<routes>1</routes>",
    "town/a.add.xml": '<additional>1<variableSpeedSign id="s" file="signs.xml"/>'
    '<inductionLoop id="d" file="out.xml"/></additional>',
    "town/signs.xml": "<vss>1</vss>",
    "cabs/a.csv": "time,x,y\n0,1,0\n",
    "cabs/b.csv": "time,x,y\n0,1,5\n",
    "map.osm": "<osm>1</osm>",
}


@pytest.fixture
def folder(tmp_path):
    for name, text in FILES.items():
        (tmp_path / "here" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "here" / name).write_text(text)
    return tmp_path / "here"


def digest(source):
    return sources.digest(settings.load({"traffic": {"source": source}}))


def edit_unseen(path, old, new):
    """An edit that leaves the size and the time of modification as they were."""
    before = path.stat()
    path.write_text(path.read_text().replace(old, new))
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size


@pytest.mark.parametrize(
    ("source", "edited"),
    [
        *(("town/a.sumocfg", name) for name in FILES if name.startswith("town")),
        *((name, name) for name in ("town/a.net.xml", "map.osm", "cabs/a.csv")),
        ("cabs", "cabs/b.csv"),
    ],
)
def test_the_digest_follows_contents_and_not_places(folder, source, edited):
    before = digest(folder / source)
    moved = shutil.copytree(folder, folder.with_name("there"), copy_function=shutil.copy)
    assert digest(moved / source) == before
    edit_unseen(folder / edited, "1", "2")
    assert digest(folder / source) != before


def test_sumos_own_output_and_packing_do_not_count(folder):
    before = digest(folder / "town/a.sumocfg")
    (folder / "town/out.xml").write_text("<detector/>")
    (folder / "town/a.rou.xml").write_bytes(gzip.compress(FILES["town/a.rou.xml"].encode()))
    assert digest(folder / "town/a.sumocfg") == before


@pytest.mark.parametrize("source", ["grid", "highway", "parked", "traci://127.0.0.1:8813"])
def test_traffic_without_files_has_no_digest(source):
    assert digest(source) == ""
