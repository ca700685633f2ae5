"""The examples of a scheduler and a channel, and what a user's own are told when they are wrong."""

import math
import re
import shlex
from pathlib import Path

import numpy as np
import pytest
from flwr.app import ConfigRecord
from typer.testing import CliRunner

from sojourn import simulate
from sojourn.cli import app
from sojourn.config import plugins, settings
from sojourn.errors import InputError, RunFailedError
from sojourn.radio.channel import Cells
from sojourn.radio.factory import build_channel
from sojourn.scheduler.factory import build_scheduler
from sojourn.scheduler.service.remote import Remote
from sojourn.server import factory
from sojourn.simulation.radio_env import RadioEnv
from sojourn.strategies import AVFL
from tests import small_task
from tests.scheduler.test_service import serving
from tests.server.test_resume import break_off, results
from tests.stage import OPEN, Nodes, adds, arrays, drives, road, stands, table

ROOT = Path(__file__).parent.parent
EXAMPLES = ROOT / "examples/extending"
SCHEDULER, CHANNEL = f"{EXAMPLES}/snr_scheduler.py:SnrSojourn", f"{EXAMPLES}/channel.py:TwoRay"
ORIGIN = Cells(np.zeros((1, 2)), 300.0)


def scheduler_named(name, **more):
    return build_scheduler(settings.load({"scheduler.name": name} | more))


def own(folder, code):
    """Return the name of `Own`, as this code defines it."""
    imports = "import math\nimport numpy as np\nfrom sojourn.scheduler import Plan\n"
    (folder / "own.py").write_text(imports + code)
    return f"{folder}/own.py:Own"


def small_run(folder):
    return small_task.write(folder) | {"traffic.source": "highway", "traffic.duration": 200}


def chosen_on_paper(scheduler, cohort):
    """The SNR falls with the fourth power of the distance, and the cell ends at 300 m.

    Node  Place  Speed  SNR, relative  Sojourn  Product
      10    -50     35       16          10 s     160
      11    100      2        1          40 s      40   (a crawl counts as 5 m/s)
      12    -60      6      7.7          60 s     463
      13   -150      5      0.2          90 s      18
      14     45     51       24           5 s     122
    """
    paths = drives(-50, 35), drives(100, 2), drives(-60, 6), drives(-150, 5), drives(45, 51)
    nodes = Nodes(*[adds()] * 5)
    strategy = AVFL(cohort=cohort, scheduler=scheduler, deadline_s=20, full_steps=10)
    with road(nodes, *paths) as grid:
        messages = strategy.configure_train(1, arrays(0), ConfigRecord(), grid)
        return [message.metadata.dst_node_id for message in messages]


def test_the_example_takes_the_largest_products_of_snr_and_sojourn():
    assert chosen_on_paper(scheduler_named(SCHEDULER), 5) == [12, 10, 14, 11, 13]
    assert chosen_on_paper(scheduler_named(SCHEDULER), 2) == [12, 10]


def test_a_service_of_the_example_takes_the_same():
    with serving(lambda: scheduler_named(SCHEDULER)) as url:
        remote = Remote(url, 60)
        assert (chosen_on_paper(remote, 5), remote.fallbacks) == ([12, 10, 14, 11, 13], [])


def test_the_example_channel_by_hand():
    channel = build_channel(settings.load({"radio.channel": CHANNEL, "radio.carrier-ghz": 3}))
    assert channel.planning_gain(100) == pytest.approx((0.1 / (4 * math.pi * 100)) ** 2, 1e-9, 0)
    assert channel.planning_gain(2000) == pytest.approx((7.5 / 2000**2) ** 2, 1e-9, 0)
    gains = channel.gains(np.full((20_000, 2), [100.0, 0]), np.arange(20_000), tick=0)
    fading = gains / channel.planning_gain(100)
    assert (fading.mean(), fading.var()) == pytest.approx((1, 1 / 2), abs=0.03)  # Rayleigh's is 1


@pytest.mark.parametrize("example", ["snr_scheduler.py", "channel.py"])
def test_an_examples_command_runs_and_changes_the_run(example, tmp_path, monkeypatch):
    text, config = (EXAMPLES / example).read_text(), small_run(tmp_path)
    config |= {"rounds": 4, "round.vehicles": 3}  # of six, so that a scheduler has a choice
    assert len(text.splitlines()) <= 60
    monkeypatch.chdir(ROOT)
    command = shlex.split(re.search(r"# +sojourn (run .*)", text)[1])
    pairs = [f"--set={key}={value}" for key, value in config.items()]
    done = CliRunner().invoke(app, ["run", *pairs, *command[1:], f"--out={tmp_path}/own"])
    assert done.exit_code == 0, done.output
    simulate(config | {"out": tmp_path / "plain"})
    theirs, plain = (table(tmp_path / name / "attempts.csv") for name in ("own", "plain"))
    assert sum(row["outcome"] == "delivered" for row in theirs) == 12
    assert theirs != plain


REMEMBERS = """
class Own:
    def __init__(self, config, seed):
        self.random, self.offers, self.config = np.random.default_rng(seed), 0, config
    def schedule(self, offer):
        self.offers += 1
        rows = np.roll(self.random.permutation(len(offer.vehicles)), self.offers)
        return Plan(rows.tolist(), offer.window_s())
"""


@pytest.mark.parametrize("remembers", [False, True])
def test_a_run_with_plug_ins_resumes_bit_for_bit(remembers, tmp_path):
    config = small_run(tmp_path) | {"rounds": 4, "round.vehicles": 3, "checkpoint-every-s": 0}
    name = own(tmp_path, REMEMBERS) if remembers else SCHEDULER
    config |= {"scheduler.name": name, "radio.channel": CHANNEL}
    assert simulate(config | {"out": tmp_path / "alone"}).delivered == 12
    break_off(config | {"out": tmp_path / "resumed"}, 3)
    rounds = []
    simulate(config | {"out": tmp_path / "resumed"}, lambda row: rounds.append(row["round"]), True)
    assert rounds == [3, 4]
    assert results(tmp_path / "resumed") == results(tmp_path / "alone")


def test_a_constructor_gets_what_it_names_and_the_trial_leaves_no_trace(tmp_path):
    scheduler = scheduler_named(own(tmp_path, REMEMBERS), seed=7, rounds=11)
    assert (scheduler.config.rounds, scheduler.offers) == (11, 0)
    assert scheduler.random.random() == np.random.default_rng(7).random()


def test_the_package_itself_does_not_count_as_a_users_code():
    assert plugins.source_files(SCHEDULER) == [(EXAMPLES / "snr_scheduler.py").resolve()]


def test_a_setting_that_an_own_scheduler_cannot_read_is_refused(tmp_path):
    config = small_run(tmp_path) | {"rounds": 1, "scheduler.fairness-limit": 1}
    with pytest.raises(InputError, match="fairness-limit=1 would have no effect"):
        simulate(config | {"scheduler.name": SCHEDULER, "out": tmp_path / "a"})
    reads = {"scheduler.name": own(tmp_path, REMEMBERS), "out": tmp_path / "b"}
    assert simulate(config | reads).delivered == 6


def plans(answer):
    return f"class Own:\n    def schedule(self, offer):\n        return {answer}\n"


GOOD = plans("Plan([0], offer.window_s())")
WRONG_SCHEDULERS = [
    ("Own = 3", "cannot call .*not a callable"),
    (GOOD + "    def __init__(self, k): pass", "argument: 'k'.* config, seed, random"),
    (GOOD + "    def __init__(self): 1 / 0", "constructor at .*own.py, line 7: ZeroDivision"),
    ("class Own: pass", r"needs a method schedule\(self, offer\)"),
    ("class Own:\n    def schedule(self): pass", "trial offer.*takes 1 positional argument"),
    (plans("offer.snr"), "trial offer .*line 6: AttributeError"),
    (plans("[0, 1]"), "Own.schedule returned a list, and not a Plan"),
    (plans("Plan([3], offer.window_s())"), r"rows \[3\].* from 0 to 2"),
    (plans("Plan([-1], offer.window_s())"), r"rows \[-1\]"),
    (plans("Plan(offer.snr_db > 0, offer.window_s())"), "nor a mask"),
    (plans("Plan([0], [5.0])"), "window_s of shape .* each of the 3 vehicles"),
    (plans("Plan([0], offer.window_s(), [1, 1])"), "bandwidth_share of shape"),
    (GOOD + "    over_selection = math.nan", "over_selection of .* is nan"),
    (GOOD + "    def state_dict(self): pass", "both state_dict and load_state_dict"),
    (GOOD + "    state_dict = load_state_dict = lambda self: {'a': self}", "cannot be saved"),
    (GOOD + "    needs_loss = True", "needs each vehicle's loss"),
]


def loses(answer, more=""):
    return f"class Own:\n    def path_loss_db(self, d):\n        return {answer}\n    {more}"


WRONG_CHANNELS = [
    ("def Own(distance_m, exponent): pass", "argument: 'exponent'.* carrier_ghz"),
    (loses("d", "def __init__(self, height): pass"), "argument: 'height'"),
    ("class Own: pass", r"needs a method path_loss_db\(self, distance_m\)"),
    (loses("np.where(d < 300, d, np.nan)"), r"path loss of .* is nan for the input \[300.\]"),
    (loses("-d"), "is -1 .*not negative"),
    (loses("80.0"), r"shape \(\), but should have \(32, 1\)"),
    (loses("math.log10(d)"), "array of trial values at .*own.py, line 6: TypeError"),
    (loses("d", "def fading_gain(self, u): return -u"), "fading_gain of .*not negative"),
]


@pytest.mark.parametrize(
    ("key", "code", "message"),
    [("scheduler.name", *wrong) for wrong in WRONG_SCHEDULERS]
    + [("radio.channel", *wrong) for wrong in WRONG_CHANNELS],
    ids=lambda text: text[-30:],
)
def test_a_wrong_plug_in_is_refused_before_the_run(key, code, message, tmp_path):
    plain = {"scheduler.name": "random", "scheduler.predictor": "kinematic"}
    with pytest.raises(InputError, match=message):
        factory.check(settings.load(plain | {key: own(tmp_path, code)}))


@pytest.mark.parametrize(
    ("key", "choices"),
    [("radio.channel", "umi, highway, mr-vfl"), ("scheduler.name", "planner, a service's URL")],
)
def test_an_unknown_name_is_refused_with_the_choices(key, choices, tmp_path):
    with pytest.raises(InputError, match=f"{key} cannot be 'rural'.*{choices} or module:Class"):
        simulate(small_run(tmp_path) | {key: "rural", "out": tmp_path / "run"})
    assert not (tmp_path / "run").exists()


def test_a_plug_in_that_goes_wrong_later_ends_the_run(tmp_path):
    late = own(tmp_path, plans("Plan([], offer.window_s()) if len(offer.cell) == 3 else None"))
    with pytest.raises(RunFailedError, match="returned a NoneType, and not a Plan"):
        chosen_on_paper(scheduler_named(late), 2)
    far = own(tmp_path, loses("np.where(d < 400, d, np.inf)"))
    with pytest.raises(RunFailedError, match=r"is inf for the input \[500.\]"):
        build_channel(settings.load({"radio.channel": far})).planning_gain(500)


def test_a_function_of_distance_is_a_channel_and_sets_the_time_of_a_transfer(tmp_path):
    # 23 dBm less this loss is the noise on 10 MHz, so 8 Mbit go up at 1 bit/s/Hz.
    flat = own(tmp_path, "def Own(distance_m): return 0 * distance_m + 127")
    strategy = AVFL(cohort=1, min_available_nodes=1, deadline_s=50)
    with road(Nodes(adds()), stands(0), radio__channel=flat) as grid:
        strategy.train_round(1, arrays(w=np.zeros(125_000)), ConfigRecord(), grid)
    (attempt,) = strategy.dispatcher.finished
    assert attempt.end_s - attempt.timing.upload_s == pytest.approx(0.8, rel=0.01)


def test_a_channel_may_bring_its_own_shadowing(tmp_path):
    wall = "def shadowing_db(self, at_m, units_m): return 20.0 * (at_m[:, :1] > units_m[:, 0])"
    config = settings.load({"radio.channel": own(tmp_path, loses("0 * d + 100", wall))})
    sides_m = np.array([[-9.0, 0], [9, 0]])
    gains, _ = build_channel(config, ORIGIN).mean_gains(sides_m)
    assert np.log10(gains[:, 0]).tolist() == pytest.approx([-10, -12])
    gains, _ = build_channel(settings.load(config, {"radio.shadowing": False}), ORIGIN).mean_gains(
        sides_m
    )
    assert np.log10(gains[:, 0]).tolist() == pytest.approx([-10, -10])


def test_the_radio_task_takes_an_own_channel(tmp_path):
    flat = own(tmp_path, loses("0 * d + 90"))
    world = {"radio.channel": flat, "radio.shadowing": False, "traffic.duration": 15}
    gain = RadioEnv(world | {"roadside.units": 2}).scenario.train.gain
    assert np.log10(np.unique(gain[gain > 0])).tolist() == pytest.approx([-9])


def test_evaluate_takes_an_own_scheduler_and_checks_all_names_first(tmp_path):
    pairs = OPEN | {"rounds": 2, "traffic.source": "highway", "scheduler.predictor": "kinematic"}
    command = ["scheduler", "evaluate", "--seeds=1", "--no-adaptability"]
    command += [f"--set={key}={value}" for key, value in pairs.items()]
    one_step = plans("Plan(range(len(offer.cell)), offer.transfer_s + 1.9 * offer.vehicles.step_s)")
    name = own(tmp_path, one_step)
    done = CliRunner().invoke(app, [*command, "--set=round.vehicles=1", f"--schedulers={name}"])
    cells = [cell.strip() for cell in done.output.splitlines()[-1].split("|")]
    assert (cells[1], cells[4]) == (name, "1"), done.output  # its useful steps a round
    done = CliRunner().invoke(app, [*command, "--schedulers=greedy,gready"])
    assert done.exit_code == 2
    assert "| greedy" not in done.output
