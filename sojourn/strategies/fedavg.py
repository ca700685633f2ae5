"""FedAvg (McMahan et al., 2017): w += Σ n·Δ / Σ n, over the vehicles that did all their steps."""

from sojourn.rounds.round import Rule


class FedAvg(Rule):
    keeps_partial_work = False
