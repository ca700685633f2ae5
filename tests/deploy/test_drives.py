"""A real vehicle learns from the history that it is given, or from the drives that it logs."""

import numpy as np
import pytest

from sojourn.deploy.beacons import Fix
from sojourn.deploy.drives import HISTORY, LOG, DriveLog
from sojourn.errors import InputError
from tests.deploy.fleet import deploy
from tests.deploy.test_hosts import local_update, spent, trainer_of
from tests.tasks import test_pretrained, test_signs

SETTINGS = ["--set=secure-aggregation.min-cohort=3", "--set=task.history-s=40"]


def made(folder, *options):
    deploy("init", folder, "--vehicles=3", "--server=fleet.test", *SETTINGS, *options)
    return trainer_of(folder / "vehicle-0", folder / "server/public")


def update(fleet, trainer):
    """Return the label of the trainer's answer, which is empty unless it has an error."""
    return local_update(fleet, trainer, **trainer._vehicle._workload.frozen.fingerprint)[2][0]


def north(second):
    return Fix(position=(11.3, 44.5 + second * 1e-4), velocity_mps=(0, 11.11), in_degrees=True)


@pytest.mark.parametrize("task", ["task.name=motion", "task.partition=road"])
def test_a_parked_trial_trains_on_its_share_of_the_history(tmp_path, task):
    trainer = made(tmp_path, "--position=parked", f"--set={task}")
    assert trainer._vehicle.log_drives(tmp_path) is None and trainer._vehicle._workload.data[0]
    assert update(tmp_path, trainer) == {} and spent(tmp_path / "vehicle-0") > 0
    (tmp_path / "vehicle-0/trainer" / HISTORY).unlink()
    with pytest.raises(InputError, match="Copy it from"):
        trainer_of(tmp_path / "vehicle-0", tmp_path / "server/public")


@pytest.mark.parametrize("pretrained", [False, True])
def test_a_vehicle_trains_on_the_signs_in_its_own_folder(tmp_path, pretrained):
    fleet, options = tmp_path / "fleet", ["--set=task.name=signs", "--set=task.path=/data/signs"]
    options += ["--vehicles=3", "--server=fleet.test", "--position=parked", SETTINGS[0]]
    assert "declared-examples" in deploy("init", fleet, *options, status=2)
    deploy("init", fleet, *options, "--set=fleet.declared-examples=20")
    own = f'path = "{test_signs.official(tmp_path)}"'
    if pretrained:
        own += f'\nmodel = "local-dir:{test_pretrained.save_model(tmp_path)[1]}"'
    path = fleet / "vehicle-0/trainer/trainer.toml"
    path.write_text(path.read_text().replace('path = "/data/signs"', own))
    trainer = trainer_of(fleet / "vehicle-0", fleet / "server/public")
    assert update(fleet, trainer) == {} and spent(fleet / "vehicle-0") > 0


def test_a_vehicle_with_gps_trains_on_its_own_drives_alone(tmp_path, monkeypatch):
    monkeypatch.setattr("sojourn.deploy.trainer.locator", lambda *_: lambda: None)
    trainer = made(tmp_path, "--position=gpsd://127.0.0.1:2947", "--set=task.name=motion")
    vehicle, seen = trainer._vehicle, []
    assert vehicle.status(None) is None
    log = vehicle.log_drives(tmp_path)
    for second in range(1, 51):
        log.note(second, north(second))
    assert vehicle.status(None).steps_left > 0
    train = "sojourn.client.training.Trainer.train_privately"
    monkeypatch.setattr(train, lambda trainer, *_: seen.append(trainer._data.tensors()) or 1)
    update(tmp_path, trainer)
    ((_, targets),) = seen
    assert len(targets) == 50 - 6 and targets.abs().max() < 0.2  # it keeps its velocity


def test_a_log_outlasts_a_power_cut_and_ignores_parking_and_a_clock_set_back(tmp_path):
    def opened():
        drives = []
        return DriveLog(tmp_path / LOG, 0, drives.append, None, kept_s=1000), drives

    log, drives = opened()
    for second in [*range(1, 21), *range(5, 15)]:
        log.note(second, north(second))
    for second in range(21, 500):
        log.note(second, Fix(position=(11.3, 44.502), in_degrees=True))
    with (tmp_path / LOG).open("ab") as file:
        file.write(b"cut")
    again = opened()[1]
    for found in (drives, again):
        assert np.concatenate([d.time_s[d.first_new :] for d in found]).tolist() == [*range(1, 141)]
