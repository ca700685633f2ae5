"""Checkpoints of earlier formats, brought to today's keys. No other module knows about them.

Format 1 stored the attributes of each object under their own names, and each record with the
path of its class. Those paths are ignored here, so the classes are free to move.
"""

from typing import TYPE_CHECKING, Any

from sojourn.storage.state import Decoder, State, generator

if TYPE_CHECKING:
    from sojourn.tasks.frozen import Frozen

_RULE_KEYS = ("dispatcher", "recruiter", "rounds", "memory", "version")


def keep_sending(frozen: "Frozen", state: State) -> None:
    """Let a run that began by sending the whole model go on so, as its state is laid out."""
    frozen.hidden = frozen.names.isdisjoint(state["arrays"])


def from_format_1(tree: Any, blob: bytes) -> State:
    old = _Format1Decoder(blob).attributes(tree)
    run, fleet = _public(old), _public(old["_grid"])
    timings = {name: _timing(job) for name, job in (fleet.pop("ended_jobs", None) or {}).items()}
    state: State = {key: run[key] for key in ("arrays", "scores", "rounds", "last_failure")} | {
        "wall_s": run["earlier_wall_s"],
        "early_stopping": _public(run["early_stopping"]),
        "divergence": _public(run.get("divergence")),
        "settings": {},
        "digests": run.get("digests", {}),
        "journal": {"checksums": {}} | _public(run["journal"] | run["folder"]),
    }
    if "inner" in run:  # a run on real nodes
        fleet = {"now_s": fleet["earlier_s"], "budgets": fleet["known"]}
        return state | {"fleet": fleet, "strategy": _rule(run["inner"], timings)}
    for ending in fleet["endings"]:
        ending["timing"] = timings.get(ending["message_id"])
    enrolment, strategy = _public(run["enrolment"]), run["strategy"]
    enrolment["authority"] = enrolment.pop("authority_entries")
    return state | {
        "fleet": fleet,
        "backend": _public(run["owners"]) | enrolment,
        "strategy": (_masks if "_waves" in strategy else _rule)(strategy, timings),
    }


def _rule(old: State, timings: State) -> State:
    dispatcher, selector = old["dispatcher"], old["recruiter"]
    attempts = {
        "in_flight": list(dispatcher["flying"].values()),
        "arrived": dispatcher["_arrived"],
        "held": dispatcher["held"],
    }
    for attempt in (attempt for group in attempts.values() for attempt in group):
        attempt["timing"] = timings.get(attempt["message_id"])
    histories = {node: list(record.values()) for node, record in dispatcher["records"].items()}
    counts = {"outcomes": dispatcher["outcomes"], "dispatched": dispatcher["turns"]}
    predictor = _public(selector["predictor"])
    if "visits" in predictor:
        predictor["visits"] = _public(predictor["visits"])
    own = {name: value for name, value in old.items() if name not in _RULE_KEYS}
    return {
        "dispatcher": attempts | counts | {"histories": histories},
        "selector": {
            "scheduler": _public(selector["scheduler"]),
            "predictor": predictor,
            "tracks": _public(selector["tracks"]),
        },
        "rounds": list(old["rounds"].values()),
        "memory": old["memory"],
        "version": old["version"],
        "attributes": own.pop("plain_attributes", own),
    }


def _masks(old: State, timings: State) -> State:
    def part(batch: State, members: list[State]) -> State:
        return {"batch": batch, "members": [attempt["message_id"] for attempt in members]}

    waves = {
        number: {"settings": b"", "request": None}
        | wave
        | part(wave["batch"], wave["members"])
        | {"odd": {key: part(*each) for key, each in wave.get("odd", {}).items()}}
        for number, wave in old["_waves"].items()
    }
    return {
        "strategy": _rule(old["strategy"], timings),
        "roster": old["roster"],
        "run": old["_run"],
        "waves": waves,
        "helpers": old["_committee"]["_nodes"],
        "width": old.get("_width"),
    }


def _timing(job: State) -> State:
    downloaded_s, upload_bits = job["downloaded_s"], job["upload_bits"]
    whole_bits = job["download_bits"] + (0 if downloaded_s is None else upload_bits)
    return {
        "downloaded_s": downloaded_s,
        "trained_s": downloaded_s and min(downloaded_s + job["compute_s"], job["end_s"]),
        "upload_s": job["upload_began_s"],
        "bits": whole_bits - max(job["bits_left"], 0),
        "radio_j": job["power_w"] * job["sent_s"],
    }


def _public(attributes: State | None) -> State:
    return {name.removeprefix("_"): value for name, value in (attributes or {}).items()}


class _Format1Decoder(Decoder):
    """Reads objects, records and messages as dictionaries, and enums as their values."""

    def attributes(self, node: State) -> Any:
        if "parts" in node:
            return {name: self.attributes(part) for name, part in node["parts"].items()}
        if "generator" in node:
            return generator(node["generator"])
        return self.decode(node["value"] if "value" in node else node["state_dict"])

    def decode(self, encoded: Any) -> Any:
        match encoded:
            case ["enum", _, value]:
                return value
        return super().decode(encoded)

    def _contents(self, encoded: list[Any]) -> Any:
        match encoded:
            case ["record", _, fields]:
                return {name: self.decode(value) for name, value in fields.items()}
            case ["Message", content, node, kind, message_id]:
                content = self.decode(content)
                return {"content": content, "node": node, "type": kind, "id": message_id}
        return super()._contents(encoded)
