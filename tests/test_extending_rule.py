"""The example of a rule, and what an update tells a rule."""

import re
from pathlib import Path

import pytest
from flwr.app import ConfigRecord

from sojourn.config import plugins
from sojourn.strategies import Rule
from tests.stage import Nodes, adds, answer, arrays, drives, road, run, stands, values

EXAMPLES = sorted((ROOT := Path(__file__).parent.parent).glob("examples/extending/*.py"))
RULE = f"{ROOT}/examples/extending/speed_rule.py:SlowAndFresh"


@pytest.mark.parametrize("path", EXAMPLES, ids=lambda path: path.name)
def test_an_example_is_short_and_uses_only_documented_names(path):
    source, page = path.read_text(), (ROOT / "docs/extending.md").read_text()
    assert len(source.splitlines()) <= 60
    assert path.name in page
    for module, names in re.findall(r"^from (sojourn\S*) import (.*)", source, re.MULTILINE):
        assert module.count(".") <= 1
        assert [name for name in names.split(", ") if not re.search(rf"\b{name}\b", page)] == []


def test_a_fast_vehicle_counts_half():
    grid = road(Nodes(adds(1.0, 10), adds(4.0, 10)), stands(0), drives(-100, 30))
    rule = plugins.load(RULE, "strategy.name")(buffer_size=2)
    model, _ = rule.train_round(1, arrays(0.0), ConfigRecord(), grid)
    assert values(model) == [(1 + 4 / 2) / (1 + 1 / 2)]


def test_an_update_says_where_and_how_stale_its_vehicle_was():
    class Watching(Rule):
        def change(self, updates):
            seen.extend(
                (u.vehicle, u.position_m, u.speed_mps, u.cell, u.staleness) for u in updates
            )
            return super().change(updates)

    seen, nodes = [], Nodes(adds(1.0, 100), adds(1.0, 250))  # they take 1.4 and 2.9 s
    grid = road(nodes, stands(10), drives(480, 5), roadside__positions="0,0; 500,0")
    Watching(buffer_size=1, fraction_evaluate=0).start(grid, arrays(0.0), 3)
    assert seen == [(10, (10, 0), 0, 0, 0), (10, (10, 0), 0, 0, 0), (11, (480, 0), 5, 1, 2)]


def test_further_records_travel_both_ways_and_take_their_time():
    class Echo(Rule):
        def extra_records(self):
            return {"extra": arrays(*[7.0] * size)}

        def change(self, updates):
            return updates[0].reply.content["back"]["w"].numpy()[:1]

    def node(message, context):
        reply = answer(message)
        reply.content["back"] = message.content["extra"]
        return reply

    times_s = []
    for size in (1, 10**5):  # noqa: B007
        grid = road(Nodes(node, node), stands(0), stands(0))
        assert values(Echo().train_round(1, arrays(0.0), ConfigRecord(), grid)[0]) == [7]
        times_s.append(grid.now())
    assert times_s[1] > times_s[0] + 0.04  # 6.4 Mbit each way, at under 300 Mbit/s


def test_the_rule_learns_in_a_simulation(tmp_path):
    more = {"traffic__source": "highway", "task__model": "linear", "task__partition": "iid"}
    assert run(tmp_path, strategy__name=RULE, rounds=3, **more).accuracy > 0.5
