"""The ServerApp: rounds, evaluation and the run folder."""
