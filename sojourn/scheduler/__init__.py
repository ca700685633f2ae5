"""Who trains, for how many steps, and when they upload."""

from sojourn.scheduler.chosen import Chosen
from sojourn.scheduler.greedy import Greedy
from sojourn.scheduler.offer import Choice, Offer, Scheduler
from sojourn.scheduler.random import Random

__all__ = ["Choice", "Chosen", "Greedy", "Offer", "Random", "Scheduler"]
