"""A deployed run that a release broke off goes on."""

import shutil
from pathlib import Path

import numpy as np
from safetensors.numpy import load_file

from sojourn.config import settings
from sojourn.deploy.run import DeployedRun
from sojourn.privacy import keys
from sojourn.privacy.vault import MemoryVault
from tests.deploy.members import members
from tests.stage import Nodes, adds, table


def test_a_checkpoint_of_format_1_resumes_on_real_nodes(tmp_path, monkeypatch):
    """It was stored after two rounds in which each node added 1, with a server momentum of 0.5."""
    folder = shutil.copytree(Path(__file__).with_name("stored") / "run-1", tmp_path / "run")
    helpers = [keys.helper_key(MemoryVault()) for _ in range(2)]
    roster = keys.Authority(MemoryVault()).sign_roster(helpers).to_json()
    fleet = members(nodes := Nodes(adds(), adds()), monkeypatch, roster=roster)
    monkeypatch.setattr("sojourn.deploy.run.BEACON_S", 0)
    run = DeployedRun(settings.load(folder / "config.toml", {"out": folder}), fleet)
    summary = run.execute(nodes)
    assert (summary.rounds, summary.delivered, len(nodes.sent)) == (3, 6, 2)
    assert (load_file(folder / "model.safetensors")["2.bias"] == 1 + 1.5 + 1.75).all()
    assert (np.diff([float(row["virtual_s"]) for row in table(folder / "rounds.csv")]) > 0).all()
