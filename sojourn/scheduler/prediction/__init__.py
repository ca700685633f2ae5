"""Prediction of how long a vehicle stays in coverage."""
