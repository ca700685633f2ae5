"""A run that fails, or a setting that does nothing, says so."""

import json

import pytest
from typer.testing import CliRunner

from sojourn import simulate
from sojourn.cli import app
from sojourn.config import settings
from sojourn.errors import InputError, RunFailedError
from sojourn.protocol.fleet import Outcome
from sojourn.rounds.dispatch import Attempt
from sojourn.server.run import Divergence
from tests import small_task

OWN_OPTIMIZER = "more['optimizer'] = lambda parameters: torch.optim.Adam(parameters, 0.01)"


def command(values, *more):
    pairs = [f"--set={key}={value}" for key, value in values.items()]
    return CliRunner().invoke(app, ["run", *pairs, *map(str, more)])


@pytest.mark.parametrize(
    ("changes", "evidence"),
    [
        ({"train.learning-rate": 0.6}, "the loss went from"),
        ({"train.learning-rate": 0.6, "evaluate-every": 0, "rounds": 2}, "the loss went from"),
        ({"train.learning-rate": 1e12}, "12 of 12 updates held NaN"),
        ({"train.learning-rate": 1e12, "secure-aggregation.enabled": True}, "updates held NaN"),
    ],
)
def test_divergence_stops_the_run_and_exits_1(tmp_path, changes, evidence):
    values = small_task.write(tmp_path, small_task.REGRESSION) | changes
    result = command(values, "--out", tmp_path / "out")
    summary = json.loads((tmp_path / "out/summary.json").read_text())
    assert (result.exit_code, summary["stop_reason"]) == (1, "diverged")
    assert summary["rounds"] <= 3
    assert evidence in result.output.splitlines()[-1]
    assert command(values, "--out", tmp_path / "out", "--resume").exit_code == 1


def test_one_overshoot_or_a_minority_of_bad_vehicles_is_no_divergence():
    good, bad = (
        Attempt(1, 0, outcome=Outcome.DELIVERED),
        Attempt(1, 1, outcome=Outcome.FAILED, reason="its arrays hold NaN or infinity"),
    )
    watch = Divergence(first_loss=2.3)
    losses = [2.0, 900.0, 1.5, 900.0, 1.0] * 10
    assert not any(watch.cause([good, good, bad], loss, is_last=False) for loss in losses)
    assert not watch.cause([], 1.0, is_last=True)


@pytest.mark.parametrize(("rate", "says_so"), [(1e-9, True), (0.05, False)])
def test_a_run_that_learned_nothing_says_so_in_its_last_line(tmp_path, rate, says_so):
    values = small_task.write(tmp_path) | {"train.learning-rate": rate, "rounds": 2}
    result = command(values, "--out", tmp_path / "out")
    assert result.exit_code == 0
    assert ("no better than it began" in result.output.splitlines()[-1]) == says_so


@pytest.mark.parametrize(
    ("changes", "key", "value", "more"),
    [
        (OWN_OPTIMIZER, "train.learning-rate", 0.3, {}),
        (OWN_OPTIMIZER, "train.momentum", 0.9, {}),
        (small_task.REGRESSION, "train.logit-adjustment", 0.5, {}),
        ("", "task.dirichlet-alpha", 0.1, {}),
        ("", "privacy.epsilon", 1, {}),
        ("", "round.deadline", 5, {}),
        ("", "edge.updates", 5, {}),
        ("", "strategy.amplification", "sqrt", {"strategy.name": "fedavg"}),
        ("", "strategy.server-momentum", 0.9, {"strategy.name": "flwr.serverapp.strategy:FedAvg"}),
    ],
)
def test_a_setting_without_effect_is_refused(tmp_path, changes, key, value, more):
    values = small_task.write(tmp_path, changes) | more | {key: value, "out": tmp_path / "out"}
    with pytest.raises(InputError, match=f"{key}=.* would have no effect"):
        simulate(values)
    assert not (tmp_path / "out").exists()


def test_a_setting_that_the_task_reads_has_its_effect(tmp_path):
    values = small_task.write(tmp_path) | {"rounds": 1}
    with (tmp_path / "small.py").open("a") as file:
        file.write(
            "def build(config):\n"
            "    adam = lambda p: torch.optim.Adam(p, 2 * config.train.learning_rate)\n"
            "    return Task(model, task.vehicles, task.test, optimizer=adam)"
        )
    values["task.name"] = f"{tmp_path}/small.py:build"
    slow, fast = (
        simulate(values | {"train.learning-rate": rate, "out": tmp_path / str(rate)}).loss
        for rate in (1e-5, 0.04)
    )
    assert fast < 0.7 * slow


def test_an_override_may_switch_off_what_the_file_sets(tmp_path):
    private = small_task.write(tmp_path) | {
        "privacy.enabled": True,
        "privacy.epsilon": 2,
        "fleet.size": 6,
    }
    (file := tmp_path / "my.toml").write_text(settings.to_toml(settings.load(private)))
    off = {"privacy.enabled": False, "rounds": 1}
    assert command(off, file, "--out", tmp_path / "a").exit_code == 0
    assert command(off, file, "--out", tmp_path / "a", "--resume").exit_code == 0
    assert command({}, tmp_path / "a/config.toml", "--out", tmp_path / "b").exit_code == 0
    assert command(off | {"privacy.epsilon": 3}, file, "--out", tmp_path / "c").exit_code == 2


def test_a_time_limit_ends_a_run_that_nobody_can_take_part_in(tmp_path):
    values = small_task.write(tmp_path, "model = lambda: nn.Linear(4, 3)") | {"until-s": 50}
    values |= {"strategy.options": "fraction_train=0.0", "out": tmp_path / "out"}
    with pytest.raises(RunFailedError, match="Nobody was scheduled"):
        simulate(values)


@pytest.mark.parametrize("package", ["sojourn.strategies", "flwr.serverapp.strategy"])
def test_an_overridden_start_is_refused_and_not_skipped(tmp_path, package):
    code = f"from {package} import FedAvg\nclass Mine(FedAvg):\n    def start(self): pass"
    (tmp_path / "rule.py").write_text(code)
    values = small_task.write(tmp_path) | {"strategy.name": f"{tmp_path}/rule.py:Mine"}
    with pytest.raises(InputError, match="overrides `start`"):
        simulate(values | {"out": tmp_path / "out"})


@pytest.mark.parametrize("changes", ["", OWN_OPTIMIZER])
def test_vehicles_take_the_rate_that_a_strategy_sends(tmp_path, changes):
    (tmp_path / "rule.py").write_text(
        "from sojourn.strategies import FedAvg\n"
        "class Mine(FedAvg):\n"
        "    def node_config(self): return {'lr': 1e-9}"
    )
    values = small_task.write(tmp_path, changes) | {"rounds": 2}
    own = simulate(values | {"strategy.name": f"{tmp_path}/rule.py:Mine", "out": tmp_path / "a"})
    assert own.loss == pytest.approx(own.first_scores["loss"], rel=1e-5)
    assert simulate(values | {"out": tmp_path / "b"}).loss < 0.95 * own.loss
