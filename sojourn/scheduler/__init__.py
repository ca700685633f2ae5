"""A scheduler decides who trains, for how many steps, and when each uploads.

None of the names here loads torch.
"""

from pathlib import Path

from sojourn.scheduler.offer import Choice, Offer, Plan, Scheduler
from sojourn.scheduler.policies.baselines import Chosen, FedDate, Filter, Greedy, Oort, Random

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
