import re

import pytest

from scripts.generate import ROOT, generated
from sojourn import Config
from sojourn.config import settings
from sojourn.errors import InputError
from sojourn.lab import comparison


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
        ("task.partition", "even", "'dirichlet', 'iid' or 'road'"),
        ("radio.preset", "lte", "'nr-v2x', '802.11p'"),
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


def test_every_key_has_a_sentence_of_help():
    texts = {key: field.description or "" for key, field in settings.FIELDS.items()}
    assert [key for key, text in texts.items() if not re.fullmatch(r"(?s)[A-Z`].*\.", text)] == []


FIXED_RATE = {"train.search": False, "train.decay": False, "strategy.momentum-restart": False}


def test_generated_files_are_current():
    for name, text in generated().items():
        assert (ROOT / name).read_text(encoding="utf-8") == text, "run: make generate"


def test_defaults_follow_the_recipe_even_after_a_first_load():
    tuned = settings.load({"privacy.enabled": False, "train.learning-rate": 0.3})
    assert (tuned.train.batch_size, tuned.round.deadline) == (16, None)
    assert settings.load(tuned, {"task.name": "a:b"}).train == tuned.train
    plain = settings.load(tuned, {"strategy.recipe": "paper"})
    assert (plain.train.batch_size, plain.round.deadline, plain.rounds) == (64, 30, 30)
    assert (plain.train.logit_adjustment, plain.train.learning_rate) == (0, 0.3)


def test_a_config_knows_which_keys_its_user_gave():
    keys = ("fleet.size", "train.learning-rate", "train.epochs", "rounds")
    config = settings.load({"privacy.enabled": False, "fleet.size": 100, "train.epochs": "auto"})
    assert [key for key in keys if config.is_given(key)] == ["fleet.size"]
    assert settings.load(config, {"train.learning-rate": 0.06}).is_given("train.learning-rate")
    assert settings.load(config.model_copy(update={"rounds": 7})).rounds == 7
    assert Config(fleet={"size": 100}).is_given("fleet.size")
    assert len({config, settings.load(settings.dump(config))}) == 1


@pytest.mark.parametrize("private", [True, False])
@pytest.mark.parametrize("name", ["fedavg", "fedbuff", "mine:Subclass"])
def test_a_strategys_name_changes_no_other_default(name, private):
    ours = settings.load({"privacy.enabled": private})
    other = settings.load(ours, {"strategy.name": name})
    assert settings.dump(other) == settings.dump(ours) | {"strategy.name": name}


def test_a_configuration_of_format_2_keeps_its_recipe_and_its_seeded_noise(tmp_path):
    stored = 'format = 2\ntask.name = "{}"\nstrategy = {{name = "fedavg", recipe = "auto"}}'
    (tmp_path / "config.toml").write_text(stored.format("cifar10"))
    assert settings.load(tmp_path / "config.toml").train.learning_rate == 0.05
    (tmp_path / "config.toml").write_text(stored.format("mine.npz"))
    assert settings.load(tmp_path / "config.toml").privacy.seeded is True


def test_a_configuration_of_format_1_keeps_the_papers_defaults(tmp_path):
    (tmp_path / "config.toml").write_text("format = 1\nprivacy.enabled = false")
    assert settings.load(tmp_path / "config.toml").train.logit_adjustment == 0


@pytest.mark.parametrize("task", ["cifar10", "mine.py:task"])
def test_a_configuration_of_format_3_keeps_its_fixed_rate(tmp_path, task):
    (tmp_path / "config.toml").write_text(f'format = 3\ntask.name = "{task}"')
    config = settings.load(tmp_path / "config.toml")
    assert not (config.train.search or config.train.decay or config.strategy.momentum_restart)
    assert config.train.learning_rate == (0.1 if task == "cifar10" else 0.05)


def test_the_stored_winner_is_the_default_at_a_fixed_rate():
    stored = settings.load(ROOT / "experiments/headline/sojourn.toml")
    world = {
        k: v
        for k, v in settings.given(stored).items()
        if k.split(".")[0] not in ("train", "round", "rounds", "strategy")
    }
    assert settings.dump(stored) == settings.dump(settings.load(world | FIXED_RATE))


@pytest.mark.parametrize("path", sorted(ROOT.glob("experiments/*/**/*.toml")), ids=lambda p: p.name)
def test_every_experiments_settings_are_valid(path, tmp_path):
    assert comparison.plan(
        settings.load(path), settings.read_comparison(path) or {"rounds": [1]}, 1, tmp_path
    )
