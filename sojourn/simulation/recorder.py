"""The run folder of someone else's Flower app, made from what passes through its MobileGrid."""

import re
import time
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import numpy as np
import tomli_w
from flwr.app import ArrayRecord, Message, MessageType, MetricRecord
from flwr.server import History
from flwr.serverapp.strategy import Result

from sojourn.config import Config, settings
from sojourn.errors import InputError, RunFailedError
from sojourn.protocol import records
from sojourn.protocol.fleet import (
    UNLIMITED_STEPS,
    Beacons,
    Ending,
    Outcome,
    Timing,
    config_of,
)
from sojourn.radio.channel import Cells
from sojourn.rounds.dispatch import Attempt, log
from sojourn.server.folder import CONFIG, SUMMARY, RunFolder, check_free
from sojourn.server.journal import ROUND_COLUMNS, Journal
from sojourn.server.summary import Summary
from sojourn.simulation.traffic.frames import Traffic
from sojourn.storage.files import write_atomically

# The beginnings of the keys that a MobileGrid reads. All else is up to the app.
ROAD_KEYS = (
    *("seed", "until-s", "out", "report", "tensorboard", "traffic.", "roadside.", "radio."),
    *("fleet.size", "fleet.sample-", "fleet.step-ms", "fleet.compute-w", "fleet.assumed-examples"),
    *("train.epochs", "train.batch-size"),
)
_SCORE_NAMES = {
    "accuracy": re.compile(r"(?!train)(.*[\W_])?acc(uracy)?", re.IGNORECASE),
    "loss": re.compile(r"(?!train)(.*[\W_])?loss", re.IGNORECASE),
}
_EXAMPLES_NAMES = (records.EXAMPLES, "num_examples")  # the second is the legacy API's

Scores = dict[str, float]


@dataclass
class _Round:
    number: int
    label: int | None  # the app's own number, which begins again with each `start`
    attempts: list[Attempt] = field(default_factory=list)  # those that ended in this round
    scheduled: int = 0
    virtual_s: float = 0.0
    wall_s: float = 0.0
    on_server: Scores = field(default_factory=dict)
    on_vehicles: Scores = field(default_factory=dict)


class Recorder:
    """Keeps a wrapped app's rounds in memory until they are written.

    It holds no reference to its grid, so that it can still write when the app drops the grid.
    """

    def __init__(
        self, config: Config, node_ids: Sequence[int], cells: Cells, traffic: Traffic, is_own: bool
    ) -> None:
        """`is_own` says that the app brought the traffic itself, and not through settings."""
        check_free(config.out)
        if config.out:  # so that a folder that cannot be written is an error before round 1
            with RunFolder.claim(config, resume=True):
                pass
        self._config, self._cells, self._streets = config, cells, traffic.streets
        self._keys = {key for key in settings.FIELDS if key.startswith(ROAD_KEYS)}
        self._keys -= {key for key in self._keys if is_own and key.startswith("traffic.")}
        values, defaults = settings.dump(config), settings.defaults_for(config)
        if unused := [k for k in values if k not in self._keys and values[k] != defaults[k]]:
            log.warning("These settings have no effect on a MobileGrid: %s.", ", ".join(unused))
        self._vehicles = {node: vehicle for vehicle, node in enumerate(node_ids)}
        self._journal = Journal(config)
        self._rounds: list[_Round] = []
        self._began_s = time.perf_counter()
        self._written_to: Path | None = None
        self.stop_reason: str | None = None

    def hear(self, beacons: Beacons) -> None:
        """Flower's node ids are random, so the folder numbers the vehicles from 0."""
        vehicles = [self._vehicles[node] for node in beacons.node_id.tolist()]
        self._journal.hear(replace(beacons, node_id=np.array(vehicles, np.uint64)))

    def add_exchange(
        self,
        messages: Sequence[Message],
        replies: Sequence[Message],
        endings: Iterable[Ending],
        timings: Mapping[str, Timing],
        start_s: float,
        end_s: float,
    ) -> None:
        """Record one `send_and_receive`. A message that has no ending missed the timeout."""
        if training := [message for message in messages if self._asks_for_update(message)]:
            self.begin_round(_label(training[0]), end_s)
            current = self._rounds[-1]
            ended = {ending.message_id: ending for ending in endings}
            answers = {reply.metadata.reply_to_message_id: reply for reply in replies}
            for message in training:
                message_id = message.metadata.message_id
                late = Ending(message_id, Outcome.DEADLINE, end_s, timings.get(message_id))
                attempt = Attempt(current.number, message.metadata.dst_node_id, start_s)
                _settle(attempt, ended.get(message_id, late), answers.get(message_id))
                current.attempts.append(attempt)
            current.scheduled = len(training)
        elif self._rounds and any(_is_of_type(m, MessageType.EVALUATE) for m in messages):
            if (label := _label(messages[0])) not in (None, self._rounds[-1].label):
                self.begin_round(label, end_s)  # nobody was asked to train in it
            self._extend(end_s)
            self._rounds[-1].on_vehicles = _weighted_mean(map(_numbers_in, replies))

    def begin_round(self, label: int | None, time_s: float) -> None:
        following = self._rounds[-1].number + 1 if self._rounds else 1
        self._rounds.append(_Round(max(label or 0, following), label))
        self._extend(time_s)

    def end_round(
        self,
        scheduled: int,
        attempts: Sequence[Attempt],
        on_vehicles: MetricRecord | None,
        on_server: MetricRecord | None,
        end_s: float,
    ) -> None:
        """Complete a round of one of our strategies, which knows what it made of each reply."""
        self._extend(end_s)
        current = self._rounds[-1]
        offset = current.number - (current.label or 0)
        current.scheduled = scheduled
        current.attempts = [replace(each, round=each.round + offset) for each in attempts]
        current.on_vehicles, current.on_server = _numbers(on_vehicles), _numbers(on_server)

    def write(self, result: Result | History | None, name: str) -> Summary:
        if self._written_to:
            raise RunFailedError(f"This grid's run is already written to {self._written_to}.")
        if not self._rounds:
            raise RunFailedError(
                "There is no run to write: no model was sent for training through this MobileGrid. "
                "Pass it, and not the ServerApp's own Grid, to the strategy or the workflow."
            )
        if result is not None:
            self._take_scores(result)
        is_central = any(each.on_server for each in self._rounds)
        scores = _named([r.on_server if is_central else r.on_vehicles for r in self._rounds])
        metrics = sorted({metric for each in scores for metric in each} - {*_SCORE_NAMES})
        with RunFolder.claim(self._config, resume=False) as folder:
            self._written_to = folder.path
            self._write_config(folder.path)
            self._journal.open(folder, metrics)
            for each, own in zip(self._rounds, scores, strict=True):
                numbered = [replace(a, vehicle=self._vehicles[a.vehicle]) for a in each.attempts]
                self._journal.add_round(own | _row(each), numbered)
            self._journal.finish(self._cells, self._streets())
            summary = self._summary(folder.path, next(filter(None, reversed(scores)), {}))
            evaluated_on = ("the server" if is_central else "the vehicles") if any(scores) else ""
            stored = summary.to_json() | {"app": name, "evaluated_on": evaluated_on}
            if self._config.report:
                from sojourn.report import run_page  # Matplotlib is slow to import

                run_page.write(folder.path, stored)
            folder.write_json(SUMMARY, stored, indent=2)
        log.info("Wrote the run to %s", folder.path)
        return summary

    def close(self) -> None:
        """Write the run that `out` asks for, unless the app has done so."""
        if self._config.out and not self._written_to:
            self.stop_reason = self.stop_reason or "app-ended"
            if self._rounds:
                self.write(None, "")
            else:
                log.warning("No round was run, so nothing is written to %s.", self._config.out)

    def _asks_for_update(self, message: Message) -> bool:
        """The further stages of Flower's SecAgg+ are training messages too, but hold no model."""
        return (
            _is_of_type(message, MessageType.TRAIN)
            and message.metadata.dst_node_id in self._vehicles
            and bool(records.of_kind(message.content, ArrayRecord))
        )

    def _extend(self, end_s: float) -> None:
        last = self._rounds[-1]
        last.virtual_s, last.wall_s = end_s, time.perf_counter() - self._began_s

    def _take_scores(self, result: Result | History) -> None:
        on_server: Mapping[int, Mapping[str, Any]]
        on_vehicles: Mapping[int, Mapping[str, Any]]
        if isinstance(result, Result):
            on_server = result.evaluate_metrics_serverapp
            on_vehicles = result.evaluate_metrics_clientapp
        elif isinstance(result, History):
            on_server = _by_round(result.losses_centralized, result.metrics_centralized)
            on_vehicles = _by_round(result.losses_distributed, result.metrics_distributed)
        else:
            raise InputError(
                "write_run takes what a strategy's `start` returns, or a LegacyContext's "
                f"`history`, but got {type(result).__name__}."
            )
        for label, each in {each.label or each.number: each for each in self._rounds}.items():
            each.on_server = _numbers(on_server.get(label))
            each.on_vehicles |= _numbers(on_vehicles.get(label))

    def _write_config(self, folder: Path) -> None:
        values = settings.dump(self._config) | {"out": ""}
        if not self._config.is_given("train.epochs"):
            values["train.epochs"] = 1  # as ExternalBackend assumes
        used = settings.nest({key: value for key, value in values.items() if key in self._keys})
        text = tomli_w.dumps({"format": settings.FORMAT} | used)
        write_atomically(folder / CONFIG, text.encode())

    def _summary(self, folder: Path, scores: Scores) -> Summary:
        attempts, last = [a for each in self._rounds for a in each.attempts], self._rounds[-1]
        outcomes = Counter(str(attempt.outcome) for attempt in attempts)
        failed = [attempt for attempt in attempts if attempt.outcome is Outcome.FAILED]
        return Summary(
            folder=folder,
            rounds=last.number,
            accuracy=scores.get("accuracy"),
            loss=scores.get("loss"),
            metrics={name: value for name, value in scores.items() if name != "loss"},
            virtual_s=last.virtual_s,
            wall_s=last.wall_s,
            scheduled=sum(each.scheduled for each in self._rounds),
            delivered=outcomes[Outcome.DELIVERED],
            outcomes=dict(sorted(outcomes.items())),
            epsilon=None,
            budget=None,
            last_failure="".join(
                f"vehicle {self._vehicles[each.vehicle]}: {each.reason}" for each in failed[-1:]
            ),
            scheduler_fallbacks=[],
            stop_reason=self.stop_reason or "completed",
            seeded_noise=False,
        )


def _is_of_type(message: Message, message_type: str) -> bool:
    return message.metadata.message_type.partition(".")[0] == message_type


def _label(message: Message) -> int | None:
    """Flower's strategies put the round in the config, and its workflows in the group id."""
    label = str(config_of(message).get(records.SERVER_ROUND, message.metadata.group_id))
    return int(label) if label.isdecimal() else None


def _settle(attempt: Attempt, ending: Ending, reply: Message | None) -> None:
    attempt.outcome, attempt.end_s, attempt.timing = ending.outcome, ending.time_s, ending.timing
    if reply and reply.has_error():
        attempt.outcome, attempt.reason = Outcome.FAILED, reply.error.reason or ""
    steps = _numbers_in(reply).get(records.STEPS, 0) if reply else 0
    attempt.steps = int(steps) if 0 < steps < UNLIMITED_STEPS else UNLIMITED_STEPS


def _row(each: _Round) -> dict[str, Any]:
    delivered = sum(attempt.outcome is Outcome.DELIVERED for attempt in each.attempts)
    counts = {"round": each.number, "scheduled": each.scheduled, "delivered": delivered}
    return counts | {"virtual_s": each.virtual_s, "wall_s": each.wall_s}


def _numbers(metrics: Mapping[str, Any] | None) -> Scores:
    """Leave out the lists, texts and flags, which make no curve."""
    return {
        name: float(value)
        for name, value in (metrics or {}).items()
        if isinstance(value, int | float | np.number) and not isinstance(value, bool)
    }


def _numbers_in(reply: Message) -> Scores:
    found: Scores = {}
    for name, record in () if reply.has_error() else reply.content.items():
        # A NumPyClient's own metrics travel in a ConfigRecord.
        if isinstance(record, MetricRecord) or name in ("fitres.metrics", "evaluateres.metrics"):
            found |= _numbers(record)
    return found


def _weighted_mean(replies: Iterable[Scores]) -> Scores:
    """Average each metric over the replies that have it, weighted by their examples."""
    sums, weights = defaultdict[str, float](float), defaultdict[str, float](float)
    for scores in replies:
        examples = next((scores[name] for name in _EXAMPLES_NAMES if name in scores), 1.0)
        for name in scores.keys() - _EXAMPLES_NAMES if examples > 0 else ():
            sums[name] += examples * scores[name]
            weights[name] += examples
    return {name: sums[name] / weights[name] for name in sorted(sums)}


def _by_round(
    losses: Sequence[tuple[int, float]], metrics: Mapping[str, Sequence[tuple[int, Any]]]
) -> dict[int, dict[str, Any]]:
    rounds: dict[int, dict[str, Any]] = defaultdict(dict)
    for name, series in {**metrics, "loss": losses}.items():
        for number, value in series:
            rounds[number][name] = value
    return rounds


def _named(rounds: list[Scores]) -> list[Scores]:
    """Give an app's `eval_acc` or `test-loss` our names, and make a percentage a share."""
    names = sorted({name for scores in rounds for name in scores})
    ours = {name: name for name in names if name not in (*ROUND_COLUMNS, *_EXAMPLES_NAMES)}
    for score, pattern in _SCORE_NAMES.items():
        if matches := [score] if score in names else list(filter(pattern.fullmatch, names)):
            ours[matches[0]] = score
    renamed = [{ours[name]: scores[name] for name in ours if name in scores} for scores in rounds]
    if any(scores.get("accuracy", 0) > 1.001 for scores in renamed):  # beyond rounding
        for scores in filter(lambda scores: "accuracy" in scores, renamed):
            scores["accuracy"] /= 100
    return renamed
