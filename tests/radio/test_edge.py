from dataclasses import replace

import numpy as np
import pytest
from pettingzoo.test import parallel_api_test, parallel_seed_test

from sojourn.lab.radio_baselines import best_reward
from sojourn.radio import edge
from sojourn.radio.edge import Coverage, EdgeNetwork, Seen
from sojourn.radio.heuristic import Heuristic, at_random
from sojourn.radio.noma import Allocation
from sojourn.simulation.radio_env import RadioEnv
from sojourn.tasks.radio import files
from sojourn.tasks.radio.agent import Size
from tests.radio.reference import Reference

SHORT = {"traffic.duration": 30, "roadside.units": 3, "edge.heterogeneity": "high"}


@pytest.fixture(scope="module")
def scenario():
    return RadioEnv(SHORT).scenario


@pytest.mark.filterwarnings("error::UserWarning")
def test_pettingzoo_accepts_it():
    parallel_api_test(RadioEnv(SHORT), num_cycles=60)
    parallel_seed_test(lambda: RadioEnv(SHORT))


@pytest.mark.parametrize("seed", range(3))
def test_the_arrays_agree_with_plain_loops(scenario, seed):
    world, slots, random = scenario.world, 120, np.random.default_rng(seed)
    fast = EdgeNetwork(world, scenario.train, 1, slots, np.random.default_rng(seed))
    slow = Reference(world, scenario.train, slots, np.random.default_rng(seed))
    for _ in range(slots):
        seen, expected = fast.observe()[0], slow.observe()
        assert set(map(tuple, np.argwhere(seen[..., Seen.PRESENT]))) == set(expected)
        np.testing.assert_allclose([seen[at] for at in expected], list(expected.values()), 1e-5)
        actions = random.uniform([-1, -0.1, -0.2], [7, 1.2, 1.2], (*seen.shape[:2], 3))
        rewards = fast.step(Allocation(*np.moveaxis(actions[None], -1, 0))).reward[0]
        assert rewards.tolist() == pytest.approx(slow.step(actions))


def test_a_world_does_not_hear_its_copies(scenario):
    network = EdgeNetwork(scenario.world, scenario.train, 3, 5, np.random.default_rng(0))
    wanted = Heuristic()(network.observe())
    last = replace(network.vehicles, **{k: v[2:] for k, v in vars(network.vehicles).items()})
    alone = edge.serve(scenario.world, last, Allocation(*(part[2:] for part in wanted)))
    assert network.step(wanted).reward[2].tolist() == pytest.approx(alone.reward[0].tolist())


def test_vehicles_change_cells_and_the_splits_share_no_slot(scenario):
    origin = scenario.train.origin
    assert ((origin >= 0) & (origin // origin.shape[2] != np.arange(3)[:, None])).any()
    assert [len(part) for part in (scenario.train, scenario.validation, scenario.test)] == [
        180,
        60,
        60,
    ]


@pytest.mark.parametrize(("seats", "gain"), [(1, 0.0), (90, 1e-10), (4, 1e-30)])
@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_empty_crowded_and_deaf_cells_give_finite_results(scenario, seats, gain):
    origin = np.broadcast_to(np.arange(3 * seats).reshape(3, seats), (40, 3, seats))
    coverage = Coverage(np.full((40, 3, seats, 3), gain, np.float32), origin)
    agents = [files.build(name, Size(), 0).policy() for name in files.AGENTS]
    for policy in (Heuristic(), at_random(np.random.default_rng(0)), *agents):
        played = scenario.play(policy, coverage, 2, np.random.default_rng(0))
        assert np.isfinite([*played.metrics().values()]).all()
        assert np.isfinite(played.service.credit).all()


def test_the_heuristic_lies_between_chance_and_exhaustive_search(scenario):
    world = edge.World(*(np.array([x]) for x in (20e9, 1.0, 3e5, 1.0)), channels=2)
    coverage = Coverage(np.full((9, 1, 2, 1), 1e-11, np.float32), np.full((9, 1, 2), -1))
    rewards = []
    for seed in range(10):
        random = np.random.default_rng(seed)
        network = EdgeNetwork(world, coverage, 1, 1, random)
        tried = (policy(network.observe()) for policy in (at_random(random), Heuristic()))
        rewards.append([edge.serve(world, network.vehicles, each).reward.item() for each in tried])
        rewards[-1].append(
            best_reward(world, network.vehicles, [0.01, 0.1, 1], np.linspace(0.05, 1, 20))
        )
    chance, heuristic, best = np.mean(rewards, axis=0)
    assert chance < heuristic < best
