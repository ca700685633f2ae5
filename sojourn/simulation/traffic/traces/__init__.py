"""Recorded positions, in the formats that people have them in."""
