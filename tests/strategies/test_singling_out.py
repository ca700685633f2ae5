"""A server that wants one vehicle's update cannot get it by what it tells the others."""

import numpy as np
import pytest
from flwr.app import Array, ConfigRecord, Context, Message, MetricRecord, RecordDict

from sojourn.client.app import app as our_app
from sojourn.client.app import workload_of
from sojourn.config import settings
from sojourn.errors import InputError, RefusedError
from sojourn.privacy import keys, report
from sojourn.privacy.encoding import Encoding
from sojourn.privacy.report import Header
from sojourn.privacy.vault import MemoryVault
from sojourn.protocol import masked_round
from sojourn.protocol.fleet import Assignment, Outcome
from sojourn.protocol.masked_round import MaskedRound, settings_digest
from sojourn.protocol.weighting import Weighting
from sojourn.protocol.weights import Layout
from sojourn.simulation.backends import builtin
from sojourn.simulation.backends.builtin import Enrolment
from sojourn.strategies import AVFL
from sojourn.tasks.prepared import to_arrays
from tests.stage import Nodes, adds, answer, arrays
from tests.strategies.test_own_rules import TINY
from tests.strategies.test_secure_aggregation import RELAYED, masked, relaying, weight, with_mods


def obeys(message, context):
    """It has ten steps to take, and takes those that it is assigned."""
    steps = min(Assignment.of(message).steps, 10)
    return answer(message, 0.1 * steps, 100, num_steps=steps, **context.node_config)


def opening(roster, terms, model, reports):
    headers = [masked_round.fields_of(each)["header"] for each in reports]
    fields = {"request": "open", "roster": roster.to_json(), "context": terms.context(model)}
    return masked_round.content(fields | {"headers": headers, "slots": terms.encoding.slots})


def refusal(*tricks, own=None):
    """What a helper says of five vehicles, after a trick on each one's message or context."""
    app = with_mods(obeys, RELAYED)
    app.train("other")(obeys)
    nodes = Nodes(*[app] * 6, configs=[own or {}] * 6)
    hello = masked_round.content({"request": "hello"})
    helper = masked_round.fields_of(app(Message(hello, 15, "train"), nodes.contexts[15]))["helper"]
    roster = keys.Roster((helper, keys.helper_key(MemoryVault())))
    rule = Weighting(amplification="scheduled", max_alpha=8)
    terms, reports = MaskedRound("run", 1, roster, Encoding(2, 20, 99.0, 100.0), rule), []
    for node, trick in enumerate(tricks, 10):
        config = ConfigRecord(terms.to_config() | {"rate": 0.1})
        message = Message(RecordDict({"arrays": arrays(0.0), "config": config}), node, "train")
        trick(message, nodes.contexts[node])
        reports.append(app(message, nodes.contexts[node]))
    request = Message(opening(roster, terms, arrays(0.0), reports), 15, "train")
    return masked_round.fields_of(app(request, nodes.contexts[15])).get("refused")


def told(**config):
    return lambda message, context: message.content["config"].update(config)


def assigned(steps, alpha=1.0, full_steps=10):
    return told(**Assignment(steps, full_steps, alpha).to_config())


@pytest.mark.parametrize(
    "trick",
    [
        told(rate=1e-30),
        told(**{"proximal-mu": 1e9}),
        told(dhm=[1e30, 1.0, 0.0, 0.0]),
        lambda message, _: message.content.update(more=ConfigRecord({"rate": b"0"})),
        lambda message, _: message.content.update(more=MetricRecord({"rate": 0})),
        lambda message, _: setattr(message.metadata, "message_type", "train.other"),
        lambda message, _: message.content["arrays"].update(
            w=Array("int64", (1,), "numpy.ndarray", Array(np.zeros(1)).data)
        ),
        lambda _, context: context.run_config.update({"learning-rate": 1e-30}),
    ],
)
def test_vehicles_that_were_told_different_things_are_not_summed(trick):
    assert refusal(*[trick] * 5) is None
    assert "different settings" in refusal(*[trick] * 4, told())


@pytest.mark.parametrize("own", [{}, {"full_steps": 10}])
@pytest.mark.parametrize(
    ("assignments", "opens"),
    [
        ([assigned(1)] * 4 + [assigned(10)], False),
        ([assigned(1)] * 3 + [assigned(10)] * 2, False),
        ([assigned(1, full_steps=1)] * 4 + [assigned(10)], False),
        ([assigned(1)] * 4 + [assigned(1, alpha=8)], False),
        ([assigned(1)] * 4 + [assigned(5)], True),
        ([assigned(steps) for steps in (1, 2, 3, 10, 10)], True),
        ([assigned(1, alpha=8)] * 4 + [assigned(10)], True),
    ],
)
def test_helpers_bound_what_steps_and_alpha_single_out(assignments, opens, own):
    said = refusal(*assignments, own=own)
    assert said is None if opens else "stand out" in said


def test_overstated_full_steps_buy_no_large_alpha():
    others, target = [assigned(20)] * 4, assigned(20, alpha=8, full_steps=999)
    assert "stand out" in refusal(*[assigned(9)] * 2, *[assigned(2)] * 2, target)
    assert refusal(*others, target, own={"full_steps": 10}) is None  # it applies α = 1


def test_vehicles_that_finish_are_summed_however_unequal_their_work():
    grid = relaying(*(adds(1.0, 100, num_steps=steps) for steps in (1, 1, 5000)))
    assert weight(masked(AVFL(fraction_evaluate=0)), grid) == pytest.approx(1, abs=1e-4)


def test_an_honest_server_does_not_ask_for_a_batch_that_stands_out():
    grid = relaying(*(adds(1.0, 100, num_steps=steps, full_steps=50) for steps in (1, 1, 50)))
    strategy = masked(AVFL(fraction_evaluate=0))
    assert weight(strategy, grid) == 0
    assert +strategy.dispatcher.outcomes == {Outcome.BELOW_COHORT: 3}
    assert "stand out" in strategy.dispatcher.finished[0].reason


@pytest.mark.parametrize("odd", range(4))
def test_one_vehicle_with_other_settings_costs_only_its_own_update(odd):
    grid = relaying(*(adds(99.0 if index == odd else 1.0, 100) for index in range(4)))
    grid.contexts[10 + odd].run_config = {"rate": 2}
    strategy = masked(AVFL(fraction_evaluate=0))
    assert weight(strategy, grid) == pytest.approx(1, abs=1e-4)
    assert +strategy.dispatcher.outcomes == {Outcome.DELIVERED: 3, Outcome.FAILED: 1}


def test_a_strategy_that_gives_each_node_its_own_rate_is_refused():
    class Personal(AVFL):
        def configure_train(self, *args):
            messages = super().configure_train(*args)
            for message in messages:
                message.content["config"]["rate"] = 1 / message.metadata.dst_node_id
            return messages

    with pytest.raises(InputError, match="gives nodes different settings"):
        weight(masked(Personal()), relaying(*[adds()] * 3))


@pytest.mark.parametrize(
    ("change", "opens"),
    [
        ({"workers": 2}, True),
        ({"train.learning-rate": 1e-30}, False),
        ({"train.momentum": 0}, False),
    ],
)
def test_simulated_vehicles_seal_the_runs_settings(change, opens):
    usual = settings.dump(settings.load(TINY | {"privacy.enabled": False, "fleet.size": 6}))
    workload = workload_of(usual)
    fleet, model = Enrolment(workload), to_arrays(workload.model)
    encoding = Encoding(masked_round.vector_size(Layout(model)), 20, 99.0, 100.0)
    terms = MaskedRound("run", 1, fleet.roster, encoding, Weighting())

    def ask(node, content, run_config):
        envelope = builtin.Envelope(node, "train", content, fleet.state(node))
        message = Message(builtin.pack([envelope], run_config), 1, "train")
        reply = our_app(message, Context(0, 1, {}, RecordDict(), {}))
        return Message(builtin.unpack(reply.content)[0][0].content, 0, "train")

    content = RecordDict({"arrays": model, "config": ConfigRecord(terms.to_config())})
    reports = [ask(node, content, usual | (change if node else {})) for node in range(5)]
    answered = ask(fleet.helpers[0], opening(fleet.roster, terms, model, reports), usual)
    said = masked_round.fields_of(answered).get("refused")
    assert said is None if opens else "different settings" in said


def test_only_a_simulation_opens_reports_that_do_not_say_how_they_trained():
    stored = [Header(b"", b"", b"", b"", (), raw_training=b"")] * 5
    report.check_batch(stored, 5, simulated=True)
    with pytest.raises(RefusedError, match="upgrade the vehicle"):
        report.check_batch(stored, 5, simulated=False)


def test_the_values_of_further_arrays_are_in_the_seal_and_the_models_are_not():
    def sealed(model, extra):
        content = RecordDict({"arrays": arrays(model), "control": arrays(extra)})
        return settings_digest(Message(content, 1, "train"), {})

    assert sealed(1.0, 0.0) == sealed(2.0, 0.0) != sealed(1.0, 1e-30)
