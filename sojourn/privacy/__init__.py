"""Differential privacy and the cryptography of secure aggregation, free of Flower."""
