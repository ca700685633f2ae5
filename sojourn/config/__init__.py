"""The settings of a run: their keys, their loading, their presets, and the plug-ins they name."""

from sojourn.config.keys import Config

__all__ = ["Config"]
