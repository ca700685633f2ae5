"""Small worlds and nodes, whose behaviour can be worked out on paper."""

import csv
import itertools
import time

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict

import sojourn
from sojourn.protocol.flower_internals import LocalGrid, error_reply, set_message_id
from sojourn.simulation import MobileGrid
from sojourn.simulation.traffic.frames import Frame, Traffic

OPEN = {"privacy.enabled": False, "secure-aggregation.enabled": False}
QUICK = OPEN | {
    "rounds": 2,
    "train.epochs": 1,
    "round.vehicles": 6,
    "evaluate-every": 0,
    "report": False,
    "scheduler.name": "greedy",
}
# One unit at the origin, and a channel that depends on distance alone.
CALM = {
    "roadside.positions": "0,0",
    "radio.preset": "ideal",
    "radio.channel": "mr-vfl",
    "radio.shadowing": False,
    "radio.fading": False,
    "radio.packet-loss": 0,
    "radio.vehicle-max-mhz": 10,
    "radio.vehicle-max-dbm": 23,
    "fleet.sample-sigma": 0,
    "fleet.sample-ms": 10,
    "fleet.step-ms": 0,
}


def arrays(*values, **named):
    named = named or {"w": np.array(values, np.float64)}
    return ArrayRecord({name: Array(np.asarray(value)) for name, value in named.items()})


def values(record):
    return record["w"].numpy().tolist()


def answer(message, delta=1.0, examples=1, **metrics):
    """The reply of a node whose training adds `delta` to every weight."""
    model = {name: array.numpy() + delta for name, array in message.content["arrays"].items()}
    metrics = {"num-examples": examples} | {k.replace("_", "-"): v for k, v in metrics.items()}
    content = RecordDict({"arrays": arrays(**model), "metrics": MetricRecord(metrics)})
    return Message(content, reply_to=message)


def adds(delta=1.0, examples=1, **metrics):
    return lambda message, context: answer(message, delta, examples, **metrics)


class Nodes(LocalGrid):
    """A stock Grid in this process. Node 10 + i runs `apps[i]`, and takes `seconds[i]`."""

    def __init__(self, *apps, seconds=(), configs=()):
        super().__init__()
        self.apps = dict(enumerate(apps, 10))
        self.seconds = dict(enumerate(seconds, 10))
        configs = dict(enumerate(configs, 10))
        self.contexts = {n: Context(0, n, configs.get(n, {}), RecordDict(), {}) for n in self.apps}
        self.sent, self.answers, self._due, self._ids = [], [], {}, itertools.count()

    def get_node_ids(self):
        return list(self.apps)

    def push_messages(self, messages):
        ids = []
        for message in messages:
            ids.append(f"m{next(self._ids)}")
            set_message_id(message, ids[-1])
            node = message.metadata.dst_node_id
            self.sent.append(message)
            try:
                reply = self.apps[node](message, self.contexts[node])
            except Exception as error:
                reply = error_reply(message, repr(error))
            self.answers.append(reply)
            self._due[ids[-1]] = (time.monotonic() + self.seconds.get(node, 0), reply)
        return ids

    def pull_messages(self, message_ids):
        ready = [i for i in message_ids if i in self._due and self._due[i][0] <= time.monotonic()]
        return [self._due.pop(i)[1] for i in ready]

    def send_and_receive(self, messages, *, timeout=None):
        return [self._due.pop(i)[1] for i in self.push_messages(messages)]


def traffic(*paths, seconds=100):
    """A trip for each path, a function from the second to (x, y) or None."""
    frames = []
    for t in range(seconds):
        here = {trip: path(t) for trip, path in enumerate(paths) if path(t) is not None}
        before = [paths[trip](t - 1) or place for trip, place in here.items()]
        position_m = np.array(list(here.values()), float).reshape(-1, 2)
        velocity_mps = position_m - np.reshape(before, (-1, 2))
        frames.append(Frame(np.array(list(here), np.int64), position_m, velocity_mps))
    return Traffic((frame for frame in frames), step_s=1.0)


def stands(x, y=0):
    return lambda t: (x, y)


def drives(x, speed):
    return lambda t: (x + speed * t, 0)


def road(nodes, *paths, seconds=100, stationary=0, **settings):
    settings = {key.replace("__", "."): value for key, value in settings.items()}
    return MobileGrid(
        nodes,
        CALM | settings,
        min_vehicles=0,
        stationary=stationary,
        traffic=traffic(*paths, seconds=seconds),
    )


def run(folder, settings=None, **more):
    more = {key.replace("__", "."): value for key, value in more.items()}
    return sojourn.simulate(QUICK | (settings or {}) | more | {"out": str(folder)})


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))
