"""Differential privacy and the cryptography of secure aggregation. No Flower in here."""
