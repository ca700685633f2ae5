"""Flower strategies. Importing them starts nothing, and needs neither SUMO, Ray nor torch."""

from sojourn.strategies.avfl import AVFL
from sojourn.strategies.early_stopping import EarlyStopping
from sojourn.strategies.fedavg import FedAvg
from sojourn.strategies.growth import Growth

__all__ = ["AVFL", "EarlyStopping", "FedAvg", "Growth"]
