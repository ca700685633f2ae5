import itertools
import time

from flwr.app import ConfigRecord, Message, RecordDict

from sojourn.client import LocalSteps
from sojourn.protocol.fleet import Assignment


def steps_done(**assigned):
    config = ConfigRecord(Assignment(**assigned).to_config() if assigned else {})
    steps = LocalSteps(Message(RecordDict({"config": config}), 1, "train"))
    assert len(list(steps.over(range(10), epochs=4))) == steps.done
    return steps.metrics


def test_without_orders_all_steps_are_done():
    assert steps_done() == {"num-steps": 40, "full-steps": 40}


def test_the_assigned_steps_are_kept_to():
    assert steps_done(steps=13)["num-steps"] == 13


def test_no_step_is_begun_that_would_end_late(monkeypatch):
    clock_s = itertools.chain([0], itertools.count(0, 100))  # a step takes 100 s
    monkeypatch.setattr(time, "monotonic", lambda: next(clock_s))
    assert steps_done(train_s=390)["num-steps"] == 3


def test_one_step_is_done_even_when_late():
    assert steps_done(train_s=0)["num-steps"] == 1
