import pytest

from scripts.generate import ROOT, generated
from sojourn import Config, settings
from sojourn.errors import InputError


def test_set_takes_bare_strings():
    config = settings.load(
        None, settings.parse_pairs(["Rounds=3", "train.batch_size = 8", "task.model=CNN"])
    )
    assert (config.rounds, config.train.batch_size, config.task.model) == (3, 8, "cnn")


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("trafic.source", "grid", "Did you mean 'traffic.source'"),
        ("epochs", 1, "Did you mean 'train.epochs'"),
        ("rounds", "0", "rounds cannot be '0'"),
        ("round.deadline", "nan", "round.deadline cannot be"),
        ("task.partition", "even", "'dirichlet' or 'iid'"),
        ("radio.vehicle-min-mhz", 99, "above radio.vehicle-max-mhz"),
    ],
)
def test_a_wrong_setting_is_named(key, value, message):
    with pytest.raises(InputError, match=message):
        settings.load({key: value})


def test_a_saved_configuration_reads_back_the_same(tmp_path):
    config = settings.load({"rounds": 3, "traffic.source": "town/a.sumocfg", "workers": 2})
    (tmp_path / "a.toml").write_text("\ufeff" + settings.to_toml(config).replace("\n", "\r\n"))
    assert settings.dump(settings.load(tmp_path / "a.toml")) == settings.dump(config)


def test_paths_in_a_file_are_relative_to_it(tmp_path):
    (tmp_path / "mine.py").touch()
    (tmp_path / "a.toml").write_text('traffic.source = "a.sumocfg"\ntask.name = "mine:build"')
    config = settings.load(tmp_path / "a.toml")
    assert config.traffic.source == str(tmp_path / "a.sumocfg")
    assert config.task.name == f"{tmp_path}/mine.py:build"


def test_the_flower_app_has_the_default_settings():
    assert settings.dump(settings.load(ROOT / "app")) == settings.dump(settings.load(Config()))


def test_generated_files_are_current():
    for name, text in generated().items():
        assert (ROOT / name).read_text(encoding="utf-8") == text, "run: make generate"
