"""A run on any Fleet: its loop of rounds, its checkpoints and its run folder."""
