"""The `sojourn` command. Heavy imports wait until a command needs them."""

from sojourn.cli.main import app

__all__ = ["app"]
