"""The ε that a run prints holds for the model that it writes."""

import json
import logging

import numpy as np
import pytest
import torch
from flwr.app import ConfigRecord, Context, Message, RecordDict
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from safetensors import safe_open

from sojourn import simulate
from sojourn.client import app, training
from sojourn.client.supervised import Supervised
from sojourn.config import settings
from sojourn.errors import InputError
from sojourn.privacy.budget import describe_guarantee, rounded_up
from sojourn.tasks import factory, user_files
from sojourn.tasks.prepared import to_arrays
from tests import small_task
from tests.server.test_resume import break_off

PRIVATE = {"privacy.enabled": True, "rounds": 2}


def model_of(summary):
    with safe_open(summary.folder / "model.safetensors", "np") as file:
        return file.get_tensor("weight"), file.metadata()["privacy"]


def test_noise_on_a_users_data_is_secret_unless_asked(tmp_path):
    values = small_task.write(tmp_path) | PRIVATE
    secret, seeded = (
        [simulate(values | more | {"out": tmp_path / f"{name}{n}"}) for n in (1, 2)]
        for name, more in (("secret", {}), ("seeded", {"privacy.seeded": True}))
    )
    assert np.abs(model_of(secret[0])[0] - model_of(secret[1])[0]).max() > 1e-3
    assert secret[0].accuracy > 0.8
    assert model_of(secret[0])[1].endswith("per record at δ = 1e-05")
    assert "seeded" not in secret[0].describe().replace(str(tmp_path), "")
    assert (model_of(seeded[0])[0] == model_of(seeded[1])[0]).all()
    for text in (model_of(seeded[0])[1], seeded[0].describe()):
        assert "the noise is seeded and protects nothing" in text


@pytest.mark.parametrize("changes", ["", small_task.REGRESSION])
def test_a_secret_run_resumes_on_the_counts_that_it_released(tmp_path, changes, monkeypatch):
    values = small_task.write(tmp_path, changes) | PRIVATE | {"privacy.epsilon": 1, "rounds": 3}
    values |= {"checkpoint-every-s": 0, "out": tmp_path / "out"}
    break_off(values, 3)
    released = np.loadtxt(tmp_path / "out/noised-counts.csv", delimiter=",", ndmin=2)
    assert np.abs(released.sum(axis=1) - 100).max() > 1  # each vehicle truly holds 100

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "another machine"))
    small_task.write(tmp_path, f"{changes}\nx[5] += 1")
    with pytest.raises(InputError, match="has changed"):
        simulate(values, resume=True)
    small_task.write(tmp_path, changes)
    seen = []
    summary = simulate(values, lambda _: seen.append(app._loaded[0][1]), resume=True)
    assert len(seen) == 1
    assert (seen[0].examples == max(1, round(released.sum(axis=1).mean()))).all()
    assert summary.budget["histogram_noise"] > 20
    assert 0.9 < summary.epsilon <= 1


def test_the_folder_of_a_secret_run_confirms_no_guess_at_the_data(tmp_path, monkeypatch):
    values, records = small_task.write(tmp_path) | PRIVATE | {"rounds": 1}, []
    for user in ("owner", "reader"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / user))
        simulate(values | {"out": tmp_path / user / "out"})
        records.append(json.loads((tmp_path / user / "out/inputs.json").read_text()))
    assert records[0]["data"] != records[1]["data"]


def shares(path, x, y):
    np.savez(path, x=x, y=y)
    task = factory.load(settings.load({"task.name": path, "fleet.size": 9}))
    parts = [task.test, task.validation, *task.vehicles]
    return [sorted(part.tensors()[0][:, 0].tolist()) for part in parts], task


@given(st.integers(0, 400), st.integers(0, 3), st.booleans())
def test_one_more_private_row_changes_nothing_else(tmp_path_factory, place, label, regression):
    path = tmp_path_factory.getbasetemp() / "rows.npz"
    x, y = np.arange(400.0)[:, None], np.arange(400) % 3 + (0.5 if regression else 0)
    before, first = shares(path, x, y)
    after, second = shares(path, np.insert(x, place, -1 - place, 0), np.insert(y, place, label))
    assert [[value for value in part if value >= 0] for part in after] == before
    if after[:2] == before[:2]:  # the new row is not among the public ones
        assert second.model()(torch.ones(1, 1)).shape == first.model()(torch.ones(1, 1)).shape


def test_one_private_photo_in_colour_leaves_the_model_grey(tmp_path):
    for index in range(60):
        (folder := tmp_path / ("train" if index % 3 else "test") / str(index % 2)).mkdir(
            parents=True, exist_ok=True
        )
        Image.new("RGB", (4, 4), (index,) * 3).save(folder / f"{index}.png")
    Image.new("RGB", (4, 4), (255, 0, 0)).save(tmp_path / "train/0/red.png")
    values = {"task.name": tmp_path, "fleet.size": 2, "task.validation": 0}
    for private, channels in ((True, 1), (False, 3)):
        task = factory.load(settings.load(values | {"privacy.enabled": private}))
        assert task.test.tensors()[0].shape[1] == channels


def test_a_run_says_which_rows_become_public(tmp_path, caplog):
    np.savez(tmp_path / "a.npz", x=np.arange(600.0), y=np.arange(600) % 2)
    values = small_task.SETTINGS | PRIVATE | {"task.name": tmp_path / "a.npz", "rounds": 1}
    values |= {"fleet.size": 60, "task.dirichlet-alpha": 0.05}  # so some vehicles get nothing
    with caplog.at_level(logging.INFO, "flwr.sojourn"):
        summary = simulate(values | {"out": tmp_path / "out"})
    rows = user_files.public_rows(values)
    assert summary.outcomes == {"delivered": 6}
    assert f"{len(rows['test'])} rows as test data (rows {rows['test'][0]}, " in caplog.text
    for seed in (0, 1):
        task = factory.load(settings.load(values, {"seed": seed}))
        assert task.test.tensors()[0][:, 0].tolist() == rows["test"]
        assert task.validation.tensors()[0][:, 0].tolist() == rows["validation"]


@pytest.mark.parametrize(("simulated", "seeded"), [(False, True), (True, False), (True, True)])
def test_only_a_seeded_simulation_repeats_its_dropout(tmp_path, monkeypatch, simulated, seeded):
    values = small_task.write(tmp_path) | PRIVATE | {"privacy.seeded": seeded}
    workload, draws = Supervised(settings.load(values)), set()
    monkeypatch.setattr(workload, "train", lambda *_: draws.add(torch.rand(1).item()) or {})
    node_config = {"partition-id": 0, "sojourn-simulated" if simulated else "vault": "a"}
    content = RecordDict({"arrays": to_arrays(workload.model), "config": ConfigRecord()})
    for _ in range(3):
        context = Context(0, 0, node_config, RecordDict(), {})
        training.local_update(workload, Message(content, 0, "train"), context)
    assert len(draws) == (1 if simulated and seeded else 3)


@given(st.floats(0, 1000))
def test_epsilon_is_never_rounded_down(epsilon):
    assert epsilon <= float(rounded_up(epsilon)) < epsilon + 0.0101


def test_a_guarantee_names_its_unit_and_delta():
    assert describe_guarantee(7.9644, 1e-5) == "ε ≤ 7.97 per record at δ = 1e-05"
