"""Whatever happens to the cache, the traffic stays the same."""

import contextlib
import itertools
import shutil
from unittest import mock

import numpy as np
import pytest

from sojourn.config import settings
from sojourn.errors import InputError, RunFailedError
from sojourn.simulation.traffic import cache
from sojourn.simulation.traffic.frames import SumoFrame
from sojourn.simulation.traffic.sources import open_traffic
from sojourn.simulation.traffic.traces import conversion
from tests.simulation.traffic.test_contents import edit_unseen
from tests.simulation.traffic.test_traces import frames


def overwritten(share, count):
    def damage(path):
        content = bytearray(path.read_bytes())
        start = int(share * len(content))
        content[start : start + count] = bytes(b ^ 0x55 for b in content[start : start + count])
        path.write_bytes(content)

    return damage


DAMAGE = {
    "start": overwritten(0.002, 512),
    "middle": overwritten(0.5, 512),
    "one byte": overwritten(0.3, 1),
    "end": overwritten(0.995, 16),
    "cut": lambda path: path.write_bytes(path.read_bytes()[:-9]),
    "emptied": lambda path: path.write_bytes(b""),
    "removed": lambda path: path.unlink(),
}


@pytest.fixture(autouse=True)
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def trace(tmp_path):
    random = np.random.default_rng(0)
    rows = [
        f"car{car},{t},{10 * t + random.random():.3f},{20 * car + random.random():.3f}\n"
        for car, t in itertools.product(range(5), range(200))
    ]
    (tmp_path / "trace.csv").write_text("id,time,x,y\n" + "".join(rows))
    return tmp_path / "trace.csv"


def listed(found):
    return [(f.trips.tolist(), f.position_m.tolist(), f.velocity_mps.tolist()) for f in found]


def read(source, meanwhile=lambda: None):
    with contextlib.ExitStack() as resources:
        traffic = open_traffic(settings.load({"traffic.source": source}), resources)
        meanwhile()
        return listed(traffic.frames), dict(traffic.counts)


def stored():
    return sorted(path for path in cache.folder().rglob("*") if path.is_file())


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_traces_damaged_cache_is_made_again(trace, damage):
    whole = read(trace)
    for path in stored():
        DAMAGE[damage](path)
        assert read(trace) == whole
    with mock.patch.object(conversion, "write_frames", side_effect=AssertionError):
        assert read(trace) == whole


def test_damage_to_a_cache_in_use_is_named(trace):
    def damage():
        DAMAGE["middle"](next(cache.folder().glob("*.parquet")))

    whole = read(trace)
    with pytest.raises(RunFailedError, match=r"\.parquet, the trace's cache"):
        read(trace, damage)
    assert read(trace) == whole


def test_an_edit_of_the_same_size_and_age_gives_the_new_traffic(trace):
    before = read(trace)
    edit_unseen(trace, "car4", "car9")
    assert read(trace) != before


@pytest.mark.parametrize(
    "change", [{"time-unit": "min"}, {"length-unit": "ft"}, {"frame-rate": 2}, {"classes": "all"}]
)
def test_another_reading_of_the_same_file_gives_the_new_traffic(tmp_path, change):
    path = tmp_path / "a.csv"
    path.write_text("id,time,x,y,type\n1,0,0,0,car\n1,2,20,0,car\n2,0,5,5,bike\n2,2,9,5,bike\n")
    assert frames(path)[-1].position_m.tolist() == [[20, 0]]
    assert listed(frames(path, **change)) != listed(frames(path))


def test_the_users_parquet_file_is_held_to_its_own_checksums(trace):
    from pyarrow import csv, parquet

    path = trace.with_suffix(".parquet")
    options = {"compression": "none", "use_dictionary": False, "write_page_checksum": True}
    parquet.write_table(csv.read_csv(trace), path, **options)
    overwritten(0.6, 1)(path)
    with pytest.raises(InputError, match=r"trace\.parquet is cut short or damaged"):
        read(path)


def recording():
    for t in range(2 * cache.CHUNK_FRAMES + 9):
        yield SumoFrame(np.arange(20), np.full((20, 2), float(t)), np.ones((20, 2)), np.arange(20))


def another_chunk(path):
    for source in path.parent.glob("2.*"):
        shutil.copy(source, source.with_stem("0"))


def fewer_frames(path):
    """A reader stops where the array's header says, and so never reaches the archive's CRC."""
    path.write_bytes(path.read_bytes().replace(b"(1200, 4)", b"(1000, 4)"))


@pytest.mark.parametrize("damage", [*DAMAGE.values(), another_chunk, fewer_frames])
def test_a_recordings_damaged_cache_is_made_again(damage):
    whole = listed(cache.cached("road", recording))
    for path in stored():
        damage(path)
        assert listed(cache.cached("road", recording)) == whole
    assert listed(cache.cached("road", pytest.fail)) == whole
