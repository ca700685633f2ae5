"""A user's mods, trainer and codec on simulated vehicles."""

import numpy as np
import pytest
from flwr.app import ConfigRecord, Context, Message, RecordDict
from safetensors.numpy import load_file
from typer.testing import CliRunner

from sojourn import cli, simulate
from sojourn.client import CompressionMod, SecureAggregationMod, privacy_guard_mod
from sojourn.client.app import app, forget_workload, keep_workload
from sojourn.client.supervised import Supervised
from sojourn.config import settings
from sojourn.errors import InputError
from sojourn.protocol import records
from sojourn.protocol.fleet import Assignment
from sojourn.simulation import MobileGrid, local
from sojourn.simulation.backends.builtin import BuiltInBackend, Enrolment
from sojourn.simulation.backends.pool import WorkerPool
from sojourn.strategies import FedAvg, SecureAggregation
from sojourn.tasks.prepared import to_arrays
from tests import small_task
from tests.server.test_resume import break_off, results
from tests.stage import CALM, Nodes, adds, answer, arrays, stands, table, traffic

CODE = """
import os
import numpy as np
from flwr.app import Array, ConfigRecord
from sojourn.client import Trainer

def changing(change):
    def mod(message, context, inner):
        reply = inner(message, context)
        model = reply.content["arrays"]
        for name in list(model):
            model[name] = Array(change(model[name].numpy()))
        return reply
    return mod

ones, doubled = changing(np.ones_like), changing(lambda values: 2 * values)
jitter = changing(lambda values: values + np.float32(np.random.normal(0, 0.01)))

def nothing(message, context, inner):
    return inner(message, context)

def forgets(message, context, inner):
    inner(message, context)

def counts(message, context, inner):
    count = context.state.setdefault("mine", ConfigRecord({"count": 0}))
    count["count"] += 1
    return changing(lambda values: np.full_like(values, 1e3 * count["count"]))(
        message, context, inner
    )

class Pads(Trainer):
    def train(self):
        super().train()
        self.state["count"] = self.state.get("count", 0) + 1
        padding = {"count": int(self.state["count"]), "bytes": bytes(1000 * self.steps), "no": ""}
        self.reply["padding"] = ConfigRecord(padding)

class Textbook(Trainer):
    def train(self):
        optimizer = self.make_optimizer()
        assert optimizer.param_groups[0]["lr"] == self.config.train.learning_rate
        for inputs, targets in self.batches():
            optimizer.zero_grad()
            self.loss(self.model(inputs), targets).backward()
            optimizer.step()

class FailsOnOne(Trainer):
    def train(self):
        np.zeros(1).reshape(1 + (self.vehicle == 1))

class Unrepeatable(Trainer):
    def train(self):
        self.reply["drawn"] = ConfigRecord({"bytes": os.urandom(9)})

class Reports(Trainer):
    def train(self):
        self.metrics["mine"] = 1.0

class OwnConstructor(Trainer):
    def __init__(self, model): ...

class Rounds:
    def encode(self, change, state):
        change = change + state.get("rest", 0)
        sent = np.floor(change * 64 + np.random.random(len(change))).astype(np.int8)
        state["rest"] = change - sent / 64
        return {"sent": sent}

    def decode(self, arrays, size):
        return arrays["sent"] / 64

class Short(Rounds):
    def decode(self, arrays, size):
        return np.zeros(size - 1)
"""
MASKS, DP = {"secure-aggregation.enabled": True}, {"privacy.enabled": True, "privacy.seeded": True}


@pytest.fixture
def config(tmp_path):
    """Return a function that makes settings, in which the three plug-ins are named in short."""
    (tmp_path / "mine.py").write_text(CODE)
    usual = small_task.write(tmp_path) | {"rounds": 1}

    def make(changes=None, out="out", **plugins):
        keys = {"mods": "client.mods", "trainer": "client.trainer", "codec": "compression.name"}
        named = {
            keys[kind]: ", ".join(f"{tmp_path}/mine.py:{name}" for name in names.split())
            for kind, names in plugins.items()
        }
        return usual | named | {"out": str(tmp_path / out)} | (changes or {})

    return make


def weights(summary):
    model = load_file(summary.folder / "model.safetensors")
    return np.concatenate([model[name].ravel() for name in sorted(model)])


@pytest.mark.parametrize(
    ("mods", "changes", "weight"),
    [("doubled ones", {}, 2), ("ones doubled", {}, 1), ("doubled ones", MASKS, 2)],
)
def test_the_first_mod_is_outermost_and_all_are_inside_the_mask(config, mods, changes, weight):
    assert weights(simulate(config(changes, mods=mods))) == pytest.approx(weight, abs=1e-3)


def test_a_mod_that_does_nothing_changes_no_weight(config):
    plain = simulate(config({"rounds": 3}, "plain"))
    assert (weights(simulate(config({"rounds": 3}, mods="nothing"))) == weights(plain)).all()


def test_a_trainer_with_torchs_usual_loop_equals_ours(config):
    plain = simulate(config({"rounds": 2}, "plain"))
    assert (weights(simulate(config({"rounds": 2}, trainer="Textbook"))) == weights(plain)).all()


def test_an_exception_is_logged_with_its_place(config, caplog):
    simulate(config({"rounds": 3}, trainer="FailsOnOne"))
    line = CODE[: CODE.index("np.zeros(1).reshape")].count("\n") + 1
    assert f"(mine.py, line {line})" in caplog.text


def test_an_update_that_is_asked_for_again_starts_from_the_same_state(config, caplog):
    summary = simulate(config(MASKS | {"rounds": 2, "strategy.recipe": "paper"}, mods="counts"))
    assert "asked for again" in caplog.text
    assert weights(summary) == pytest.approx(2000, rel=1e-4)


@pytest.mark.parametrize(
    ("changes", "plugins", "message"),
    [
        (DP, {"mods": "nothing"}, "client.mods cannot run under differential privacy"),
        (DP, {"trainer": "Pads"}, "client.trainer cannot run under differential privacy"),
        (MASKS, {"codec": "Rounds"}, "compression.name cannot run under masks"),
        ({}, {"mods": "nothing absent"}, "client.mods: cannot import .*absent"),
        ({}, {"mods": "changing"}, "changing is not a Flower mod"),
        ({}, {"mods": "Pads"}, "Pads is not a Flower mod"),
        ({}, {"trainer": "Rounds"}, "not a subclass of sojourn.client.Trainer"),
        ({}, {"trainer": "OwnConstructor"}, r"must take \(\*args"),
        ({}, {"codec": "Pads"}, "Pads is not a codec"),
        ({}, {"codec": "Short"}, r"shape \(14,\), and not \(15,\)"),
        ({"compression.name": "zip"}, {}, "should be none or module:Class"),
    ],
)
def test_what_cannot_run_is_refused_before_round_one(config, tmp_path, changes, plugins, message):
    with pytest.raises(InputError, match=message):
        simulate(config(changes, **plugins))
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize(
    ("changes", "plugins", "message"),
    [
        (MASKS, {"trainer": "Pads"}, "record 'padding', but masks carry only the sum"),
        (MASKS, {"trainer": "Reports"}, "metric 'mine', but masks carry only the sum"),
        ({}, {"mods": "forgets"}, "forgets must return a Message"),
    ],
)
def test_what_only_a_reply_shows_ends_the_run_at_the_first(config, changes, plugins, message):
    with pytest.raises(InputError, match=message):
        simulate(config(changes, **plugins), on_round=pytest.fail)


def test_under_dp_a_codec_gets_the_noised_change(config):
    usual = DP | {"train.learning-rate": 1.0}
    noisy = usual | {"privacy.epsilon": 0.5}
    plain, coded = simulate(config(noisy, "plain")), simulate(config(noisy, codec="Rounds"))
    other_noise = simulate(config(usual, "other"))
    assert 0 < abs(weights(coded) - weights(plain)).max() < 1 / 64
    assert abs(weights(other_noise) - weights(plain)).max() > 1 / 64
    assert coded.epsilon == plain.epsilon


def test_workers_and_resuming_change_nothing(config, tmp_path, monkeypatch):
    changes = {"rounds": 6, "strategy.name": "fedbuff", "strategy.options": "buffer_size=2"}
    changes |= {"checkpoint-every-s": 0}
    plugins = {"mods": "jitter", "trainer": "Pads", "codec": "Rounds"}
    simulate(config(changes | {"workers": 2}, "alone", **plugins))
    assert max(np.bincount([int(r["vehicle"]) for r in table(tmp_path / "alone/attempts.csv")])) > 2
    break_off(config(changes, **plugins), 4)
    monkeypatch.setattr(local, "WorkerPool", lambda *a, **k: WorkerPool(*a, **k | {"fork": False}))
    simulate(config(changes, **plugins), resume=True)
    assert results(tmp_path / "out") == results(tmp_path / "alone")


class Road:
    """Vehicle 0 stands beside the unit, and is trained for by one forked worker."""

    def __init__(self, values, pool):
        self.workload = workload = Supervised(settings.load(values))
        keep_workload(workload)
        self.backend = BuiltInBackend(pool(), workload, Enrolment(workload))
        self.backend.step_samples = np.full(6, 100.0)  # a second a step
        paths = traffic(*[stands(10)] * 6)
        self.grid = MobileGrid(None, CALM, min_vehicles=0, backend=self.backend, traffic=paths)

    def send(self, steps):
        config = ConfigRecord(Assignment(steps=steps).to_config())
        content = RecordDict({"arrays": to_arrays(self.workload.model), "config": config})
        self.sent_bits = records.bits(content)
        return self.grid.push_messages([Message(content, 0, "train")])

    def receive(self, ids):
        self.grid.sleep(20)
        return self.grid.pull_messages(ids)[0].content


@pytest.fixture
def road(config):
    pools = []

    def pool():
        pools.append(WorkerPool(app, 1))
        return pools[-1]

    yield lambda changes=None, **plugins: Road(config(changes, **plugins), pool)
    forget_workload()
    for each in pools:
        each.close()


@pytest.mark.parametrize(("hurried", "steps"), [(False, 4), (True, 1)])
def test_an_upload_is_charged_at_its_true_size(road, hurried, steps):
    road = road(trainer="Pads")
    ids = road.send(steps=4)
    road.grid.sleep(0.3)  # it has its model, and is in its first step
    road.grid.hurry(ids * hurried)
    reply = road.receive(ids)
    assert (len(reply["padding"]["bytes"]), reply["padding"]["count"]) == (1000 * steps, 1)
    assert road.grid.endings()[0].timing.bits == pytest.approx(road.sent_bits + records.bits(reply))


def test_a_lost_update_leaves_the_state_as_it_was(road):
    road = road(trainer="Pads")
    assert road.receive(road.send(1))["padding"]["count"] == 1
    road.grid.cancel(road.send(1))
    assert road.receive(road.send(1))["padding"]["count"] == 2


def test_a_lost_update_is_paid_for_once_and_only_if_it_began(road):
    road = road(DP | {"privacy.turns": 3}, codec="Rounds")
    budget = int(road.backend.steps_left[0])
    road.grid.cancel(road.send(1))
    ids = road.send(2)
    road.grid.sleep(0.3)
    road.grid.cancel(ids)
    road.receive(road.send(3))
    assert budget - road.backend.steps_left[0] == 2 + 3


def test_a_checkpoint_holds_the_replies_in_flight(road):
    first, second = road(trainer="Unrepeatable"), road(trainer="Unrepeatable")
    ids = first.send(1)
    second.backend.load_state_dict(first.backend.state_dict())
    assert second.backend.replies(ids)[0].content["drawn"] == first.receive(ids)["drawn"]


class Signs:
    def encode(self, change, state):
        return {"signs": np.sign(change)}

    def decode(self, arrays, size):
        return arrays["signs"]


def behind(mod, app):
    return lambda message, context: mod(message, context, app)


def test_any_app_can_compress_and_its_statistics_stay_exact():
    nodes = Nodes(*[behind(CompressionMod(Signs(), buffers=["mean"]), adds(0.25))] * 2)
    rule = FedAvg(codec=Signs(), buffers=["mean"], fraction_evaluate=0)
    model = rule.start(nodes, arrays(w=[1.0, 2.0], mean=[5.0]), 1).arrays
    assert [array.numpy().tolist() for array in model.values()] == [[2, 3], [5.25]]


def test_an_upload_that_cannot_be_decoded_costs_only_itself(caplog):
    class Other(Signs):
        def encode(self, change, state):
            return {"signs": np.full(len(change), np.inf)}

    nodes = Nodes(*(behind(CompressionMod(codec), adds(0.25)) for codec in (Signs(), Other())))
    model = FedAvg(codec=Signs(), fraction_evaluate=0).start(nodes, arrays(1.0), 1).arrays
    assert model["w"].numpy() == 2
    assert "node 11: it cannot be decoded" in caplog.text


def with_more_arrays(message, context):
    reply = answer(message)
    reply.content["control"] = arrays(1.0)
    return reply


def test_the_public_mods_refuse_further_arrays_and_do_not_drop_them(caplog):
    message = Message(RecordDict({"arrays": arrays(0.0)}), 1, "train")
    assert "other arrays" in privacy_guard_mod(message, None, with_more_arrays).error.reason
    nodes = Nodes(*[behind(SecureAggregationMod(relayed_keys=True), with_more_arrays)] * 5)
    SecureAggregation(FedAvg(fraction_evaluate=0), relayed_keys=True).start(nodes, arrays(0.0), 1)
    assert "masks carry only the model" in caplog.text


@pytest.mark.parametrize("kind", ["mods", "trainer", "codec"])
def test_a_deployment_refuses_them(config, tmp_path, kind):
    ((key, name),) = config(**{kind: "Pads"}).items() - config().items()
    command = ["deploy", "init", str(tmp_path / "fleet"), "--vehicles=5", f"--set={key}={name}"]
    result = CliRunner().invoke(cli.app, command)
    assert result.exit_code == 2
    assert "only in a simulation" in " ".join(result.output.split())
    context = Context(0, 0, {"vault": "unused"}, RecordDict(), {key: name})
    assert "a real node runs no" in app(Message(RecordDict(), 0, "train"), context).error.reason
