"""Flower strategies. Importing them starts nothing, and needs neither SUMO, Ray nor torch."""

from sojourn.protocol.weighting import Weighting
from sojourn.rounds.loop import EarlyStopping
from sojourn.rounds.round import Rule
from sojourn.rounds.selection import Growth
from sojourn.rounds.updates import Update, weighted_mean
from sojourn.strategies.avfl import AVFL
from sojourn.strategies.dhm import DHM
from sojourn.strategies.fadas import FADAS
from sojourn.strategies.fedasync import FedAsync
from sojourn.strategies.fedavg import FedAvg
from sojourn.strategies.fedbuff import FedBuff
from sojourn.strategies.fednova import FedNova
from sojourn.strategies.port import Port
from sojourn.strategies.ruan import Ruan
from sojourn.strategies.secure_aggregation import SecureAggregation

__all__ = [
    "AVFL",
    "DHM",
    "FADAS",
    "EarlyStopping",
    "FedAsync",
    "FedAvg",
    "FedBuff",
    "FedNova",
    "Growth",
    "Port",
    "Ruan",
    "Rule",
    "SecureAggregation",
    "Update",
    "Weighting",
    "weighted_mean",
]
