import gzip
import os
import pickle

import numpy as np
import pooch
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from PIL import Image

from sojourn.config import settings
from sojourn.errors import InputError
from sojourn.tasks import cost, datasets, factory, models, partition

PICTURES = np.random.default_rng(0).integers(256, size=(24, 3, 32, 32), dtype=np.uint8)
LABELS = np.arange(24, dtype=np.uint8) % 3


def task(name, **more):
    return factory.load(settings.load({"task": {"name": name, **more}, "fleet.size": 2}))


def test_the_sample_is_split_without_overlap_and_apart_from_the_test_set():
    sample = task("fashion-mnist-sample")
    rows = np.concatenate([data.rows for data in (*sample.vehicles, sample.validation)])
    assert (sorted(rows), len(sample.validation)) == (list(range(10_000)), 500)
    assert np.bincount(sample.test.all_targets()).tolist() == [200] * 10
    trained = {image.tobytes() for image in sample.validation.inputs.numpy()}  # all 10,000
    assert trained.isdisjoint(image.tobytes() for image in sample.test.inputs.numpy())


@given(st.integers(1, 60), st.floats(0.001, 10), st.integers(0, 99))
def test_dirichlet_gives_out_every_example_once_and_leaves_nobody_short(vehicles, alpha, seed):
    shares = partition.dirichlet(np.arange(500) % 7, vehicles, alpha, np.random.default_rng(seed))
    assert sorted(np.concatenate(shares)) == list(range(500))
    assert min(map(len, shares)) >= min(10, 500 // vehicles)


def test_a_low_alpha_is_uneven_in_amount_and_labels():
    labels = np.arange(60_000) % 10
    shares = partition.dirichlet(labels, 100, 0.1, np.random.default_rng(0))
    assert max(map(len, shares)) > 20 * min(map(len, shares))
    assert np.mean([np.bincount(labels[rows]).max() / len(rows) for rows in shares]) > 0.55


@pytest.mark.parametrize(
    ("name", "weights"), [("lenet", 61_706), ("cnn", 1_663_370), ("resnet18", 11_172_810)]
)
def test_models_have_their_published_sizes(name, weights):
    model = models.build(name, (1, 28, 28), 10)
    assert sum(p.numel() for p in model.parameters()) == weights
    assert model(torch.zeros(2, 1, 28, 28)).shape == (2, 10)


def test_compute_time_scales_by_flops():
    data = task("fashion-mnist-sample").test
    lenet, cnn = (models.build(name, (1, 28, 28), 10) for name in ("lenet", "cnn"))
    assert cost.relative_to_lenet(lenet, data) == 1
    multiplications = 784 * 25 * 32 + 196 * 800 * 64 + 3136 * 512 + 5120
    assert cost.relative_to_lenet(cnn, data) == pytest.approx(multiplications / 416_520)


@given(npst.arrays(np.uint8, npst.array_shapes()), st.integers(1, 30))
def test_idx_files_round_trip_and_a_cut_one_is_refused(tmp_path_factory, values, cut):
    folder = tmp_path_factory.mktemp("idx")
    datasets.write_idx(folder / "a.gz", values)
    assert np.array_equal(datasets.read_idx(folder, "a"), values)
    (folder / "a").write_bytes(gzip.decompress((folder / "a.gz").read_bytes())[:-cut])
    with pytest.raises(InputError, match="damaged"):
        datasets.read_idx(folder, "a")


def test_a_download_is_checked_against_its_checksum(tmp_path, monkeypatch):
    def serve_the_sample(url, *_, **__):
        def download(url, output, pooch):
            with open(output, "wb") as file:  # noqa: PTH123
                file.write((datasets.SAMPLE_FOLDER / url.rsplit("/", 1)[1]).read_bytes())

        return download

    monkeypatch.setattr("pooch.core.choose_downloader", serve_the_sample)
    monkeypatch.setattr(datasets, "DEBIAN_FOLDER", tmp_path / "absent")
    with pytest.raises(InputError, match="Cannot download"):
        task("fashion-mnist")
    sums = {n: pooch.file_hash(datasets.SAMPLE_FOLDER / n) for n in datasets.FASHION_FILES}
    monkeypatch.setattr(datasets, "FASHION_FILES", sums)
    assert len(task("fashion-mnist").test) == 2000


def test_emnist_is_turned_upright_and_letters_count_from_zero(tmp_path):
    (tmp_path / "gzip").mkdir()
    for part in ("train", "test"):
        datasets.write_idx(
            tmp_path / f"gzip/emnist-letters-{part}-images-idx3-ubyte.gz", PICTURES[:, 0]
        )
        datasets.write_idx(
            tmp_path / f"gzip/emnist-letters-{part}-labels-idx1-ubyte.gz", LABELS + 1
        )
    test = task("emnist", path=tmp_path, split="letters").test
    assert np.array_equal(test.inputs[5, 0], PICTURES[5, 0].T)
    assert np.array_equal(test.targets, LABELS)


@pytest.mark.parametrize("binary", [True, False])
def test_cifar10_in_both_of_its_layouts(tmp_path, binary):
    flat = PICTURES.reshape(24, -1)
    for name in [*datasets.CIFAR_TRAIN_BATCHES, "test_batch"]:
        if binary:
            np.column_stack([LABELS, flat]).tofile(tmp_path / f"{name}.bin")
        else:
            (tmp_path / name).write_bytes(
                pickle.dumps({b"data": flat, b"labels": LABELS.tolist()}, 3)
            )
    loaded = task("cifar10", path=tmp_path, validation=0)
    assert np.array_equal(loaded.test.inputs, PICTURES)
    assert sum(map(len, loaded.vehicles)) == 120


def test_a_cifar_pickle_cannot_name_other_code(tmp_path):
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps(os.getcwd))
    with pytest.raises(InputError, match="getcwd"):
        task("cifar10", path=tmp_path)


@pytest.mark.parametrize(
    ("inputs", "labels"),
    [
        (PICTURES, LABELS),
        (np.moveaxis(PICTURES, 1, 3), LABELS[:, None] * 5),
        (PICTURES, np.array(["a", "b", "c"])[LABELS]),
        (PICTURES, np.eye(3, dtype=int)[LABELS]),
        (PICTURES, np.eye(3)[LABELS]),
    ],
)
def test_npz_files_in_their_usual_forms(tmp_path, inputs, labels):
    np.savez(tmp_path / "a.npz", X_train=inputs, train_labels=labels, x_test=inputs, y_test=labels)
    test = task(tmp_path / "a.npz").test
    assert np.array_equal(test.inputs, PICTURES)
    assert np.array_equal(test.targets, LABELS)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"a": LABELS}, "needs x and y"),
        ({"x": PICTURES, "y": LABELS[:5]}, "inputs of"),
        ({"x": np.full(24, np.nan), "y": LABELS}, "NaN"),
        ({"x": np.array([{}]), "y": LABELS}, "plain arrays"),
        ({"x": PICTURES, "images": PICTURES, "y": LABELS}, "both x and images"),
    ],
)
def test_a_bad_npz_file_is_refused(tmp_path, content, cause):
    np.savez(tmp_path / "a.npz", **content)
    with pytest.raises(InputError, match=cause):
        task(tmp_path / "a.npz")


def test_an_image_folder(tmp_path):
    for split in ("Train", "val"):
        for row, (picture, label) in enumerate(zip(PICTURES, LABELS, strict=True)):
            (folder := tmp_path / split / f"class {label}").mkdir(parents=True, exist_ok=True)
            Image.fromarray(np.moveaxis(picture, 0, 2)).save(folder / f"{row:02}.PNG")
            (folder / f"._{row:02}.PNG").write_text("macOS litter")
    test = task(tmp_path).test
    assert np.array_equal(test.inputs[test.targets == 1], PICTURES[LABELS == 1])
    (folder / "cut.jpg").write_text("?")
    with pytest.raises(InputError, match=r"cut\.jpg"):
        task(tmp_path)
