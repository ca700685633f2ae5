from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from sojourn.errors import InputError, RefusedError
from sojourn.privacy.budget import Budget
from sojourn.privacy.ledger import Ledger, SecureNoise
from sojourn.privacy.vault import FileVault

BUDGET = Budget(epsilon=8, delta=1e-5, sample_rate=0.1, noise=1.0, steps=129)


@pytest.fixture
def ledger(tmp_path):
    ledger = Ledger(FileVault.create(tmp_path / "vault"))
    ledger.enrol(BUDGET, examples=100)
    return ledger


@pytest.mark.parametrize(
    ("noise", "rate", "steps", "delta", "epsilon"),
    [
        (1.0, 0.01, 1000, 1e-5, 1.8384),
        (1.1, 256 / 60000, 14062, 1e-5, 2.3917),
        (1.0, 0.1, 100, 1e-5, 7.0571),
        (2.0, 0.125, 400, 1e-5, 6.3497),
        (0.8, 0.02, 500, 1e-6, 5.4506),
        (4.0, 1.0, 10, 1e-5, 3.3516),
    ],
)
def test_known_epsilons(noise, rate, steps, delta, epsilon):
    assert Budget(9, delta, rate, noise, steps).epsilon_after(steps) == pytest.approx(
        epsilon, abs=1e-3
    )


@pytest.mark.parametrize("epsilon", [0.1, 1, 8])
def test_calibration_uses_the_budget_and_pays_for_the_histogram(epsilon):
    budget = Budget.calibrate(epsilon, 1e-5, 0.1, 129, histogram=True)
    assert 0.97 * epsilon < budget.epsilon_after(129) <= epsilon
    assert budget.epsilon_after(0) > 0


@pytest.mark.parametrize("epsilon", [0, 1e-4, 1e9, float("nan")])
def test_an_impossible_epsilon_is_named(epsilon):
    with pytest.raises(InputError, match=r"privacy\.epsilon"):
        Budget.calibrate(epsilon, 1e-5, 0.1, 100)


def test_steps_cost_the_same_however_they_are_split(ledger):
    assert [ledger.charge(steps) for steps in (30, 7, 63)] == [30, 7, 63]
    assert ledger.account().epsilon == pytest.approx(7.0571, abs=1e-3)


def test_the_cap_holds_across_restarts_and_new_enrolments(ledger):
    ledger.charge(100)
    again = Ledger(FileVault(ledger.vault.path))
    again.enrol(Budget(99, 1e-5, 0.1, 1.0, 9999), examples=100)
    assert again.charge(100, cap=9999) == 29
    with pytest.raises(RefusedError, match="spent"):
        again.charge(1)


def test_the_cap_holds_in_a_race(ledger):
    with ThreadPoolExecutor(5) as threads:
        assert sum(threads.map(ledger.charge, [30] * 5)) == 129


def test_a_server_may_ask_for_more_privacy_and_never_for_less(ledger):
    assert ledger.account().steps_within(7.06, 1e-5) == 100
    assert ledger.account().steps_within(99, 1e-5) == 129


def test_a_missing_or_damaged_ledger_grants_nothing(ledger):
    with pytest.raises(RefusedError, match="no privacy ledger"):
        Ledger(ledger.vault, "other data").charge(1)
    ledger.vault.path.write_text("not a database, and long enough to be read as one" * 9)
    with pytest.raises(RefusedError, match="cannot be written"):
        ledger.charge(1)
    ledger.vault.path.unlink()
    with pytest.raises(RefusedError, match="missing"):
        ledger.charge(1)
    assert not ledger.vault.path.exists()


def test_the_histogram_is_noised_once(ledger):
    counted = Ledger(ledger.vault, "counted")
    counted.enrol(Budget(8, 1e-5, 0.1, 1.0, 9, histogram_noise=3.0), 100)
    first, second = (counted.histogram(lambda: np.full(9999, 50), SecureNoise()) for _ in range(2))
    assert first == second
    assert np.std(first) == pytest.approx(3, rel=0.05)
    with pytest.raises(RefusedError, match="reserves nothing"):
        ledger.histogram(lambda: np.ones(3), SecureNoise())
