import json
import shutil

import numpy as np
import pooch
import pytest
import torch
from PIL import Image

from sojourn.config import settings
from sojourn.errors import InputError
from sojourn.tasks import factory, models, signs
from sojourn.tasks.drives import Drive, History
from sojourn.tasks.signs import files

LABELS, TRACKS, FRAMES = (0, 14, 42), 8, 3
HEADER = "Filename;Width;Height;Roi.X1;Roi.Y1;Roi.X2;Roi.Y2;ClassId"


def photo(path, label, track, frame):
    """Draw a sign whose colour names it, on a white ground, and return its row of the table."""
    width, height = 30 + 9 * frame, 28 + 7 * frame
    image = Image.new("RGB", (width, height), "white")
    image.paste((label, track, frame), (3, 2, width - 3, height - 2))
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path)
    return [width, height, 6, 5, width - 7, height - 6, label]


def write_table(path, header, rows, delimiter):
    path.write_text("\r\n".join([header, *(delimiter.join(map(str, row)) for row in rows), ""]))


def official(folder, training="Final_Training/Images"):
    for label in LABELS:
        own = folder / "GTSRB" / training / f"{label:05}"
        names = {f"{t:05}_{f:05}.ppm": (t, f) for t in range(TRACKS) for f in range(FRAMES)}
        rows = [[name, *photo(own / name, label, *at)] for name, at in names.items()]
        write_table(own / f"GT-{label:05}.csv", HEADER, rows, ";")
    images = folder / "GTSRB/Final_Test/Images"
    rows = [[f"{n:05}.ppm", *photo(images / f"{n:05}.ppm", n, 99, 0)] for n in LABELS]
    write_table(folder / "GT-final_test.csv", HEADER, rows, ";")
    return folder


def kaggle(folder):
    train = {
        f"Train/{n}/{n:05}_{t:05}_{f:05}.png": (n, t, f)
        for n in reversed(LABELS)
        for t in range(TRACKS)
        for f in range(FRAMES)
    }
    for name, listed in ("Train", train), ("Test", {f"Test/{n}.png": (n, 99, 0) for n in LABELS}):
        rows = [[*photo(folder / path, *sign), path] for path, sign in listed.items()]
        header = "Width,Height,Roi.X1,Roi.Y1,Roi.X2,Roi.Y2,ClassId,Path"
        write_table(folder / f"{name}.csv", header, rows, ",")
    return folder


def config(path, more=()):
    return settings.load({"task.name": "signs", "task.path": path, "fleet.size": 4, **dict(more)})


def colours(rows):
    return [tuple(each) for each in rows.inputs[rows.rows, :, 0, 0].tolist()]


@pytest.mark.parametrize(
    "write",
    [
        official,
        lambda folder: official(folder) / "GTSRB",
        lambda folder: official(folder / "gtsrb", "Training").parent,  # torchvision's root
        kaggle,
        lambda folder: kaggle(folder / "archive").parent,
    ],
)
def test_each_layout_gives_the_signs_cut_out_of_their_photos(tmp_path, write):
    splits = signs.gtsrb(config(write(tmp_path)).task)
    expected = [(n, t, f) for n in LABELS for t in range(TRACKS) for f in range(FRAMES)]
    assert colours(splits.train) == expected
    assert (splits.train.inputs == splits.train.inputs[..., :1, :1]).all()  # no ground is left
    assert splits.train.inputs.shape[1:] == (3, 32, 32)
    assert splits.train.targets.tolist() == [label for label, _, _ in expected]
    assert splits.tracks.tolist() == [row // FRAMES for row in range(len(expected))]
    assert colours(splits.test) == [(n, 99, 0) for n in LABELS]


@pytest.mark.parametrize("seeded", [True, False])
@pytest.mark.parametrize("partition", ["dirichlet", "iid", "road"])
def test_a_track_has_one_holder(tmp_path, partition, seeded):
    time_s = np.arange(-600.0, 1)
    along_m = np.abs(time_s % 40 - 20) * 10
    streets_m = [np.column_stack([along_m, np.full_like(along_m, 100 * n)]) for n in range(4)]
    drives = [Drive(n, n, time_s, each, None, None, None) for n, each in enumerate(streets_m)]
    more = {"task.partition": partition, "privacy.seeded": seeded, "task.validation": 0.125}
    task = factory.load(config(official(tmp_path), more), lambda: History(drives, [], []))
    held = [*map(task.collect, drives)] if task.collect else task.vehicles
    tracks = [{sign[:2] for sign in colours(rows)} for rows in (task.validation, *held)]
    assert [len(rows) for rows in (task.validation, *held)] == [FRAMES * len(t) for t in tracks]
    assert sum(map(len, tracks)) == len(set.union(*tracks)) > 12
    assert sorted(label for label, _ in tracks[0]) == list(LABELS)
    assert json.loads(task.metadata["classes"])[14] == "stop"
    assert f"stop ({21 if seeded else 4})" in task.notices[0]


def test_images_are_read_again_only_if_they_or_the_cache_changed(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    task = config(official(tmp_path)).task
    first = colours(signs.gtsrb(task).train)
    with monkeypatch.context() as patch:
        patch.delattr(Image, "open")
        assert colours(signs.gtsrb(task).train) == first
    for cached in (tmp_path / "cache").rglob("*.npz"):
        cached.write_bytes(cached.read_bytes()[:-300])
    assert colours(signs.gtsrb(task).train) == first
    photo(tmp_path / "GTSRB/Final_Training/Images/00000/00000_00000.ppm", 7, 7, 0)
    assert colours(signs.gtsrb(task).train) == [(7, 7, 0), *first[1:]]


@pytest.mark.parametrize(
    ("path", "content", "cause"),
    [
        ("GT-final_test.csv", None, "Unpack GTSRB_Final_Test_GT.zip"),
        ("GT-final_test.csv", "Filename;Width\n0.ppm;3", "no column 'ClassId'"),
        ("GT-final_test.csv", f"{HEADER}\n00000.ppm;9;9;1;1;8;8;43", "no class 43"),
        ("GT-final_test.csv", f"{HEADER}\n00000.ppm;9;9", "GT-final_test.csv"),
        ("GTSRB/Final_Test/Images/00014.ppm", None, "00014.ppm"),
        ("GTSRB/Final_Test/Images/00014.ppm", "P6", "00014.ppm"),
        ("GTSRB/Final_Training/Images/00014/GT-00014.csv", None, "GT-00014.csv"),
    ],
)
def test_a_broken_copy_is_refused(tmp_path, path, content, cause):
    (official(tmp_path) / path).unlink()
    if content:
        (tmp_path / path).write_text(content)
    with pytest.raises(InputError, match=cause):
        factory.load(config(tmp_path))


def test_the_download_is_checked_and_happens_once(tmp_path, monkeypatch):
    source, asked = official(tmp_path / "source"), []
    parts = ("GTSRB/Final_Training", "GTSRB/Final_Test", "GT-final_test.csv")
    for name, part in zip(files.ARCHIVES, parts, strict=True):
        shutil.make_archive(str(tmp_path / name.removesuffix(".zip")), "zip", source, part)

    def serve(url, output, pooch):
        asked.append(url)
        shutil.copy(tmp_path / url.removeprefix(files.URL), output)

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr("pooch.core.choose_downloader", lambda *_, **__: serve)
    with pytest.raises(InputError, match=r"a checksum differs.*task\.path"):
        factory.load(config(""))
    sums = {name: pooch.file_hash(tmp_path / name) for name in files.ARCHIVES}
    monkeypatch.setattr(files, "ARCHIVES", sums)
    for _ in range(2):
        assert colours(factory.load(config("")).test) == [(n, 99, 0) for n in LABELS]
    assert len(asked) == 1 + 3


@pytest.mark.parametrize("name", ["hog", "cnn"])
def test_the_models_see_through_the_light(name):
    model = models.build(name, (3, 32, 32), 43, even_light=True)
    images = torch.randn(2, 3, 32, 32, generator=torch.Generator().manual_seed(0))
    assert torch.allclose(model[0](images), model[0](images / 4 - 1), atol=0.01)
    assert not torch.allclose(*model[0](images), atol=0.1)


def test_a_ramp_votes_for_its_direction():
    ramp = torch.arange(32.0).expand(1, 1, 32, 32)
    features = models.build("hog", (1, 32, 32), 2)[0]
    for image, direction in ((ramp, 0), (ramp.mT, 3), (-ramp, 6), (-ramp.mT, 9)):
        outline = features(image)[0, : 12 * 36].reshape(12, 36)
        assert (outline.argmax(dim=0) == direction).all()
    assert features(ramp).norm() == pytest.approx(16, 1e-4)
