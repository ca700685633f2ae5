import json

import numpy as np
import pytest
from PIL import ExifTags, Image

from sojourn.config import settings
from sojourn.errors import InputError
from sojourn.tasks import factory, image_folders

PICTURE = np.arange(0, 256, 16, dtype=np.uint8).reshape(4, 4)


def write(root, layout):
    """Put 6 images in each folder of the layout, in which `*` stands for both cat and dog."""
    folders = {each.replace("*", pet) for each in layout.split() for pet in ("cat", "dog")}
    for folder in folders:
        (root / folder).mkdir(parents=True, exist_ok=True)
        for number in range(6):
            Image.fromarray(PICTURE + number).save(root / folder / f"{number}.png")
    return root


def read(root):
    return image_folders.read(root, 4, lambda: True)


@pytest.mark.parametrize(
    ("layout", "has_test", "has_validation", "left_out"),
    [
        ("*", False, False, ""),
        ("archive/PetImages/*", False, False, ""),
        ("training_set/* test_set/*", True, False, ""),
        ("training_set/training_set/* test_set/test_set/*", True, False, ""),
        ("seg_train/seg_train/* seg_test/seg_test/* seg_pred/seg_pred", True, False, "seg_pred"),
        ("data/TrainingData/* data/valid/* data/testset/*", True, True, ""),
        ("train/*/images val/* test/images", False, True, "test/images"),
        ("train/* test", False, False, "test"),
        ("train/* single_prediction", False, False, "single_prediction"),
        ("* test/unknown", False, False, "test/unknown"),
        ("*/train */test", True, False, ""),
        ("* .cache/a __MACOSX/* cat/.ipynb_checkpoints cat/@eaDir", False, False, ""),
    ],
)
def test_each_layout_has_cats_and_dogs(tmp_path, layout, has_test, has_validation, left_out):
    found = read(write(tmp_path, layout))
    assert (bool(found.test), bool(found.validation)) == (has_test, has_validation)
    for _, labels in found.pairs():
        assert labels.tolist() == ["cat"] * 6 + ["dog"] * 6
    assert len(found.notices) == bool(left_out)
    assert all(f"The images in {left_out}" in notice for notice in found.notices)


@pytest.mark.parametrize("names", ["bus car train", "invalid valid", "bus test_tube toy_train"])
def test_a_class_may_be_named_like_a_split(tmp_path, names):
    found = read(write(tmp_path, names))
    assert (sorted({*found.train[1]}), found.test, found.validation) == (names.split(), None, None)


@pytest.mark.parametrize(
    ("layout", "cause"),
    [
        ("train test", "not sorted by class"),
        ("photos", "only the class photos"),
        (".", "no class"),
        ("monday/* tuesday/*", "could be monday, tuesday, or the folders in monday: cat, dog"),
        ("* copy/*", "or the folders in copy"),
        ("train/* test/cats test/dogs", "has cats, dogs, but .* are cat, dog"),
        ("train/* test/* test/images", "has images"),
        ("train_a/* train_b/*", "could be the train data"),
        ("train/steam train/diesel bus/city bus/coach", "or a class beside bus"),
    ],
)
def test_an_ambiguous_layout_is_refused(tmp_path, layout, cause):
    with pytest.raises(InputError, match=cause):
        read(write(tmp_path, layout))


def turned(path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6  # to be turned clockwise
    Image.fromarray(np.rot90(PICTURE)).save(path, exif=exif)


def ink(shade, alpha):
    return Image.fromarray(np.dstack([np.full_like(PICTURE, shade)] * 3 + [alpha]))


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("a.JFIF", lambda path: Image.fromarray(PICTURE).save(path, "JPEG", quality=100)),
        ("turned.png", turned),
        ("deep.png", Image.fromarray(PICTURE.astype(np.uint16) * 257).save),
        ("deep.pgm", Image.fromarray(PICTURE.astype(np.uint16) * 257).save),
        ("shares.tif", Image.fromarray(np.float32(PICTURE / 255)).save),
        ("black-ink.png", ink(0, 255 - PICTURE).save),
        ("white-ink.png", ink(255, PICTURE).save),
        ("grey-ink.png", ink(0, 255 - PICTURE).convert("LA").save),
        ("palette.gif", Image.fromarray(PICTURE).save),
    ],
)
def test_an_image_is_read_as_a_viewer_shows_it(tmp_path, name, save):
    (write(tmp_path, "*") / "ant").mkdir()
    save(tmp_path / "ant" / name)
    images, labels = read(tmp_path).train
    assert labels[0] == "ant"
    assert np.abs(images[0].astype(int) - PICTURE).max() <= 1


def test_no_class_vanishes_without_a_word(tmp_path):
    (write(tmp_path, "*") / "owl").mkdir()
    (tmp_path / "cat/loop").symlink_to(tmp_path)
    (tmp_path / "owl/a.xyz").write_text("?")
    found = read(tmp_path)
    assert len(found.train[1]) == 12
    assert "owl" in found.notices[0]
    (tmp_path / "owl/a.heic").write_text("?")
    with pytest.raises(InputError, match=r"a\.heic"):
        read(tmp_path)


@pytest.mark.parametrize(("private", "count"), [(False, 6), (True, 12)])
def test_a_validation_folder_is_the_validation_data(tmp_path, private, count):
    values = {"task.name": write(tmp_path, "train/* val/* test/*"), "privacy.enabled": private}
    task = factory.load(settings.load(values | {"fleet.size": 2}))
    assert (sum(map(len, task.vehicles)), len(task.validation), len(task.test)) == (12, 12, 12)
    assert json.loads(task.metadata["classes"]) == ["cat", "dog"]
    assert f"cat ({count}) and dog ({count})" in task.notices[0]
    assert ("12 training" in task.notices[0]) == (not private)
