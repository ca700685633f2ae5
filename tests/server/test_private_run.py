import numpy as np
import pytest
from safetensors.numpy import load_file

from sojourn import simulate
from sojourn.client.supervised import Supervised
from sojourn.config import settings
from sojourn.errors import InputError
from tests.stage import run, table

PRIVATE = {"privacy.enabled": True, "secure-aggregation.enabled": True}


def test_the_default_run_is_private_and_learns(tmp_path):
    summary = simulate({"out": tmp_path, "evaluate-every": 0})
    assert (summary.accuracy > 0.7, 7 < summary.epsilon <= 8) == (True, True)
    assert summary.stop_reason == "completed"


def test_masks_change_nothing_but_time(tmp_path):
    same_cohorts = {
        "traffic.source": "parked",
        "scheduler.name": "random",
        "round.growth": "constant",
    }
    runs = [
        run(tmp_path / str(on), PRIVATE | same_cohorts | {"secure-aggregation.enabled": on})
        for on in (True, False)
    ]
    masked, plain = (load_file(r.folder / "model.safetensors")["2.weight"] for r in runs)
    assert np.abs(masked - plain).max() < 1e-3 * np.abs(plain).max()
    assert runs[0].virtual_s > runs[1].virtual_s + 0.8  # two exchanges with the helpers


def test_the_run_ends_when_the_budget_is_spent(tmp_path):
    small = {"fleet.size": 12, "privacy.turns": 2, "traffic.source": "parked", "rounds": 99}
    summary = run(tmp_path, PRIVATE | small, train__batch_size=400, round__growth="constant")
    assert (summary.stop_reason, summary.rounds) == ("privacy-budget", 4)
    assert 7.8 < summary.epsilon <= 8


def test_a_lost_update_still_costs_budget(tmp_path):
    lossy = {"traffic.source": "highway", "strategy.name": "fedavg", "scheduler.name": "random"}
    slow = {
        "fleet.step-ms": 5000,
        "privacy.turns": 1,
        "rounds": 4,
        "secure-aggregation.enabled": False,
    }
    summary = run(tmp_path, PRIVATE | lossy | slow)
    trained = [
        a for a in table(tmp_path / "attempts.csv") if float(a["end_s"]) - float(a["start_s"]) > 2
    ]
    assert summary.outcomes["left-coverage"] > 5
    assert len({a["vehicle"] for a in trained}) == len(trained)


@pytest.mark.parametrize("name", ["dhm", "fedbuff", "fadas", "flwr.serverapp.strategy:FedAvg"])
def test_other_strategies_run_masked_on_the_road(tmp_path, name):
    summary = run(
        tmp_path,
        PRIVATE,
        strategy__name=name,
        traffic__source="highway",
        round__vehicles=12,
        rounds=4,
    )
    attempts = table(tmp_path / "attempts.csv")
    assert summary.loss < 0.9 * summary.first_scores["loss"]
    assert summary.scheduled == len(attempts)
    assert summary.delivered == sum(a["outcome"] == "delivered" for a in attempts) >= 20


@pytest.mark.parametrize(
    ("changes", "setting"),
    [
        ({"privacy.epsilon": 0.001}, "privacy.epsilon"),
        ({"round.vehicles": 4}, "secure-aggregation.min-cohort"),
        ({"secure-aggregation.min-cohort": 2}, "secure-aggregation.min-cohort"),
        ({"strategy.name": "port"}, "secure-aggregation.enabled"),
    ],
)
def test_an_impossible_setting_fails_before_round_one(tmp_path, changes, setting):
    with pytest.raises(InputError, match=setting):
        run(tmp_path / "out", PRIVATE | changes)
    assert not (tmp_path / "out").exists()


def test_batch_norm_is_converted():
    workload = Supervised(settings.load({"task.model": "resnet18"}))
    assert workload.converted == ["BatchNorm2d by GroupNorm"] * 20
    assert not list(workload.model.buffers())
