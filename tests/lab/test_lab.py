from functools import partial

import numpy as np
import pytest
import torch
from gymnasium.utils.env_checker import check_env
from typer.testing import CliRunner

from sojourn.cli import app
from sojourn.config import settings
from sojourn.lab import evaluation, worlds
from sojourn.lab.actor_critic import Recipe, Trainer
from sojourn.lab.dry_run import DryRun
from sojourn.lab.environment import SchedulingEnv
from sojourn.scheduler.policies.learned import load_actor
from sojourn.scheduler.policies.networks import Shape
from tests.stage import OPEN, QUICK, run, table

SMALL = settings.load(
    {"rounds": 3, "traffic.source": "highway", "scheduler.predictor": "kinematic"}
)


def test_a_dry_run_keeps_the_time_of_a_real_one(tmp_path):
    summary = run(tmp_path, traffic__source="highway", rounds=3, strategy__recipe="paper")
    ((config, cost),) = evaluation.worlds(
        settings.load(
            QUICK, {"traffic.source": "highway", "rounds": 3, "strategy.recipe": "paper"}
        ),
        1,
    )
    rounds = list(DryRun(config, cost).rounds())
    assert rounds[-1].start_s + rounds[-1].round_s == pytest.approx(summary.virtual_s, rel=1e-3)
    assert sum(r.useful_steps for r in rounds) == sum(
        int(a["steps"]) for a in table(tmp_path / "attempts.csv") if a["alpha"]
    )


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_the_environment_passes_gymnasiums_checks():
    env = SchedulingEnv(partial(worlds.draw, SMALL))
    check_env(env, skip_render_check=True)
    env.reset(seed=0)
    closed, earned, done = [], 0.0, False
    while not done:
        _, reward, done, _, info = env.step({"horizon": 0.0, "vehicles": np.ones((99, 4))})
        closed, earned = closed + info["rounds"], earned + reward
    assert len(closed) == 3
    assert all(record.useful_steps for record in closed)
    worth = [np.log1p(r.effective_steps) - 0.26 * np.log(r.round_s) for r in closed]
    assert earned == pytest.approx(sum(worth))


def test_imitation_learns_and_a_broken_constraint_raises_its_price():
    small = Shape(layers=1, width=32)
    recipe = Recipe(small, small, 4, 2, updates=45, min_jain=1.0, max_lost=1.0, trial_worlds=1)
    trainer, untrained = (Trainer(SMALL, recipe, torch.device("cpu")) for _ in range(2))
    curve, lessons = list(trainer.episodes()), trainer._lessons.draw(64)
    assert trainer._distance(lessons).mean() < 0.3 * untrained._distance(lessons).mean()
    assert curve[5]["fairness_price"] > curve[3]["fairness_price"]
    assert curve[5]["lost_price"] < curve[3]["lost_price"]


def mamba_and_greedy(changes):
    config = settings.load(OPEN | {"strategy.recipe": "paper", "train.epochs": 30} | changes)
    found = dict(evaluation.compare(list(evaluation.worlds(config, 1)), ["mamba", "greedy"]))
    return (figures for (figures,) in found.values())


def test_the_shipped_policy_beats_greedy_on_the_highway_that_it_was_trained_for():
    mamba, greedy = mamba_and_greedy(settings.IDEAL_WORLD | {"traffic.source": "highway"})
    assert mamba["reward"] > greedy["reward"]
    assert mamba["delivery"] >= 0.95


def test_the_shipped_policy_gets_more_steps_a_second_than_greedy_in_the_default_world():
    mamba, greedy = mamba_and_greedy({"traffic.source": "highway"})
    assert mamba["useful_steps"] / mamba["round_s"] > greedy["useful_steps"] / greedy["round_s"]
    assert mamba["delivery"] >= 0.95


def test_train_and_evaluate_from_the_command_line(tmp_path):
    threads, small = torch.get_num_threads(), ["--set=rounds=2", "--set=traffic.source=highway"]
    train = [
        "scheduler",
        "train",
        "--out",
        str(tmp_path),
        "--episodes=2",
        "--encoder=lstm",
        "--predictor",
    ]
    assert CliRunner().invoke(app, [*train, *small], catch_exceptions=False).exit_code == 0
    torch.set_num_threads(threads)
    assert load_actor(tmp_path / "policy.safetensors").shape.encoder == "lstm"
    assert [row["phase"] for row in table(tmp_path / "curves.csv")] == ["imitation", "practice"]

    own = [f"--set=scheduler.policy={tmp_path}/policy.safetensors", "--set=privacy.enabled=false"]
    output = (
        CliRunner()
        .invoke(app, ["scheduler", "evaluate", "--seeds=1", *small, *own], catch_exceptions=False)
        .output
    )
    rows = {
        cells[1].strip(): cells[2:]
        for line in output.splitlines()[:10]
        if len(cells := line.split("|")) > 2
    }
    assert 0 < float(rows["clairvoyant"][0]) <= float(rows["greedy"][0])
    assert output.count("connectivity") == 2
