"""From settings to a scheduler and a predictor. Only the learned ones load torch."""

from pathlib import Path

from sojourn.config import Config
from sojourn.errors import InputError
from sojourn.numerics import stream
from sojourn.scheduler import FedDate, Filter, Greedy, Oort, Random, Scheduler
from sojourn.scheduler.policies.planner import Planner
from sojourn.scheduler.prediction.predictor import Kinematic, Predictor

NAMES = ("mamba", "greedy", "random", "filter", "oort", "feddate", "planner")


def build_scheduler(config: Config) -> Scheduler:
    settings, random = config.scheduler, stream(config.seed, "scheduler")
    name, greedy = settings.name.lower(), Greedy(settings.fairness_limit)
    if name.startswith(("http://", "https://")):
        from sojourn.scheduler.service.remote import Remote

        return Remote(settings.name, settings.timeout_s, greedy)
    if name == "mamba":
        from sojourn.scheduler.policies.learned import Learned, load_actor

        return Learned(load_actor(Path(settings.policy) if settings.policy else None))
    if name not in NAMES:
        raise InputError(
            f"scheduler.name cannot be {name!r}: it should be {', '.join(NAMES)} or a URL."
        )
    seeded = {"random": Random, "filter": Filter, "oort": Oort}
    others: dict[str, Scheduler] = {
        "greedy": greedy,
        "feddate": FedDate(),
        "planner": Planner(random=random),
    }
    return seeded[name](random) if name in seeded else others[name]


def build_predictor(config: Config) -> Predictor:
    if config.scheduler.predictor == "kinematic" or config.traffic.source == "parked":
        return Kinematic()
    from sojourn.scheduler.prediction.wdr import LearnedPredictor

    weights = config.scheduler.predictor_weights
    return LearnedPredictor(config.seed, Path(weights) if weights else None)
