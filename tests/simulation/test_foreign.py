"""Someone else's app is timed by the work that its reply reports, in whichever form."""

import numpy as np
import pytest
from flwr.app import Context, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp
from flwr.common import ndarrays_to_parameters
from flwr.server import LegacyContext, ServerConfig
from flwr.server.strategy import FedAvg
from flwr.server.workflow import DefaultWorkflow

from tests.stage import Nodes, arrays, road, stands

OVERHEAD_S = 0.4  # of a message and its reply; a sample takes 10 ms


def legacy_round_s(fitted, evaluated, **metrics):
    class Client(NumPyClient):
        def fit(self, parameters, config):
            return parameters, fitted, metrics

        def evaluate(self, parameters, config):
            return 0.5, evaluated, {}

    app = ClientApp(client_fn=lambda context: Client().to_client())
    grid = road(Nodes(app, app), stands(9), stands(9), train__batch_size=10)
    strategy = FedAvg(initial_parameters=ndarrays_to_parameters([np.zeros(1)]))
    context = Context(0, 0, {}, RecordDict(), {})
    DefaultWorkflow()(grid, LegacyContext(context, ServerConfig(num_rounds=1), strategy))
    return grid.now() - 2 * OVERHEAD_S


@pytest.mark.parametrize(
    ("fitted", "evaluated", "metrics", "seconds"),
    [
        (30, 30, {}, 0.3 + 0.1),
        (3000, 900, {"accuracy": 0.9}, 30 + 3),
        (3000, 30, {"num-steps": 7, "note": "x"}, 0.7 + 0.1),
    ],
)
def test_a_numpy_client_is_timed_by_its_examples_or_steps(fitted, evaluated, metrics, seconds):
    assert legacy_round_s(fitted, evaluated, **metrics) == pytest.approx(seconds, abs=0.01)


def turn_s(*metrics):
    def app(message, context):
        content = {f"m{index}": MetricRecord(each) for index, each in enumerate(metrics)}
        return Message(RecordDict(content), reply_to=message)

    grid = road(Nodes(app), stands(9), train__batch_size=10)
    grid.send_and_receive([Message(RecordDict({"arrays": arrays(0.0)}), 10, "train")])
    return grid.now() - OVERHEAD_S


@pytest.mark.parametrize(
    "metrics",
    [
        [{"num_examples": 200, "classes": 10}],
        [{"n_samples": 200.0, "val_samples": 900}],
        [{"dataset-size": 200, "classes": 10}],
        [{"my-weight": 200, "loss": 2.0, "partition-id": 3, "epochs": 2}],
        [{"num-examples": 200}, {"num-examples": 50}],
        [{"num-examples": 50}, {"loss": 1.0}, {"num-examples": 200}],
        [{"num-examples": 5000}, {"num_steps": 20}],
    ],
)
def test_other_names_and_several_records_are_understood(metrics):
    assert turn_s(*metrics) == pytest.approx(2, abs=0.01)


def test_an_unclear_reply_takes_the_assumed_time_and_says_so(caplog):
    assert turn_s({"apples": 200, "pears": 10}) == pytest.approx(6, abs=0.01)
    assert "apples, pears" in caplog.text
