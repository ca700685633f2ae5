"""Who trains, for how many steps, and when they upload. What is named here loads no torch."""

from pathlib import Path

from sojourn.scheduler.offer import Choice, Offer, Plan, Scheduler
from sojourn.scheduler.policies.chosen import Chosen
from sojourn.scheduler.policies.feddate import FedDate
from sojourn.scheduler.policies.filter import Filter
from sojourn.scheduler.policies.greedy import Greedy
from sojourn.scheduler.policies.oort import Oort
from sojourn.scheduler.policies.random import Random

SHIPPED = Path(__file__).parent / "trained"

__all__ = [
    "Choice",
    "Chosen",
    "FedDate",
    "Filter",
    "Greedy",
    "Offer",
    "Oort",
    "Plan",
    "Random",
    "Scheduler",
]
