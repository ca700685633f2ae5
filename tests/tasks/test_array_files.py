import json
import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file

from sojourn import simulate
from sojourn.config import settings
from sojourn.errors import InputError
from sojourn.tasks import factory, models, scaling
from sojourn.tasks.prepared import PreparedTask
from tests import small_task

ROWS = 900
RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(ROWS, 3))
RAW = X * [800, 40_000, 0.002] + [2500, 120_000, 0.01]  # rpm, odometer, slip
Y = np.arange(ROWS) % 3
PICTURES = RANDOM.integers(256, size=(ROWS, 12, 12), dtype=np.uint8)


def load(tmp_path, arrays, more=()):
    np.savez(tmp_path / "a.npz", **arrays)
    values = {"task.name": tmp_path / "a.npz", "fleet.size": 2, **dict(more)}
    return factory.load(settings.load(values))


def classes(task):
    return json.loads(task.metadata.get("classes", "[]"))


@pytest.mark.parametrize("private", [False, True])
def test_raw_units_train_like_standardised_ones_and_the_saved_model_takes_them(tmp_path, private):
    y, runs = X @ [0.6, -0.6, 0.5], {}
    for name, arrays in {"clean": (X, y), "raw": (RAW, 60 + 15 * y)}.items():
        np.savez(tmp_path / f"{name}.npz", *arrays)
        values = {"task.name": tmp_path / f"{name}.npz", "fleet.size": 6, "rounds": 8}
        values |= {"privacy.enabled": private, "out": tmp_path / name}
        values |= {"privacy.seeded": True} if private else {}
        runs[name] = simulate(small_task.SETTINGS | values)
    assert runs["clean"].loss < 0.2 * y.var()
    assert runs["raw"].loss == pytest.approx(15**2 * runs["clean"].loss, rel=0.02)
    task = factory.load(settings.load(values))
    (model := task.model()).load_state_dict(load_file(tmp_path / "raw/model.safetensors"))
    inputs, targets = task.test.tensors()
    assert inputs[:, 1].mean() > 100_000
    error = (model(inputs)[:, 0] - targets).square().mean()
    assert error.item() == pytest.approx(runs["raw"].loss, rel=1e-3)


@pytest.mark.parametrize("standardise", [True, False])
@pytest.mark.parametrize("shape", [(), (1,), (3,), (3, 2)])
def test_numbers_to_predict_may_have_any_shape(tmp_path, shape, standardise):
    y = np.random.default_rng(1).normal(60, 2, (ROWS, *shape))
    task = load(tmp_path, {"x": X, "y": y}, {"task.standardise": standardise})
    scores = PreparedTask(task, seed=0).evaluate(task.test, torch.device("cpu"))
    assert scores["loss"] == pytest.approx(2**2 if standardise else 60**2, rel=0.3)


def test_a_run_prints_and_stores_its_classes(tmp_path, caplog):
    np.savez(
        tmp_path / "a.npz",
        x=X,
        y=np.array(["dry", "icy", "wet"])[Y],
        x_test=X,
        y_test=["icy"] * ROWS,
    )
    values = {"task.name": tmp_path / "a.npz", "task.validation": 0, "fleet.size": 6, "rounds": 1}
    simulate(small_task.SETTINGS | values | {"out": tmp_path / "out"})
    assert "900 training and 900 test examples" in caplog.text
    assert "dry (300), icy (300) and wet (300)" in caplog.text
    with safe_open(tmp_path / "out/model.safetensors", "np") as file:
        assert json.loads(file.metadata()["classes"]) == ["dry", "icy", "wet"]


@given(st.floats(-1e9, 1e9, width=32), st.sampled_from([0.5, 3.0, 11.0, 1e6]), st.booleans())
def test_a_private_row_shows_in_nothing_public(tmp_path_factory, feature, target, regression):
    def public(x, y):
        arrays = {"x": x, "y": y, "x_test": RAW[:99], "y_test": y[:99]}
        task = load(tmp_path_factory.getbasetemp(), arrays, {"task.validation": 0})
        return [each.tolist() for each in task.model().buffers()], task.metadata, task.notices[0]

    y = X[:120, 0] if regression else np.arange(120.0) % 12
    assert public(RAW[:120], y) == public(np.r_[RAW[:120], [[feature] * 3]], np.append(y, target))


@pytest.mark.parametrize(
    "inputs",
    [
        PICTURES,
        PICTURES.astype(">f4"),
        PICTURES / 255,
        PICTURES.astype(np.uint16) * 257,
        PICTURES[..., None].astype(int),
        PICTURES.reshape(ROWS, -1),
    ],
)
def test_pixels_reach_the_model_alike_in_any_form(tmp_path, inputs):
    task = load(tmp_path, {"x": inputs, "y": Y, "x_test": inputs, "y_test": Y})
    raw = task.test.tensors()[0]
    assert np.allclose(raw.flatten(), inputs.flatten())
    expected = (PICTURES - PICTURES.mean()) / PICTURES.std()
    assert np.allclose(task.model()[0](raw).flatten(), expected.flatten(), atol=0.15)


def test_a_dark_corner_is_not_amplified_but_a_quiet_sensor_is(tmp_path):
    pictures = PICTURES.reshape(ROWS, -1).copy()
    pictures[:, 0] //= 128
    windows = RANDOM.normal(size=(ROWS, 20, 12)) * 10.0 ** np.arange(-6, 6)
    for inputs, deviation in ((pictures, 0.007), (windows, 1)):
        task = load(tmp_path, {"x": inputs, "y": Y})
        first = task.model()[0](task.test.tensors()[0]).flatten(1)[:, 0]
        assert first.std().item() == pytest.approx(deviation, rel=0.2)


def test_a_value_that_no_public_row_foretells_stays_bounded():
    layer = scaling.Standardise((np.array([0.0, 500, 1]), np.array([0.0, 0, 2])))
    assert layer(torch.tensor([1.0, 1000, 1e9])).tolist() == [1, 1, 10]


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize(
    ("y", "names"),
    [
        (Y * 1.0, ["0", "1", "2"]),
        (np.float32(Y[:, None] + 1), ["1", "2", "3"]),
        (np.sign(X[:, 0]), ["-1", "1"]),
        (Y > 0, ["False", "True"]),
        (np.array([30, 50, 120])[Y], ["30", "50", "120"]),
        (np.array(["é", "b", "a"], object)[Y], ["a", "b", "é"]),
        (np.array([b"a", b"b", b"c"])[Y], ["a", "b", "c"]),
        (np.eye(3, dtype=bool)[Y], ["0", "1", "2"]),
        (np.arange(ROWS) % 12.0, [str(label) for label in range(12)]),
        (RAW[:, 0].astype(int), []),
        ((60 + 15 * X[:, 0]).round(), []),
        (RAW[:, :2].astype(int), []),
        (Y + 0.5, []),
    ],
)
def test_the_values_tell_classes_from_numbers(tmp_path, y, names, private):
    task = load(tmp_path, {"x": X, "y": y}, {"privacy.enabled": private})
    assert classes(task) == names
    assert task.test.targets.is_floating_point() == (not names)


@pytest.mark.parametrize(
    "y", [np.arange(ROWS) % 43, Y * 10.0, np.arange(ROWS) % 20 + 50, np.r_[:40, [0, 1] * 430]]
)
def test_targets_that_could_be_either_need_the_setting(tmp_path, y):
    arrays = {"x": X, "y": y, "x_test": X, "y_test": y}
    with pytest.raises(InputError, match=r"could be labels or amounts. Set task\.targets"):
        load(tmp_path, arrays)
    assert len(classes(load(tmp_path, arrays, {"task.targets": "classes"}))) == len(set(y))
    assert load(tmp_path, arrays, {"task.targets": "numbers"}).test.targets.tolist() == y.tolist()


def test_many_classes_of_images_need_no_setting_and_take_their_names(tmp_path):
    names = [f"sign {number}" for number in range(43)]
    arrays = {"x": PICTURES, "y": np.arange(ROWS) % 43.0, "class_names": names}
    assert classes(load(tmp_path, arrays, {"privacy.enabled": False})) == names


@pytest.mark.parametrize("private", [False, True])
@pytest.mark.parametrize(
    "names",
    [
        "X_train y_train X_val y_val X_test y_test",
        "trainX trainY validX validY testX testY",
        "Xtr Ytr Xva Yva Xte Yte",
        "train_images train_labels val_images val_labels test_images test_labels",
        "train_set_x train_set_y dev_set_x dev_set_y test_set_x test_set_y",
        "data label validation-data validation-label testing_data testing_label",
    ],
)
def test_each_spelling_gives_the_three_parts(tmp_path, names, private):
    parts = [part for rows in np.split(np.arange(ROWS), [600, 700]) for part in (X[rows], Y[rows])]
    task = load(
        tmp_path, dict(zip(names.split(), parts, strict=True)), {"privacy.enabled": private}
    )
    assert sum(map(len, task.vehicles)) == 600
    assert np.allclose(task.validation.tensors()[0], X[600:700])
    assert np.allclose(task.test.tensors()[0], X[700:])


def test_what_is_not_used_or_is_used_otherwise_is_named(tmp_path):
    task = load(tmp_path, {"x": X, "y": Y, "x_val": X[:9], "y_val": Y[:9], "x_test": X, "id": Y})
    assert len(task.test) == 9
    assert "not used: x_test, id" in task.notices[1]
    assert "validation data is used for the test" in task.notices[2]
    assert "task.targets=numbers" in task.notices[-1]


@pytest.mark.parametrize(
    ("arrays", "cause"),
    [
        ({"y": np.zeros(ROWS)}, "nothing to tell apart"),
        ({"y": (X > 0) * 1}, "several labels a row"),
        ({"y_test": Y}, "no inputs for it"),
        ({"x_val": X[:, :2], "y_val": Y}, r"\(900, 3\) and \(900, 2\)"),
        ({"x_test": X, "y_test": Y + 3}, "no label in common"),
        ({"x": np.array([[1], [1, 2]], object)}, "uneven rows"),
        ({"y": np.array([os.getcwd])}, "asks for .*getcwd"),
        ({"x": X.astype(str)}, "not numbers"),
    ],
)
def test_a_refusal_names_its_cause(tmp_path, arrays, cause):
    with pytest.raises(InputError, match=cause):
        load(tmp_path, {"x": X, "y": Y} | arrays)


def test_a_stored_run_reads_its_file_as_it_did(tmp_path):
    np.savez(tmp_path / "a.npz", x=RAW, y=Y * 1.0, X_val=RAW[:9], y_val=Y[:9], label=Y)
    stored = 'format = 3\n[task]\nname = "a.npz"\n[privacy]\nenabled = false'
    (tmp_path / "config.toml").write_text(stored)
    task = factory.load(settings.load(tmp_path / "config.toml"))
    assert list(task.model().state_dict()) == list(models.mlp((3,), 1).state_dict())
    assert (len(task.test), task.test.targets.dtype, task.loss) == (150, torch.float32, None)
