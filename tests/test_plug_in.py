"""Our strategies and mods in someone else's project, and what they assume of Flower.

This file needs only the dependency group `strategies`. `scripts/test-oldest` runs it on the oldest
Flower, with nothing else installed.
"""

import ast
import re
import sys
import tomllib
from pathlib import Path

import flwr
import numpy as np
import pytest
from flwr.app import Array, ArrayRecord, Context, Message, Metadata, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import strategy as flower

from sojourn import strategies
from sojourn.client import LocalSteps, dhm_mod
from sojourn.errors import InputError
from sojourn.privacy import report
from sojourn.protocol import flower_internals as internals

ROOT = Path(__file__).parent.parent
VERSIONS = re.escape(f"Flower {flwr.__version__} is installed, and Sojourn supports 1.22 to 1.42")

app = ClientApp(mods=[dhm_mod])


@app.train()
def halve_the_distance_to_one(message, context):
    weights, steps = message.content["arrays"]["w"].numpy(), LocalSteps(message)
    for _ in steps.over([None], epochs=1):
        weights = (weights + 1) / 2
    metrics = MetricRecord({"num-examples": 10, **steps.metrics})
    content = RecordDict({"arrays": ArrayRecord({"w": Array(weights)}), "metrics": metrics})
    return Message(content, reply_to=message)


class TwoNodes(internals.LocalGrid):
    def __init__(self):
        super().__init__()
        self.replies = {}

    def get_node_ids(self):
        return [10, 11]

    def push_messages(self, messages):
        for message in messages:
            internals.set_message_id(message, message_id := str(len(self.replies)))
            context = Context(0, message.metadata.dst_node_id, {}, RecordDict(), {})
            self.replies[message_id] = app(message, context)
            yield message_id

    def pull_messages(self, message_ids):
        return [self.replies[message_id] for message_id in message_ids]

    def send_and_receive(self, messages, *, timeout=None):
        return self.pull_messages(self.push_messages(messages))


def flowers_grid(name):
    return type(name, (TwoNodes,), {"__module__": "flwr.grids"})()


def first_round(strategy, grid):
    return strategy.start(grid, ArrayRecord({"w": Array(np.zeros(1))}), 1).arrays["w"].numpy()[0]


@pytest.mark.parametrize(
    ("name", "options", "weight"),
    [
        *((name, {}, 0.5) for name in ("AVFL", "DHM", "FedAvg", "FedNova", "Ruan")),
        *((name, {"buffer_size": 2}, 0.5) for name in ("FedBuff", "Port")),
        ("FedAsync", {}, 0.6 * 0.5),
    ],
)
def test_a_strategy_trains_a_stock_client_app(name, options, weight):
    strategy = getattr(strategies, name)(fraction_evaluate=0, **options)
    assert first_round(strategy, TwoNodes()) == pytest.approx(weight)


def test_this_flower_has_every_public_name_that_any_of_our_modules_imports():
    for path in set((ROOT / "sojourn").rglob("*.py")) - {Path(internals.__file__)}:
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.ImportFrom) and (node.module or "").startswith("flwr"):
                exec(compile(ast.Module([node], []), path, "exec"), {})


def test_masks_say_which_cryptography_they_need(monkeypatch):
    monkeypatch.delattr("cryptography.hazmat.primitives.hpke", raising=False)
    monkeypatch.setitem(sys.modules, "cryptography.hazmat.primitives.hpke", None)
    report.hpke_suite.cache_clear()
    with pytest.raises(InputError, match=r"cryptography 47 .* Flower 1\.40"):
        strategies.SecureAggregation(strategies.FedAvg(), relayed_keys=True)


def test_an_old_superlink_works_and_says_what_a_cut_link_costs(monkeypatch, caplog):
    grid = flowers_grid("GrpcGrid")
    monkeypatch.setattr(internals, "FLOWER", (1, 34))
    assert first_round(strategies.FedAvg(fraction_evaluate=0), grid) == 0.5
    assert "use Flower 1.35 or later" in caplog.text


def test_a_flower_that_is_too_old_is_refused(monkeypatch):
    monkeypatch.setattr(internals, "FLOWER", (1, 21))
    with pytest.raises(InputError, match=rf"Sojourn needs Flower 1\.22 or later\. {VERSIONS}"):
        internals.check_flower()
    with pytest.raises(InputError, match=rf"deployment needs Flower 1\.42 or later\. {VERSIONS}"):
        internals.Control("127.0.0.1:1", "ca.pem")


def message():
    return Message(RecordDict(), 10, "train")


@pytest.mark.parametrize(
    ("change", "use", "named"),
    [
        (
            lambda patch: patch.delattr("flwr.common.constant.ErrorCode"),
            lambda: internals.error_reply(message(), "no"),
            "ErrorCode",
        ),
        (
            lambda patch: patch.setattr(Metadata, "message_id", property(lambda self: "")),
            lambda: internals.set_message_id(message(), "1"),
            "_message_id",
        ),
        (
            lambda patch: patch.setattr(Metadata, "src_node_id", property(lambda self: 1)),
            lambda: internals.set_sender(message(), 7),
            "_src_node_id",
        ),
        (
            lambda patch: patch.setattr(Array, "__setattr__", object.__setattr__),
            internals.check_flower,
            "fields of Array",
        ),
        (
            lambda patch: patch.delattr(flower.FedAvg, "_check_and_log_replies"),
            internals.check_flower,
            "_check_and_log_replies",
        ),
        (
            lambda patch: patch.setattr(flower.FedAvg, "_sift", print, raising=False),
            internals.check_flower,
            "_sift",
        ),
        (
            lambda patch: patch.setattr(flower.FedAvgM, "__init__", lambda self: None),
            internals.check_flower,
            "current_arrays",
        ),
        (
            lambda patch: patch.setattr(flower, "FedYogi", flower.FedProx),
            internals.check_flower,
            "parents of FedAdam",
        ),
        (None, lambda: first_round(strategies.FedAvg(), flowers_grid("QuicGrid")), "QuicGrid"),
        (None, lambda: internals.poll_often(flowers_grid("InMemoryGrid")), "pull_interval"),
    ],
)
def test_a_private_name_that_has_changed_is_an_error(change, use, named, monkeypatch):
    if change:
        change(monkeypatch)
    with pytest.raises(InputError, match=f"{named}.*{VERSIONS}"):
        use()


def test_the_installs_agree_with_the_supported_range():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())
    oldest, newest = map(internals.dotted, (internals.MIN_FLOWER, internals.MAX_FLOWER))
    supported = f">={oldest},<1.{internals.MAX_FLOWER[1] + 1}"
    assert f"flwr[simulation]{supported}" in project["project"]["dependencies"]
    assert f"flwr{supported}" in project["dependency-groups"]["strategies"]
    assert f"flwr=={newest}.*" in project["dependency-groups"]["vehicle"]
    assert f"flwr=={newest}.*" in (ROOT / "scripts/set-up").read_text()
    assert f"flwr=={oldest}.0" in (ROOT / "scripts/test-oldest").read_text()
