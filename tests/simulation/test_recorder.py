"""Someone else's app writes a run folder and a report."""

import json
import tomllib

import numpy as np
import pytest
from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server import strategy as legacy
from flwr.server.workflow import DefaultWorkflow
from flwr.serverapp import strategy as flower

from sojourn import strategies
from sojourn.config import settings
from sojourn.errors import InputError, RunFailedError
from sojourn.report import comparison_page, run_page
from tests.stage import Nodes, adds, answer, arrays, drives, road, stands, table, values


def node(examples=100, **scores):
    """Training adds 1 to the model and takes 10 ms an example."""

    def app(message, context):
        if message.metadata.message_type == "train":
            return answer(message, examples=examples)
        metrics = MetricRecord({"num-examples": examples, **scores})
        return Message(RecordDict({"metrics": metrics}), reply_to=message)

    return app


def parked(*apps, **more):
    return road(Nodes(*apps), *[stands(9)] * len(apps), **{"report": False} | more)


def tenth_of_the_weight(server_round, model):
    return MetricRecord({"accuracy": values(model)[0] / 10, "f1": 0.5, "classes": [1, 2]})


def column(folder, name, file="rounds.csv"):
    return [row[name] for row in table(folder / file)]


def summary_of(folder):
    return json.loads((folder / "summary.json").read_text())


def test_one_line_writes_the_folder_of_flowers_strategy(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    grid = parked(node(), node())
    result = flower.FedAvg(fraction_evaluate=0).start(
        grid, arrays(0.0), 3, evaluate_fn=tenth_of_the_weight
    )
    summary = grid.write_run(result)
    assert [summary.folder] == list((tmp_path / "runs").iterdir())
    assert (summary.rounds, summary.scheduled, summary.delivered) == (3, 6, 6)
    assert (summary.stop_reason, summary.metrics) == ("completed", {"accuracy": 0.3, "f1": 0.5})
    assert column(summary.folder, "accuracy") == ["0.1", "0.2", "0.3"]
    # A round is 1 s of training, and 0.2 s for each of its two messages.
    times_s = list(map(float, column(summary.folder, "virtual_s")))
    assert times_s == pytest.approx([1.4, 2.8, 4.2], abs=0.01)
    for row in table(summary.folder / "attempts.csv"):
        assert float(row["trained_s"]) - float(row["downloaded_s"]) == pytest.approx(1)
        assert float(row["energy_j"]) == pytest.approx(10, abs=0.01)
    scene = json.loads((summary.folder / "scene.json").read_text())
    assert scene["vehicles"][0] == [0, 9, 0, 1, 9, 0]
    with pytest.raises(RunFailedError, match="already written"):
        grid.write_run(result)


def test_each_fate_of_an_update_is_recorded(tmp_path):
    def breaks(message, context):
        raise RuntimeError("no disk")

    nodes = Nodes(*[None] * 4)
    paths = [stands(9), drives(290, 20), stands(9), stands(9)]
    grid = road(nodes, *paths, out=tmp_path, report=False)
    at_edge = int(grid.statuses().node_id[grid.statuses().position_m[:, 0].argmax()])
    others = [node_id for node_id in nodes.apps if node_id != at_edge]
    nodes.apps = {at_edge: node(500)} | dict(zip(others, [node(), breaks, node(9000)], strict=True))
    flower.FedAvg(fraction_evaluate=0).start(grid, arrays(0.0), 1, timeout=20)
    summary = grid.write_run()
    rows = {int(row["vehicle"]) + 10: row for row in table(tmp_path / "attempts.csv")}
    fates = [rows[node_id]["outcome"] for node_id in (at_edge, *others)]
    assert fates == ["left-coverage", "delivered", "failed", "deadline"]
    assert float(rows[others[2]]["end_s"]) == 20
    assert "no disk" in summary.last_failure
    assert column(tmp_path, "vehicle", "departures.csv") == [str(at_edge - 10)]


def test_out_alone_writes_the_vehicles_scores_when_the_app_drops_its_grid(tmp_path):
    def main():
        apps = node(100, eval_acc=20, eval_loss=2.0), node(300, eval_acc=60, eval_loss=1.0)
        flower.FedAvg().start(parked(*apps, out=tmp_path), arrays(0.0), 2)

    main()
    summary = summary_of(tmp_path)
    assert (summary["accuracy"], summary["loss"]) == (0.5, 1.25)
    assert (summary["scheduled"], summary["stop_reason"]) == (4, "app-ended")
    assert summary["evaluated_on"] == "the vehicles"


def test_our_strategy_records_what_it_made_of_each_reply(tmp_path):
    apps = adds(examples=100), adds(np.nan, 100), adds(examples=100, num_steps=1, full_steps=4)
    with parked(*apps, out=tmp_path) as grid:
        strategy = strategies.AVFL(fraction_evaluate=0, amplification="full", deadline_s=5)
        strategy.start(grid, arrays(0.0), 2, evaluate_fn=tenth_of_the_weight)
    summary = summary_of(tmp_path)
    assert summary["outcomes"] == {"delivered": 4, "failed": 2}
    assert summary["stop_reason"] == "completed"
    assert column(tmp_path, "accuracy") == ["0.25", "0.5"]  # each round adds (1 + 4 × 1) / 2
    assert {*column(tmp_path, "alpha", "attempts.csv")} == {"1.0", "4.0", ""}


def test_updates_that_an_asynchronous_run_leaves_under_way_are_counted(tmp_path):
    with parked(node(100, loss=3.0), node(5000), out=tmp_path) as grid:
        strategies.FedBuff(buffer_size=1).start(grid, arrays(0.0), 3)
    summary = summary_of(tmp_path)
    assert (summary["scheduled"], summary["outcomes"]) == (4, {"deadline": 1, "delivered": 3})
    assert column(tmp_path, "loss") == ["3.0"] * 3


@pytest.mark.parametrize("strategy", [flower.FedAvg, strategies.FedAvg])
def test_rounds_count_on_when_a_strategy_is_started_again(strategy, tmp_path):
    with parked(node(loss=1.0), node(loss=1.0), out=tmp_path) as grid:
        for rounds in (1, 2):
            strategy().start(grid, arrays(0.0), rounds)
    assert column(tmp_path, "round") == list("123")
    assert column(tmp_path, "round", "attempts.csv") == list("112233")


@pytest.mark.parametrize(
    ("on_server", "losses", "accuracy"), [(False, ["0.5", "0.5"], 0.75), (True, ["4.0", "3.0"], 1)]
)
def test_a_legacy_app_writes_its_scores(on_server, losses, accuracy, tmp_path):
    class Client(NumPyClient):
        def fit(self, parameters, config):
            return [parameters[0] + 1], 100, {}

        def evaluate(self, parameters, config):
            return 0.5, 30, {"accuracy": 0.75, "note": "x"}

    def evaluate(server_round, weights, config):
        return 5 - weights[0][0], {"test_accuracy": np.float32(server_round / 2)}

    app = ClientApp(client_fn=lambda context: Client().to_client())
    grid = parked(app, app, out=tmp_path)
    strategy = legacy.FedAvg(
        initial_parameters=ndarrays_to_parameters([np.zeros(1)]),
        evaluate_fn=evaluate if on_server else None,
    )
    context = LegacyContext(Context(0, 0, {}, RecordDict(), {}), ServerConfig(2), strategy)
    DefaultWorkflow()(grid, context)
    summary = grid.write_run(context.history)
    assert (column(tmp_path, "loss"), summary.accuracy, summary.delivered) == (losses, accuracy, 4)


def test_settings_without_effect_are_named_once_and_never_reported(tmp_path, caplog):
    idle = {"privacy.epsilon": 1.5, "train.learning-rate": 0.5, "strategy.name": "fednova"}
    with parked(node(), node(), out=tmp_path, report=True, **idle) as grid:
        flower.FedAvg().start(grid, arrays(0.0), 1)
    assert "train.learning-rate, strategy.name, privacy.epsilon." in caplog.text
    stored = settings.flatten(tomllib.loads((tmp_path / "config.toml").read_text()))
    assert (stored["fleet.size"], stored["fleet.sample-ms"], stored["train.epochs"]) == (2, 10, 1)
    page = (tmp_path / "report.html").read_text()
    assert "fleet.sample-ms" in page
    assert "No scores were seen" in page
    for word in (*idle, "fednova", "mamba", "fashion", "traffic.source"):
        assert word not in page
        assert word not in stored
    assert run_page.write(tmp_path).read_text() == page


def test_a_comparison_pools_only_runs_of_one_name(tmp_path):
    runs = [("a", 0, "fast"), ("b", 1, "fast"), ("c", 0, ""), ("d", 0, "")]
    for folder, seed, name in runs:
        grid = parked(node(), node(), out=tmp_path / folder, seed=seed, privacy__epsilon=seed + 1)
        result = flower.FedAvg().start(grid, arrays(0.0), 2, evaluate_fn=tenth_of_the_weight)
        grid.write_run(result, name)
    rows = comparison_page.write(sorted(tmp_path.iterdir()), tmp_path / "report.html")
    assert [row[:2] for row in rows] == [
        ["app", "Runs"],
        ["fast", "2"],
        [str(tmp_path / "c"), "1"],
        [str(tmp_path / "d"), "1"],
    ]
    assert rows[1][3] == "20.0 ± 0.0"


def test_mistakes_are_explained(tmp_path):
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(InputError, match="in use"):
        parked(node(), out=tmp_path)
    with pytest.raises(InputError, match="Cannot write"):
        parked(node(), out=tmp_path / "notes/run")
    grid = parked(node(), node())
    with pytest.raises(RunFailedError, match="no model was sent"):
        grid.write_run()
    result = flower.FedAvg().start(grid, arrays(0.0), 1)
    with pytest.raises(InputError, match="got ArrayRecord"):
        grid.write_run(result.arrays)
