"""What may leave a private node."""

from functools import partial

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Context, Message, RecordDict
from flwr.serverapp.strategy import FedAvg

from sojourn.client import UpdateDP, privacy_guard_mod
from sojourn.client.app import app, workload_of
from sojourn.client.mods.privacy import HIDDEN_FAILURE
from sojourn.config import settings
from sojourn.privacy import keys
from sojourn.privacy.budget import Budget
from sojourn.privacy.ledger import Ledger
from sojourn.privacy.vault import FileVault, MemoryVault
from sojourn.simulation.backends import builtin
from sojourn.strategies import DHM, SecureAggregation
from sojourn.tasks.prepared import to_arrays
from tests.stage import Nodes, adds, answer, arrays, values

UPDATE_DP = UpdateDP(epsilon=8, updates=2, clip=2.0, examples=50, simulated=True)
NOISE = 2.0 * Budget.calibrate(8, 1e-5, 1.0, 2).noise


def send(mod, app, kind="train", context=None, size=40_000):
    message = Message(RecordDict({"arrays": arrays(*np.zeros(size))}), 1, kind)
    return mod(message, context or Context(0, 1, {}, RecordDict(), {}), app)


def tattles(message, context):
    reply = answer(message, 0.0, examples=1234, loss=0.77)
    reply.content["diary"] = ConfigRecord({"secret": "home"})
    return reply


def raises(message, context):
    raise ValueError("record 17 is at home")


@pytest.mark.parametrize("mod", [privacy_guard_mod, UPDATE_DP])
def test_only_listed_fields_leave(mod, caplog, capsys):
    content = send(mod, tattles).content
    assert set(content) == {"arrays", "metrics"}
    assert set(content["metrics"]) <= {"num-examples", "dhm-score"}
    assert dict(send(mod, tattles, "evaluate").content["metrics"]) == {"num-examples": 1}
    assert send(mod, tattles, "query.anything").has_error()
    assert "home" not in repr(send(mod, raises)) + caplog.text + "".join(capsys.readouterr())


def test_an_error_loses_its_text():
    assert send(privacy_guard_mod, raises).error.reason == HIDDEN_FAILURE


@pytest.mark.parametrize("app", [tattles, raises, adds(np.nan)])
def test_update_noise_is_as_predicted_even_when_training_fails(app):
    content = send(UPDATE_DP, app).content
    assert np.std(values(content["arrays"])) == pytest.approx(NOISE, rel=0.03)
    assert content["metrics"]["num-examples"] == 50


@pytest.mark.parametrize(
    ("delta", "score", "expected"), [(1e20, 1.0, 1), (0.5, 1.0, 0.5), (1.0, 0.25, 0.25)]
)
def test_the_score_scales_the_update_before_the_clip(delta, score, expected, monkeypatch):
    monkeypatch.setattr("sojourn.privacy.ledger.SecureNoise.normal", lambda _, n: np.zeros(n))
    reply = send(UPDATE_DP, adds(delta, dhm_score=score), size=4)
    assert values(reply.content["arrays"]) == pytest.approx([expected] * 4)


def test_update_dp_stops_at_its_budget_and_needs_a_ledger():
    nodes = Nodes(*[partial(UPDATE_DP, call_next=tattles)] * 2)
    result = FedAvg().start(nodes, arrays(0.0), 3)
    assert list(result.train_metrics_clientapp) == [1, 2]
    assert "no vault" in send(UpdateDP(8, 2), tattles).error.reason


@pytest.fixture
def real_fleet(tmp_path):
    """Our own ClientApp on two helpers and three vehicles, whose vaults are files."""
    authority, configs = keys.Authority(MemoryVault()), []
    vaults = [FileVault.create(tmp_path / str(index)) for index in range(5)]
    for index, vault in enumerate(vaults):
        keys.pin(vault, authority.public_key, authority.certify(keys.vehicle_key(vault)))
        Ledger(vault).enrol(Budget(8, 1e-5, 0.5, 3.0, steps=15, histogram_noise=3.0), examples=100)
        configs.append({"vault": str(vault.path), "partition-id": index})
    roster = authority.sign_roster([keys.helper_key(vault) for vault in vaults[:2]], 3)

    def run(**changes):
        run_config = settings.dump(settings.load(changes))
        grid = Nodes(*[app] * 5, configs=configs)
        for context in grid.contexts.values():
            context.run_config = run_config
        model = to_arrays(workload_of(run_config).model)
        SecureAggregation(DHM(fraction_evaluate=0), roster).start(grid, model, 1)
        return grid, [Ledger(vault).account().spent for vault in vaults[2:]]

    threads = torch.get_num_threads()
    yield run
    torch.set_num_threads(threads)


def errors(grid):
    return {reply.error.reason for reply in grid.answers if reply.has_error()}


def test_a_real_node_keeps_its_ledger_across_runs(real_fleet):
    assert [real_fleet()[1] for _ in range(2)] == [[10] * 3, [15] * 3]
    assert errors(real_fleet()[0]) == {"its privacy budget is spent"}


@pytest.mark.parametrize("changes", [{"enabled": False}, {"epsilon": 9}, {"delta": 1e-3}])
def test_a_real_node_refuses_a_run_that_asks_for_less_privacy(real_fleet, changes):
    grid, spent = real_fleet(privacy=changes)
    assert errors(grid) == {"the run asks for less privacy than the node's ledger allows"}
    assert spent == [0] * 3


def test_a_real_node_cannot_be_made_to_act_as_a_simulated_one(real_fleet):
    grid, _ = real_fleet()
    envelope = builtin.Envelope(0, "train", RecordDict({"arrays": arrays(0.0)}), RecordDict())
    open_run = settings.dump(settings.load({"privacy.enabled": False}))
    reply = app(Message(builtin.pack([envelope], open_run), 12, "train"), grid.contexts[12])
    assert "sends only masked updates" in reply.error.reason
