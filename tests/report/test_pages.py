"""The pages, in real Chromium."""

import json
import shutil

import numpy as np
import pytest
from playwright.sync_api import sync_playwright
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from typer.testing import CliRunner

from sojourn.cli import app
from sojourn.report import run_page
from sojourn.report.comparison_page import interval
from sojourn.report.records import RunRecords
from tests.stage import QUICK, run, table

HOSTILE = "<img src=x onerror=alert(1)>$x^{"


@pytest.fixture
def visit():
    """Opens a page, and fails the test if it errs, opens a dialog or asks for anything else."""
    if not (chromium := shutil.which("chromium") or shutil.which("chromium-browser")):
        pytest.skip("needs Chromium")
    problems = []
    with sync_playwright() as playwright:
        page = playwright.chromium.launch(executable_path=chromium).new_page()
        for event in ("pageerror", "dialog"):
            page.on(event, lambda what: problems.append(what))
        page.on("request", lambda r: r.url.endswith("report.html") or problems.append(r.url))
        yield lambda path: (page.goto(path.as_uri()), page)[1]
    assert not problems


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    lossy = {"traffic.source": "highway", "strategy.name": "fedavg", "scheduler.name": "random"}
    private = {"privacy.enabled": True, "fleet.step-ms": 4000, "rounds": 4, "evaluate-every": 1}
    lossy |= {"radio.bandwidth-mhz": 0.2}  # so that an upload is wider than a pixel
    return run(
        tmp_path_factory.mktemp("runs") / HOSTILE, lossy | private, report=True, tensorboard=True
    ).folder


def colours_of(page, canvas):
    return set(
        page.evaluate(
            """(id) => {
              const canvas = document.getElementById(id);
              const pen = canvas.getContext("2d");
              const pixels = pen.getImageData(0, 0, canvas.width, canvas.height).data.buffer;
              const words = [...new Set(new Uint32Array(pixels))].map((word) => word.toString(16));
              return words.map((word) => word.slice(2).match(/../g)?.reverse().join(""));
            }""",
            canvas,
        )
    )


def test_a_runs_page_shows_it_all_and_replays(folder, visit):
    page = visit(folder / "report.html")
    assert page.inner_text("h1") == f"Sojourn: {HOSTILE}"
    assert page.locator("section svg").count() == 8
    assert "left-coverage" in page.text_content("section:has-text('What became')")
    page.locator("#round").fill("0")
    assert page.inner_text("#number") == "round 1"
    assert {"56b4e9", "0072b2", "e69f00", "009e73"} <= colours_of(page, "timeline")
    page.evaluate("show(0.1)")
    assert colours_of(page, "map") & {"56b4e9", "0072b2"} == {"56b4e9"}  # all are downloading
    page.click("#play")
    page.wait_for_function("() => document.getElementById('time').valueAsNumber > 1")
    page.click("#play")
    page.evaluate("show(attempts[0].phases[1][1] + 0.001)")  # as it begins to train
    assert {"0072b2", "aab2bd", "cfd5dd"} <= colours_of(page, "map")


def test_true_sojourns_explain_the_losses(folder):
    records = RunRecords.read(folder)
    attempts, left = records.attempts, records.attempts["outcome"] == "left-coverage"
    assert left.any()
    assert records.true_sojourn_s()[left] == pytest.approx(
        (attempts["end_s"] - attempts["start_s"])[left], abs=1
    )
    busy_s = attempts["trained_s"] - attempts["downloaded_s"]
    assert attempts["energy_j"] == pytest.approx(10 * np.nan_to_num(busy_s), abs=0.5)


def test_tensorboard_has_each_round(folder):
    events = EventAccumulator(str(folder / "tensorboard")).Reload().Scalars("accuracy")
    expected = [float(row["accuracy"]) for row in table(folder / "rounds.csv")]
    assert [event.value for event in events] == pytest.approx(expected)


def test_a_long_runs_page_stays_under_10_mb(folder, tmp_path):
    long = shutil.copytree(folder, tmp_path / "long")
    header, *lines = (long / "attempts.csv").read_text().splitlines()
    rows = (f"{n // 20 + 1},{lines[n % len(lines)].split(',', 1)[1]}" for n in range(239_000))
    (long / "attempts.csv").write_text("\n".join([header, *rows]))
    scene = json.loads((long / "scene.json").read_text())
    scene |= {"times_s": list(range(2400)), "vehicles": [[99, 212900, 212900] * 50] * 2400}
    (long / "scene.json").write_text(json.dumps(scene))
    assert run_page.write(long).stat().st_size < 10e6


def test_an_interval_by_hand():
    assert interval(np.array([1.0, 2, 3])) == (2, pytest.approx(4.303 / 3**0.5, rel=1e-3))


def test_compare_runs_a_grid_once_and_reports_it(tmp_path, visit):
    for name in ("a", HOSTILE):
        np.savez(tmp_path / f"{name}.npz", x=np.arange(999) % 2, y=np.arange(999) % 2)
    small = QUICK | {"traffic.source": "parked", "evaluate-every": 1, "train.epochs": 9}
    arguments = ["compare", *(f"--set={key}={value}" for key, value in small.items()), "--seeds=2"]
    arguments += [
        f"--vary=task.name={tmp_path}/a.npz,{tmp_path}/{HOSTILE}.npz",
        f"--out={tmp_path}/out",
    ]
    assert CliRunner().invoke(app, arguments, catch_exceptions=False).exit_code == 0
    rows = table(tmp_path / "out/results.csv")
    assert [row["seed"] for row in rows] == ["0", "1", "0", "1"]
    assert rows[0]["virtual_s"] == rows[2]["virtual_s"] != rows[1]["virtual_s"]
    assert (tmp_path / "out/figures/score-by-time.pdf").read_bytes().startswith(b"%PDF")
    assert HOSTILE in visit(tmp_path / "out/report.html").inner_text("table")

    assert "Run 4/4" not in CliRunner().invoke(app, arguments).output
    assert table(tmp_path / "out/results.csv") == rows
    assert CliRunner().invoke(app, [*arguments, "--set=rounds=3"]).exit_code == 2
    again = CliRunner().invoke(app, ["report", str(tmp_path / "out"), "--target=1"])
    assert "Virtual s to 100%" in again.output
    one = tmp_path / "out" / rows[0]["run"]
    assert CliRunner().invoke(app, ["report", str(one), "--export=svg"]).exit_code == 0
    assert (one / "figures/fairness.svg").is_file()
    assert visit(one / "report.html").inner_text("#number").startswith("round")
