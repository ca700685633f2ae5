import os
import signal

import numpy as np
import pytest
import torch

from sojourn import simulate
from sojourn.errors import InputError
from sojourn.radio.heuristic import at_random
from sojourn.report import comparison_page
from sojourn.simulation.radio_env import RadioEnv
from sojourn.storage import weight_files
from sojourn.tasks.radio import files
from tests.stage import OPEN, QUICK, table

RADIO = {"task.name": "radio", "traffic.duration": 30, "roadside.units": 3, "rounds": 3}
RADIO |= {"edge.updates": 5, "edge.episodes": 1, "report": False}


def weights(summary):
    return files.load(summary.folder / "policy.safetensors").state_dict()


@pytest.mark.parametrize("model", ["sac", "drqn"])
def test_both_agents_learn_from_nothing(tmp_path, model):
    config = (
        RADIO | OPEN | {"task.model": model, "rounds": 8, "edge.updates": 25, "edge.episodes": 3}
    )
    summary = simulate(config | {"out": tmp_path, "evaluate-every": 0})
    scenario = RadioEnv(config).scenario
    chance = scenario.score(at_random(np.random.default_rng(0)), scenario.test)["reward"]
    assert summary.metrics["reward"] > chance + 0.3
    saved = files.load(tmp_path / "policy.safetensors")
    assert scenario.score(saved.policy(), scenario.test) == pytest.approx(summary.metrics, rel=1e-3)


def test_the_default_is_private_and_moves_only_the_offsets(tmp_path):
    summary = simulate(RADIO | {"out": tmp_path / "run", "report": True})
    assert (summary.delivered, summary.to_json()["reward"]) == (9, summary.metrics["reward"])
    assert 7.5 < summary.epsilon <= 8
    public = files.load(files.PUBLIC / "sac.safetensors").state_dict()
    assert [n for n, w in weights(summary).items() if not torch.equal(w, public[n])] == [
        "offsets.choice"
    ]
    assert "Latency of a task" in (tmp_path / "run/report.html").read_text()
    comparison_page.write([summary.folder] * 2, tmp_path / "both.html")
    assert "Energy of a task" in (tmp_path / "both.html").read_text()


def test_masks_change_nothing_but_rounding(tmp_path):
    config = RADIO | {"privacy.enabled": False, "rounds": 1}
    plain, masked = (
        weights(simulate(config | {"secure-aggregation.enabled": on, "out": tmp_path / str(on)}))
        for on in (False, True)
    )
    torch.testing.assert_close(plain, masked, atol=1e-4, rtol=0)


@pytest.mark.parametrize("privacy", [{}, OPEN])
def test_a_resumed_run_ends_as_an_unbroken_one_on_other_workers(tmp_path, privacy):
    whole = simulate(RADIO | privacy | {"out": tmp_path / "whole", "workers": 1})
    config = RADIO | privacy | {"out": tmp_path / "broken", "workers": 2}
    # In a shell's background job the signal would be ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert simulate(config, lambda _: os.kill(os.getpid(), signal.SIGINT)).rounds == 1
    finally:
        signal.signal(signal.SIGINT, before)
    torch.testing.assert_close(
        weights(simulate(config, resume=True)), weights(whole), atol=0, rtol=0
    )


def test_a_policy_that_does_not_fit_is_refused_with_the_reason(tmp_path):
    agent = files.load(files.PUBLIC / "sac.safetensors")
    weight_files.save(tmp_path / "wide", files.KIND, agent, {"agent": "sac", "width": 32})
    weight_files.save(tmp_path / "other", "predictor", agent, {})
    for path, reason in [
        (tmp_path / "wide", "size mismatch"),
        (tmp_path / "other", "is not a radio policy"),
        (files.PUBLIC / "drqn.safetensors", "does not fit task.model=sac"),
    ]:
        with pytest.raises(InputError, match=reason):
            simulate(RADIO | {"edge.warm-start": path, "out": tmp_path / "run"})


@pytest.mark.parametrize(
    "policy", ["", files.PUBLIC / "sac.safetensors", files.PUBLIC / "drqn.safetensors"]
)
def test_a_fleet_uploads_over_noma(tmp_path, policy):
    """A lone upload has a whole sub-channel, so it is only slower by the power that it saves."""
    uploads_s = []
    for name, radio in (("ofdma", {}), ("noma", {"radio.policy": policy})):
        config = QUICK | radio | {"traffic.source": "parked", "radio.access": name, "rounds": 1}
        config |= {"round.vehicles": 1, "radio.fading": False, "task.model": "linear"}
        config |= {"radio.preset": "ideal"}  # a bounded rate is at its cap with either power
        assert simulate(config | {"out": tmp_path / name}).delivered == 1
        (row,) = table(tmp_path / name / "attempts.csv")
        uploads_s.append(float(row["end_s"]) - float(row["upload_s"]))
    assert 1.2 * uploads_s[0] < uploads_s[1] < 3 * uploads_s[0]
