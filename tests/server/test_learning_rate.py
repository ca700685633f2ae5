"""The search for the learning rate, its fall, and the way back from a divergence."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from sojourn import simulate
from sojourn.client.supervised import Supervised
from sojourn.config import settings
from sojourn.errors import InputError, RunFailedError
from sojourn.server import learning_rate
from sojourn.tasks.task import digest_tensors
from tests import small_task

REGRESSION = small_task.REGRESSION


@given(st.floats(-20, 5))
def test_the_search_finds_the_bottom_of_a_valley(log_rate):
    found = learning_rate.lowest(lambda rate: (math.log(rate) - log_rate) ** 2)
    assert math.log(found) == pytest.approx(log_rate)


def test_the_search_stays_clear_of_a_cliff():
    found = learning_rate.lowest(lambda rate: 1 / rate if rate < 1e-3 else math.nan)
    assert 1e-3 / 2.5**1.5 < found < 1e-3 / 2.5**0.5


def test_the_rate_holds_for_half_of_the_run_and_then_falls():
    assert [learning_rate.decay(done / 4) for done in range(5)] == [1, 1, 1, 0.5, 0.02]


def test_features_a_hundred_times_as_large_train_at_a_far_lower_rate(tmp_path):
    config = small_task.write(tmp_path, f"{REGRESSION}\nx = 100 * x") | {"rounds": 10}
    summary = simulate(config | {"out": tmp_path / "searched"})
    assert summary.learning_rate < 1e-4 and summary.loss < summary.first_scores["loss"] / 100
    with pytest.raises(RunFailedError, match="diverged"):
        simulate(config | {"out": tmp_path / "by hand", "train.learning-rate": 0.06})


def test_the_search_reads_no_vehicle_and_leaves_the_model_alone(tmp_path):
    def searched(changes, epsilon):
        folder = tmp_path / f"{len(changes)}-{epsilon}"
        folder.mkdir()
        private = {"privacy.enabled": True, "privacy.epsilon": epsilon, "privacy.seeded": True}
        workload = Supervised(settings.load(small_task.write(folder, changes) | private))
        before = digest_tensors(workload.model.state_dict().values())
        rate = learning_rate.search(workload)
        assert digest_tensors(workload.model.state_dict().values()) == before
        return rate

    assert searched("", 8) == searched("x[:600] *= -50", 8) > 2 * searched("", 0.3)


def test_a_searched_rate_that_diverges_is_lowered_also_after_a_resume(tmp_path, monkeypatch):
    monkeypatch.setattr(learning_rate, "search", lambda workload: 1.0)
    config = small_task.write(tmp_path, REGRESSION) | {"rounds": 14, "checkpoint-every-s": 0}
    summary = simulate(config | {"out": tmp_path / "alone"})
    assert summary.stop_reason == "completed" and summary.loss < summary.first_scores["loss"] / 100

    def break_off(row):
        if row["round"] == 4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        simulate(config | {"out": tmp_path / "broken"}, break_off)
    monkeypatch.setattr(learning_rate, "search", pytest.fail)
    assert simulate(config | {"out": tmp_path / "broken"}, resume=True).loss == summary.loss


def test_a_rate_that_is_set_replaces_a_stored_runs_search(tmp_path):
    (stored := tmp_path / "config.toml").write_text(settings.to_toml(settings.load()))
    assert settings.load(stored).train.search
    assert not settings.load(stored, {"train.learning-rate": 0.01}).train.search


def test_a_run_in_which_no_update_could_fit_says_so_before_round_one(tmp_path):
    slow = {"traffic.source": "highway", "fleet.step-ms": 1e6, "out": tmp_path / "out"}
    with pytest.raises(InputError, match=r"No vehicle could finish an update within .* 30 s"):
        simulate(small_task.write(tmp_path) | slow)
    assert not (tmp_path / "out").exists()
